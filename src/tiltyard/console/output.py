"""Terminal output. Markup and control codes in text from models and users are not interpreted."""

import errno
import os
import re
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

import typer
from rich.console import Console
from rich.text import Text

from tiltyard.configs.errors import InputError, RunError

UNPRINTABLE_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
# From a pipe or a socket whose reader has gone, and from a terminal after a hangup.
CLOSED_OUTPUT_ERRNOS = (errno.EPIPE, errno.ECONNRESET, errno.EIO)


def sanitize_text(text: object, style: str = "") -> Text:
    """Return `text` as literal rich text, with control codes and surrogates escaped."""
    return Text(UNPRINTABLE_PATTERN.sub(lambda match: ascii(match[0])[1:-1], str(text)), style)


def print_message(console: Console, text: object, style: str = "") -> None:
    console.print(sanitize_text(text, style), soft_wrap=True)


class _DiscardingStream:
    """Wraps `stream`, and redirects its file descriptor to the null device once it is closed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._discard_if_closed():
            self._stream.write(text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        with self._discard_if_closed():
            self._stream.flush()

    @contextmanager
    def _discard_if_closed(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in CLOSED_OUTPUT_ERRNOS:
                raise
            with open(os.devnull, "wb") as null_file:  # noqa: PTH123
                os.dup2(null_file.fileno(), self._stream.fileno())


@contextmanager
def ignore_closed_output() -> Iterator[None]:
    """Discard what is written to a closed stdout or stderr, by Tiltyard or by a game."""
    with ExitStack() as exit_stack:
        for stream, redirect in ((sys.stdout, redirect_stdout), (sys.stderr, redirect_stderr)):
            if stream is not None:  # None if the process was started without that descriptor.
                wrapper: Any = _DiscardingStream(stream)
                exit_stack.enter_context(redirect(wrapper))
                exit_stack.callback(wrapper.flush)
        yield


@contextmanager
def exit_on_error(interrupt_message: str = "Stopped.") -> Iterator[None]:
    """Print an error, and exit with 2 (`InputError`), 128 + a signal's number, or else 1."""
    stderr_console = Console(stderr=True)
    with ignore_closed_output():
        try:
            yield
        except (InputError, RunError, OSError) as error:
            print_message(stderr_console, f"error: {error}", "red")
            raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
        except KeyboardInterrupt as interrupt:
            print_message(stderr_console, interrupt_message)
            raise typer.Exit(128 + getattr(interrupt, "signal_number", signal.SIGINT)) from None
