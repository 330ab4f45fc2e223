"""A turn's advantage is its discounted return-to-go minus the other episodes' mean at that turn."""

import math

from tiltyard.learner.credit.rule import subtract_leave_one_out_mean
from tiltyard.records.rewards import SeatRewards, Siblings


def compute_return_to_go_advantages(siblings: Siblings) -> list[list[float]]:
    returns = [compute_returns_to_go(episode, siblings.discount) for episode in siblings.episodes]
    # A shorter episode contributes the value of its last turn, so that every turn has a baseline.
    advantages_by_turn = [
        subtract_leave_one_out_mean([values[min(turn, len(values) - 1)] for values in returns])
        for turn in range(max(map(len, returns)))
    ]
    return [
        [advantages_by_turn[turn][episode_index] for turn in range(len(episode.turns))]
        for episode_index, episode in enumerate(siblings.episodes)
    ]


def compute_returns_to_go(episode: SeatRewards, discount: float) -> list[float]:
    """Return a value for each turn. Rewards that belong to no turn are added to the last turn."""
    if episode.is_penalized:  # Undiscounted, or stalling before a crash would pay.
        return [episode.total] * max(1, len(episode.turns))
    returns = [episode.total - math.fsum(episode.turns[:-1])]
    for reward in reversed(episode.turns[:-1]):
        returns.append(reward + discount * returns[-1])
    return returns[::-1]
