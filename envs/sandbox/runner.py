"""Calls a program's function on inputs in the sandbox, without blocking the event loop."""

import asyncio
import marshal
import os
import selectors
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from tiltyard.envs.episode_context import pause_episode_timeout
from tiltyard.envs.sandbox.cpu_semaphore import acquire_core, get_available_cores
from tiltyard.envs.sandbox.isolation import (
    INSTALL_HINT,
    SandboxError,
    build_command,
    compile_syscall_filter,
    create_memory_file,
)

MAX_OUTPUT_BYTES = 2**20
# A program cannot block, so one that takes this multiple of its CPU limit was starved of CPU.
WALL_TIMEOUT_FACTOR = 100
# The kernel accounts CPU time in ticks, so it can kill a program at a fraction of its limit.
MIN_CPU_FRACTION_AT_TIMEOUT = 0.5
OUT_OF_TIME, TOO_MUCH_OUTPUT, ENDED_EARLY = "out of time", "too much output", "ended early"


@dataclass(frozen=True)
class ExecutionResult:
    answers: list[str | None]
    """For each input, `ascii()` of the function's return value, or None."""
    error: str | None
    """The limit that stopped the program, or else the name of its first exception."""


class Sandbox:
    """An async context manager. Entering it verifies that the sandbox works."""

    def __init__(self, cpu_seconds: int = 2, memory_mb: int = 256) -> None:
        self._limits = (cpu_seconds, memory_mb)

    async def __aenter__(self) -> Self:
        await asyncio.to_thread(require_sandbox)
        self._executor = ThreadPoolExecutor(len(get_available_cores()), "sandbox")
        return self

    async def __aexit__(self, *_: object) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)

    async def run_program(
        self, code: str, function_name: str, inputs: Sequence[str]
    ) -> ExecutionResult:
        """Each of `inputs` is the source of one call's arguments. All calls share the limits."""
        future = self._executor.submit(
            _run_program, code, function_name, list(inputs), *self._limits
        )
        with pause_episode_timeout():
            return await asyncio.wrap_future(future)


def require_sandbox() -> None:
    """Raise `SandboxError`, with installation instructions, unless a test program runs."""
    result = _run_program("import math\ndef f(n): return math.isqrt(n)", "f", ["49"], 2, 256)
    if result.answers != ["7"]:
        raise SandboxError(
            f"A correct program failed in the sandbox: {result.error}. {INSTALL_HINT}"
        )


def _run_program(
    code: str, function_name: str, inputs: list[str], cpu_seconds: int, memory_mb: int
) -> ExecutionResult:
    payload = marshal.dumps((code, function_name, inputs, memory_mb * 2**20))
    bwrap, *arguments = build_command()
    # The CPU limit is set outside the sandbox, so that the filter can forbid lowering it.
    ulimit_prefix = ["/bin/sh", "-c", f'ulimit -t {cpu_seconds} && exec "$@"', "sh"]
    with (
        acquire_core(),
        _open_memory_file(payload) as stdin,
        _open_memory_file(compile_syscall_filter()) as filter_descriptor,
        subprocess.Popen(
            [*ulimit_prefix, bwrap, "--seccomp", str(filter_descriptor), *arguments],
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[filter_descriptor],
            env={},
            start_new_session=True,  # No terminal, and one process group to kill.
        ) as process,
    ):
        stdout, stderr = _drain_pipes(process, WALL_TIMEOUT_FACTOR * cpu_seconds)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    has_excess_output = len(stdout) + len(stderr) > MAX_OUTPUT_BYTES
    if not stdout.startswith(b"ready\n"):
        stderr_tail = stderr.decode(errors="replace").strip()[-500:]
        raise SandboxError(
            f"The sandbox did not start: {stderr_tail or process.returncode}. {INSTALL_HINT}"
        )
    is_killed = process.returncode == 128 + signal.SIGKILL
    is_timeout = (
        is_killed and usage.ru_utime + usage.ru_stime >= MIN_CPU_FRACTION_AT_TIMEOUT * cpu_seconds
    )
    if (is_killed or process.returncode < 0) and not (is_timeout or has_excess_output):
        raise SandboxError("A program was killed from outside. Check the node's free memory.")
    exceeded_limit = TOO_MUCH_OUTPUT if has_excess_output else OUT_OF_TIME if is_timeout else None
    return _parse_output(stdout, len(inputs), exceeded_limit)


@contextmanager
def _open_memory_file(content: bytes) -> Iterator[int]:
    """Yield the descriptor of an in-memory file that contains `content`, at offset 0."""
    with create_memory_file("sandbox") as file:
        file.write(content)
        file.seek(0)
        yield file.fileno()


def _drain_pipes(process: subprocess.Popen[bytes], timeout_seconds: float) -> tuple[bytes, bytes]:
    """Return the stdout and stderr of `process`. Kill it if they exceed `MAX_OUTPUT_BYTES`."""
    assert process.stdout and process.stderr
    stdout, stderr, deadline = bytearray(), bytearray(), time.monotonic() + timeout_seconds
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ, stdout)
        selector.register(process.stderr, selectors.EVENT_READ, stderr)
        while selector.get_map():
            if not (events := selector.select(deadline - time.monotonic())):
                os.killpg(process.pid, signal.SIGKILL)
                raise SandboxError(
                    f"The node gave a program too little CPU to end in {timeout_seconds} s."
                )
            for key, _ in events:
                if not (chunk := os.read(key.fd, 2**16)):
                    selector.unregister(key.fd)
                key.data.extend(chunk)
            if len(stdout) + len(stderr) > MAX_OUTPUT_BYTES:
                os.killpg(process.pid, signal.SIGKILL)
    return bytes(stdout), bytes(stderr)


def _parse_output(stdout: bytes, input_count: int, exceeded_limit: str | None) -> ExecutionResult:
    # Where excess output is cut off depends on timing, so all of its answers are discarded.
    complete_lines = (
        [] if exceeded_limit == TOO_MUCH_OUTPUT else stdout.split(b"\n", input_count + 1)[1:-1]
    )
    lines = [line.decode(errors="replace") for line in complete_lines]
    answers = [line[1:] if line.startswith("=") else None for line in lines]
    exception_name = next((line[1:80] for line in lines if line.startswith("!")), None)
    answers += [None] * (input_count - len(answers))
    return ExecutionResult(
        answers, exceeded_limit or exception_name or (ENDED_EARLY if None in answers else None)
    )
