"""Applies a policy's credit rule to a step's groups.

A seat is compared only with its siblings: the same seat in the episodes that have the same group
and the same parent episode.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from tiltyard.learner.credit.role_history import RoleHistory
from tiltyard.learner.credit.rule import CreditRule
from tiltyard.learner.credit.step_rewards import RoleKey, StepRewards, Trajectory
from tiltyard.learner.sample import TrainingSample
from tiltyard.records.episodes import Group
from tiltyard.records.rewards import Siblings

# Per step, for the exponential moving average of each role's return.
ROLE_MEAN_DECAY = 0.9


class AdvantageEstimator:
    def __init__(
        self, policy: str, rule: CreditRule, discount: float = 1.0, continuation_count: int = 1
    ) -> None:
        """`continuation_count` is the number of episodes for each opening of nested branching."""
        self.metrics: dict[str, float] = {}
        """The last step's `penalized` and `outlier_return`, if it had any."""
        self._role_means: dict[RoleKey, float] = {}
        self._histories: defaultdict[RoleKey, RoleHistory] = defaultdict(RoleHistory)
        self._player = f"policy:{policy}"
        self._rule = rule
        self._discount = discount
        self._continuation_count = continuation_count

    def get_state(self) -> dict[str, Any]:
        histories = {key: asdict(history) for key, history in self._histories.items()}
        return {"role_means": dict(self._role_means), "role_histories": histories}

    def restore_state(self, state: Mapping[str, Any]) -> None:
        """Format 1 has no `role_histories`, so each starts with the role's mean as its return."""
        self._role_means = dict(state["role_means"])
        self._histories.clear()
        for key, mean in self._role_means.items():
            self._histories[key] = RoleHistory(mean, recent_returns=[mean] if mean else [])
        for key, fields in state.get("role_histories", {}).items():
            self._histories[key] = RoleHistory(**fields)

    def estimate_advantages(self, groups: Sequence[Group]) -> list[TrainingSample]:
        """Return a sample for each of the policy's turns, sorted by episode, seat and turn.

        A sample's weight is the number of scored episodes that contain its turn.
        Call this once per step, since it updates the state.
        """
        self.metrics = {}
        step_rewards = StepRewards(groups, self._player, self._histories)
        self._find_outliers(step_rewards.observe_returns(self._discount))
        sibling_sets: dict[tuple[str, ...], list[Trajectory]] = defaultdict(list)
        for trajectory in step_rewards.iter_trajectories(self._continuation_count):
            episode, seat = trajectory.episode, trajectory.seat
            sibling_key = (episode.group_id, episode.parent_episode_id or "", seat.seat)
            sibling_sets[episode.game, seat.role, *sibling_key].append(trajectory)
            if trajectory.rewards.is_penalized:
                self.metrics["penalized"] = self.metrics.get("penalized", 0) + 1

        samples: list[TrainingSample] = []
        returns: dict[RoleKey, list[float]] = defaultdict(list)
        for (game, role, *_), siblings in sibling_sets.items():
            samples += self._apply_rule(siblings, role, self._role_means.get((game, role), 0.0))
            returns[game, role] += (sibling.rewards.total for sibling in siblings)
        self._update_means(returns)
        step_rewards.discard_outliers()
        return sorted(samples, key=lambda s: (s.turn.episode_id, s.turn.seat, s.turn.seat_turn))

    def _apply_rule(
        self, siblings: Sequence[Trajectory], role: str, role_mean: float
    ) -> list[TrainingSample]:
        rewards = tuple(sibling.rewards for sibling in siblings)
        advantages = self._rule(Siblings(rewards, role, role_mean, self._discount))
        actual_lengths = [len(values) for values in advantages]
        if actual_lengths != (expected_lengths := [len(s.turns) for s in siblings]):
            raise ValueError(
                f"The credit rule of {self._player} must return one advantage per turn. For "
                f"role {role!r}, expected lengths {expected_lengths}, got {actual_lengths}."
            )
        return [
            TrainingSample(turn, float(advantage), sibling.episode_count)
            for sibling, values in zip(siblings, advantages, strict=True)
            for turn, advantage in zip(sibling.turns, values, strict=True)
        ]

    def _find_outliers(self, returns: Mapping[RoleKey, list[float]]) -> None:
        """Add `returns` to the histories. Restart each mean that has absorbed an outlier."""
        outliers: list[float] = []
        for key, role_returns in returns.items():
            earlier_outliers, new_outliers = self._histories[key].add_returns(role_returns)
            outliers += earlier_outliers + new_outliers
            if earlier_outliers:
                self._role_means.pop(key, None)
        if outliers:
            self.metrics["outlier_return"] = max(outliers, key=abs)

    def _update_means(self, returns: Mapping[RoleKey, list[float]]) -> None:
        for key, role_returns in returns.items():
            if values := [v for v in role_returns if not self._histories[key].is_outlier(v)]:
                step_mean = fmean(values)
                self._role_means[key] = (
                    ROLE_MEAN_DECAY * self._role_means.get(key, step_mean)
                    + (1 - ROLE_MEAN_DECAY) * step_mean
                )
