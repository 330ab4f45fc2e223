"""Every turn's advantage is the episode's return minus the mean return of the other episodes."""

from tiltyard.learner.credit.rule import broadcast_to_turns, subtract_leave_one_out_mean
from tiltyard.records.rewards import Siblings


def compute_return_advantages(siblings: Siblings) -> list[list[float]]:
    return broadcast_to_turns(
        siblings, subtract_leave_one_out_mean([episode.total for episode in siblings.episodes])
    )
