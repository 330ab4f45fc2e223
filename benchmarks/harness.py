"""Runs each implementation under comparison in its own process, and reports their ratios."""

import argparse
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self
from unittest.mock import patch

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, ALPHA = 16, 32
MEMORY_POLL_SECONDS = 0.25
# Tiltyard's actors reuse freed memory. With these variables a baseline does too, for any size.
BASELINE_MALLOC = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "-1"}

_runner: Any = None


@dataclass(frozen=True)
class Timing:
    seconds: float
    unit_count: int = 1
    """The number of tokens or nodes, if the implementations may differ in it."""
    peak_bytes: int = 0


class RunnerProcess:
    """Holds `factory(*args)` in another process. It is created once, so loading is never timed."""

    def __init__(self, factory: Callable[..., Any], *args: Any, is_baseline: bool = False) -> None:
        self._executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with patch.dict(os.environ, BASELINE_MALLOC if is_baseline else {}):
            pid = self._executor.submit(_create_runner, factory, args).result()
        self._process = psutil.Process(pid)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.submit(_close_runner).result()
        self._executor.shutdown()

    def call_method(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self._executor.submit(_call_runner, name, args, **kwargs).result()

    def measure_method(self, name: str, *args: Any) -> Timing:
        """Call a method that returns a `Timing`, and add the peak memory of the process tree."""
        future, peak_bytes = self._executor.submit(_call_runner, name, args), self._measure_bytes()
        while not wait([future], MEMORY_POLL_SECONDS).done:
            peak_bytes = max(peak_bytes, self._measure_bytes())
        return replace(future.result(), peak_bytes=peak_bytes)

    def _measure_bytes(self) -> int:
        """Return resident memory. Mapped files, mostly the same in each process, count once."""
        sizes = []
        for process in (self._process, *self._process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                sizes.append(process.memory_info())
        return sum(size.rss - size.shared for size in sizes) + max(size.shared for size in sizes)


def run_rounds(round_count: int, *functions: Callable[[], Timing]) -> list[list[Timing]]:
    """Return each function's timings. Every other round is reversed, so that drift favors none."""
    timings: list[list[Timing]] = [[] for _ in functions]
    for index in range(round_count):
        for function, results in list(zip(functions, timings, strict=True))[:: (-1) ** index]:
            results.append(function())
    return timings


def print_ratios(title: str, numerators: Sequence[Timing], denominators: Sequence[Timing]) -> None:
    """Print the ratios, within each round, of the time per unit and of the peak memory."""
    pairs = list(zip(numerators, denominators, strict=True))
    time = format_ratios([a.seconds / a.unit_count / (b.seconds / b.unit_count) for a, b in pairs])
    memory = format_ratios([a.peak_bytes / b.peak_bytes for a, b in pairs])
    totals = f"{_format_timings(numerators)} / {_format_timings(denominators)}"
    print(f"{title}: time {time}, memory {memory}. {totals}", flush=True)


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", choices=("auto", "float32", "bfloat16"), default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    return parser


def wait_for_enter(is_enabled: bool) -> None:
    """Let `scripts/gpu-check` warm benchmarks up concurrently, and then time one at a time."""
    if is_enabled:
        print("Warmed up. Press Enter to start timing.", flush=True)
        sys.stdin.readline()


def format_ratios(ratios: Sequence[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def _format_timings(timings: Sequence[Timing]) -> str:
    seconds = statistics.median(timing.seconds for timing in timings)
    unit_count = statistics.median(timing.unit_count for timing in timings)
    gigabytes = max(timing.peak_bytes for timing in timings) / 1e9
    return f"{seconds:.2f} s for {unit_count:,.0f} in {gigabytes:.1f} GB"


def _create_runner(factory: Callable[..., Any], args: tuple[Any, ...]) -> int:
    """Return the id of this process."""
    global _runner
    _runner = factory(*args)
    return psutil.Process().pid


def _call_runner(name: str, args: tuple[Any, ...], **kwargs: Any) -> Any:
    """Return the result of the runner's method `name`."""
    return getattr(_runner, name)(*args, **kwargs)


def _close_runner() -> None:
    getattr(_runner, "close", lambda: None)()
