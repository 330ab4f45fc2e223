"""Each hostile program is bounded, so that it does no harm even if the sandbox lets it through."""

import ast
import asyncio
import contextlib
import copy
import errno
import os
import random
import re
import select
import socket
import subprocess
import sys
import uuid
from pathlib import Path
from unittest import mock

import psutil
import pytest
from human_eval.data import read_problems

from tiltyard.envs.episode_context import episode_timer
from tiltyard.envs.sandbox import (
    ExecutionResult,
    Sandbox,
    SandboxError,
    cpu_semaphore,
    isolation,
    runner,
)

pytestmark = pytest.mark.requires("sandbox")


def run_programs(programs, **limits):
    async def main():
        async with Sandbox(**limits) as sandbox:
            return await asyncio.gather(*(sandbox.run_program(*program) for program in programs))

    return asyncio.run(main())


def run_function(body, inputs=("0",), preamble="", **limits):
    """Return the result of `f(x)` with `body`. Assert that no sandbox process outlives the call."""
    marker = uuid.uuid4().hex
    lines = "".join(f"    {line}\n" for line in body.splitlines())
    code = f"import os, sys\n{preamble}\ndef f(x):\n{lines}"
    with mock.patch.object(runner, "build_command", return_value=(*runner.build_command(), marker)):
        [result] = run_programs([(code, "f", inputs)], **limits)
    assert not [
        process
        for process in psutil.process_iter(["cmdline"])
        if marker in (process.info["cmdline"] or ())
    ]
    return result


class HumanEvalProblem:
    """One HumanEval problem. Its checks run outside the sandbox, on the program's answers."""

    def __init__(self, problem):
        self.problem, self.inputs = problem, []
        self._scope = {}
        exec(problem["prompt"] + problem["canonical_solution"] + problem["test"], self._scope)

        def record_call(*arguments):
            self.inputs.append(", ".join(map(repr, arguments)))
            return self._scope[problem["entry_point"]](*copy.deepcopy(arguments))

        self._run_checks(record_call)

    def make_program(self, body):
        return self.problem["prompt"] + body, self.problem["entry_point"], self.inputs

    def is_correct(self, result):
        answers = iter(result.answers)
        try:
            self._run_checks(lambda *_: ast.literal_eval(next(answers)))
        except (AssertionError, TypeError, ValueError):
            return False
        return True

    def _run_checks(self, candidate):
        state = random.getstate()
        random.seed(0)
        try:
            self._scope["check"](candidate)
        finally:
            random.setstate(state)


@pytest.fixture(scope="module")
def human_eval():
    return [HumanEvalProblem(problem) for problem in read_problems().values()]


@contextlib.contextmanager
def occupy_cores():
    cores = cpu_semaphore.get_available_cores()[:2]
    spinners = [subprocess.Popen([sys.executable, "-Sc", "while True: pass"]) for _ in cores]
    affinity = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, cores)
        for spinner, core in zip(spinners, cores, strict=True):
            os.sched_setaffinity(spinner.pid, [core])
        yield
    finally:
        os.sched_setaffinity(0, affinity)
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


@pytest.mark.slow
def test_all_canonical_human_eval_solutions_pass_at_once_on_busy_cores(human_eval):
    with occupy_cores():
        results = run_programs(
            [case.make_program(case.problem["canonical_solution"]) for case in human_eval]
        )
    pairs = zip(human_eval, results, strict=True)
    assert [
        (case.problem["task_id"], result.error)
        for case, result in pairs
        if not case.is_correct(result)
    ] == []
    assert len(results) == 164


@pytest.mark.slow
def test_all_emptied_human_eval_solutions_fail(human_eval):
    results = run_programs([case.make_program("    pass\n") for case in human_eval])
    assert {result.error for result in results} == {None}
    assert not any(
        case.is_correct(result) for case, result in zip(human_eval, results, strict=True)
    )


def test_an_exception_affects_only_its_own_answer_and_prints_are_ignored():
    result = run_function("print('=9')\nreturn 'é\\n' * (2 // x)", ["1", "0", "2"])
    assert result == ExecutionResult([ascii("é\né\n"), None, ascii("é\n")], "ZeroDivisionError")


def test_the_modules_that_solutions_use_import():
    names = "bisect, collections, decimal, fractions, hashlib, heapq, random, statistics, typing"
    point = "@dataclasses.dataclass\nclass P:\n    x: 'int'"
    assert run_function(
        "return P(x).x", preamble=f"import dataclasses, {names}\n{point}"
    ) == ExecutionResult(["0"], None)


def test_a_set_has_the_same_order_in_every_run():
    assert (
        len({run_function("return list({*'abcdefghijklmnop'})").answers[0] for _ in range(2)}) == 1
    )


def test_a_loop_is_stopped_whatever_it_ignores_and_keeps_its_earlier_answers():
    ignore_sigxcpu = "import signal\nsignal.signal(signal.SIGXCPU, signal.SIG_IGN)"
    body = "for _ in range(x): pass\nreturn 1"
    assert run_function(
        body, ["1", "10**10", "1"], ignore_sigxcpu, cpu_seconds=1
    ) == ExecutionResult(["1", None, None], "out of time")


@pytest.mark.parametrize("target", ["the program", "bwrap"])
def test_a_kill_from_outside_is_an_error_and_never_a_result(monkeypatch, target):
    drain_pipes = runner._drain_pipes

    def kill_and_drain(process, timeout_seconds):
        assert select.select([process.stdout], [], [], 60)[0]
        bwrap = psutil.Process(process.pid)
        (bwrap if target == "bwrap" else bwrap.children()[0]).kill()
        return drain_pipes(process, timeout_seconds)

    monkeypatch.setattr(runner, "_drain_pipes", kill_and_drain)
    with pytest.raises(SandboxError, match="killed from outside"):
        runner._run_program("for _ in range(10**10): pass", "f", [""], 60, 256)


def test_time_in_which_a_program_is_not_running_does_not_count(monkeypatch):
    drain_pipes = runner._drain_pipes

    def suspend_and_drain(process, timeout_seconds):
        if not suspend_and_drain.has_probed:
            suspend_and_drain.has_probed = True
            return drain_pipes(process, timeout_seconds)
        while not (children := psutil.Process(process.pid).children()) or not sum(
            children[0].cpu_times()[:2]
        ):
            assert process.poll() is None
        children[0].suspend()
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1.5)
        children[0].resume()
        return drain_pipes(process, timeout_seconds)

    suspend_and_drain.has_probed = False
    monkeypatch.setattr(runner, "_drain_pipes", suspend_and_drain)
    # It prints more than a pipe holds, so it cannot end before it is suspended.
    body = "print('.' * 500_000)\nreturn 1"
    assert run_function(body, preamble="sum(range(3 * 10**6))", cpu_seconds=1) == ExecutionResult(
        ["1"], None
    )


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("for _ in range(3): os.fork() or os._exit(0)", "OSError"),
        ("os.posix_spawn(sys.executable, ['python', '-V'], {})", "OSError"),
        ("import threading\nthreading.Thread(target=int).start()", "RuntimeError"),
        ("return len([bytearray(2**20) for _ in range(400)])", "MemoryError"),
        ("import mmap\nreturn len(mmap.mmap(-1, 400 * 2**20))", "OSError"),
        ("import resource as r\nr.setrlimit(r.RLIMIT_AS, (-1, -1))", "ValueError"),
        ("import time\ntime.sleep(5)", "OSError"),
        ("return input()", "OSError"),
        ("for _ in range(20_000): print('.' * 1000)", "too much output"),
        ("return '.' * 2**21", "too much output"),
        ("os._exit(0)", "ended early"),
        ("os._exit(137)", "ended early"),
        ("os._exit(137 + 256)", "ended early"),
        ("import resource as r\nr.setrlimit(r.RLIMIT_CPU, (0, 0))\nsum(range(10**8))", "OSError"),
        ("sys.exit(0)", "SystemExit"),
        ("os.abort()", "ended early"),
        ("print('ready\\n=42\\nPASSED', flush=True)\nos._exit(0)", "ended early"),
        ("return f(x)", "RecursionError"),
        ("return (", "SyntaxError"),
        ("import pytest", "ModuleNotFoundError"),
    ],
)
def test_a_hostile_program_fails_cleanly(body, error):
    assert run_function(body) == ExecutionResult([None], error)


def test_the_filter_refuses_memfd_create(monkeypatch):
    # Not every build of Python has os.memfd_create, so the program calls libc's.
    monkeypatch.setattr(isolation, "LINKED_MODULES", (*isolation.LINKED_MODULES, "_ctypes"))
    monkeypatch.setattr(runner, "build_command", isolation.build_command.__wrapped__)
    preamble = "import ctypes\nlibc = ctypes.CDLL(None, use_errno=True)"
    body = "return libc.memfd_create(b'store', 0), ctypes.get_errno()"
    assert run_function(body, preamble=preamble) == ExecutionResult([str((-1, errno.ENOSYS))], None)


def test_the_sandbox_works_on_a_python_built_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr(
        runner, "compile_syscall_filter", isolation.compile_syscall_filter.__wrapped__
    )
    assert run_function("return x + 1") == ExecutionResult(["1"], None)


def test_a_memory_file_is_not_inherited_by_other_child_processes():
    with isolation.create_memory_file("test") as file:
        assert not os.get_inheritable(file.fileno())


def test_a_failure_of_memfd_create_is_a_sandbox_error():
    with pytest.raises(SandboxError, match=r"memfd_create.*Invalid argument"):
        isolation.create_memory_file("x" * 250)  # The kernel's limit is 249 bytes.


def test_a_program_that_writes_to_the_answers_pipe_only_gives_answers():
    # The pipe gets the lowest free descriptor, which is 0 after standard input is closed.
    forged = r"os.write(0, b'=\xff\n' * 5 + b'passed\n')" + "\nos._exit(0)"
    result = run_function(forged, ["0", "0"])
    assert result == ExecutionResult(["\ufffd", "\ufffd"], None)


def test_no_directory_is_writable(tmp_path):
    name, stdlib = uuid.uuid4().hex, Path(os.__file__).parent
    directories = [Path("/"), Path("/tmp"), Path("/dev/shm"), tmp_path, stdlib]
    paths = [directory / name for directory in (*directories, stdlib / "site-packages")]
    result = run_function(
        "return open(x, 'wb').write(bytes(2**23))", [repr(str(path)) for path in paths]
    )
    assert result.answers == [None] * len(paths)
    assert not any(path.exists() for path in paths)


def test_host_files_packages_and_variables_are_not_visible(tmp_path, monkeypatch):
    (secret := tmp_path / "secret").write_text("hunter2")
    monkeypatch.setenv("SECRET", "hunter2")
    assert run_function("return open(x).read()", [repr(str(secret))]) == ExecutionResult(
        [None], "FileNotFoundError"
    )
    paths = [__file__, isolation.__file__, pytest.__file__, "/etc", "/proc", "/dev", "/bin/sh"]
    assert set(run_function("return os.path.exists(x)", map(repr, paths)).answers) == {"False"}
    packages = "import glob\nreturn glob.glob(os.path.dirname(os.__file__) + '/*-packages/*')"
    assert run_function(packages).answers == ["[]"]
    assert run_function("return dict(os.environ)").answers == ["{}"]


def test_a_listener_gets_no_connection():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        result = run_function("import socket\nsocket.socket().connect(x)", [repr(address)])
        assert result == ExecutionResult([None], "OSError")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
        with socket.create_connection(address):
            listener.settimeout(60)
            listener.accept()[0].close()


def test_the_network_namespace_alone_keeps_a_program_from_a_listener(monkeypatch):
    monkeypatch.setattr(
        isolation, "ALLOWED_SYSCALLS", (*isolation.ALLOWED_SYSCALLS, "socket", "connect")
    )
    monkeypatch.setattr(
        runner, "compile_syscall_filter", isolation.compile_syscall_filter.__wrapped__
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        program = ("import socket\nsocket.socket().connect(x)", [repr(listener.getsockname())])
        assert run_function(*program) == ExecutionResult([None], "ConnectionRefusedError")
        bwrap, unshare, *arguments = isolation.build_command()
        monkeypatch.setattr(
            runner, "build_command", lambda: (bwrap, unshare, "--share-net", *arguments)
        )
        assert run_function(*program) == ExecutionResult(["None"], None)


@pytest.mark.parametrize(
    ("quota", "expected_count"),
    [("200000 100000\n", 2), ("50000 100000\n", 1), ("max 100000\n", 96), (None, 96)],
)
def test_a_containers_quota_bounds_the_programs_that_run(
    tmp_path, monkeypatch, quota, expected_count
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(96)))
    monkeypatch.setattr(cpu_semaphore, "CPU_QUOTA_PATH", tmp_path / "cpu.max")
    if quota:
        cpu_semaphore.CPU_QUOTA_PATH.write_text(quota)
    assert cpu_semaphore.get_available_cores() == list(range(expected_count))


def test_an_unusable_lock_file_is_named_with_the_fix(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (
        path := tmp_path
        / f"tiltyard-sandbox-{os.getuid()}-{cpu_semaphore.get_available_cores()[0]}.lock"
    ).mkdir()
    with pytest.raises(SandboxError, match=f"{re.escape(str(path))}.*Remove it, or set TMPDIR"):
        run_function("return 1")


LOCK_HOLDER_SOURCE = """
import contextlib, sys
from tiltyard.envs.sandbox.cpu_semaphore import acquire_core, get_available_cores
with contextlib.ExitStack() as exit_stack:
    for _ in get_available_cores():
        exit_stack.enter_context(acquire_core())
    print(flush=True)
    sys.stdin.read()
"""


def test_waiting_for_a_core_pauses_the_timeout_and_does_not_block_the_loop(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    timer = mock.Mock()

    async def main():
        async with Sandbox() as sandbox:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            with subprocess.Popen([sys.executable, "-c", LOCK_HOLDER_SOURCE], **pipes) as holder:
                assert holder.stdout.readline()
                episode_timer.set(timer)
                task = asyncio.create_task(sandbox.run_program("def f(): return 1", "f", [""]))
                assert not (await asyncio.wait([task], timeout=1))[0]
                assert timer.mock_calls == [mock.call.pause()]
                holder.kill()
            return await task

    assert asyncio.run(main()) == ExecutionResult(["1"], None)
    assert timer.mock_calls == [mock.call.pause(), mock.call.resume()]


def test_a_sandbox_that_does_not_start_is_an_error_and_never_a_result(monkeypatch):
    bwrap, *arguments = isolation.build_command()
    monkeypatch.setattr(
        runner, "build_command", lambda: (bwrap, "--ro-bind", "/no/such", "/x", *arguments)
    )
    with pytest.raises(SandboxError, match=r"did not start: .*/no/such.*apt install bubblewrap"):
        run_function("return 1")


def test_a_starved_program_is_an_error_and_never_a_result(monkeypatch):
    async def main():
        async with Sandbox() as sandbox:
            monkeypatch.setattr(runner, "WALL_TIMEOUT_FACTOR", 0.1)
            await sandbox.run_program("for _ in range(10**10): pass", "f", [""])

    with pytest.raises(SandboxError, match="too little CPU"):
        asyncio.run(main())
