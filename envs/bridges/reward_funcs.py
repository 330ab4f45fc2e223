"""Calls reward functions as TRL's `GRPOTrainer` does, without blocking the games' event loop."""

import asyncio
import contextlib
import inspect
import json
import math
import statistics
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tiltyard.configs.errors import InputError
from tiltyard.envs.episode_context import pause_episode_timeout, trainer_state
from tiltyard.envs.loading.annotations import get_signature

RewardFuncs = Mapping[str, Callable[..., Any]]

RESERVED_KEYWORDS = (
    "prompts",
    "completions",
    "completion_ids",
    "trainer_state",
    "log_extra",
    "log_metric",
)
# A call that outlives its episode still occupies a thread, and must not block later calls.
EXTRA_THREAD_COUNT = 64


def check_signatures(functions: RewardFuncs, columns: list[str]) -> None:
    """Raise `InputError` unless each function accepts `RESERVED_KEYWORDS` and `columns`."""
    for name, function in functions.items():
        try:
            get_signature(function).bind(**dict.fromkeys([*RESERVED_KEYWORDS, *columns]))
        except TypeError as error:
            raise InputError(
                f"The reward function {name} cannot be called: {error}. It receives "
                f"{', '.join([*RESERVED_KEYWORDS, *columns])!s:.600}. Declare only those "
                "parameters, and add **kwargs. If it is a factory, call it in your own file and "
                "name the result."
            ) from None


class RewardRunner:
    """Runs synchronous functions on threads, and coroutines on a separate event loop."""

    def __init__(self, functions: RewardFuncs, thread_count: int) -> None:
        self._functions = functions
        self._semaphore = asyncio.Semaphore(thread_count)
        self._executor = ThreadPoolExecutor(thread_count + EXTRA_THREAD_COUNT, "reward")
        self._loop = asyncio.new_event_loop()

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator["RewardRunner"]:
        """Start the event loop's thread, and shut down all threads when the block exits."""
        threading.Thread(target=self._run_loop, name="rewards", daemon=True).start()
        try:
            yield self
        finally:
            self._executor.shutdown(wait=False, cancel_futures=True)
            self._loop.call_soon_threadsafe(self._loop.stop)

    async def compute_rewards(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Return each function's `reward` (or None), `metrics` and `extra` for a `batch` of one."""
        state = trainer_state.get()
        calls = {name: _RewardCall(name, function) for name, function in self._functions.items()}

        def start_calls() -> None:
            for call in calls.values():
                call.start({**batch, "trainer_state": state})

        async def wait_for_calls() -> None:
            await asyncio.gather(*(call.wait() for call in calls.values()))

        with pause_episode_timeout():
            await self._semaphore.acquire()
        try:
            await asyncio.wrap_future(self._executor.submit(start_calls))
        finally:
            self._semaphore.release()
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(wait_for_calls(), self._loop))
        return {name: call.build_result() for name, call in calls.items()}

    def _run_loop(self) -> None:
        with contextlib.closing(self._loop):
            self._loop.run_forever()


class _RewardCall:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name = name
        self._function = function
        self._return_value: Any = None
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._extra: dict[str, Any] = {}

    def start(self, arguments: Mapping[str, Any]) -> None:
        try:
            self._return_value = self._function(
                **arguments, log_extra=self._log_extra, log_metric=self._log_metric
            )
        except (Exception, SystemExit) as error:  # asyncio cannot propagate every exception type.
            raise self._wrap_error(error) from error

    async def wait(self) -> None:
        try:
            if inspect.isawaitable(self._return_value):
                self._return_value = await self._return_value
        except (Exception, SystemExit) as error:
            raise self._wrap_error(error) from error

    def build_result(self) -> dict[str, Any]:
        metrics = {name: statistics.fmean(values) for name, values in self._metrics.items()}
        return {"reward": self._extract_reward(), "metrics": metrics, "extra": self._extra}

    def _extract_reward(self) -> float | None:
        """Return the only item of the function's return value, or None if that is None or NaN."""
        with contextlib.suppress(TypeError, ValueError):
            [value] = self._return_value
            if value is None or math.isnan(value):
                return None
            if math.isfinite(value) and not isinstance(self._return_value, Mapping):
                return float(value)
        raise ValueError(
            f"The reward function {self._name} returned {self._return_value!r:.200} for one "
            "completion. Return a list with a finite number, or None, for each completion."
        )

    def _wrap_error(self, error: BaseException) -> RuntimeError:
        return RuntimeError(f"The reward function {self._name} raised {error!r:.400}")

    def _log_metric(self, name: str, value: float) -> None:
        if math.isfinite(value):
            self._metrics[name].append(float(value))

    def _log_extra(self, column: str, values: list[Any]) -> None:
        for value in values:
            self._extra[column] = json.loads(json.dumps(value, default=str), parse_constant=str)
