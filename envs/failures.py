"""Separates the failures that a reply can cause from those of a machine or a network."""

import errno
import socket
import traceback
from collections.abc import Collection

# In the `details` of an illegal reward: how many steps of the game the seat did not take.
SKIPPED_STEPS_KEY = "skipped_steps"

MACHINE_ERRNOS = (
    errno.EAGAIN,
    errno.EDQUOT,
    errno.EHOSTUNREACH,
    errno.EIO,
    errno.EMFILE,
    errno.ENETDOWN,
    errno.ENETUNREACH,
    errno.ENFILE,
    errno.ENOMEM,
    errno.ENOSPC,
    errno.ESTALE,
    errno.ETIMEDOUT,
)
# A refused key, a rate limit or an outage. A request's content can cause a 400 or a 500.
EXTERNAL_STATUSES = (401, 402, 403, 407, 408, 429, 502, 503, 504, 529)
# By package and class name, since the libraries that a game uses need not be installed.
EXTERNAL_ERROR_CLASSES = {
    ("aiohttp", "ClientConnectionError"),
    ("aiohttp", "ClientPayloadError"),
    ("anthropic", "APIConnectionError"),
    ("httpx", "TransportError"),
    ("openai", "APIConnectionError"),
    ("requests", "ConnectionError"),
    ("requests", "Timeout"),
    ("torch", "OutOfMemoryError"),
}
# These raise the built-in `TimeoutError`, as does a game's own `asyncio.timeout`.
HTTP_CLIENT_PACKAGES = {"aiohttp", "http", "urllib"}
# Parsing a reply raises these, also in an `except` block that has recovered from an outage.
PARSE_ERROR_TYPES = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class UnscoredError(Exception):
    """Raise it for a failure that no reply can have caused. The episode is not trained on."""


def is_unscored_error(error: BaseException) -> bool:
    """Return whether `error`, or an error that led to it, is known not to come from a reply."""
    visited_ids: set[int] = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in visited_ids:
        if _is_external_error(cause):
            return True
        visited_ids.add(id(cause))
        ignores_context = cause.__suppress_context__ or isinstance(cause, PARSE_ERROR_TYPES)
        cause = cause.__cause__ if ignores_context else cause.__context__
    return False


def is_raised_through(error: BaseException, packages: Collection[str]) -> bool:
    """Return whether the traceback of `error` has a frame of a module in any of `packages`."""
    modules = (f.f_globals.get("__name__", "") for f, _ in traceback.walk_tb(error.__traceback__))
    return any(f"{module}.".startswith(f"{name}.") for module in modules for name in packages)


def _is_external_error(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_unscored_error, error.exceptions))
    if isinstance(error, BrokenPipeError):  # From a subprocess that runs a reply and exits early.
        return False
    class_names = {(c.__module__.partition(".")[0], c.__name__) for c in type(error).__mro__}
    return (
        isinstance(error, UnscoredError | ConnectionError | socket.gaierror)
        or (isinstance(error, OSError) and error.errno in MACHINE_ERRNOS)
        or not class_names.isdisjoint(EXTERNAL_ERROR_CLASSES)
        or _get_http_status(error) in EXTERNAL_STATUSES
        or (isinstance(error, TimeoutError) and is_raised_through(error, HTTP_CLIENT_PACKAGES))
    )


def _get_http_status(error: BaseException) -> object:
    """aiohttp and urllib have `status`. httpx, requests and openai have a `response`."""
    response = getattr(error, "response", None)
    return getattr(error, "status", None) or getattr(response, "status_code", None)
