"""Assigns players to a game's roles, from a config's lineups and the game's defaults."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from tiltyard.configs.errors import InputError
from tiltyard.configs.players import PlayerCandidates, PlayerSpec
from tiltyard.configs.section import suggest_name
from tiltyard.envs.game import Game

Tasks = list[dict[str, Any]] | None
# The roles of each team, and each role that is in no team.
Sides = Mapping[str, tuple[str, ...]]


@dataclass(frozen=True)
class RoleAssignment:
    """A role or a team. One player, sampled from `candidates`, plays all of its `roles`."""

    name: str
    roles: tuple[str, ...]
    candidates: tuple[PlayerSpec, ...]


@dataclass(frozen=True)
class GameSpec:
    """A game with its options, its tasks and its weighted lineups."""

    label: str
    game: str
    options: dict[str, Any]
    tasks: Tasks
    roles: tuple[str, ...]
    sides: dict[str, tuple[str, ...]]
    lineups: tuple[tuple[float, tuple[RoleAssignment, ...]], ...]
    weight: float = 1.0
    tasks_are_levels: bool = False

    def iter_players(self) -> Iterator[PlayerSpec]:
        """Yield every candidate of every lineup, with repetitions."""
        return (
            player
            for _, assignments in self.lineups
            for assignment in assignments
            for player in assignment.candidates
        )


def get_sides(game: Game) -> dict[str, tuple[str, ...]]:
    """Return the roles of each team by its name. A role that is in no team is a side alone."""
    teams = {name: tuple(roles) for name, roles in game.teams.items()}
    return teams | {r: (r,) for r in game.roles if not any(r in team for team in teams.values())}


def are_opponents(sides: Sides, role: str, other_role: str) -> bool:
    return role != other_role and not any({role, other_role} <= {*side} for side in sides.values())


def check_role_names(
    candidates: PlayerCandidates, games: Sequence[Game], config_section: str
) -> None:
    """Raise `InputError` if a key of `candidates` is a role or team of none of `games`."""
    valid_names = {name for game in games for name in (*game.roles, *game.teams)}
    for name in candidates.keys() - valid_names:
        raise InputError(
            f"{config_section}.{name}: the game has no such role. {suggest_name(name, valid_names)}"
        )


def assign_roles(game: Game, *sources: PlayerCandidates) -> tuple[RoleAssignment, ...]:
    """Return assignments that cover each role once.

    Earlier `sources` take precedence, and the game's defaults come last. Within one source, a role
    takes precedence over its team.
    """
    try:
        defaults: PlayerCandidates = {
            name: (PlayerSpec(use=use),) for name, use in game.default_players.items()
        }
    except ValidationError as error:
        raise InputError(f"The game's default_players: {error.errors()[0]['msg']}") from None
    fallback: PlayerCandidates = dict.fromkeys(game.roles, (PlayerSpec(use="policy:main"),))
    roles_by_name = {role: (role,) for role in game.roles} | get_sides(game)
    assignments, unassigned_roles = [], set(game.roles)
    for source in (*sources, defaults, fallback):
        for name, all_roles in roles_by_name.items():
            if name in source and (roles := tuple(r for r in all_roles if r in unassigned_roles)):
                assignments.append(RoleAssignment(name, roles, source[name]))
                unassigned_roles -= set(roles)
    for assignment in assignments:
        for player in assignment.candidates:
            if player.kind == "script" and player.name not in game.scripts:
                raise InputError(
                    f"players.{assignment.name}: the game has no script {player.name!r}. "
                    + suggest_name(player.name, game.scripts)
                )
    return tuple(assignments)
