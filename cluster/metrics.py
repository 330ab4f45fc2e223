"""Measures the utilization of workers and engines between two steps."""

import statistics
import time
from collections.abc import Sequence

from tiltyard.rollout.engines.base import EngineStats


class Utilization:
    """Of one worker, or of one engine in a pool."""

    def __init__(self) -> None:
        self.call_count = 0
        """Calls in progress."""
        self.engine_stats: dict[str, EngineStats] = {}
        """The latest, by model name."""
        self._idle_seconds, self._update_time = 0.0, time.monotonic()
        self._token_counts = 0, 0

    def add_calls(self, count: int) -> None:
        now = time.monotonic()
        self._idle_seconds += 0 if self.call_count else now - self._update_time
        self.call_count, self._update_time = self.call_count + count, now

    def pop_idle_seconds(self) -> float:
        """Return the time with no call in progress, since the previous call of this method."""
        self.add_calls(0)
        idle_seconds, self._idle_seconds = self._idle_seconds, 0.0
        return idle_seconds

    def pop_token_counts(self) -> tuple[int, int]:
        """Return the prompt tokens and the cached ones, since the previous call of this method."""
        stats, (old_prompt_count, old_cached_count) = self.engine_stats.values(), self._token_counts
        self._token_counts = (
            sum(s.prompt_tokens for s in stats),
            sum(s.cached_tokens for s in stats),
        )
        return self._token_counts[0] - old_prompt_count, self._token_counts[1] - old_cached_count


def collect_metrics(
    workers: Sequence[Utilization], pool_engines: Sequence[Utilization], restart_count: int
) -> dict[str, float]:
    """Return the backend's part of a step's metrics, and start the next interval."""
    row: dict[str, float] = {"workers": len(workers), "restarts": restart_count}
    if workers:
        row["seconds/workers_idle"] = statistics.fmean(w.pop_idle_seconds() for w in workers)
    token_counts = [actor.pop_token_counts() for actor in (*workers, *pool_engines)]
    if prompt_count := sum(count for count, _ in token_counts):
        row["cache_hits"] = sum(count for _, count in token_counts) / prompt_count
    if stats := [s for actor in (*workers, *pool_engines) for s in actor.engine_stats.values()]:
        row["kv_use"] = max(engine.kv_use for engine in stats)
        if gpu_bytes := max(engine.gpu_bytes for engine in stats):
            row["gpu_bytes/engine"] = gpu_bytes
    return row
