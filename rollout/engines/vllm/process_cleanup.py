"""Removes what vLLM leaves in the process that starts it: children and environment variables.

vLLM's core does not monitor its parent, and would hold its GPUs forever if the parent were killed.
So this file also runs as a watcher process, which reads process ids from a pipe and kills those
processes when the pipe closes.
"""

import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.machinery import ModuleSpec
from multiprocessing import resource_tracker
from typing import Any

import psutil

EXIT_TIMEOUT_SECONDS = 5


@contextmanager
def preserve_environment() -> Iterator[None]:
    """Restore `os.environ` on exit. vLLM sets variables on import, and for its child processes."""
    saved_variables = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - saved_variables.keys():
            del os.environ[name]
        os.environ.update(saved_variables.items() - os.environ.items())


class ProcessReaper:
    """Kills the tracked processes and deletes `directory`, on `close` or when this process dies."""

    def __init__(self, directory: str) -> None:
        read_fd, write_fd = os.pipe()
        self._pipe = os.fdopen(write_fd, "wb", buffering=0)
        # A forked child would keep the pipe open.
        os.register_at_fork(after_in_child=self._pipe.close)
        command = [sys.executable, "-P", __file__, directory]
        self._watcher = subprocess.Popen(command, stdin=read_fd, start_new_session=True)
        self._exit_stack = ExitStack()
        os.close(read_fd)

    @contextmanager
    def track_children(self) -> Iterator[None]:
        """Track the processes that `multiprocessing` starts inside the block.

        A thread polls for them, since the block can take minutes.
        """
        known_children, block_exited = set(multiprocessing.active_children()), threading.Event()

        def report_children() -> None:
            is_last_poll = False
            while not is_last_poll:
                is_last_poll = block_exited.wait(0.2)
                for child in set(multiprocessing.active_children()) - known_children:
                    known_children.add(child)
                    self._pipe.write(f"{child.pid}\n".encode())
                    self._exit_stack.callback(child.join, EXIT_TIMEOUT_SECONDS)

        thread = threading.Thread(target=report_children, daemon=True)
        thread.start()
        try:
            with self._isolate_spawn():
                yield
        finally:
            block_exited.set()
            thread.join()

    def close(self) -> None:
        self._pipe.close()
        self._watcher.wait()
        self._exit_stack.close()

    @contextmanager
    def _isolate_spawn(self) -> Iterator[None]:
        """Prevent two side effects of the start method "spawn".

        A child would run the user's main script again, unless that module's spec is named
        "__main__". And a resource tracker would run until the interpreter exits, so `close` stops
        one that the block started. `multiprocessing` starts another on demand.
        """
        main_module = sys.modules["__main__"]
        tracker: Any = resource_tracker._resource_tracker
        main_spec, had_tracker = main_module.__spec__, tracker._fd is not None
        main_module.__spec__ = ModuleSpec("__main__", None)
        try:
            yield
        finally:
            main_module.__spec__ = main_spec
            if tracker._pid and not had_tracker:
                tracker_process = psutil.Process(tracker._pid)
                self._exit_stack.callback(
                    psutil.wait_procs, [tracker_process], EXIT_TIMEOUT_SECONDS
                )
                self._exit_stack.callback(os.close, tracker._fd)
                tracker._fd = tracker._pid = None


def _run_watcher(directory: str) -> None:
    # psutil records each start time, so it never signals a later process with the same id.
    roots, processes = [], []
    for line in sys.stdin:
        with suppress(psutil.NoSuchProcess):
            roots.append(psutil.Process(int(line)))
    for root in roots:
        with suppress(psutil.NoSuchProcess):
            processes += [root, *root.children(recursive=True)]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    _run_watcher(sys.argv[1])
