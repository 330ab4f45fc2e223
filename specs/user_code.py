"""The user files that a run needs (games, data and functions), under one root directory."""

import os
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tiltyard.configs.errors import InputError
from tiltyard.configs.loading import FILE_OPTIONS, resolve_config_paths, split_anchor
from tiltyard.configs.section import suggest_name
from tiltyard.envs.game import Game
from tiltyard.envs.loading.annotations import read_annotations
from tiltyard.envs.loading.importer import unload_user_modules
from tiltyard.envs.loading.registry import load_function, load_game
from tiltyard.envs.loading.source_files import (
    GameSource,
    find_data_files,
    find_source,
    read_game_files,
)
from tiltyard.records.atomic_files import write_files
from tiltyard.specs.private_files import find_private_files

# Every actor gets a copy of the files, so a larger option file is referenced by path instead.
MAX_OPTION_BYTES = 64 << 20


class UserCode:
    """Pickles as the files' contents. An unpickled instance imports from a temporary copy.

    So does one with files from several directories, which the copy merges.
    """

    def __init__(self, config_directory: Path) -> None:
        unload_user_modules()  # The next run in a notebook must import the edited files.
        self.files: dict[str, bytes] = {}
        self._config_directory = self._root = config_directory.resolve()
        self._import_root: Path | None = None
        self._source_roots: dict[str, Path] = {}
        """The directory that each of `files` was read from."""
        self._entry_files: set[Path] = set()
        self.named_files: set[str] = set()
        """Those of `files` that the config names one by one as data."""
        self._games: dict[str, type[Game]] = {}
        self._temporary_directory: tempfile.TemporaryDirectory[str] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"files": self.files}

    def __setstate__(self, state: dict[str, Any]) -> None:
        temporary_directory = tempfile.TemporaryDirectory(prefix="tiltyard-code-")
        UserCode.__init__(self, Path(temporary_directory.name))
        self.files, self._temporary_directory = state["files"], temporary_directory
        write_files(self._root, self.files)

    def add_source(self, name: str) -> str:
        """Add the source files of `name`, and return the name under which to load it."""
        anchor, name = split_anchor(name)
        source = find_source(name, anchor or self._config_directory)
        if not source.files:
            return source.name
        file_name, _, attribute = source.name.rpartition(":")
        path = source.root / file_name
        if not (anchor or self.files):
            self._root = source.root
        elif path.is_relative_to(self._root) and not (anchor and self._root in anchor.parents):
            source = find_source(f"{path}:{attribute}", self._root)
        self._add_files(source.files, source.root)
        self._entry_files.add(Path(source.name.rpartition(":")[0]))
        self._check_unique_module_names()
        return source.name

    def add_data_pattern(self, pattern: str) -> str:
        """Add the files that match `pattern`, and return the pattern that matches their copies.

        Add all source first, since it decides the root.
        """
        anchor, pattern = split_anchor(pattern)
        root = anchor or self._root
        if anchor and (path := Path(os.path.normpath(anchor / pattern))).is_relative_to(self._root):
            root, pattern = self._root, path.relative_to(self._root).as_posix()
        paths = find_data_files(pattern, root)
        if paths == {root / pattern}:
            self.named_files.add(Path(pattern).as_posix())
        self._add_files(read_game_files(paths, root), root)
        return pattern

    def add_option_file(self, name: str) -> str:
        """Add a small file under the root and return its relative path, else the full path."""
        path = self._config_directory / name
        try:
            is_under_root = path.is_relative_to(self._root) and path.is_file()
            if is_under_root and path.stat().st_size <= MAX_OPTION_BYTES:
                name = path.relative_to(self._root).as_posix()
                self._add_files({name: path.read_bytes()}, self._root)
                self.named_files.add(name)
                return name
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from None
        return str(path)

    def list_private_files(self) -> dict[str, str]:
        """Return why each of `files` is private, except for those that the config names as data."""
        reasons = {}
        for root in set(self._source_roots.values()):
            names = {name for name, source in self._source_roots.items() if source == root}
            paths = {root / name for name in names - self.named_files}
            entry_paths = {root / entry for entry in self._entry_files}
            for path, reason in find_private_files(paths, root, entry_paths).items():
                reasons[path.relative_to(root).as_posix()] = reason
        return dict(sorted(reasons.items()))

    def load_game(self, name: str) -> type[Game]:
        if name not in self._games:
            root = self._prepare_import()
            self._games[name] = _bind_code_root(load_game(GameSource(name, root, self.files)), root)
        return self._games[name]

    def load_function(
        self, name: str, built_in_functions: Mapping[str, Callable[..., Any]]
    ) -> Callable[..., Any]:
        if name in built_in_functions:
            return built_in_functions[name]
        if not name.rpartition(":")[0]:
            raise InputError(
                f"There is no rule {name!r}. {suggest_name(name, built_in_functions)} "
                "Write your own as file.py:name."
            )
        return load_function(GameSource(name, self._prepare_import(), self.files))

    def _add_files(self, files: Mapping[str, bytes], root: Path) -> None:
        for name, data in files.items():
            if self.files.setdefault(name, data) != data:
                raise InputError(
                    f"{self._source_roots[name] / name} and {root / name} differ, and would both "
                    f"be the run's code/{name}. Rename one, or use the same file for both."
                )
            self._source_roots.setdefault(name, root)
        self._import_root = None

    def _prepare_import(self) -> Path:
        """Return a directory that holds all of `files`."""
        if self._import_root:
            return self._import_root
        self._import_root = self._root
        if set(self._source_roots.values()) - {self._root}:
            self._import_root = Path(tempfile.mkdtemp(prefix="tiltyard-code-")).resolve()
            # Not in `close`, which a worker in this process calls while the orchestrator runs.
            weakref.finalize(self, shutil.rmtree, self._import_root, ignore_errors=True)
            write_files(self._import_root, self.files)
        return self._import_root

    def _check_unique_module_names(self) -> None:
        """Reject duplicate module names, since each game's directory is on the import path."""
        directories = {entry.parent for entry in self._entry_files}
        helpers = {Path(name) for name in self.files if name.endswith(".py")} - self._entry_files
        name_counts = Counter(helper.name for helper in helpers if helper.parent in directories)
        for name, count in name_counts.items():
            if count > 1 and name != "__init__.py":
                raise InputError(f"{count} of the run's games have a helper {name}. Rename one.")

    def close(self) -> None:
        if self._temporary_directory:
            self._temporary_directory.cleanup()


def _bind_code_root(game: type[Game], root: Path) -> type[Game]:
    """Return `game`, or a subclass that resolves its file options against `root`."""
    if not any(key in FILE_OPTIONS for base in game.__mro__ for key in read_annotations(base)):
        return game

    def initialize(self: Game, **options: Any) -> None:
        game.__init__(
            self,
            **resolve_config_paths(
                options, {"data_file": lambda name: str(root / name)}, ("options",)
            ),
        )

    namespace = {"__init__": initialize, "__module__": game.__module__, "_code_root": root}
    return type(game.__name__, (game,), namespace)
