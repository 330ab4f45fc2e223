"""Limits sandboxed programs to one per core, across all of a user's processes on this node."""

import fcntl
import itertools
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tiltyard.envs.sandbox.isolation import SandboxError

POLL_INTERVAL_SECONDS = 0.005
CPU_QUOTA_PATH = Path("/sys/fs/cgroup/cpu.max")


def get_available_cores() -> list[int]:
    """Return the core ids in this process's affinity mask, limited to a container's CPU quota."""
    cores = sorted(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # Without a quota, the file is missing or contains "max".
        quota, period = map(int, CPU_QUOTA_PATH.read_text().split())
        return cores[: max(1, quota // period)]
    return cores


@contextmanager
def acquire_core() -> Iterator[None]:
    """Wait for a core's file lock, and hold it. The kernel releases it if this process dies."""
    for core in itertools.cycle(cores := get_available_cores()):
        path = Path(tempfile.gettempdir(), f"tiltyard-sandbox-{os.getuid()}-{core}.lock")
        with ExitStack() as exit_stack:
            try:
                descriptor = os.open(path, os.O_CREAT | os.O_NOFOLLOW, 0o600)
                exit_stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(POLL_INTERVAL_SECONDS if core == cores[-1] else 0)
                continue
            except OSError as error:
                raise SandboxError(
                    f"The sandbox cannot lock {path}: {error.strerror}. Remove it, or set TMPDIR "
                    "to a writable local directory."
                ) from None
            yield
            return
