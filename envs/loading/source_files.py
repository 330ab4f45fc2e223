"""Finds the files that make up a user's game, so that a run can store a copy."""

import ast
import glob
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tiltyard.configs.errors import InputError

MAX_BYTES = 256 << 20


@dataclass(frozen=True)
class GameSource:
    name: str
    """As in a config. A file's path is relative to the root of `files`."""
    root: Path
    files: Mapping[str, bytes] = field(default_factory=dict)
    """Empty for a game that is built in or installed."""


def find_source(name: str, directory: Path) -> GameSource:
    """Read the file that defines `name`, relative to `directory`, and its local imports."""
    module, _, class_name = name.rpartition(":")
    root = directory.resolve()
    if module.endswith(".py"):
        path = (root / os.path.expanduser(module)).resolve()
        if not path.is_file():
            raise InputError(
                f"{name}: there is no file {path}. Give its path relative to the config, or in an "
                "override to the current directory."
            )
    elif module and (module_path := _find_module_file(root, module.split("."))):
        path = module_path
    else:
        return GameSource(name, root)
    if not path.is_relative_to(root):
        root = path.parent
    files = read_game_files(_find_imported_files(path, root), root)
    return GameSource(f"{path.relative_to(root).as_posix()}:{class_name}", root, files)


def find_data_files(pattern: str, root: Path) -> set[Path]:
    """Return the files below `root` that match `pattern`, which is an item of `game.files`."""
    if not (paths := set(_glob_data_files(root, pattern))):
        raise InputError(f"game.files: {pattern!r} matches no file inside {root}.")
    return paths


def read_game_files(paths: set[Path], root: Path) -> dict[str, bytes]:
    """Return the contents of `paths`, by path relative to `root`."""
    if sum(file.stat().st_size for file in paths) > MAX_BYTES:
        raise InputError(
            f"The game's files are over {MAX_BYTES >> 20} MiB. Remove large data from game.files "
            "and read it in tasks() by an absolute path."
        )
    try:
        return {file.relative_to(root).as_posix(): file.read_bytes() for file in sorted(paths)}
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None


def _glob_data_files(root: Path, pattern: str) -> Iterator[Path]:
    """Yield the files below `root` that match `pattern`, except in runs or virtual environments."""
    for matched_path in glob.iglob(pattern, root_dir=root, recursive=True):  # noqa: PTH207
        name = Path(matched_path)
        if name.is_absolute() or ".." in name.parts or not (root / name).is_file():
            continue
        directories = [root / parent for parent in name.parents[:-1]]
        if not any(
            (directory / marker_file).exists()
            for directory in directories
            for marker_file in ("run.json", "pyvenv.cfg")
        ):
            yield root / name


def _find_module_file(base: Path, parts: list[str]) -> Path | None:
    target = base.joinpath(*parts)
    candidates = [target / "__init__.py", *([Path(f"{target}.py")] if parts else [])]
    return next((path for path in candidates if path.is_file()), None)


def _find_imported_files(game_file: Path, root: Path) -> set[Path]:
    """Return `game_file` and the files below `root` that it imports, directly or indirectly.

    Imports are read from the syntax tree, so that those inside functions are included.
    """
    visited: set[Path] = set()
    pending = [game_file]
    while pending:
        path = pending.pop()
        if path in visited or not path.is_relative_to(root) or not path.is_file():
            continue
        visited.add(path)
        pending += [parent / "__init__.py" for parent in path.parents if parent != root]
        for level, parts in _iter_imports(path):
            bases = path.parents[level - 1 : level] if level else (root, game_file.parent)
            for base in bases:
                modules = (_find_module_file(base, parts[:end]) for end in range(1, len(parts) + 1))
                pending += filter(None, modules)
    return visited


def _iter_imports(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield (relative level, segments of the dotted name) for each name that `path` may import."""
    try:
        tree = ast.parse(path.read_bytes(), path)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path} is not valid Python: {error}. Correct it.") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = node.module.split(".") if node.module else []
            yield from ((node.level, [*package, alias.name]) for alias in node.names)
