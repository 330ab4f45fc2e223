"""Background tasks whose failure, like a request to stop, is raised in the code that waits."""

import asyncio
import contextlib
import logging
import signal
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

POLL_SECONDS = 0.1
SLOW_WAIT_SECONDS = 120
# A user's curriculum and `league.draw` are called through this module, on the event loop.
RULE_CALLER_MODULE = "tiltyard.orchestrator.spec_builder"
RULE_BLOCK_SECONDS = 30

logger = logging.getLogger(__name__)


class SignalInterrupt(KeyboardInterrupt):
    """The command has stopped in response to a signal."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


class StopRequestedError(Exception):
    """Stands for a signal inside the event loop, which a KeyboardInterrupt would terminate."""


class Supervisor:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Future[Any]] = set()
        self._first_error: asyncio.Future[BaseException] = asyncio.Future()

    def spawn_task[T](self, awaitable: Awaitable[T]) -> asyncio.Future[T]:
        task = asyncio.ensure_future(awaitable)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def create_child(self) -> "Supervisor":
        """Return a supervisor that receives this one's errors, but does not pass its own up."""
        child = Supervisor()
        self._first_error.add_done_callback(lambda future: child.interrupt(future.result()))
        return child

    def interrupt(self, error: BaseException) -> None:
        """Make `wait_for` raise `error`, unless an earlier error exists."""
        if not self._first_error.done():
            self._first_error.set_result(error)

    @property
    def is_interrupted(self) -> bool:
        return self._first_error.done()

    def raise_if_interrupted(self) -> None:
        if self.is_interrupted:
            raise self._first_error.result()

    async def wait_for[T](
        self, awaitable: Awaitable[T], describe_wait: Callable[[], str] | None = None
    ) -> T:
        """Return the result of `awaitable`, or raise the first error of any task.

        It logs `describe_wait()` every `SLOW_WAIT_SECONDS`.
        """
        task = self.spawn_task(awaitable)
        futures: list[asyncio.Future[Any]] = [task, self._first_error]
        while True:
            done, _ = await asyncio.wait(
                futures, timeout=SLOW_WAIT_SECONDS, return_when="FIRST_COMPLETED"
            )
            self.raise_if_interrupted()
            if done:
                return task.result()
            if describe_wait:
                logger.warning(describe_wait())

    async def cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _on_task_done(self, task: asyncio.Future[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.interrupt(error)


@contextlib.contextmanager
def block_sighup() -> Iterator[None]:
    """Block SIGHUP in this thread, and for good in the threads and processes that it starts.

    A hangup goes to the whole process group, whose other members a checkpoint still needs.
    """
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def run_supervised[T](main: Callable[[Supervisor], Coroutine[Any, Any, T]]) -> T:
    """Return the result of `main`. A first signal asks it to stop, and a second cancels it.

    `main` runs on a thread of its own, because a notebook's thread already runs an event loop.
    """
    signal_numbers: list[int] = []
    blocked_poll_count, is_abandoned = 0, False

    async def run_main() -> T:
        nonlocal blocked_poll_count
        supervisor = Supervisor()
        task = asyncio.create_task(main(supervisor))
        while not task.done():
            await asyncio.wait([task], timeout=0.05)
            blocked_poll_count = 0
            if signal_numbers:
                supervisor.interrupt(StopRequestedError())
            # One hangup can arrive twice, from the shell and the kernel, and with a SIGTERM.
            if is_abandoned or sum(number != signal.SIGHUP for number in signal_numbers) > 1:
                task.cancel()
        return task.result()

    stop_signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # `nohup` ignores it.
        stop_signals.append(signal.SIGHUP)
    previous_handlers = {
        stop_signal: signal.signal(stop_signal, lambda received, _: signal_numbers.append(received))
        for stop_signal in stop_signals
        if threading.current_thread() is threading.main_thread()
    }
    executor, rule_stack = ThreadPoolExecutor(1, "orchestrator"), ""
    try:
        thread_id = executor.submit(threading.get_ident).result()
        future = executor.submit(block_sighup()(asyncio.run), run_main())
        # Handlers run only on this thread, and a signal to another thread does not wake it.
        while not wait([future], timeout=POLL_SECONDS).done:
            blocked_poll_count += 1
            is_blocked = blocked_poll_count * POLL_SECONDS >= RULE_BLOCK_SECONDS
            was_reported = bool(rule_stack)
            rule_stack = _format_rule_stack(thread_id) if is_blocked else ""
            if rule_stack and not was_reported:
                logger.warning(
                    f"A curriculum or league.draw has not returned for {RULE_BLOCK_SECONDS:g} s.\n"
                    f"{rule_stack}"
                )
            if rule_stack and signal_numbers:
                is_abandoned = True  # If the rule returns, `main` must not write a checkpoint.
                raise StopRequestedError
        return future.result()
    except (StopRequestedError, asyncio.CancelledError):
        raise SignalInterrupt(signal_numbers[0]) from None
    finally:
        for stop_signal, handler in previous_handlers.items():
            signal.signal(stop_signal, handler)
        executor.shutdown(wait=not is_abandoned)


def _format_rule_stack(thread_id: int) -> str:
    """Return the thread's stack if it is below `RULE_CALLER_MODULE`, or an empty string."""
    frame = sys._current_frames()[thread_id]
    modules = (caller.f_globals.get("__name__") for caller, _ in traceback.walk_stack(frame))
    return "".join(traceback.format_stack(frame, limit=8)) if RULE_CALLER_MODULE in modules else ""
