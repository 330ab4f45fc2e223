"""GRPO: the return minus the group's mean, divided by the group's standard deviation."""

from statistics import fmean, stdev

from tiltyard.learner.credit.rule import broadcast_to_turns, is_tied
from tiltyard.records.rewards import Siblings


def compute_grpo_advantages(siblings: Siblings) -> list[list[float]]:
    returns = [episode.total for episode in siblings.episodes]
    if is_tied(returns):
        return broadcast_to_turns(siblings, [0.0] * len(returns))
    mean, std = fmean(returns), stdev(returns)
    return broadcast_to_turns(siblings, [(value - mean) / (std + 1e-4) for value in returns])
