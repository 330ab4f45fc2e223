"""The return minus the role's running mean. It needs no siblings, so the group size may be 1."""

from tiltyard.learner.credit.rule import broadcast_to_turns
from tiltyard.records.rewards import Siblings


def compute_running_baseline_advantages(siblings: Siblings) -> list[list[float]]:
    return broadcast_to_turns(siblings, [e.total - siblings.role_mean for e in siblings.episodes])
