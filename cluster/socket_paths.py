"""Keeps the Unix sockets of Ray and vLLM within the length limit of a socket's path."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tiltyard.configs.errors import InputError

MAX_SOCKET_PATH_BYTES = 107
# By the variable that names a library's directory, the length that the library appends to it.
SUFFIX_BYTES = {
    "RAY_TMPDIR": len("/ray/session_2000-01-01_00-00-00_000000_4194304/sockets/plasma_store"),
    "VLLM_RPC_BASE_PATH": len("/00000000-0000-0000-0000-000000000000"),
}
SHORT_DIRECTORIES = ("/tmp", "/var/tmp", "/dev/shm")


@contextmanager
def shorten_socket_paths() -> Iterator[None]:
    """Replace each directory that is too long by a short symlink, so its files stay on its disk."""
    with ExitStack() as exit_stack:
        for variable, suffix_bytes in SUFFIX_BYTES.items():
            previous_value = os.environ.get(variable)
            directory = previous_value or os.environ.get("TMPDIR") or tempfile.gettempdir()
            if len(os.fsencode(directory)) + suffix_bytes <= MAX_SOCKET_PATH_BYTES:
                continue
            Path(directory).mkdir(parents=True, exist_ok=True)
            link = Path(exit_stack.enter_context(_create_short_directory(directory)), "tmp")
            link.symlink_to(Path(directory).resolve())
            os.environ[variable] = str(link)
            if previous_value is None:
                exit_stack.callback(os.environ.pop, variable, None)
            else:
                exit_stack.callback(os.environ.update, {variable: previous_value})
        yield


def _create_short_directory(long_directory: str) -> tempfile.TemporaryDirectory[str]:
    for parent in SHORT_DIRECTORIES:
        if os.access(parent, os.W_OK):
            return tempfile.TemporaryDirectory(prefix="tiltyard-", dir=parent)
    raise InputError(
        f"The temporary directory {long_directory} is too long for a Unix socket's path, and none "
        f"of {', '.join(SHORT_DIRECTORIES)} is writable. Set TMPDIR to a shorter path."
    )
