"""The client of an environment server that one worker's episodes share: limits and retries."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import aiohttp
from pydantic_core import from_json

from tiltyard.envs.episode_context import pause_episode_timeout
from tiltyard.envs.failures import EXTERNAL_STATUSES, UnscoredError
from tiltyard.envs.http_client import (
    AUTH_ERROR_STATUSES,
    MAX_RESPONSE_BYTES,
    read_body,
    redact_api_key,
)
from tiltyard.envs.request_types import to_json
from tiltyard.envs.resources import ResourceError

T = TypeVar("T")

RETRYABLE_STATUSES = (429, 502, 503, 504)
INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.05, 2.0
# Below servers' keep-alive timeouts, so that no step is sent on a connection that is closing.
KEEP_ALIVE_SECONDS = 1.0
PROBE_TIMEOUT_SECONDS = 5.0

logger = logging.getLogger(__name__)


class ServerError(Exception):
    """The server failed or refused a request. An action can cause that, so it is penalized."""


class UnscoredServerError(ServerError, UnscoredError):
    """A failure that no action causes, such as a restart or a refused key."""


class ServerUnavailableError(UnscoredServerError):
    """A possibly transient failure. An episode that has not started yet may retry."""


class ServerTimeoutError(ServerUnavailableError):
    """A request got no response within `timeout_seconds`."""


@dataclass
class ServerClient:
    url: str
    api_key: str = field(repr=False)
    timeout_seconds: float
    wait_seconds: float
    semaphore: asyncio.Semaphore
    """Limits the number of concurrent episodes."""

    def __post_init__(self) -> None:
        self.connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS)
        self._fatal_message: asyncio.Future[str] = asyncio.Future()
        self._has_warned = False
        self._last_start_time = -math.inf

    def create_session(self) -> aiohttp.ClientSession:
        """Return a session with a new cookie jar, as a server may identify episodes by cookie."""
        return aiohttp.ClientSession(
            connector=self.connector,
            connector_owner=False,
            cookie_jar=aiohttp.CookieJar(unsafe=True),
            headers={"Authorization": f"Bearer {self.api_key}"} if self.api_key else None,
            timeout=aiohttp.ClientTimeout(total=self.timeout_seconds),
            json_serialize=to_json,
            middlewares=(_send_without_retry,),
        )

    @asynccontextmanager
    async def acquire_slot(self) -> AsyncIterator[None]:
        """Hold `semaphore` for the block. The wait does not count toward the episode's timeout."""
        with pause_episode_timeout():
            await self.semaphore.acquire()
        try:
            yield
        finally:
            self.semaphore.release()

    async def retry_start(self, start_episode: Callable[[], Awaitable[T]]) -> T:
        """Return the result of `start_episode`, retrying while the server is unavailable.

        Never use this for a step, which must not be sent twice.
        """
        backoff_seconds, first_failure_time = INITIAL_BACKOFF_SECONDS, None
        with pause_episode_timeout():
            while not self._fatal_message.done():
                try:
                    episode = await start_episode()
                except ServerUnavailableError as error:
                    first_failure_time = first_failure_time or time.monotonic()
                    self.check_wait_timeout(first_failure_time, str(error))
                else:
                    self._has_warned, self._last_start_time = False, time.monotonic()
                    return episode
                await asyncio.sleep(backoff_seconds)
                backoff_seconds = min(2 * backoff_seconds, MAX_BACKOFF_SECONDS)
        raise ServerError(self._fatal_message.result())

    def check_wait_timeout(self, wait_start_time: float, cause: str) -> None:
        """Raise `ServerError` if `wait_seconds` have passed since `wait_start_time`.

        If no episode has started in that time, all waiting episodes fail together, because a
        queue that timed out one episode at a time would take hours.
        """
        elapsed_seconds = time.monotonic() - wait_start_time
        if self._last_start_time > wait_start_time:  # The server is up, so fail only this episode.
            if elapsed_seconds >= self.wait_seconds:
                raise ServerError(
                    f"The episode could not start for {self.wait_seconds:g} s, though others did. "
                    f"{cause}"
                )
            return
        if elapsed_seconds >= self.wait_seconds and not self._fatal_message.done():
            self._fatal_message.set_result(
                f"No episode could start for {self.wait_seconds:g} s. {cause} Fix the server, or "
                "raise game.options.wait_seconds."
            )
        if self._fatal_message.done():
            raise ServerError(self._fatal_message.result())
        if elapsed_seconds >= self.wait_seconds / 10 and not self._has_warned:
            self._has_warned = True
            logger.warning(f"{cause} Waiting for up to {self.wait_seconds:g} s.")

    async def watch_for_outage(self) -> None:
        """Raise `ResourceError` once no episode could start for `wait_seconds`. Never returns."""
        raise ResourceError(await asyncio.shield(self._fatal_message))

    async def send_request(
        self, session: aiohttp.ClientSession, method: str, path: str, **options: Any
    ) -> Any:
        """Return the JSON response, or None for an empty body.

        A redirect is an error, because following it would send a step again.
        """
        operation = f"{method} {path}"
        with self.translate_errors(operation):
            request = session.request(method, self.url + path, allow_redirects=False, **options)
            async with request as response:
                body = await read_body(response)
        if body is None:
            raise self.build_error(
                operation, f"the response is over {MAX_RESPONSE_BYTES >> 20} MiB"
            )
        if response.status in AUTH_ERROR_STATUSES:
            raise self.build_error(
                operation,
                f"status {response.status}. Check key_env and its variable",
                UnscoredServerError,
            )
        if response.status >= 300:
            excerpt = self.quote_value(body.decode(errors="replace"))
            raise self.build_error(
                operation, f"status {response.status}, {excerpt}", _get_error_type(response.status)
            )
        return self.parse_json(operation, body) if body else None

    def parse_json(self, operation: str, body: bytes) -> Any:
        try:
            return from_json(body, allow_inf_nan=False)
        except ValueError as error:
            excerpt = self.quote_value(body.decode(errors="replace"))
            raise self.build_error(
                operation, f"the response is not JSON ({error}): {excerpt}"
            ) from None

    @contextmanager
    def translate_errors(self, operation: str) -> Iterator[None]:
        """Re-raise the block's timeouts and connection errors as `ServerError`."""
        try:
            yield
        except TimeoutError:
            cause = f"no response within game.options.timeout_seconds ({self.timeout_seconds:g})"
            raise self.build_error(operation, cause, ServerTimeoutError) from None
        except aiohttp.WSServerHandshakeError as error:
            raise self.build_error(
                operation, f"status {error.status}", _get_error_type(error.status)
            ) from None
        except (aiohttp.ClientError, ConnectionError) as error:
            raise self.build_error(
                operation, self.quote_value(str(error)), ServerUnavailableError
            ) from None

    @asynccontextmanager
    async def penalize_step_timeout(self) -> AsyncIterator[None]:
        """Re-raise the block's timeout as a penalized error if the server responds to a probe."""
        try:
            yield
        except ServerTimeoutError as error:
            if not await self._is_responsive():
                raise
            raise ServerError(f"{error} The server still responds to other requests.") from None

    async def _is_responsive(self) -> bool:
        timeout = aiohttp.ClientTimeout(total=PROBE_TIMEOUT_SECONDS)
        with pause_episode_timeout(), suppress(TimeoutError, aiohttp.ClientError, ConnectionError):
            async with (
                self.create_session() as session,
                session.head(self.url, timeout=timeout) as response,
            ):
                return response.status not in RETRYABLE_STATUSES
        return False

    def build_error(
        self, operation: str, cause: str, error_type: type[ServerError] = ServerError
    ) -> ServerError:
        return error_type(f"{operation} at {self.url} failed: {cause}.")

    def quote_value(self, value: object) -> str:
        """Return a truncated `repr(value)` with `api_key` redacted, as errors are recorded."""
        return redact_api_key(repr(value), self.api_key)[:500]


@contextmanager
def report_startup_errors() -> Iterator[None]:
    """Re-raise `ServerError` as `ResourceError`, with no retry: the URL is most likely wrong."""
    try:
        yield
    except ServerError as error:
        raise ResourceError(f"{error} Start the server, or correct game.options.url.") from None


def _get_error_type(status: int) -> type[ServerError]:
    if status in RETRYABLE_STATUSES:
        return ServerUnavailableError
    return UnscoredServerError if status < 400 or status in EXTERNAL_STATUSES else ServerError


async def _send_without_retry(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """On these errors aiohttp would retry a GET, and some servers take their steps by GET."""
    try:
        return await send(request)
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise aiohttp.ClientConnectionError(str(error)) from None


@asynccontextmanager
async def run_in_background(coroutine: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Run `coroutine` during the block. If `coroutine` raises, the block ends with that error."""
    try:
        async with asyncio.TaskGroup() as task_group:
            task = task_group.create_task(coroutine)
            yield
            task.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
