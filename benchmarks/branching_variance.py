"""Measures how much mid-game branching reduces the policy gradient's variance, for equal tokens.

    python benchmarks/branching_variance.py HuggingFaceTB/SmolLM2-135M-Instruct [key=value ...]

Two estimators are sampled at the policy's starting weights: plain groups, and the config's
branching. They share the credit rule and the group size. A sample is the gradient of one group
spec (a plain group, or a trunk with its branches), without the entropy and KL terms.

A sample's tokens are the nodes of the learner's prefix tree for all of its policy turns, plus the
nodes that a model's turns in the trunk add to that tree, counted fully though they need no
backward pass. The common prefix of all prompts is excluded, since a step computes it once.

The estimators differ in scale, so the variance (summed over weights) is divided by the squared
norm of the mean. Times a sample's tokens, that is the number of tokens at which a step's noise
is as large as its signal. They also differ in their means, as the cosine shows.

The mean's norm is the hard part to measure. The figures "by turn" do without it: they divide the
gradient by an episode's number of turns instead. They are tighter, but take no account of the
signal that a horizon cuts off.
"""

import argparse
import asyncio
import itertools
import math
import sys
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tiltyard.configs.errors import InputError
from tiltyard.configs.loading import load_config, parse_overrides
from tiltyard.configs.schema import BASE_MODEL
from tiltyard.learner.credit import load_credit_rules
from tiltyard.learner.gradient import GradientAccumulator
from tiltyard.learner.learner import Learner
from tiltyard.learner.losses.ppo import Objective
from tiltyard.learner.planner import MicroBatchPlanner
from tiltyard.learner.sample import TrainingSample
from tiltyard.models.causal_lm import CausalLM
from tiltyard.models.device import get_default_device
from tiltyard.models.metadata import load_chat_template, read_model_metadata
from tiltyard.records.episodes import TRUNK, Group
from tiltyard.rollout.engines.local.engine import LocalEngine
from tiltyard.rollout.worker import Worker
from tiltyard.specs.group_spec import build_training_specs
from tiltyard.specs.run_spec import RunSpec, resolve_run_spec

FloatArray = NDArray[np.float64]

SKETCH_SIZE = 1 << 17
RESAMPLE_COUNT = 4000
MIN_SAMPLE_COUNT = 8


@dataclass(frozen=True)
class GradientSample:
    gradient: FloatArray  # [SKETCH_SIZE]
    learner_node_count: int
    trunk_node_count: int
    turn_count: float
    """The mean number of trained turns per episode."""
    common_prefix: tuple[int, ...]
    """The common prefix of all prompts."""


class CountSketch:
    """Sums weights into random buckets with random signs: inner products stay unbiased."""

    def __init__(self, size: int) -> None:
        rng = np.random.default_rng(0)
        self._buckets = rng.integers(SKETCH_SIZE, size=size)
        self._signs = rng.choice(np.array([-1, 1], dtype=np.int8), size=size)

    def __call__(self, vector: NDArray[np.float32]) -> FloatArray:
        return np.bincount(self._buckets, vector * self._signs, SKETCH_SIZE).astype(np.float64)


async def generate_samples(
    run_spec: RunSpec, causal_lm: CausalLM, first_step: int
) -> AsyncIterator[GradientSample]:
    """Yield a sample for each group spec of every other step, so two generators are independent."""
    config, chat_template = run_spec.config, load_chat_template(run_spec)
    credit_rules = load_credit_rules(config, run_spec.code)
    learner = Learner(config, causal_lm, credit_rules, run_spec.adapters, chat_template)
    [(policy, lora)] = learner.loras.items()
    sketch = CountSketch(sum(matrix.numel() for matrix in lora.parameters()))
    cache_tokens = max(config.engine.cache_tokens // 4, config.model.context or 0)
    engine = LocalEngine(causal_lm, cache_tokens)
    worker = Worker(run_spec, {BASE_MODEL: engine})
    await worker.load_weights(0, learner.get_weights())

    unsplit_planner = MicroBatchPlanner(learner.planner.memory, node_count=sys.maxsize)

    def create_accumulator(
        samples: Sequence[TrainingSample], planner: MicroBatchPlanner = unsplit_planner
    ) -> GradientAccumulator:
        return GradientAccumulator(causal_lm, samples, Objective(), planner, chat_template)

    def measure_group(group: Group) -> GradientSample:
        if errors := [episode.error for episode in group.episodes if episode.is_dropped]:
            raise RuntimeError(f"An episode was dropped, which would bias the result: {errors[0]}")
        samples = learner.build_samples(policy, [group])
        create_accumulator(
            [sample for sample in samples if sample.advantage], learner.planner
        ).accumulate_gradients(lora)
        gradients = []
        for matrix in lora.parameters():
            gradients.append(torch.zeros_like(matrix) if matrix.grad is None else matrix.grad)
            matrix.grad = None
        flat_gradient = torch.cat([gradient.flatten() for gradient in gradients]).numpy(force=True)
        trunk_ids = {episode.episode_id for episode in group.episodes if episode.status == TRUNK}
        sampled_turns = [sample.turn for sample in samples]
        sampled_turns += [
            turn for turn in group.turns if turn.episode_id in trunk_ids and turn.prompt_ids
        ]
        learner_count = create_accumulator(samples).tree_node_count
        total_count = create_accumulator(list(map(TrainingSample, sampled_turns))).tree_node_count
        common_prefix = _find_common_prefix([turn.prompt_ids for turn in sampled_turns])
        turn_count = len(samples) / max(1, len(group.episodes) - len(trunk_ids))
        return GradientSample(
            sketch(flat_gradient),
            learner_count,
            total_count - learner_count,
            turn_count,
            common_prefix,
        )

    try:
        for step in itertools.count(first_step, 2):
            for group_spec in build_training_specs(config, run_spec.game_specs, step):
                yield measure_group(await worker.run_group(group_spec.with_version(0)))
    finally:
        await worker.close()
        await engine.close()


def _find_common_prefix(sequences: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    columns = zip(*filter(None, sequences), strict=False)
    return tuple(ids[0] for ids in itertools.takewhile(lambda ids: len(set(ids)) == 1, columns))


def count_tokens(samples: Sequence[GradientSample]) -> FloatArray:
    """Return the token count of each sample, without the common prefix of all prompts."""
    prefix_length = len(_find_common_prefix([sample.common_prefix for sample in samples]))
    return np.array(
        [max(0, s.learner_node_count + s.trunk_node_count - prefix_length) for s in samples],
        dtype=float,
    )


def estimate_moments(gram: FloatArray, counts: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return unbiased estimates of the variance and the mean's squared norm, by row of `counts`.

    `counts` [resamples, samples] has each sample's multiplicity. The squared norm is the mean inner
    product of distinct samples, so that no sample's noise is multiplied by itself.
    """
    squares, total = np.diag(gram), counts.sum(1)
    products = ((counts @ gram) * counts).sum(1) - counts**2 @ squares
    squared_norm = products / np.maximum(1, total**2 - (counts**2).sum(1))
    return counts @ squares / total - squared_norm, squared_norm


def compare_estimators(
    unbranched: Sequence[GradientSample], branched: Sequence[GradientSample]
) -> dict[str, FloatArray]:
    """Return each statistic with its 95% bootstrap interval: [estimate, low, high].

    Where the signal is indistinguishable from 0, an interval is open on that side. Resampling
    overstates the spread of a weak signal, so these intervals are conservative.
    """
    rng = np.random.default_rng(0)
    intervals, noise_scales, turn_variances, squared_norms, weights, stacks = {}, [], [], [], [], []
    for name, samples in {"plain": unbranched, "branched": branched}.items():
        size, stack = len(samples), np.stack([sample.gradient for sample in samples])
        counts = np.vstack(
            [np.ones(size), rng.multinomial(size, [1 / size] * size, RESAMPLE_COUNT)]
        )
        variance, squared_norm = estimate_moments(stack @ stack.T, counts)
        tokens = counts @ count_tokens(samples) / size
        noise_scale = np.divide(
            variance * tokens, squared_norm, where=squared_norm > 0, out=squared_norm * 0 + np.inf
        )
        intervals[f"{name}: tokens a sample"] = _compute_interval(tokens)
        intervals[f"{name}: variance of a sample"] = _compute_interval(variance)
        intervals[f"{name}: squared norm of the mean"] = _compute_interval(squared_norm)
        intervals[f"{name}: relative variance at 1,000 tokens"] = _compute_interval(
            noise_scale / 1000
        )
        turn_counts = counts @ np.array([sample.turn_count for sample in samples]) / size
        turn_variances.append(variance * tokens / turn_counts**2 / 1000)
        intervals[f"{name}: variance by turn at 1,000 tokens"] = _compute_interval(
            turn_variances[-1]
        )
        noise_scales.append(noise_scale)
        squared_norms.append(np.where(squared_norm > 0, squared_norm, np.nan))
        weights.append(counts / size)
        stacks.append(stack)
    with np.errstate(invalid="ignore", divide="ignore"):
        intervals["relative variance, plain over branched"] = _compute_interval(
            noise_scales[0] / noise_scales[1], 0
        )
        intervals["variance by turn, plain over branched"] = _compute_interval(
            turn_variances[0] / turn_variances[1], 0
        )
    mean_products = ((weights[0] @ (stacks[0] @ stacks[1].T)) * weights[1]).sum(1)
    cosine = np.clip(mean_products / np.sqrt(squared_norms[0] * squared_norms[1]), -1, 1)
    intervals["cosine between the means"] = _compute_interval(cosine, -1, 1)
    return intervals


def _compute_interval(
    values: FloatArray, min_value: float = -math.inf, max_value: float = math.inf
) -> FloatArray:
    """The first value is the estimate. An undefined resample counts against both bounds."""
    resamples = values[1:]
    low = np.quantile(np.where(np.isnan(resamples), min_value, resamples), 0.025, method="lower")
    high = np.quantile(np.where(np.isnan(resamples), max_value, resamples), 0.975, method="higher")
    return np.array([values[0], low, high])


def load_run_spec(source: str, overrides: Mapping[str, Any]) -> RunSpec:
    run_spec = resolve_run_spec(load_config(source, overrides))
    return run_spec.with_metadata(read_model_metadata(run_spec))


async def collect_samples(
    source: str, overrides: Mapping[str, Any], max_tokens: int, timeout_seconds: float
) -> tuple[list[GradientSample], list[GradientSample]]:
    """Return plain and branched samples, until both have `max_tokens` or the timeout expires."""
    deadline = time.monotonic() + timeout_seconds
    branched = load_run_spec(source, overrides)
    if branched.config.branching.kind != "mid_game" or len(branched.config.policies) != 1:
        raise InputError('The config needs branching.kind = "mid_game", and a single policy.')
    unbranched = load_run_spec(source, {**overrides, "branching.kind": "none"})
    causal_lm = CausalLM.load(unbranched.config.model, get_default_device())
    generators = (
        generate_samples(unbranched, causal_lm, 1),
        generate_samples(branched, causal_lm, 2),
    )
    samples: tuple[list[GradientSample], list[GradientSample]] = [], []
    while True:
        token_counts = [int(count_tokens(items).sum()) for items in samples]
        print(f"\rtokens so far: {token_counts}", end="", file=sys.stderr, flush=True)
        if min(map(len, samples)) < MIN_SAMPLE_COUNT:
            lagging_index = int(len(samples[1]) < len(samples[0]))
        elif min(token_counts) < max_tokens and time.monotonic() < deadline:
            lagging_index = token_counts.index(min(token_counts))
        else:
            print(file=sys.stderr)
            return samples
        samples[lagging_index].append(await anext(generators[lagging_index]))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a name on the Hugging Face hub, or a directory")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as in tiltyard train")
    parser.add_argument("--config", default="disaster", help="a preset or a file")
    parser.add_argument("--tokens", type=int, default=100_000, help="for each estimator, at most")
    parser.add_argument("--minutes", type=float, default=9, help="stop sooner, after this long")
    arguments = parser.parse_intermixed_args()
    try:
        overrides = {"model.name": arguments.model, **parse_overrides(arguments.overrides)}
        unbranched, branched = asyncio.run(
            collect_samples(arguments.config, overrides, arguments.tokens, 60 * arguments.minutes)
        )
    except InputError as error:
        parser.exit(2, f"{error}\n")
    for name, samples in {"plain": unbranched, "branched": branched}.items():
        trunk_count = sum(sample.trunk_node_count for sample in samples)
        print(
            f"{name}: {len(samples)} samples, {count_tokens(samples).sum():,.0f} tokens, "
            f"{trunk_count:,} in trunks"
        )
    print("\n| figure | estimate | 95% interval |\n|---|---|---|")
    for name, (value, low, high) in compare_estimators(unbranched, branched).items():
        print(f"| {name} | {value:.4g} | {low:.4g} to {high:.4g} |")


if __name__ == "__main__":
    main()
