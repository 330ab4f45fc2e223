"""A round-robin tournament between versions: group specs, cross table and ratings."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from statistics import fmean
from typing import Any

from tiltyard.configs.errors import InputError
from tiltyard.configs.players import PlayerSpec
from tiltyard.orchestrator.evaluation.held_out import NO_TASKS, TaskSample
from tiltyard.orchestrator.evaluation.intervals import estimate_fraction, estimate_mean
from tiltyard.orchestrator.evaluation.ratings import (
    PairwiseResult,
    Rating,
    fit_clustered_ratings,
    fit_ratings,
)
from tiltyard.orchestrator.metrics import count_dropped_episodes, has_too_many_drops
from tiltyard.records.episodes import OK, Episode
from tiltyard.records.scores import find_scored_games
from tiltyard.specs.game_spec import GameSpec
from tiltyard.specs.group_spec import GroupSpec, build_fixed_specs

# A version of the run's policies, or a fixed player.
Participant = int | PlayerSpec
Pair = tuple[Participant, Participant]
# The ratings are fitted again for each cluster, so further tasks share these.
MAX_RATING_CLUSTERS = 30


def get_participant_name(participant: Participant) -> str:
    return participant.use if isinstance(participant, PlayerSpec) else f"v{participant}"


def subsample_versions(versions: Sequence[int], max_count: int) -> list[int]:
    """Return at most `max_count` evenly spaced items of `versions`, including the last."""
    offsets = {
        round(index * (len(versions) - 1) / max(1, max_count - 1)) for index in range(max_count)
    }
    return [versions[-1 - offset] for offset in sorted(offsets, reverse=True)]


@dataclass(frozen=True)
class Tournament:
    game_spec: GameSpec
    participants: Sequence[Participant]
    """The first participant is the anchor of the ratings."""
    episode_count: int

    def __post_init__(self) -> None:
        if len(self.game_spec.sides) != 2:
            raise InputError(
                f"A tournament needs two sides, and {self.game_spec.label} has "
                f"{', '.join(self.game_spec.sides)}. Put its roles into two `teams`."
            )
        if not self._get_policies(self.game_spec.roles):
            raise InputError("No policy plays in that suite. Name another with --suite.")
        for role in self.game_spec.roles:
            self._select_player(role)

    def list_pairs(self) -> list[Pair]:
        """Return all ordered pairs, so that any two participants play from both sides."""
        return list(permutations(self.participants, 2))

    def build_group_specs(self, pair: Pair) -> list[GroupSpec]:
        """Return the specs in which `pair[0]` plays the first side and `pair[1]` the second."""
        lineup, versions = {}, {}
        for participant, roles in zip(pair, self.game_spec.sides.values(), strict=True):
            for role in roles:
                lineup[role] = self._select_player(role)
                if lineup[role].kind != "policy":
                    continue
                if isinstance(participant, PlayerSpec):
                    lineup[role] = participant
                else:
                    versions[role] = participant
        # Each pair has its own seeds, because the ratings assume independent results.
        pair_name = "-".join(map(get_participant_name, pair))
        lineup = {role: lineup[role] for role in self.game_spec.roles}
        group_specs = build_fixed_specs(
            self.game_spec, pair_name, "eval", self.episode_count, pair_name
        )
        return [replace(group_spec, lineup=lineup, versions=versions) for group_spec in group_specs]

    def build_report(
        self,
        episodes_by_pair: Mapping[Pair, Sequence[Episode]],
        tasks: TaskSample = NO_TASKS,
        max_dropped: float = 1.0,
    ) -> dict[str, Any]:
        """Return the output of `tiltyard tournament --json`."""
        all_episodes = [episode for episodes in episodes_by_pair.values() for episode in episodes]
        has_scores = bool(find_scored_games(all_episodes))
        cross_table: dict[str, dict[str, Any]] = {
            get_participant_name(participant): {} for participant in self.participants
        }
        for (row, column), episodes in episodes_by_pair.items():
            cell, reverse_episodes = {}, episodes_by_pair[column, row]
            if returns := self._average_sides(episodes, reverse_episodes, "returns"):
                cell["reward"] = tasks.estimate(returns, estimate_mean)
            if has_scores and (scores := self._average_sides(episodes, reverse_episodes, "scores")):
                cell["win_rate"] = tasks.estimate(scores, estimate_fraction)
            cross_table[get_participant_name(row)][get_participant_name(column)] = cell
        ratings = self._fit_ratings(episodes_by_pair, tasks) if has_scores else {}
        return {
            "anchor": get_participant_name(self.participants[0]),
            "episodes": self.episode_count,
            **tasks.describe(),
            "total_episodes": len(all_episodes),
            "scored_episodes": has_scores
            * sum(e.status == OK and bool(e.scores) for e in all_episodes),
            "dropped": count_dropped_episodes(all_episodes),
            "failed": any(has_too_many_drops(e, max_dropped) for e in episodes_by_pair.values()),
            "table": cross_table,
            "ratings": {name: vars(ratings[name]) for name in cross_table if name in ratings},
        }

    def _average_sides(
        self, as_first: Sequence[Episode], as_second: Sequence[Episode], field_name: str
    ) -> dict[int, float]:
        """Return a participant's mean over both sides, by each index at which both have a value."""
        first_roles, second_roles = self.game_spec.sides.values()
        means = {}
        for index, (first, second) in enumerate(zip(as_first, as_second, strict=True)):
            first_mean = _compute_side_mean(first, first_roles, field_name)
            second_mean = _compute_side_mean(second, second_roles, field_name)
            if first_mean is not None and second_mean is not None:
                means[index] = (first_mean + second_mean) / 2
        return means

    def _fit_ratings(
        self, episodes_by_pair: Mapping[Pair, Sequence[Episode]], tasks: TaskSample
    ) -> dict[str, Rating]:
        first_roles, _ = self.game_spec.sides.values()
        task_indices = {key: index for index, key in enumerate(dict.fromkeys(tasks.keys))}
        clusters: dict[int, list[PairwiseResult]] = defaultdict(list)
        for pair, episodes in episodes_by_pair.items():
            scores_by_cluster = defaultdict(list)
            for index, episode in enumerate(episodes):
                if (score := _compute_side_mean(episode, first_roles, "scores")) is not None:
                    task_index = task_indices[tasks.keys[index]] if tasks.is_clustered else 0
                    scores_by_cluster[task_index % MAX_RATING_CLUSTERS].append(score)
            first, second = map(get_participant_name, pair)
            for cluster_index, scores in scores_by_cluster.items():
                result = PairwiseResult((first,), (second,), sum(scores), len(scores), "sides")
                clusters[cluster_index].append(result)
        anchor = get_participant_name(self.participants[0])
        if tasks.is_clustered:
            return fit_clustered_ratings(list(clusters.values()), anchor)
        return fit_ratings(clusters[0], anchor)

    def _select_player(self, role: str) -> PlayerSpec:
        """Return the policy of `role`, else its fixed player, else the other side's policy.

        The fixed player applies only if a policy plays another role of the same side.
        """
        [side] = [roles for roles in self.game_spec.sides.values() if role in roles]
        if not self._get_policies([role]) and self._get_policies(side):
            return self._get_candidates([role])[0]
        policies = self._get_policies([role]) or self._get_policies(self.game_spec.roles)
        if len(policies) > 1:
            raise InputError(
                f"{' and '.join(policies)} could each play {role}. Choose with a suite, or with "
                f"players.{role}=policy:<name>."
            )
        return next(iter(policies.values()))

    def _get_policies(self, roles: Sequence[str]) -> dict[str, PlayerSpec]:
        """Return the policies that can play any of `roles`, by `policy:<name>`."""
        return {
            player.use: player for player in self._get_candidates(roles) if player.kind == "policy"
        }

    def _get_candidates(self, roles: Sequence[str]) -> list[PlayerSpec]:
        assignments = (
            assignment for _, assignments in self.game_spec.lineups for assignment in assignments
        )
        return [
            player
            for assignment in assignments
            if {*assignment.roles} & {*roles}
            for player in assignment.candidates
        ]


def _compute_side_mean(episode: Episode, roles: Sequence[str], field_name: str) -> float | None:
    """Return the mean of `returns` or `scores` over the seats of `roles`, or None if missing."""
    values_by_seat: dict[str, float] = getattr(episode, field_name)
    values = [
        values_by_seat[seat.seat]
        for seat in episode.seats
        if seat.role in roles and seat.seat in values_by_seat
    ]
    return fmean(values) if values and episode.status == OK else None
