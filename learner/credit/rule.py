"""The type of a credit rule, and helpers for the built-in rules."""

import math
from collections.abc import Callable, Sequence

from tiltyard.records.rewards import Siblings

# Returns, for each episode, an advantage for each turn.
CreditRule = Callable[[Siblings], Sequence[Sequence[float]]]


def is_tied(values: Sequence[float]) -> bool:
    """Return whether all `values` are equal up to float32 rounding. A single value is tied."""
    return math.isclose(min(values), max(values), rel_tol=1e-6, abs_tol=1e-12)


def subtract_leave_one_out_mean(values: Sequence[float]) -> list[float]:
    """Return each of `values` minus the mean of the others, or zeros if `values` are tied.

    Excluding an episode from its own baseline keeps the gradient unbiased.
    """
    total = math.fsum(values)
    if is_tied(values):
        return [0.0] * len(values)
    return [value - (total - value) / (len(values) - 1) for value in values]


def broadcast_to_turns(siblings: Siblings, values: Sequence[float]) -> list[list[float]]:
    """Repeat each episode's item of `values` once for each of the episode's turns."""
    return [[value] * len(e.turns) for e, value in zip(siblings.episodes, values, strict=True)]
