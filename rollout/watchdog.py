"""An event loop on a thread of its own, which can report the task that blocks it."""

import asyncio
import contextlib
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Coroutine
from contextvars import Context, ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")

# The base of pdb and ipdb, and that of VS Code's, Jupyter's and PyCharm's debuggers.
DEBUGGER_MODULES = ("bdb", "pydevd")

# Names the current task and those that it creates, in case one of them blocks the loop.
task_label: ContextVar[str | None] = ContextVar("task_label", default=None)
# Returns the number of replies that the current context's episode has sampled.
reply_counter: ContextVar[Callable[[], int]] = ContextVar("reply_counter")


@dataclass(frozen=True)
class Stall:
    label: str | None
    """The `task_label` of the task that blocks the loop."""
    stack: str
    reply_count: int = 0

    def describe(self, block_seconds: float) -> str:
        position = f", after reply {self.reply_count}" if self.reply_count else ""
        return (
            f"{self.label or 'Something'} blocked the event loop for {block_seconds:g} s"
            f"{position}. Move slow calls to asyncio.to_thread, or raise rollout.block_seconds.\n"
            f"{self.stack}"
        )


def parse_reply_count(message: str) -> int:
    """Return the `reply_count` of the `Stall` whose description is in `message`."""
    regex_match = re.search(r" s, after reply (\d+)\. Move ", message)
    return int(regex_match[1]) if regex_match else 0


class WatchedLoop(asyncio.SelectorEventLoop):
    """Its clock stops while a debugger holds its thread, so `breakpoint()` causes no timeout."""

    def __init__(self) -> None:
        super().__init__()
        self._tick_count = 0
        self._last_state: tuple[int, object] = (-1, None)
        self._paused_seconds = 0.0
        self._progress_time = self._poll_time = self.time()
        self.call_soon(self._tick)
        self.thread = threading.Thread(target=self._run_thread, name="games", daemon=True)
        self.thread.start()

    def time(self) -> float:
        return time.monotonic() - self._paused_seconds

    async def run_coroutine(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run `coroutine` on this loop and return its result, for a caller on another loop."""
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, self))

    def find_stall(self, timeout_seconds: float) -> Stall | None:
        """Return the task that has held the loop through `timeout_seconds` of calls to this."""
        task, frame = asyncio.current_task(self), sys._current_frames()[self.thread.ident or 0]
        modules = (caller.f_globals.get("__name__") for caller, _ in traceback.walk_stack(frame))
        if (self._tick_count, task) != self._last_state:
            self._last_state, self._progress_time = (self._tick_count, task), self.time()
        elif any(module in DEBUGGER_MODULES for module in modules):
            self._paused_seconds += self.time() - self._poll_time
        self._poll_time = self.time()
        if self._poll_time - self._progress_time < timeout_seconds:
            return None
        stack = "".join(traceback.format_stack(frame, limit=8))
        context = task.get_context() if task else Context()
        count_replies = context.get(reply_counter)
        return Stall(context.get(task_label), stack, count_replies() if count_replies else 0)

    def stop_after(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Future[None]:
        """Run `coroutine`, then cancel all other tasks and end `thread`.

        That happens even if the returned future, which is for the caller's loop, is abandoned.
        """
        future = asyncio.run_coroutine_threadsafe(coroutine, self)
        future.add_done_callback(lambda _: self.call_soon_threadsafe(self.stop))
        return asyncio.wrap_future(future)

    def _run_thread(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self):
            while True:
                # asyncio lets a task's sys.exit() out of the loop, after passing it to its awaiter.
                with contextlib.suppress(SystemExit, KeyboardInterrupt):
                    return self.run_forever()

    def _tick(self) -> None:
        self._tick_count += 1
        self.call_later(0.1, self._tick)
