"""The curriculum, which also tracks every player's rating."""

import random
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from tiltyard.envs.game import EpisodeResult
from tiltyard.envs.games.code_duel.problems import DIFFICULTIES

# The maximum change of a rating per group.
ELO_K_FACTOR = 32.0


class DifficultyCurriculum:
    """Adjusts the difficulty to the solver's pass rate. Public attributes are saved by name."""

    def __init__(
        self,
        tasks: Sequence[Mapping[str, Any]],
        window: int,
        rate_bounds: tuple[float, float],
        streak: int | None,
    ) -> None:
        self._tasks, self._window, self._bounds, self._streak = tasks, window, rate_bounds, streak
        self._levels = sorted({DIFFICULTIES.index(task["difficulty"]) for task in tasks})
        self.level = self._levels[0]
        self.recent: list[float] = []

    def next(self, rng: random.Random) -> Mapping[str, Any]:
        return rng.choice(
            [task for task in self._tasks if task["difficulty"] == DIFFICULTIES[self.level]]
        )

    def observe(self, group: Sequence[EpisodeResult]) -> None:
        # A branch that stops at its horizon has no scores.
        if scored_episodes := [episode for episode in group if episode.scores]:
            self._update_ratings(scored_episodes)
        for episode in scored_episodes:
            # Groups that were submitted before the last change of level still arrive.
            is_current_level = episode.task["difficulty"] == DIFFICULTIES[self.level]
            if is_current_level and "solved" in episode.metrics:
                self.recent = [*self.recent, episode.metrics["solved"]][-self._window :]
                level = self.level + self._compute_level_change()
                if level != self.level and level in self._levels:
                    self.level, self.recent = level, []

    def _compute_level_change(self) -> int:
        """Return -1, 0 or 1."""
        if self._streak and self.recent[-self._streak :] == [1] * self._streak:
            return 1
        if len(self.recent) < self._window:
            return 0
        pass_rate, (lower_below, raise_above) = fmean(self.recent), self._bounds
        return -1 if pass_rate < lower_below else int(pass_rate > raise_above and not self._streak)

    def _update_ratings(self, group: Sequence[EpisodeResult]) -> None:
        """Apply one Elo update for all of `group`, whose episodes share a problem and players."""
        # Each rating is an attribute, because attributes are logged and saved.
        names = [f"rating/{role}/{group[0].players[role]}" for role in ("solver", "setter")]
        solver_rating, setter_rating = (getattr(self, name, 0.0) for name in names)
        expected = 1 / (1 + 10 ** ((setter_rating - solver_rating) / 400))
        delta = ELO_K_FACTOR * (fmean(episode.scores["solver"] for episode in group) - expected)
        vars(self).update(zip(names, (solver_rating + delta, setter_rating - delta), strict=True))
