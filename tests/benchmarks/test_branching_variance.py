import asyncio
import runpy
from types import SimpleNamespace

import numpy as np
import pytest

from support.runs import ROOT

BENCHMARK = SimpleNamespace(**runpy.run_path(ROOT / "benchmarks/branching_variance.py"))


def make_samples(rng, mean, std, node_count, sample_count=300):
    gradients = mean + std * rng.standard_normal((sample_count, len(mean)))
    return [
        BENCHMARK.GradientSample(gradient, node_count, 10, 1, (0,) * 10) for gradient in gradients
    ]


def test_noise_does_not_count_as_signal():
    rng, estimates = np.random.default_rng(0), []
    for _ in range(4000):
        stack = 0.2 + rng.standard_normal((5, 25))
        estimates.append(BENCHMARK.estimate_moments(stack @ stack.T, np.ones((1, 5))))
    assert np.mean(estimates, axis=0).ravel() == pytest.approx([25, 1], abs=0.15)


def test_the_comparison_ignores_scale_and_counts_tokens():
    rng = np.random.default_rng(0)
    plain = make_samples(rng, np.array([1.0, 0, 0, 0]), 1, node_count=200)
    branched = make_samples(rng, np.array([30.0, 40, 0, 0]), 25, node_count=100)
    intervals = BENCHMARK.compare_estimators(plain, branched)
    for name, expected in {
        "plain: relative variance at 1,000 tokens": 0.8,
        "relative variance, plain over branched": 8,
        "cosine between the means": 0.6,
    }.items():
        _, low, high = intervals[name]
        assert expected / 2 < low < expected < high < expected * 2


def test_no_signal_gives_an_open_interval():
    rng = np.random.default_rng(0)
    intervals = BENCHMARK.compare_estimators(
        *(make_samples(rng, np.zeros(50), 1, 100, sample_count=30) for _ in range(2))
    )
    assert intervals["relative variance, plain over branched"][1:].tolist() == [0, np.inf]


def test_the_sketch_keeps_inner_products():
    vector, other_vector = (
        np.random.default_rng(1).standard_normal((2, 500_000), dtype=np.float32) + 1
    )
    sketch = BENCHMARK.CountSketch(len(vector))
    assert sketch(vector) @ sketch(other_vector) == pytest.approx(vector @ other_vector, rel=0.03)


def test_both_estimators_are_sampled_and_only_branching_counts_trunk_nodes(model_dir):
    overrides = {"model.name": str(model_dir), "rollout.group_size": 3, "branching.horizon": 1}
    plain, branched = asyncio.run(
        BENCHMARK.collect_samples("disaster", overrides, max_tokens=1, timeout_seconds=0)
    )
    assert len(plain) == len(branched) == BENCHMARK.MIN_SAMPLE_COUNT
    assert all(sample.trunk_node_count == 0 and sample.turn_count > 3 for sample in plain)
    assert all(sample.trunk_node_count > 0 and sample.turn_count == 1 for sample in branched)
    assert all(any(sample.gradient.any() for sample in samples) for samples in (plain, branched))
