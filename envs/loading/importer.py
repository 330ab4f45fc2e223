"""Imports a user's files, and reports errors with the failing line of the user's code."""

import importlib
import pkgutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from tiltyard.configs.errors import InputError
from tiltyard.envs.loading.source_files import GameSource

# A user's game is imported below this package, so that its file may have any name.
PACKAGE = "_tiltyard_game"
PACKAGE_DIRECTORY = Path(__file__).with_name("import_path")
# What the imports from the current root added to the process, for `unload_user_modules` to remove.
_added_paths: list[str] = []
_added_files: set[str] = set()


def import_code(source: GameSource, module_name: str) -> ModuleType:
    """Import each file under one root once: pickle rejects a function of a replaced module."""
    with wrap_game_errors(f"Importing {module_name}"):
        if module_name.endswith(".py"):
            return _import_file(source, Path(module_name))
        return importlib.import_module(module_name)


def unload_user_modules() -> None:
    """Make the next `import_code` read the user's files again."""
    if package := sys.modules.get(PACKAGE):
        sys.meta_path.remove(package.EscapedNameFinder)
    for name, file in _get_module_files().items():
        if name.partition(".")[0] == PACKAGE or file in _added_files:
            del sys.modules[name]
    _remove_added_paths()
    _added_paths.clear()
    _added_files.clear()


def _import_file(source: GameSource, file: Path) -> ModuleType:
    # The first entry is not a directory: it passes the root to `PACKAGE`, also in child processes.
    package_paths = [str(source.root / PACKAGE), str(PACKAGE_DIRECTORY)]
    if _added_paths[: len(package_paths)] != package_paths:
        unload_user_modules()
    _added_files.update(str(source.root / name) for name in source.files)
    importlib.invalidate_caches()

    directories = [str((source.root / file).parent), str(source.root)]
    _remove_added_paths()
    # Other games from this root may still import from their own directories.
    _added_paths[:] = dict.fromkeys([*package_paths, *directories, *_added_paths])
    user_paths = _added_paths[len(package_paths) :]
    index = _get_insertion_index(user_paths)
    sys.path[index:index] = user_paths
    sys.path[:0] = package_paths
    _unload_shadowed_helpers(directories)

    # Cached bytecode would be written to a run's `code/`, and misses an edit made within a second.
    previous_setting, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        return importlib.import_module(_get_module_name(source.root, file))
    finally:
        sys.dont_write_bytecode = previous_setting


def _get_module_name(root: Path, file: Path) -> str:
    """Escape each part of `file` that an ordinary import would miss, or resolve to another path."""
    is_package = file.name == "__init__.py" and len(file.parts) > 1
    segments, path = [PACKAGE], root
    for part in file.parent.parts if is_package else file.parts:
        path /= part
        name = part.removesuffix(".py") if path.is_file() else part
        finder = pkgutil.get_importer(str(path.parent))
        spec = finder and finder.find_spec(name)
        locations = (spec.submodule_search_locations or [str(spec.origin)]) if spec else []
        if "." in name or name.startswith("@") or str(path) not in locations:
            name = "@" + part.replace("%", "%25").replace(".", "%2E")
        segments.append(name)
    return ".".join(segments)


def _get_insertion_index(directories: list[str]) -> int:
    """Return the first index in `sys.path` at which `directories` shadow no imported module.

    A child process imports those modules again, and must not get a user's `numbers.py` instead.
    """
    module_files, index = _get_module_files(), 0
    for module in pkgutil.iter_modules(directories):
        if file := module_files.get(module.name):
            entry = str(Path(file).parents[1 if Path(file).stem == "__init__" else 0])
            if entry in sys.path:
                index = max(index, sys.path.index(entry) + 1)
    return index


def _unload_shadowed_helpers(directories: list[str]) -> None:
    """Unload the helpers of other games whose top-level names `directories` define differently."""
    for name, file in _get_module_files().items():
        if file and file in _added_files:
            spec = PathFinder.find_spec(name.partition(".")[0], directories)
            locations = (spec.submodule_search_locations or [str(spec.origin)]) if spec else []
            if locations and not any(map(Path(file).is_relative_to, locations)):
                del sys.modules[name]


def _get_module_files() -> dict[str, str | None]:
    # `__dict__` avoids the `__getattr__` of lazy modules.
    return {
        name: getattr(module, "__dict__", {}).get("__file__")
        for name, module in list(sys.modules.items())
        if name != "__main__"
    }


def _remove_added_paths() -> None:
    for path in _added_paths:
        if path in sys.path:
            sys.path.remove(path)


@contextmanager
def wrap_game_errors(operation: str) -> Iterator[None]:
    """Re-raise any error as an `InputError` that names `operation` and the user's line."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        user_frames = [frame for frame in frames if frame.filename in _added_files]
        location = (
            f" at {user_frames[-1].filename}, line {user_frames[-1].lineno}" if user_frames else ""
        )
        raise InputError(
            f"{operation} failed{location}: {type(error).__name__}: {error}. "
            "Correct the game or its name."
        ) from error
