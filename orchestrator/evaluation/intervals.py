"""95% intervals for means of episodes, of which those that share a task are not independent."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from statistics import fmean

from scipy import special

# The `mean`, `low` and `high`. The bounds are None if there is only one task or episode.
Estimate = dict[str, float | None]
Estimator = Callable[[Sequence[float], Sequence[Hashable] | None], Estimate]

Z_95 = 1.959964


def estimate_mean(values: Sequence[float], tasks: Sequence[Hashable] | None = None) -> Estimate:
    """Return Student's interval over `tasks`, one per value. None: all values are independent."""
    mean, (variance, task_count) = fmean(values), _compute_variance_of_mean(values, tasks)
    if task_count < 2:
        return {"mean": mean, "low": None, "high": None}
    margin = compute_t_quantile(task_count) * math.sqrt(variance)
    return {"mean": mean, "low": mean - margin, "high": mean + margin}


def estimate_fraction(values: Sequence[float], tasks: Sequence[Hashable] | None = None) -> Estimate:
    """Return an interval within 0 and 1, for `values` within 0 and 1.

    It is Wilson's, at the sample size that gives a binomial mean the margin of `estimate_mean`.
    """
    mean, (variance, task_count) = fmean(values), _compute_variance_of_mean(values, tasks)
    if task_count < 2:
        return {"mean": mean, "low": None, "high": None}
    if variance < 1e-20 or not 0 < mean < 1:
        # All tasks agree, but this fraction of the tasks that were not sampled may differ.
        unseen_fraction = Z_95**2 / (task_count + Z_95**2)
        low = mean * (1 - unseen_fraction)
        return {"mean": mean, "low": low, "high": max(mean, min(1.0, low + unseen_fraction))}
    ratio = compute_t_quantile(task_count) ** 2 * variance / (mean * (1 - mean))
    if {*values} <= {0, 1}:  # Repeating a task gives no more information than a new task would.
        ratio = max(ratio, Z_95**2 / len(values))
    center, margin = mean + ratio / 2, math.sqrt(ratio * mean * (1 - mean) + ratio**2 / 4)
    low, high = (center - margin) / (1 + ratio), (center + margin) / (1 + ratio)
    return {"mean": mean, "low": max(0.0, low), "high": min(1.0, high)}


def estimate_fraction_difference(
    differences: Sequence[float], tasks: Sequence[Hashable] | None = None
) -> Estimate:
    """Return an interval within -1 and 1, for paired differences of values within 0 and 1."""
    estimate = estimate_fraction([(difference + 1) / 2 for difference in differences], tasks)
    bounds = {name: None if value is None else 2 * value - 1 for name, value in estimate.items()}
    return bounds | {"mean": fmean(differences)}


def compute_t_quantile(sample_count: int) -> float:
    return float(special.stdtrit(sample_count - 1, 0.975))


def compute_jackknife_variance(estimates: Sequence[float]) -> float:
    """Return a statistic's variance, given its value with each cluster left out in turn."""
    center = fmean(estimates)
    return (len(estimates) - 1) * fmean((value - center) * (value - center) for value in estimates)


def _compute_variance_of_mean(
    values: Sequence[float], tasks: Sequence[Hashable] | None
) -> tuple[float, int]:
    """Return the variance and the task count. The jackknife allows tasks of unequal counts."""
    mean, residuals_by_task = fmean(values), defaultdict(list)
    for task, value in zip(range(len(values)) if tasks is None else tasks, values, strict=True):
        residuals_by_task[task].append(value - mean)
    if len(residuals_by_task) < 2:
        return math.nan, len(residuals_by_task)
    shifts = [
        -sum(residuals) / (len(values) - len(residuals)) for residuals in residuals_by_task.values()
    ]
    return compute_jackknife_variance(shifts), len(residuals_by_task)
