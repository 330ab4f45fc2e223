"""Lets a run's code be imported, and its servers be contacted, only if this account trusts them.

Anyone can write a run's files, so the evidence is kept in the account's state directory. Each
record is an empty file, named by a digest of the run's id and of what is trusted.
"""

import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tiltyard.configs.credentials import redact_credentials
from tiltyard.configs.errors import InputError
from tiltyard.configs.loading import FUNCTIONS_OPTION
from tiltyard.configs.schema import Config, GameConfig
from tiltyard.lifecycle.config_source import load_saved_config
from tiltyard.lifecycle.disclosure import format_file_names
from tiltyard.records.paths import redact_uri
from tiltyard.records.run_directory import RunDirectory

if TYPE_CHECKING:
    from tiltyard.specs.run_spec import RunSpec

IMPORTABLE_SUFFIXES = (".py", ".pyc", ".so")
# Of the built-in games' options, only these name code or a server.
SENSITIVE_OPTIONS = (FUNCTIONS_OPTION, "url", "key_env")
# A string in `engine.args` such as `package.Class` or `host:4317`, which vLLM imports or contacts.
QUALIFIED_NAME_PATTERN = re.compile(r"[.:/]")

logger = logging.getLogger(__name__)


def require_trust(
    run: RunDirectory | None, trust: bool, training_config: Config | None = None
) -> None:
    """Raise `InputError` if `run` has code or servers that this account has not trusted.

    Call this before the config of `run` is resolved. With `trust`, they are recorded as trusted
    instead. The upload settings of `training_config` count too, if `run` named them.
    """
    if not run:
        return
    config = load_saved_config(run).config  # This refuses links that lead out of `run`.
    settings, files = _list_sensitive_settings(config), _read_code(run)
    records: dict[Path, dict[str, Any]] = {}
    if settings or any(name.endswith(IMPORTABLE_SUFFIXES) for name in files):
        records[_get_content_record(run, settings, files)] = settings
    for key, value in _list_upload_settings(training_config) if training_config else ():
        if (key, value) in _list_upload_settings(config):
            shown_value = redact_uri(value) if key == "mirror" else value
            records[_get_record(run, key, value)] = {key: shown_value}
    if all(map(os.path.exists, records)) or _is_in_own_directory(run):
        return
    if not trust:
        listed_settings = {key: value for items in records.values() for key, value in items.items()}
        raise InputError(_describe_untrusted_run(listed_settings, sorted(files)))
    _write_records(list(records))


def record_trust(run: RunDirectory, run_spec: "RunSpec", is_new_run: bool) -> None:
    """Trust `run` with the code and servers of `run_spec`, which this account is training.

    If this command created `run`, the account's later edits in that directory are trusted too.
    """
    config = run_spec.config
    records = [_get_content_record(run, _list_sensitive_settings(config), run_spec.code.files)]
    records += [_get_record(run, key, value) for key, value in _list_upload_settings(config)]
    if is_new_run and run.code.is_dir():
        records.append(_get_directory_record(run))
    _write_records(records)


def _list_upload_settings(config: Config) -> list[tuple[str, Any]]:
    """Return the dotted keys and values that decide who receives the data of a training run."""
    settings = {
        "mirror": config.mirror,
        "wandb.entity": config.wandb.entity,
        "wandb.transcripts": config.wandb.transcripts,
    }
    return [(key, value) for key, value in settings.items() if value]


def _list_sensitive_settings(config: Config) -> dict[str, Any]:
    """Return the values in `config` that name code or a server, or that user code receives."""
    settings: dict[str, Any] = {}
    for key, game in _iter_games(config):
        is_user_code = ":" in game.name
        if is_user_code:
            settings[key] = game.name
        for option, value in game.options.items():
            if is_user_code or option in SENSITIVE_OPTIONS:
                settings[f"{key.rpartition('.')[0]}.options.{option}"] = value
    rules = {f"policies.{name}.credit": policy.credit for name, policy in config.policies.items()}
    rules["league.draw"] = config.league.draw
    settings |= {key: name for key, name in rules.items() if ":" in name}
    engines = {"engine": config.engine}
    for name, model in config.models.items():
        if model.url:
            settings |= {f"models.{name}.url": model.url, f"models.{name}.key_env": model.key_env}
        if model.engine:
            engines[f"models.{name}.engine"] = model.engine
    for key, engine in engines.items():
        settings |= {f"{key}.args.{n}": v for n, v in engine.args.items() if _has_qualified_name(v)}
    return {key: value for key, value in settings.items() if value is not None}


def _iter_games(config: Config) -> Iterator[tuple[str, GameConfig]]:
    """Yield each game of training or of a suite, with the dotted key of its name."""
    for index, game in enumerate(config.game_configs):
        yield "game.name" if config.game else f"games.{index}.name", game
    user_games = [game.name for game in config.game_configs if ":" in game.name]
    for name, suite in config.eval.suites.items():
        # A suite that names a label, or no game, may pass its options to any of the run's games.
        is_indirect = user_games and suite.options and ":" not in (suite.game or "")
        game_name = user_games[0] if is_indirect else suite.game or "default"
        yield f"eval.suites.{name}.game", GameConfig(name=game_name, options=suite.options)


def _has_qualified_name(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_qualified_name, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(QUALIFIED_NAME_PATTERN.search(value))


def _read_code(run: RunDirectory) -> dict[str, bytes]:
    """Return everything that an import could reach in `run.code`, by relative path."""
    files = {}
    try:
        # Python prefers cached bytecode to the source, so a cache is either deleted or counted.
        for cache_directory in list(run.code.rglob("__pycache__")):
            shutil.rmtree(cache_directory, ignore_errors=True)
        for path in run.code.rglob("*"):
            if path.is_file():
                files[path.relative_to(run.code).as_posix()] = path.read_bytes()
            elif path.is_symlink():
                files[f"{path.relative_to(run.code).as_posix()} -> {path.readlink()}"] = b""
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None
    return files


def _is_in_own_directory(run: RunDirectory) -> bool:
    """Return whether this account created `run` where it is, and owns its config and its code."""
    try:
        paths = [run.config, run.code, *run.code.rglob("*")]
        return _get_directory_record(run).exists() and all(
            path.lstat().st_uid == os.getuid() for path in paths
        )
    except OSError:
        return False


def _get_directory_record(run: RunDirectory) -> Path:
    # A download from a mirror replaces the directory `code/`, and so changes its inode.
    return _get_record(run, "directory", str(run.path.resolve()), run.code.stat().st_ino)


def _get_content_record(
    run: RunDirectory, settings: Mapping[str, Any], files: Mapping[str, bytes]
) -> Path:
    file_digests = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    return _get_record(run, "content", settings, file_digests)


def _get_record(run: RunDirectory, *facts: Any) -> Path:
    text = json.dumps([run.read_info().get("id"), *facts], sort_keys=True)
    return _get_records_directory() / hashlib.sha256(text.encode()).hexdigest()


def _get_records_directory() -> Path:
    state_directory = Path(os.environ.get("XDG_STATE_HOME", ""))
    if not state_directory.is_absolute():  # A relative path could point into a run.
        state_directory = Path(os.path.expanduser("~/.local/state"))
    return state_directory / "tiltyard" / "trusted"


def _write_records(records: list[Path]) -> None:
    directory = _get_records_directory()
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        for record in records:
            record.touch()
    except OSError as error:
        logger.warning(
            f"{directory} cannot be written ({error.strerror}), so a run with code or servers "
            "needs --trust each time. Set XDG_STATE_HOME to a writable directory."
        )


def _describe_untrusted_run(settings: Mapping[str, Any], file_names: list[str]) -> str:
    lines = [
        f"  {key} = {json.dumps(redact_credentials(value, tuple(key.split('.'))))}"
        for key, value in settings.items()
    ]
    if file_names:
        lines.append(f"  code/: {format_file_names(file_names)}")
    return "\n".join(
        [
            "This run has code or servers that this account has not trusted:",
            *lines,
            "The code would run with your permissions, and a server would receive the variable "
            "that key_env names. A mirror or wandb would receive the run's data, with your "
            "credentials. Review them, then pass --trust (in Python, trust=True) once.",
        ]
    )
