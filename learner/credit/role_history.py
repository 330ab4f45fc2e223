"""What a role's earlier rewards say about their range. Checkpoints store it by field name."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

RECENT_RETURN_COUNT = 200
SCALE_QUANTILE = 0.95
# A return whose magnitude is over this multiple of the role's scale is an outlier.
OUTLIER_FACTOR = 100


@dataclass
class RoleHistory:
    lowest_return: float = math.inf
    """Over the whole run, including returns-to-go, and excluding penalties."""
    lowest_step_reward: float = 0.0
    """The lowest legal reward of one turn, plus any loss in the outcome after a last turn.

    Outliers count only in their own training step.
    """
    recent_returns: list[float] = field(default_factory=list)
    """Without zeros, so that a sparse reward is no outlier."""
    scale: float = 0.0
    """`SCALE_QUANTILE` of the magnitudes of recent returns, or 0 before the first."""

    def is_outlier(self, value: float) -> bool:
        return 0 < OUTLIER_FACTOR * self.scale < abs(value)

    def add_returns(self, returns: Sequence[float]) -> tuple[list[float], list[float]]:
        """Update `scale`, and return the earlier and the new returns that became outliers.

        A first return has nothing to be compared with, so only later ones can reveal it.
        """
        earlier_returns = [value for value in self.recent_returns if not self.is_outlier(value)]
        values = [*self.recent_returns, *filter(None, returns)]
        if values:
            self.scale = sorted(map(abs, values))[int(SCALE_QUANTILE * (len(values) - 1))]
        self.recent_returns = values[-RECENT_RETURN_COUNT:]
        return [*filter(self.is_outlier, earlier_returns)], [*filter(self.is_outlier, returns)]

    def compute_penalty(self, partial_return: float) -> float:
        """Return the return of a seat that had `partial_return` when its episode failed.

        It is below that and `lowest_return` by a margin that follows the size of the rewards.
        """
        upper_bound = min(self.lowest_return, partial_return)
        return upper_bound - max(self.scale or 1.0, abs(upper_bound) / OUTLIER_FACTOR)
