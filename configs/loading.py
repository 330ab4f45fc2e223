"""Loads a config from a preset, a file or a mapping, applies overrides, and serializes it."""

import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tomli_w
from pydantic import ValidationError

from tiltyard.configs.errors import InputError
from tiltyard.configs.schema import Config
from tiltyard.configs.section import suggest_name

PRESETS_DIRECTORY = Path(__file__).parent / "presets"
MAX_FILE_BYTES = 1 << 20
MAX_DEPTH = 32
# In any game, the values of these options are paths to the user's files.
FILE_OPTIONS = ("tasks_file", "eval_file")
FUNCTIONS_OPTION = "reward_funcs"
# As in rsync, `/directory/./name` is a name together with the directory that it is relative to.
ANCHOR_SEPARATOR = "/./"

# "code" is the name of a game or a rule, "function" that of a reward function, "data_pattern" a
# glob of `game.files`, and "other" any other string, which may be a path that only a game reads.
PathKind = Literal[
    "adapter", "code", "data_file", "data_pattern", "function", "name_or_directory", "other"
]


@dataclass(frozen=True)
class LoadedConfig:
    config: Config
    base_directory: Path
    """The directory that the game's name and files are relative to.

    A name or a glob that was written relative to another directory has that as its anchor.
    """
    name: str
    """The default name of the run."""


def list_presets() -> dict[str, str]:
    """Return the comment on the first line of each preset, by the preset's name."""
    return {
        path.stem: path.read_text("utf-8").partition("\n")[0].lstrip("# ")
        for path in sorted(PRESETS_DIRECTORY.glob("*.toml"))
    }


def load_config(
    source: str | Path | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    base_directory: Path | None = None,
) -> LoadedConfig:
    """Load and validate `source`, which is a preset's name, a TOML file or a mapping.

    Paths in a file or a mapping are relative to `base_directory`, by default the file's directory.
    All other paths, including those in `overrides`, are relative to the working directory.
    """
    overrides = overrides or {}
    if isinstance(source, Mapping):
        data, base_directory, name = dict(source), base_directory or Path.cwd(), "run"
    elif (name := str(source)) in list_presets():
        data, base_directory = _read_toml(PRESETS_DIRECTORY / f"{name}.toml"), Path.cwd()
    else:
        path = Path(os.path.expanduser(source))
        if not path.is_file():
            raise InputError(
                f"{name!r} is not a config file, a run directory or a preset. "
                + suggest_name(name, list_presets())
            )
        data, name = _read_toml(path), path.stem
        base_directory = base_directory or path.resolve().parent
    _check_depth(data)
    data = apply_overrides(_make_paths_absolute(data, base_directory), overrides)
    _check_depth(data)
    if {"game", "game.name", "games"} & overrides.keys():
        base_directory = Path.cwd()
    code_root = base_directory.resolve()
    data = resolve_config_paths(
        _make_paths_absolute(data, Path.cwd(), code_root),
        dict.fromkeys(
            ("code", "function", "data_pattern"),
            lambda name: name.removeprefix(f"{code_root}{ANCHOR_SEPARATOR}"),
        ),
    )
    return LoadedConfig(validate_config(data), base_directory, name)


def split_anchor(name: str) -> tuple[Path | None, str]:
    """Return the directory that `name` is anchored to, or None, and the rest of `name`."""
    anchor, separator, relative_name = name.partition(ANCHOR_SEPARATOR)
    is_anchored = separator and Path(anchor).is_absolute()
    return (Path(anchor), relative_name) if is_anchored else (None, name)


def validate_config(data: Mapping[str, Any]) -> Config:
    try:
        # With empty sections as defaults, the error names the missing key, not its section.
        defaults: dict[str, Any] = {} if data.get("games") else {"game": {}}
        return Config.model_validate({**defaults, "model": {}, **data})
    except ValidationError as error:
        raise InputError("\n".join(_format_validation_errors(error))) from None


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """Parse `key=value` arguments. A value that is not valid TOML is taken as a string."""
    overrides = {}
    for argument in arguments:
        key, separator, text = argument.partition("=")
        if not (key and separator):
            raise InputError(
                f"{argument!r} is not an override. Write key=value, as in train.steps=50."
            )
        try:
            overrides[key.strip()] = tomllib.loads(f"value = {text}")["value"]
        except (tomllib.TOMLDecodeError, RecursionError):
            overrides[key.strip()] = text
    return overrides


def apply_overrides(data: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Set the dotted keys of `overrides` in `data`, in place, and return `data`."""
    for key, value in overrides.items():
        section, (*parent_keys, leaf_key) = data, key.split(".")
        for depth, parent_key in enumerate(parent_keys, start=1):
            section = section.setdefault(parent_key, {})
            if not isinstance(section, dict):
                prefix = ".".join(parent_keys[:depth])
                raise InputError(
                    f"{key} cannot be set, because {prefix} is not a table. Set {prefix} itself."
                )
        section[leaf_key] = value
    return data


def dump_config(config: Config) -> str:
    """Return `config` as TOML."""
    try:
        return tomli_w.dumps(config.model_dump(mode="json", exclude_none=True))
    except TypeError:
        raise InputError("TOML has no None. Omit the option that you set to None.") from None


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over 1 MiB. Move its data to a file that the game reads.")
        return tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}. Correct that line.") from None
    except RecursionError:
        raise InputError(f"{path} nests deeper than {MAX_DEPTH} levels. Flatten it.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def _check_depth(value: Any, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise InputError(f"The config nests deeper than {MAX_DEPTH} levels. Flatten it.")
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, depth + 1)


def resolve_config_paths(
    data: Any, resolvers: Mapping[PathKind, Callable[[str], str]], keys: tuple[str, ...] = ()
) -> Any:
    """Return a copy of the config `data`, with each path replaced by the resolver of its kind.

    A path whose kind is not in `resolvers` is unchanged. `keys` locates `data` within a config.
    In the copy, paths are strings, and tuples and a single `reward_funcs` name are lists.
    """
    if isinstance(data, Mapping):
        if keys[:1] == ("models",) and "url" in data:
            return dict(data)  # A remote model's name is defined by its server, not a path.
        if keys[-1:] == ("options",) and isinstance(data.get(FUNCTIONS_OPTION), str):
            data = {**data, FUNCTIONS_OPTION: [data[FUNCTIONS_OPTION]]}
        return {
            key: resolve_config_paths(item, resolvers, (*keys, key)) for key, item in data.items()
        }
    if isinstance(data, list | tuple):
        return [resolve_config_paths(item, resolvers, keys) for item in data]
    if not isinstance(data, str | Path):
        return data
    player_kind, _, directory = str(data).partition(":")
    if (
        player_kind == "adapter"
        and directory
        and {"players", "anchor", "trunk"} & set(keys)
        and "options" not in keys
    ):
        return f"adapter:{resolvers.get('adapter', str)(directory)}"
    return resolvers.get(_get_path_kind(keys), str)(str(data))


def _get_path_kind(keys: tuple[str, ...]) -> PathKind:
    match keys:
        case ("model", "name") | ("models", _, "name") | (*_, "options", "dataset"):
            return "name_or_directory"
        case ("policies", _, "start"):
            return "adapter"
        case ("game" | "games", "files"):
            return "data_pattern"
        case (*_, "options", option) if option in (*FILE_OPTIONS, FUNCTIONS_OPTION):
            return "function" if option == FUNCTIONS_OPTION else "data_file"
        case (
            ("game" | "games", "name")
            | ("eval", "suites", _, "game")
            | ("policies", _, "credit")
            | ("league", "draw")
        ):
            return "code"
    return "other"


def _make_paths_absolute(data: Any, base_directory: Path, code_root: Path | None = None) -> Any:
    """Resolve the paths in `data` against `base_directory`.

    A game's files under `code_root` become relative to that instead: they may be copied into the
    run, where they must have the same paths. For the same reason, code and globs get an anchor.
    """

    def resolve_directory(name: str) -> str:
        return str((base_directory / os.path.expanduser(name)).resolve())

    def resolve_file(name: str) -> str:
        path = base_directory / os.path.expanduser(name)
        # A symlink keeps its own name, because the suffix determines the file's format.
        path = path.parent.resolve() / path.name
        return (
            path.relative_to(code_root) if code_root and path.is_relative_to(code_root) else path
        ).as_posix()

    def add_anchor(name: str) -> str:
        if code_root and split_anchor(name)[0]:
            return name  # The call for the file anchored it. The file itself cannot write one.
        return str(base_directory.resolve()) + ANCHOR_SEPARATOR + re.sub(r"/(\./)+", "/", name)

    def resolve_code(name: str) -> str:
        return add_anchor(name) if ":" in name else name  # Without a colon, it is built in.

    return resolve_config_paths(
        data,
        {
            "adapter": resolve_directory,
            "code": resolve_code,
            "data_file": resolve_file,
            "data_pattern": add_anchor,
            "function": resolve_code,
            "name_or_directory": lambda name: (
                resolve_directory(name)
                if (base_directory / os.path.expanduser(name)).is_dir()
                else name
            ),
        },
    )


def _format_validation_errors(error: ValidationError) -> Iterable[str]:
    for detail in error.errors():
        key = ".".join(str(component) for component in detail["loc"]) or "config"
        if detail["type"] == "missing":
            yield f"{key} is required. Add it to the config, or pass {key}=..."
        elif detail["type"] == "value_error":
            yield f"{key}: {detail['ctx']['error']}"
        elif detail["type"] == "string_pattern_mismatch":
            yield (
                f"{key}: {detail['input']!r:.80} is not a valid name. Use letters, digits, - and _."
            )
        elif detail["type"] == "model_type":
            yield f"{key} must be a table: write [{key}] with its keys below it."
        elif detail["type"] != "too_short" or not detail["input"]:
            yield f"{key}: {detail['msg']}, but it is {detail['input']!r:.80}."
