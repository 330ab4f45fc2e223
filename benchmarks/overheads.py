"""Measures the fractions of a demo step spent outside model compute, and on pushing weights.

scripts/loopback-only .venv/bin/python benchmarks/overheads.py
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import tiltyard
from tiltyard.cluster.ray import actors, backend, learner_group
from tiltyard.configs.loading import parse_overrides
from tiltyard.models.causal_lm import CausalLM
from tiltyard.records.adapter import Weights

WARMUP_STEP_COUNT = 3
# A start time and an end time, on the monotonic clock, which all processes share.
Span = tuple[float, float]


def record_spans(overrides: dict[str, Any]) -> dict[str, list[Span]]:
    """Train the demo on Ray, and return the spans of each kind of work."""
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(directory, "spans.txt")

        def log_span(kind: str, start_time: float) -> None:
            with log_path.open("a") as file:
                print(kind, start_time, time.monotonic(), file=file)

        def instrument_function(kind: str, owner: Any, name: str) -> None:
            function: Callable[..., Any] = getattr(owner, name)

            def call_and_log(*args: Any, **kwargs: Any) -> Any:
                start_time, result = time.monotonic(), function(*args, **kwargs)
                log_span(kind, start_time)
                return result

            setattr(owner, name, call_and_log)

        class WorkerActor(actors.WorkerActor):
            async def start(self) -> None:
                await super().start()
                instrument_function("engine", CausalLM, "compute_hidden_states")
                instrument_function("engine", CausalLM, "compute_logits")

            async def load_weights(self, version: int, weights: Weights) -> None:
                await super().load_weights(version, weights)
                log_span(f"loaded-{version}", 0)

        class LearnerActor(actors.LearnerActor):
            async def start(self, rank: int, address: str, port: int) -> None:
                await super().start(rank, address, port)
                instrument_function("learner", CausalLM, "compute_hidden_states")
                instrument_function("learner", CausalLM, "compute_logits")
                instrument_function("learner", torch.autograd, "backward")
                instrument_function("learner", torch.nn.utils, "clip_grad_norm_")
                instrument_function("learner", torch.optim.AdamW, "step")
                instrument_function("step", self._learner, "train_step")

        with (
            patch.object(backend, "WorkerActor", WorkerActor),
            patch.object(learner_group, "LearnerActor", LearnerActor),
        ):
            tiltyard.train("kuhn_poker", overrides, run_dir=Path(directory, "run"), quiet=True)
        spans = defaultdict(list)
        for kind, start_time, end_time in map(str.split, log_path.read_text().splitlines()):
            spans[kind].append((float(start_time), float(end_time)))
    return spans


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as in tiltyard train")
    parser.add_argument("--steps", type=int, default=20, help="the demo evaluates every 10")
    arguments = parser.parse_args()
    versions = range(WARMUP_STEP_COUNT, WARMUP_STEP_COUNT + arguments.steps)
    # Two more steps than are measured, so that the engine has work in every measured step.
    overrides = parse_overrides(arguments.overrides) | {"train.steps": versions.stop + 2}
    for title, staleness in {"The demo": 1, "The demo with max_staleness = 0": 0}.items():
        spans = record_spans(overrides | {"rollout.max_staleness": staleness})
        end_times = dict(enumerate((end_time for _, end_time in spans["step"]), 1))
        start, end = end_times[versions.start], end_times[versions.stop]
        busy = {
            kind: sum(max(0, min(b, end) - max(a, start)) for a, b in spans[kind]) / (end - start)
            for kind in ("engine", "learner", "step")
        }
        # If the engine and the learner overlap, only the busier one's compute bounds the step.
        overhead = 1 - (max if staleness else sum)([busy["engine"], busy["learner"]])
        step_seconds = (end - start) / len(versions)
        pushes = [(spans[f"loaded-{v}"][0][1] - end_times[v]) / step_seconds for v in versions]
        print(
            f"{title}: a step takes {step_seconds:.2f} s. The model computes for "
            f"{busy['engine']:.1%} of it in the engine and {busy['learner']:.1%} in the learner, "
            f"which leaves {overhead:.1%}. The learner is between its steps for "
            f"{1 - busy['step']:.1%}. A push is {statistics.fmean(pushes):.1%} "
            f"({min(pushes):.1%} to {max(pushes):.1%}).",
            flush=True,
        )


if __name__ == "__main__":
    main()
