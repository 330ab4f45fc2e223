"""What each group plays. A spec is a function of the config and the step, never of timing."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from tiltyard.configs.players import PlayerSpec
from tiltyard.configs.schema import Config
from tiltyard.envs.seeds import create_rng, derive_seed
from tiltyard.specs.game_spec import GameSpec, Tasks

Lineup = dict[str, PlayerSpec]
# Maps a policy's name to the league versions that the step's groups share as opponents.
GetOpponents = Callable[[str], Sequence[int]]
# By role and choice, the blind player's estimate of the choice's advantage.
Rankings = dict[str, dict[str, float]]


@dataclass(frozen=True)
class AdapterRef:
    """One version of one of the run's policies."""

    policy: str
    version: int

    @property
    def name(self) -> str:
        """The name under which an engine serves the adapter."""
        return f"{self.policy}@{self.version}"


@dataclass(frozen=True)
class GroupSpec:
    group_id: str
    step: int
    """The training step that learns from the group. 0 outside training."""
    split: str
    size: int
    label: str
    game: str
    options: dict[str, Any]
    seed: int
    """The game seed: even in training and odd in evaluation, so that the splits are disjoint."""
    sampling_seed: int
    task: dict[str, Any] | None
    lineup: Lineup
    versions: dict[str, int] = field(default_factory=dict)
    """By role, for policies and league members. A policy without a version is untrained."""
    is_training: bool = False
    """Only training groups branch, and only they go to the learners."""
    eval_version: int | None = None
    """The version that an evaluation measures."""
    rankings: Rankings = field(default_factory=dict)

    def get_episode_id(self, index: int) -> str:
        return f"{self.group_id}-{index:03d}"

    def with_version(self, version: int | None) -> "GroupSpec":
        """Return a copy whose policies play `version`, or are untrained if that is None."""
        roles = [role for role, player in self.lineup.items() if player.kind == "policy"]
        versions = {} if version is None else dict.fromkeys(roles, version)
        return replace(self, versions=versions, eval_version=None if self.is_training else version)

    def with_substitute(
        self, use: str, temperature: float | None = None, kept_roles: Collection[str] = ()
    ) -> "GroupSpec":
        """Return a copy with the player `use` in the policies' seats, except in `kept_roles`.

        It plays at each policy's temperature, unless `temperature` is given.
        """
        update = {"use": use} if temperature is None else {"use": use, "temperature": temperature}
        substitutes = {
            role: player.model_copy(update=update)
            for role, player in self.lineup.items()
            if player.kind == "policy" and role not in kept_roles
        }
        return replace(
            self,
            group_id=f"{use}-{self.group_id}",
            lineup=self.lineup | substitutes,
            versions={role: v for role, v in self.versions.items() if role not in substitutes},
        )


def get_rollout_version(step: int, max_staleness: int, push_every: int) -> int:
    """Return the oldest pushed version that `step` may learn from. Step `s` updates `s - 1`."""
    oldest_version = max(0, step - 1 - max_staleness)
    return math.ceil(oldest_version / push_every) * push_every


def build_training_specs(
    config: Config,
    game_specs: Sequence[GameSpec],
    step: int,
    get_opponents: GetOpponents = lambda _: (0,),
) -> list[GroupSpec]:
    """Return the specs of `step`. With `mid_game` branching, each stands for a trunk's groups."""
    spec_count = config.train.groups_per_step // config.groups_per_spec
    version = get_rollout_version(step, config.rollout.max_staleness, config.train.push_every)
    weights = tuple(game_spec.weight for game_spec in game_specs)
    group_specs = []
    for index in range(spec_count):
        key = (config.seed, "train", step, index)
        game_index, position = _select_game(weights, (step - 1) * spec_count + index)
        game_spec, task = game_specs[game_index], None
        if game_spec.tasks:
            epoch, offset = divmod(position, len(game_spec.tasks))
            task = game_spec.tasks[
                _shuffle_indices(len(game_spec.tasks), config.seed, epoch)[offset]
            ]
        spec = _build_spec(game_spec, f"train-{step:06d}-{index:04d}", "train", task, key)
        spec = replace(spec, step=step, size=config.rollout.group_size, is_training=True)
        league_versions = {
            role: create_rng(*key, "opponent", player.name).choice(get_opponents(player.name))
            for role, player in spec.lineup.items()
            if player.kind == "league"
        }
        versions = spec.with_version(version).versions | league_versions
        group_specs.append(replace(spec, versions=versions))
    return group_specs


def build_fixed_specs(
    game_spec: GameSpec, id_prefix: str, split: str, count: int, *seed_key: str
) -> list[GroupSpec]:
    """Return `count` single-episode specs, with the same seeds, tasks and lineups in every run."""
    return [
        _build_spec(
            game_spec,
            f"{id_prefix}-{index:04d}",
            split,
            _get_fixed_task(game_spec.tasks, index),
            (split, *seed_key, index),
        )
        for index in range(count)
    ]


def build_side_specs(game_spec: GameSpec, group_specs: Sequence[GroupSpec]) -> dict[int, GroupSpec]:
    """Return, by index, each self-play spec with the base in place of all but one side's policies.

    The sides alternate over `group_specs`, which are from `build_fixed_specs`, and over the
    repetitions of each task. So the added cost does not grow with the number of sides.
    """
    side_specs = {}
    for index, spec in enumerate(group_specs):
        policy_sides = [
            roles
            for roles in game_spec.sides.values()
            if any(spec.lineup[role].kind == "policy" for role in roles)
        ]
        if len(policy_sides) > 1:
            repetition, position = divmod(index, len(game_spec.tasks or [None]))
            kept_roles = policy_sides[(repetition + position) % len(policy_sides)]
            side_spec = spec.with_substitute("base", kept_roles=kept_roles)
            side_specs[index] = replace(side_spec, group_id=f"side-{spec.group_id}")
    return side_specs


def enumerate_lineups(game_spec: GameSpec) -> Iterator[tuple[float, Lineup]]:
    """Yield the probability of every lineup that can be sampled, and the lineup."""
    for weight, assignments in game_spec.lineups:
        scale = weight / sum(other_weight for other_weight, _ in game_spec.lineups)
        scale /= math.prod(sum(player.weight for player in a.candidates) for a in assignments)
        for players in itertools.product(*(a.candidates for a in assignments)):
            lineup = {r: p for a, p in zip(assignments, players, strict=True) for r in a.roles}
            yield scale * math.prod(player.weight for player in players), lineup


def _build_spec(
    game_spec: GameSpec,
    group_id: str,
    split: str,
    task: dict[str, Any] | None,
    key: tuple[str | int, ...],
) -> GroupSpec:
    """Return a single-episode spec, whose lineup and seeds are derived from `key`."""
    weights = [weight for weight, _ in game_spec.lineups]
    [(_, assignments)] = create_rng(*key, "lineups").choices(game_spec.lineups, weights)
    lineup: Lineup = {}
    for assignment in assignments:
        weights = [player.weight for player in assignment.candidates]
        [player] = create_rng(*key, "lineup", assignment.name).choices(
            assignment.candidates, weights
        )
        lineup |= dict.fromkeys(assignment.roles, player)
    return GroupSpec(
        group_id=group_id,
        step=0,
        split=split,
        size=1,
        label=game_spec.label,
        game=game_spec.game,
        options=game_spec.options,
        seed=2 * derive_seed(*key, "game") + (split == "eval"),
        sampling_seed=derive_seed(*key, "sampling"),
        task=task,
        lineup={role: lineup[role] for role in game_spec.roles},
    )


def _select_game(weights: Sequence[float], group_index: int) -> tuple[int, int]:
    """Return the game index of a run's `group_index`-th group, and that game's earlier group count.

    Games alternate in proportion to `weights`, so neither value needs any state.
    """
    for game_index, weight in enumerate(weights[:-1]):
        fraction = weight / sum(weights[game_index:])
        earlier_count = math.ceil(group_index * fraction)
        if math.ceil((group_index + 1) * fraction) > earlier_count:
            return game_index, earlier_count
        group_index -= earlier_count
    return len(weights) - 1, group_index


def _get_fixed_task(tasks: Tasks, index: int) -> dict[str, Any] | None:
    """Return the `index`-th task of a fixed, repeating shuffle, or None if there are no tasks."""
    return tasks[_shuffle_indices(len(tasks), "eval")[index % len(tasks)]] if tasks else None


@lru_cache(maxsize=32)
def _shuffle_indices(count: int, *key: str | int) -> list[int]:
    return create_rng(*key, "tasks").sample(range(count), count)
