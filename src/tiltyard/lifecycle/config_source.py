"""Loads a config from a preset, a file, a mapping or a run, and pins it to a run's inputs."""

import contextlib
import json
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

from tiltyard.configs.changes import diff_configs
from tiltyard.configs.errors import InputError
from tiltyard.configs.loading import (
    LoadedConfig,
    PathKind,
    apply_overrides,
    list_presets,
    load_config,
    resolve_config_paths,
    validate_config,
)
from tiltyard.configs.schema import Config, ModelConfig
from tiltyard.lifecycle.saved_inputs import find_adapter_copies, holds_adapter
from tiltyard.records.adapter import ADAPTER_CONFIG_FILE
from tiltyard.records.checkpoints import list_checkpoint_steps
from tiltyard.records.paths import relocate_job_path, resolve_existing_path
from tiltyard.records.run_directory import RunDirectory
from tiltyard.specs.input_copies import InputCopies

ConfigSource = str | Path | Mapping[str, Any]


@dataclass(frozen=True)
class SavedConfig(LoadedConfig):
    """A config that was read from a run."""

    adapter_copies: Mapping[str, Path] = field(default_factory=dict)
    """The run's copies, by original directory, of the adapters that no override names."""


def load_config_source(
    source: ConfigSource, overrides: Mapping[str, Any] | None
) -> tuple[LoadedConfig, RunDirectory | None]:
    """Return the config of `source`, and its run if `source` is a run directory."""
    if isinstance(source, Mapping) or not resolve_existing_path(source).is_dir():
        return load_config(source, overrides), None
    run = RunDirectory(resolve_existing_path(source))
    if str(source) in list_presets() and not run.exists:
        return load_config(source, overrides), None
    run.read_info()  # This raises an error unless the directory is a readable run.
    return load_saved_config(run, overrides), run


def load_saved_config(run: RunDirectory, overrides: Mapping[str, Any] | None = None) -> SavedConfig:
    """Load `config.toml`, or its copy in `run.json` if the file is missing or truncated."""
    run.check_links()
    source = tomllib.loads(run.read_info()["config"]) if is_config_file_damaged(run) else run.config
    try:
        loaded = load_config(source, overrides, base_directory=run.code)
    except InputError:
        if isinstance(source, Path):
            read_config_file(run)  # If the file is at fault, and no override, this names it.
        raise
    copies = find_adapter_copies(run)

    def discard_copy(directory: str) -> str:
        copies.pop(str(Path(directory).expanduser().resolve()), None)
        return directory

    for key, value in (overrides or {}).items():
        resolve_config_paths(apply_overrides({}, {key: value}), {"adapter": discard_copy})
    return SavedConfig(_relocate_paths(loaded.config), loaded.base_directory, loaded.name, copies)


def is_config_file_damaged(run: RunDirectory) -> bool:
    """Return whether `config.toml` is missing or truncated, but has a copy.

    Deleting whole sections from its end is an edit, unless that changes what is trained.
    """
    recorded = run.read_info().get("config", "").encode()
    actual = run.config.read_bytes() if run.config.is_file() else b""
    missing = recorded[len(actual) :]
    if not (recorded.startswith(actual) and b"[" in missing):
        return False
    if missing.lstrip().startswith(b"["):
        with contextlib.suppress(InputError):
            changes = diff_configs(read_trained_config(run), read_config_file(run))
            return not all(change.is_harmless for change in changes)
    return True


def read_config_file(run: RunDirectory) -> Config:
    """Return `config.toml` as it is now, with its paths as they were saved."""
    try:
        return _parse_config(run.config.read_text("utf-8-sig"))
    except (OSError, ValueError, RecursionError, InputError) as error:
        raise InputError(f"{run.config} is not a valid config. Restore it. ({error})") from None


def read_trained_config(run: RunDirectory) -> Config:
    """Return the config of the last attempt, regardless of later edits to `config.toml`."""
    if text := run.read_info().get("config"):
        return _parse_config(text)
    # Format 1 has no copy, but its adapters record their rank and alpha.
    config = read_config_file(run)
    policies = dict(config.policies)
    for _, directory in run.list_adapters():
        policy = policies.get(directory.parent.name)
        with contextlib.suppress(OSError, ValueError, KeyError):  # Its readers name the damage.
            saved = json.loads((directory / ADAPTER_CONFIG_FILE).read_bytes())
            if policy and not policy.start:
                values = {"rank": saved["r"], "alpha": saved["lora_alpha"]}
                policies[directory.parent.name] = policy.model_copy(update=values)
    return config.model_copy(update={"policies": policies})


def _parse_config(text: str) -> Config:
    return _relocate_paths(validate_config(tomllib.loads(text)))


def _relocate_paths(config: Config) -> Config:
    data = config.model_dump(mode="json", exclude_unset=True)
    resolvers = dict.fromkeys(get_args(PathKind), relocate_job_path)
    return validate_config(resolve_config_paths(data, resolvers))


def pin_model_revisions(
    loaded: LoadedConfig, run: RunDirectory | None
) -> tuple[LoadedConfig, InputCopies]:
    """Return `loaded` with the model commits and contexts of `run`, and the copies to read.

    A run is thus unaffected by changes on the hub. A config file or an override selects an
    adapter's original directory, as long as that exists, so that a change there is noticed.
    """
    adapters = dict(loaded.adapter_copies) if isinstance(loaded, SavedConfig) else {}
    if not (run and run.exists and (info := run.read_info())):
        return loaded, InputCopies(None, adapters)
    adapters |= {
        directory: copy
        for directory, copy in find_adapter_copies(run).items()
        if directory in adapters or not holds_adapter(Path(directory))
    }
    if not list_checkpoint_steps(run):
        return loaded, InputCopies(None, adapters)
    new_config, old_config = loaded.config, read_trained_config(run)
    old_models = _get_model_sections(old_config)

    def pin_model(key: str, model: ModelConfig) -> ModelConfig:
        if key not in old_models or old_models[key].name != model.name:
            return model
        values: dict[str, Any] = {"context": model.context or old_models[key].context}
        if model.revision in (None, info.get("asked_revisions", {}).get(key)):
            values["revision"] = old_models[key].revision
        return model.model_copy(update=values)

    models = {name: pin_model(f"models.{name}", model) for name, model in new_config.models.items()}
    config = new_config.model_copy(
        update={"model": pin_model("model", new_config.model), "models": models}
    )
    # The run's tokenizer contains `model.chat_template`, so it is stale once that key is removed.
    is_template_removed = old_config.model.chat_template and not config.model.chat_template
    has_tokenizer = old_config.model.name == config.model.name and not is_template_removed
    return replace(loaded, config=config), InputCopies(
        run.tokenizer if has_tokenizer else None, adapters
    )


def get_requested_revisions(config: Config) -> dict[str, str]:
    """Return the branches, tags or commits that `config` sets, by the model's section key."""
    return {
        key: model.revision for key, model in _get_model_sections(config).items() if model.revision
    }


def _get_model_sections(config: Config) -> dict[str, ModelConfig]:
    """Return `[model]` and each `[models.<name>]`, by dotted key."""
    return {
        "model": config.model,
        **{f"models.{name}": model for name, model in config.models.items()},
    }
