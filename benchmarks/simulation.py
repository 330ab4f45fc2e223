"""Simulates how the orchestrator scales, with engines and a learner that only sleep.

    scripts/loopback-only python benchmarks/simulation.py [scaling] [overlap] [memory]

Ray, the orchestrator, the workers, a game, the records and the checkpoints are real. An engine
completes each request after a fixed time, one request at a time. The learner unpacks its groups,
sleeps, and publishes a small adapter. The results therefore say nothing about a model's speed.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil

from tiltyard.cluster.launch import launch_backend
from tiltyard.cluster.ray import actors, backend, learner_group
from tiltyard.configs.loading import load_config
from tiltyard.configs.schema import BASE_MODEL
from tiltyard.orchestrator.training_loop import run_training
from tiltyard.records.adapter import Adapter, Weights
from tiltyard.records.episodes import Group
from tiltyard.records.results import StepResult
from tiltyard.records.run_directory import RunDirectory
from tiltyard.rollout.engines.base import Engine, EngineStats, SamplingOutput, SamplingRequest
from tiltyard.specs.run_spec import resolve_run_spec

CONFIG_PATH = Path(__file__).parents[1] / "examples/pennies/pennies.toml"
GROUP_SIZE, REQUESTS_PER_EPISODE = 4, 2
WARMUP_STEP_COUNT = 3
MB = 1e6


class SleepingEngine(Engine):
    def __init__(self, request_seconds: float) -> None:
        self._request_seconds, self._busy_until = request_seconds, 0.0

    async def sample_choice(
        self, request: SamplingRequest, choice_ids: Any, seed: int
    ) -> SamplingOutput:
        self._busy_until = max(self._busy_until, time.monotonic()) + self._request_seconds
        await asyncio.sleep(self._busy_until - time.monotonic())
        token_ids = choice_ids[seed % len(choice_ids)]
        return SamplingOutput(token_ids, (0.0,) * len(token_ids))

    async def generate(self, *_: Any, **__: Any) -> SamplingOutput:
        raise TypeError("The simulated game requests only choices.")

    async def compute_next_logits(self, *_: Any, **__: Any) -> list[float]:
        raise TypeError("The simulation has no logits.")

    async def load_adapter(self, name: str, adapter: Adapter) -> None: ...

    async def unload_adapter(self, name: str) -> None: ...

    def get_stats(self) -> EngineStats:
        return EngineStats()

    async def close(self) -> None: ...


class SleepingLearner:
    micro_batch_count = 0

    def __init__(self, step_seconds: float) -> None:
        self._step_seconds = step_seconds

    def train_step(
        self, step: int, groups: Sequence[Group], rollout_weights: Weights | None
    ) -> StepResult:
        time.sleep(self._step_seconds)
        return StepResult({"skipped/main": 0, "signal/main": 1}, update_count=1)

    def get_weights(self) -> Weights:
        """Return 1 MB, which is large enough to go through Ray's object store."""
        matrix = np.zeros((16, 8192), np.float32)
        return {"main": Adapter("simulated", 1.0, {"layer": (matrix, matrix.T.copy())})}

    def get_optimizer_state(self) -> bytes:
        return b""


class StepObserver:
    def __init__(self, on_step: Callable[[int], None]) -> None:
        self._on_step = on_step

    def print_message(self, text: str) -> None: ...

    def on_start(self, step: int) -> None: ...

    def on_evaluation(self, report: dict[str, Any]) -> None: ...

    def on_step(self, row: dict[str, float]) -> None:
        self._on_step(int(row["step"]))


def simulate_training(
    on_step: Callable[[int], None],
    *,
    step_count: int,
    worker_count: int = 1,
    staleness: int = 1,
    rollout_seconds: float,
    learner_seconds: float,
) -> None:
    """A step has two groups for each worker, which together take it `rollout_seconds`."""

    class WorkerActor(actors.WorkerActor):
        async def _start_engines(self) -> dict[str, Engine]:
            request_count = 2 * GROUP_SIZE * REQUESTS_PER_EPISODE
            return {BASE_MODEL: SleepingEngine(rollout_seconds / request_count)}

    class LearnerActor(actors.LearnerActor):
        _learner: Any

        def _load_learner(self, rank: int, address: str, port: int) -> None:
            self._learner = SleepingLearner(learner_seconds)

    overrides = {
        "rollout": {"workers": worker_count, "group_size": GROUP_SIZE, "max_staleness": staleness},
        "train": {"steps": step_count, "groups_per_step": 2 * worker_count},
        "eval.every": 0,
    }
    run_spec = resolve_run_spec(load_config(CONFIG_PATH, overrides))
    observer = StepObserver(on_step)
    with (
        tempfile.TemporaryDirectory() as directory,
        patch.object(backend, "WorkerActor", WorkerActor),
        patch.object(learner_group, "LearnerActor", LearnerActor),
    ):
        train = partial(run_training, run=RunDirectory(Path(directory)), observer=observer)
        launch_backend(run_spec, True, observer.print_message, train)


def measure_steps_per_second(**settings: Any) -> float:
    end_times: list[float] = []
    simulate_training(
        lambda _: end_times.append(time.perf_counter()),
        step_count=WARMUP_STEP_COUNT + 21,
        **settings,
    )
    return 20 / (end_times[-1] - end_times[WARMUP_STEP_COUNT])


def measure_scaling() -> None:
    single_rate, scaled_rate = (
        measure_steps_per_second(worker_count=count, rollout_seconds=2, learner_seconds=0.2)
        for count in (1, 16)
    )
    episode_count = 2 * GROUP_SIZE  # For each worker and step.
    print(
        f"Scaling: {single_rate * episode_count:.2f} episodes/s with 1 worker and "
        f"{16 * scaled_rate * episode_count:.2f} with 16, which is "
        f"{scaled_rate / single_rate:.1%} of linear."
    )


def measure_overlap() -> None:
    alternating_rate, overlapping_rate = (
        measure_steps_per_second(staleness=staleness, rollout_seconds=1, learner_seconds=1)
        for staleness in (0, 1)
    )
    print(
        f"Overlap: {overlapping_rate:.3f} steps/s against {alternating_rate:.3f} when alternating, "
        f"or {overlapping_rate / alternating_rate:.2f} times."
    )


def measure_memory() -> None:
    megabytes: dict[int, dict[str, float]] = {}  # By step and process name.

    def record_memory(step: int) -> None:
        if step % 20 == 0:
            processes = {"orchestrator": psutil.Process()}
            for process in psutil.Process().children(recursive=True):
                title = " ".join(process.cmdline()).split(" ")[0]
                for kind in ("WorkerActor", "LearnerActor", "raylet", "gcs_server"):
                    if kind in title:
                        processes[kind] = process
            megabytes[step] = {name: p.memory_info().rss / MB for name, p in processes.items()}

    simulate_training(record_memory, step_count=2000, rollout_seconds=0.02, learner_seconds=0.02)
    quarters = [range(start + 20, start + 501, 20) for start in range(0, 2000, 500)]
    print("Memory: mean resident MB in each quarter of 2,000 steps.")
    for name in megabytes[20]:
        means = (statistics.fmean(megabytes[step][name] for step in steps) for steps in quarters)
        print(f"  {name:<14}" + "".join(f"{mean:>8.0f}" for mean in means))


def main() -> None:
    benchmarks = {"scaling": measure_scaling, "overlap": measure_overlap, "memory": measure_memory}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", choices=benchmarks, help="default: all")
    names = parser.parse_args().names or benchmarks
    print("Simulated: no model runs.")
    for name in names:
        benchmarks[name]()


if __name__ == "__main__":
    main()
