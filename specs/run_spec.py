"""A config resolved into plain data: its games, suites, players and models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tiltyard.configs.engine_args import check_engine_args
from tiltyard.configs.errors import InputError
from tiltyard.configs.loading import LoadedConfig
from tiltyard.configs.players import PlayerKind, PlayerSpec
from tiltyard.configs.schema import BASE_MODEL, Config, PolicyConfig, get_model_section
from tiltyard.configs.section import suggest_name
from tiltyard.envs.http_client import read_api_key
from tiltyard.records.adapter import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, Adapter
from tiltyard.records.atomic_files import read_files
from tiltyard.specs.game_spec import GameSpec
from tiltyard.specs.input_copies import InputCopies
from tiltyard.specs.league import MATCHMAKERS
from tiltyard.specs.model_digest import hash_local_model
from tiltyard.specs.model_revision import resolve_commit_hash
from tiltyard.specs.resolution import (
    SuiteSpec,
    collect_user_code,
    resolve_game_specs,
    resolve_suites,
)
from tiltyard.specs.user_code import UserCode

# File contents by relative path.
Files = dict[str, bytes]


@dataclass(frozen=True)
class ModelMetadata:
    """The facts about one model that only torch and transformers can read."""

    context: int
    tokenizer_files: Files
    end_ids: tuple[int, ...]
    adapters: dict[str, Adapter]
    """By directory, the PEFT adapters that play on this model or that a policy starts from."""


@dataclass(frozen=True)
class RunSpec:
    """Everything that a worker or learner needs, since nodes share no files."""

    config: Config
    """Lists every policy and each model's commit, and with `metadata` each model's context."""
    code: UserCode
    game_specs: list[GameSpec]
    suites: dict[str, SuiteSpec]
    players: frozenset[PlayerSpec]
    """Every player that can get a seat."""
    model_names: tuple[str, ...]
    """The other models that play, except remote ones, followed by `BASE_MODEL`."""
    tokenizer_files: Files
    """An existing run's copy of the base model's tokenizer, which replaces the model's own."""
    adapter_files: dict[str, Files]
    """By the directory that the config names. With `metadata`, a pickled copy omits these."""
    model_digests: dict[str, dict[str, str]]
    """By model name and file name. A model on the hub has none."""
    metadata: Mapping[str, ModelMetadata] = field(default_factory=dict)
    """By model name. Empty until `with_metadata`."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | ({"adapter_files": {}} if self.metadata else {})

    @property
    def adapters(self) -> dict[str, Adapter]:
        return self.metadata[BASE_MODEL].adapters if self.metadata else {}

    @property
    def served_model_names(self) -> tuple[str, ...]:
        """The models that need an engine."""
        uses_base_model = any(player.uses_base_model for player in self.players)
        return self.model_names if uses_base_model else self.model_names[:-1]

    def with_metadata(self, metadata: Mapping[str, ModelMetadata]) -> "RunSpec":
        contexts = {name: model.context for name, model in metadata.items()}
        config = self.config.with_model_values("context", contexts)
        return replace(self, config=config, tokenizer_files={}, metadata=metadata)


def resolve_run_spec(
    loaded: LoadedConfig,
    copies: InputCopies | None = None,
    is_training: bool = True,
    substitutes: Sequence[PlayerSpec] = (),
) -> RunSpec:
    """Return the spec without its `metadata`, or raise `InputError`. This imports no torch.

    `substitutes` are players that the config's lineups do not name, such as a tournament's anchor.
    """
    copies = copies or InputCopies()
    check_engine_args(loaded.config.engine.args, "engine")
    for name, model in loaded.config.models.items():
        check_engine_args(model.engine.args if model.engine else (), f"models.{name}.engine")
    code = UserCode(loaded.base_directory)
    config = collect_user_code(loaded.config, code)
    game_specs = resolve_game_specs(config, code)
    suites = resolve_suites(config, code, game_specs)
    code.load_function(config.league.draw, MATCHMAKERS)
    if is_training and config.branching.kind == "mid_game" and config.branching.trunk:
        substitutes = [config.branching.trunk]
        check_substitute(config.branching.trunk, game_specs, code)
    all_specs = [*game_specs, *(suite.game_spec for suite in suites.values())]
    players = frozenset([*substitutes, *(p for spec in all_specs for p in spec.iter_players())])

    def list_names(*kinds: PlayerKind) -> list[str]:
        return sorted({player.name for player in players if player.kind in kinds})

    policies = {n: config.policies.get(n, PolicyConfig()) for n in list_names("policy", "league")}
    if is_training:
        _check_trainable(game_specs, {*config.policies, *policies})
    for name in list_names("model"):
        if name not in config.models:
            raise InputError(
                f"model:{name} needs a table [models.{name}]. {suggest_name(name, config.models)}"
            )
        if config.models[name].url:
            read_api_key(config.models[name].key_env, f"models.{name}.key_env", InputError)
    model_names = (*(n for n in list_names("model") if not config.models[n].url), BASE_MODEL)
    revisions = {
        name: resolve_commit_hash(config.get_model_config(name), get_model_section(name))
        for name in model_names
    }
    config = config.with_model_values("revision", revisions)
    directories = {*list_names("adapter"), *(p.start for p in policies.values() if p.start)}
    return RunSpec(
        config.model_copy(update={"policies": policies}),
        code,
        game_specs,
        suites,
        players,
        model_names,
        read_files(copies.tokenizer) if copies.tokenizer else {},
        {name: _read_adapter_files(copies.adapters.get(name, Path(name))) for name in directories},
        {name: hash_local_model(config, name) for name in model_names},
    )


def check_substitute(player: PlayerSpec, game_specs: Sequence[GameSpec], code: UserCode) -> None:
    """Raise `InputError` unless `player` can take a policy's seats in each of `game_specs`."""
    if player.kind in ("policy", "league"):
        raise InputError(f"{player.use} cannot stand in for a policy. Name a fixed player.")
    for game_spec in game_specs:
        scripts = code.load_game(game_spec.game)(**game_spec.options).scripts
        if player.kind == "script" and player.name not in scripts:
            raise InputError(
                f"{game_spec.label} has no script {player.name!r}. "
                + suggest_name(player.name, scripts)
            )


def _read_adapter_files(directory: Path) -> Files:
    try:
        return {
            n: (directory / n).read_bytes() for n in (ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE)
        }
    except OSError as error:
        raise InputError(
            f"{directory} holds no LoRA adapter ({error}). Name the directory that contains "
            f"{ADAPTER_CONFIG_FILE}."
        ) from None


def _check_trainable(game_specs: list[GameSpec], policy_names: set[str]) -> None:
    players = [p for spec in game_specs for p in spec.iter_players() if p.kind == "policy"]
    trained_names = {player.name for player in players}
    if not trained_names:
        raise InputError("No role is played by a policy. Give one to policy:main in [players].")
    for name in policy_names - trained_names:
        raise InputError(
            f"The config mentions the policy {name}, but no role is played by policy:{name} in "
            f"training. Give it a role, or correct the name. {suggest_name(name, trained_names)}"
        )
    if any(player.temperature == 0 for player in players):
        raise InputError("A policy cannot learn from greedy play. Raise its temperature.")
