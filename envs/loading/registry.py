"""Resolves the names in a config to a validated game, its tasks and the user's functions."""

import inspect
import json
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from tiltyard.configs.errors import InputError
from tiltyard.envs.game import Game
from tiltyard.envs.loading.importer import import_code, wrap_game_errors
from tiltyard.envs.loading.source_files import GameSource, find_source
from tiltyard.envs.request_types import to_json

# Each is imported on first use, so that a process imports only the games that it plays.
GAMES = {
    "android": "tiltyard.envs.games.android:Android",
    "code_duel": "tiltyard.envs.games.code_duel:CodeDuel",
    "courtroom": "tiltyard.envs.games.courtroom:Courtroom",
    "disaster": "tiltyard.envs.games.disaster:Disaster",
    "kuhn_poker": "tiltyard.envs.games.kuhn_poker:KuhnPoker",
    "werewolf": "tiltyard.envs.games.werewolf:Werewolf",
}
BRIDGES = {
    "dataset": "tiltyard.envs.bridges.dataset:DatasetGame",
    "http": "tiltyard.envs.bridges.http:HttpGame",
    "openenv": "tiltyard.envs.bridges.openenv:OpenEnvGame",
    "openspiel": "tiltyard.envs.bridges.openspiel:OpenSpielGame",
    "textarena": "tiltyard.envs.bridges.textarena:TextArenaGame",
}
BUILT_IN_GAMES = GAMES | BRIDGES


def load_built_in_game(name: str) -> type[Game]:
    game_class: type[Game] = pkgutil.resolve_name(BUILT_IN_GAMES[name])
    return game_class


def load_game(source: GameSource) -> type[Game]:
    """Import the game class `source.name`, from `source.root` unless it is built in."""
    if source.name in BUILT_IN_GAMES:
        return load_built_in_game(source.name)
    module_name, _, class_name = source.name.rpartition(":")
    if not module_name:
        raise InputError(
            f"game.name: there is no built-in game {source.name!r}. Write one of "
            f"{', '.join(BUILT_IN_GAMES)}, or file.py:Class for your own."
        )
    module = import_code(source, module_name)
    game_classes = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Game) and value is not Game
    }
    if class_name not in game_classes:
        raise InputError(
            f"game.name: {module_name} has no subclass of tiltyard.Game named {class_name!r}. "
            f"It has: {', '.join(game_classes) or 'none'}."
        )
    return game_classes[class_name]


def load_function(source: GameSource) -> Callable[..., Any]:
    """Import the function `source.name`, such as a credit rule or a matchmaker."""
    module_name, _, name = source.name.rpartition(":")
    return _get_function(import_code(source, module_name), module_name, name)


def load_functions(names: Iterable[str], directory: Path) -> dict[str, Callable[..., Any]]:
    """Import the functions `names` relative to `directory`, and return them keyed by name."""
    functions = {}
    for full_name in names:
        source = find_source(full_name, directory)
        module_name, _, name = source.name.rpartition(":")
        if not module_name:
            raise InputError(f"{name!r} names no module. Write file.py:name or module:name.")
        functions[full_name] = load_function(source)
    return functions


def create_game(game_class: type[Game], options: Mapping[str, Any]) -> Game:
    """Instantiate `game_class`. Raise `InputError` if it or `options` is invalid."""
    name = game_class.__name__
    if abstract_names := sorted(game_class.__abstractmethods__):
        raise InputError(f"{name} needs {' and '.join(abstract_names)}. Add that to the class.")
    if not inspect.iscoroutinefunction(game_class.play):
        raise InputError(f"{name}.play must be a coroutine. Write `async def play`.")
    with wrap_game_errors(f"Constructing {name}"):
        game = game_class(**options)
        roles, teams = game.roles, dict(game.teams)
    if (
        not isinstance(roles, tuple | list)
        or not all(isinstance(role, str) for role in roles)
        or not 0 < len(roles) == len(set(roles))
    ):
        raise InputError(
            f'{name}.roles is {roles!r}. Write a tuple of distinct names, such as ("solver",).'
        )
    team_roles = [role for team in teams.values() for role in team]
    if len(team_roles) > len(set(team_roles) & set(roles)) or teams.keys() & set(roles):
        raise InputError(
            f"{name}.teams is {teams!r}. Map names that are not roles to tuples of roles, with "
            "each role in one team at most."
        )
    return game


def load_tasks(game: Game, split: str) -> list[dict[str, Any]] | None:
    """Return a validated copy of `game.tasks(split)`, or None if `game` has no tasks."""
    call_description = f"{type(game).__name__}.tasks({split!r})"
    with wrap_game_errors(call_description):
        rows = game.tasks(split)
        if rows is None:
            return None
        tasks: list[dict[str, Any]] = json.loads(to_json(list(rows)))
    if not tasks:
        raise InputError(f"{call_description} returned no rows. Return at least one.")
    task_ids = set()
    for row_number, task in enumerate(tasks, start=1):
        if not isinstance(task, dict) or not isinstance(task.get("id"), str | int):
            raise InputError(
                f"Row {row_number} of {call_description} has no id. Give each row an 'id'."
            )
        if task["id"] in task_ids:
            raise InputError(
                f"Row {row_number} of {call_description} repeats the id {task['id']!r}."
            )
        task_ids.add(task["id"])
    return tasks


def _get_function(module: ModuleType, module_name: str, name: str) -> Callable[..., Any]:
    with wrap_game_errors(f"Importing {module_name}"):  # A module may import lazily.
        function = getattr(module, name, None)
    if not callable(function):
        raise InputError(f"{module_name} has no function {name!r}. Check the name.")
    return function  # type: ignore[no-any-return]
