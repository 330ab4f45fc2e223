"""The input of a credit rule."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SeatRewards:
    """The rewards of one seat in one episode."""

    turns: tuple[float, ...]
    """The reward for each of the seat's turns."""
    total: float
    """The seat's return: the sum of `turns` and of the rewards that belong to no turn."""
    is_penalized: bool = False
    """The episode failed after a reply. `total` is a penalty, which the last turn includes."""


@dataclass(frozen=True)
class Siblings:
    """The same seat in each finished or penalized episode of a group."""

    episodes: tuple[SeatRewards, ...]
    role: str
    role_mean: float
    """A running mean of the return of `role` over earlier steps, without outliers; 0 at first."""
    discount: float
