import numpy as np
import pytest
from scipy.stats import binomtest, ttest_1samp

from tiltyard.orchestrator.evaluation.intervals import (
    estimate_fraction,
    estimate_fraction_difference,
    estimate_mean,
)

TASKS = [*range(10)] * 20


def test_independent_values_get_students_interval():
    values = [1, -2, 2, 1, -1, 0.5]
    low, high = ttest_1samp(values, 0).confidence_interval(0.95)
    assert estimate_mean(values) == pytest.approx({"mean": 0.25, "low": low, "high": high})
    assert estimate_mean([3]) == {"mean": 3, "low": None, "high": None}


def test_equally_frequent_tasks_get_students_interval_over_their_means():
    values = np.random.default_rng(0).normal(TASKS, 1)
    estimate = estimate_mean(values.tolist(), TASKS)
    expected = ttest_1samp(values.reshape(20, 10).mean(0), 0).confidence_interval()
    assert (estimate["low"], estimate["high"]) == pytest.approx(expected)
    assert estimate_mean([1, 2, 3], ["task"] * 3)["low"] is None


@pytest.mark.parametrize("success_count", [0, 3, 100, 175, 200])
def test_a_rate_of_independent_episodes_gets_wilsons_interval(success_count):
    estimate = estimate_fraction([1] * success_count + [0] * (200 - success_count))
    expected = binomtest(success_count, 200).proportion_ci(method="wilson")
    assert (estimate["low"], estimate["high"]) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("shape", "tasks"),
    [
        ((0.3, 0.3), TASKS),
        ((9, 1), TASKS),
        ((500, 500), TASKS),
        ((1, 1), [task for task in range(10) for _ in range(4 + 3 * task)]),
    ],
    ids=["easy or hard", "rate of 0.9", "alike", "unequal counts"],
)
def test_intervals_cover_the_truth_in_about_95_percent_of_simulations(shape, tasks):
    """Each simulation samples 10 tasks, whose success rates follow a beta distribution."""
    rng, true_rate, covered = np.random.default_rng(0), shape[0] / sum(shape), []
    for _ in range(1000):
        first, second = (rng.binomial(1, rng.beta(*shape, 10)[tasks]) for _ in range(2))
        estimates = [
            (estimate_fraction(first.tolist(), tasks), true_rate),
            (estimate_fraction_difference((first - second).tolist(), tasks), 0),
            (estimate_mean((first - second).tolist(), tasks), 0),
        ]
        covered.append([e["low"] <= truth <= e["high"] for e, truth in estimates])
    assert np.mean(covered, 0) == pytest.approx([0.95] * 3, abs=0.03)
