"""Resolves the games that a config trains on, and the suites that it evaluates."""

from collections import Counter
from dataclasses import dataclass, replace

from tiltyard.configs.errors import InputError
from tiltyard.configs.loading import resolve_config_paths, validate_config
from tiltyard.configs.players import PlayerCandidates, PlayerSpec
from tiltyard.configs.schema import Config, GameConfig, SuiteConfig
from tiltyard.envs.curriculum import load_curriculum
from tiltyard.envs.game import Game
from tiltyard.envs.loading.registry import create_game, load_tasks
from tiltyard.specs.game_spec import GameSpec, Tasks, assign_roles, check_role_names, get_sides
from tiltyard.specs.user_code import UserCode

DEFAULT_SUITE = "default"


@dataclass(frozen=True)
class SuiteSpec:
    game_spec: GameSpec
    episode_count: int
    blind_tasks: Tasks
    """The training tasks on which the blind player is fitted."""


def collect_user_code(config: Config, code: UserCode) -> Config:
    """Add the user's files to `code`, and return `config` with their paths inside `code`."""
    data = resolve_config_paths(
        config.model_dump(exclude_unset=True),
        {"code": code.add_source, "function": code.add_source},
    )
    data = resolve_config_paths(data, {"data_pattern": code.add_data_pattern})
    return validate_config(resolve_config_paths(data, {"data_file": code.add_option_file}))


def resolve_game_specs(config: Config, code: UserCode) -> list[GameSpec]:
    """Return the spec of each training game."""
    games = [create_game(code.load_game(c.name), c.options) for c in config.game_configs]
    for game in games:  # Only to report errors early: the orchestrator loads its own.
        load_curriculum(game)
    for _, candidates in _list_lineups(config):
        check_role_names(candidates, games, "players")
    game_specs = [
        _build_game_spec(config, game_config, game, "train")
        for game_config, game in zip(config.game_configs, games, strict=True)
    ]
    for label, count in Counter(game_spec.label for game_spec in game_specs).items():
        if count > 1:
            raise InputError(f"{count} of [[games]] are called {label}. Give each its own label.")
    return game_specs


def resolve_suites(
    config: Config, code: UserCode, game_specs: list[GameSpec]
) -> dict[str, SuiteSpec]:
    """Return a suite for each training game, followed by those that `config` names."""
    game_configs = {spec.label: c for spec, c in zip(game_specs, config.game_configs, strict=True)}
    default_suites = {
        label if config.games else DEFAULT_SUITE: SuiteConfig(game=label) for label in game_configs
    }
    suites = {}
    for name, suite in (default_suites | config.eval.suites).items():
        label = suite.game or next(iter(game_configs))
        game_config = game_configs.get(label) or GameConfig(name=label)
        options = game_config.options | suite.options
        game_config = game_config.model_copy(update={"options": options})
        game = create_game(code.load_game(game_config.name), options)
        check_role_names(suite.players, [game], f"eval.suites.{name}.players")
        game_spec = _replace_league(
            _build_game_spec(config, game_config, game, "eval", suite.players)
        )
        loaded_tasks = [
            s.tasks for s in game_specs if (s.game, s.options) == (game_spec.game, options)
        ]
        tasks = loaded_tasks[0] if loaded_tasks else load_tasks(game, "train")
        if (tasks is None) != (game_spec.tasks is None):
            raise InputError("The game has tasks for one split only. Give rows for train and eval.")
        tasks = tasks and tasks[:: max(1, len(tasks) // config.eval.blind_groups)]
        suites[name] = SuiteSpec(game_spec, suite.episodes or config.eval.episodes, tasks)
    return suites


def get_game_label(game_config: GameConfig) -> str:
    return game_config.label or game_config.name.rpartition(":")[2]


def _list_lineups(config: Config) -> list[tuple[float, PlayerCandidates]]:
    """Return the weight and the candidates of each lineup."""
    return [(lineup.weight, lineup.players) for lineup in config.lineups] or [(1.0, config.players)]


def _build_game_spec(
    config: Config, game_config: GameConfig, game: Game, split: str, *overrides: PlayerCandidates
) -> GameSpec:
    if game.single_worker and config.rollout.workers > 1:
        raise InputError(
            f"{get_game_label(game_config)} keeps one state outside the run, which several workers "
            "cannot share. Set rollout.workers = 1, or give each episode a state of its own."
        )
    return GameSpec(
        label=get_game_label(game_config),
        game=game_config.name,
        options=game_config.options,
        tasks=load_tasks(game, split),
        roles=tuple(game.roles),
        sides=get_sides(game),
        lineups=tuple(
            (weight, assign_roles(game, *overrides, candidates))
            for weight, candidates in _list_lineups(config)
        ),
        weight=game_config.weight,
        tasks_are_levels=game.tasks_are_levels,
    )


def _replace_league(game_spec: GameSpec) -> GameSpec:
    """Return a copy with each league's policy in its seats, since a league changes during a run."""

    def replace_player(player: PlayerSpec) -> PlayerSpec:
        policy = player.model_copy(update={"use": f"policy:{player.name}"})
        return policy if player.kind == "league" else player

    lineups = tuple(
        (
            weight,
            tuple(
                replace(a, candidates=tuple(map(replace_player, a.candidates))) for a in assignments
            ),
        )
        for weight, assignments in game_spec.lineups
    )
    return replace(game_spec, lineups=lineups)
