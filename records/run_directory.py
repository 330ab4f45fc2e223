"""The layout of a run directory, its `run.json` and its lock."""

import json
import logging
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tiltyard.configs.credentials import redact_change
from tiltyard.configs.errors import InputError, RunError
from tiltyard.records.adapter import Adapter, Weights
from tiltyard.records.atomic_files import (
    check_links,
    create_atomically,
    is_empty_directory,
    write_file_atomically,
)

FORMAT_VERSION = 2
INFO_FILE = "run.json"
LOCK_FILE = ".lock"
BACKUP_DIRECTORY = "set_aside"
LOG_FILES = ("metrics.jsonl", "evals.jsonl")
RECORD_DIRECTORIES = ("episodes", "turns")
# The inputs that a run was started with.
INPUT_ENTRIES = ("config.toml", "code", "tokenizer", "input_adapters")
# All top-level entries. A directory is a run once it has the first, and resumable with the last.
RUN_ENTRIES = (
    INFO_FILE,
    *INPUT_ENTRIES,
    *LOG_FILES,
    *RECORD_DIRECTORIES,
    "adapters",
    "checkpoints",
)
INFO_RECOVERY_ADVICE = (
    "Restore it from a backup or the run's mirror. Without either, write "
    f'{{"format_version": {FORMAT_VERSION}, "attempts": []}} to it, and resume with a higher '
    "train.steps, --accept-changes and --trust: the checkpoints are kept, but earlier edits to the "
    "run's inputs go unnoticed."
)

logger = logging.getLogger(__name__)


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.toml"
        self.code = path / "code"
        self.tokenizer = path / "tokenizer"
        self.input_adapters = path / "input_adapters"
        self.checkpoints = path / "checkpoints"
        self.checkpoint_lock = threading.Lock()
        """Held while checkpoints are written or deleted, so the mirror sees only complete ones."""
        self.log_sizes: dict[str, int] = {}
        """The size of each log after this process last appended to it, by file name."""
        self._info_path = path / INFO_FILE
        self._lock_status: os.stat_result | None = None

    @property
    def exists(self) -> bool:
        return self._info_path.is_file()

    def read_info(self) -> dict[str, Any]:
        """Return the contents of `run.json`. Raise `InputError` if it is missing or invalid."""
        if not self.exists:
            advice = INFO_RECOVERY_ADVICE if self._has_lost_info() else "Check the path."
            raise InputError(f"{self.path} is not a run directory: it has no run.json. {advice}")
        return parse_info(self._info_path.read_bytes(), str(self.path))

    def update_info(self, **values: Any) -> None:
        self.check_lock()
        info = self.read_info() if self.exists else {"format_version": FORMAT_VERSION}
        write_file_atomically(self._info_path, json.dumps(info | values, indent=2).encode())

    def redact_info(self) -> None:
        """Rewrite `run.json` if it holds a credential that `read_info` redacts."""
        if self.exists and json.loads(self._info_path.read_bytes()) != self.read_info():
            self.update_info()

    def migrate_format(self) -> None:
        """Mark a run of an older format as current, before anything new is written to it.

        Format 2 only adds to format 1, so no other file is rewritten: readers handle the keys and
        columns that older files lack. An older release then refuses the run.
        """
        if self.exists and (version := self.read_info()["format_version"]) < FORMAT_VERSION:
            self.update_info(format_version=FORMAT_VERSION, migrated_from=version)

    @contextmanager
    def hold_writer_lock(self) -> Iterator[None]:
        """Make this process the only writer. The lock is also released if the process is killed.

        Directories that this creates are removed on exit, unless something was written to them.
        """
        lock = FileLock(self.path / LOCK_FILE, timeout=0)
        try:
            new_directories = [
                path for path in (self.path, *self.path.parents) if not path.exists()
            ]
            self.path.mkdir(parents=True, exist_ok=True)
            if self._has_lost_info():
                self.read_info()  # This raises the error that says how to restore the file.
            if not self.exists and not is_empty_directory(self.path, [LOCK_FILE]):
                raise InputError(
                    f"{self.path} holds other files, and no {INFO_FILE}. Pass a new or empty "
                    "--run-dir."
                )
            self.check_links()
            lock.acquire()
            self._lock_status = (self.path / LOCK_FILE).stat()
        except Timeout:
            raise InputError(
                f"Another process is training in {self.path}. Stop it, or pass another --run-dir."
            ) from None
        except OSError as error:
            raise InputError(
                f"{self.path} cannot be written: {error.strerror}. Pass another --run-dir."
            ) from None
        try:
            yield
        finally:
            # `rmdir` fails at the first directory that is not empty.
            with suppress(OSError, RunError):
                self.check_lock()
                if new_directories and {path.name for path in self.path.iterdir()} == {LOCK_FILE}:
                    (self.path / LOCK_FILE).unlink()
                    for directory in new_directories:
                        directory.rmdir()
            lock.release()
            self._lock_status = None

    def check_lock(self) -> None:
        """Raise `RunError` if the lock that this process holds is no longer the one in `path`."""
        if not self._lock_status:
            return
        with suppress(FileNotFoundError, NotADirectoryError):
            if os.path.samestat(self._lock_status, (self.path / LOCK_FILE).stat()):
                return
        raise RunError(
            f"{self.path} or its {LOCK_FILE} was moved or deleted during training, so the run "
            "stops and writes nothing more. To resume it, pass its current directory to train."
        )

    def check_links(self) -> None:
        """Raise `InputError` if a symlink leads out of the run from a path that commands use."""
        for entry in (*RUN_ENTRIES, BACKUP_DIRECTORY, LOCK_FILE):
            check_links(self.path / entry)
        # wandb itself links to its logs in the user's cache.
        check_links(self.path / "wandb", recursive=False)

    def get_adapter_path(self, policy: str, version: int) -> Path:
        return self.path / "adapters" / policy / str(version)

    def list_adapters(self) -> Iterator[tuple[int, Path]]:
        """Yield the version and the directory of every saved adapter, in no particular order."""
        paths = self.path.glob("adapters/*/*")
        return ((int(path.name), path) for path in paths if path.name.isdecimal())

    def load_weights(self, policies: Iterable[str], version: int) -> Weights:
        return {policy: Adapter.load(self.get_adapter_path(policy, version)) for policy in policies}

    def save_weights(self, version: int, weights: Weights) -> None:
        """Save each adapter of `weights` that has not yet been saved as `version`."""
        self.check_lock()
        for policy, adapter in weights.items():
            if not self.get_adapter_path(policy, version).exists():
                with create_atomically(self.get_adapter_path(policy, version)) as partial_path:
                    adapter.save(partial_path)

    def read_evaluations(self) -> list[dict[str, Any]]:
        """Return the complete rows of `evals.jsonl`, sorted by step."""
        path = self.path / "evals.jsonl"
        *lines, _ = (path.read_bytes() if path.exists() else b"").split(b"\n")
        rows = [parse_log_line(line, str(path)) for line in lines if line.strip()]
        return sorted(rows, key=lambda row: row["step"])

    def repair_log(self, name: str) -> None:
        """If the log `name` was truncated since the last append, warn and drop its partial row."""
        path, expected_size = self.path / name, self.log_sizes.get(name, 0)
        if (size := path.stat().st_size if path.exists() else 0) < expected_size:
            logger.warning(
                f"{path} was truncated from {expected_size} to {size} bytes during training. The "
                "run continues without the lost rows."
            )
            with path.open("a+b") as log:
                log.seek(0)
                self.log_sizes[name] = log.truncate(log.read().rfind(b"\n") + 1)

    def _has_lost_info(self) -> bool:
        return not self.exists and any(self.checkpoints.glob("*/manifest.json"))


def parse_log_line(line: bytes, log_name: str) -> dict[str, Any]:
    try:
        row: dict[str, Any] = json.loads(line)
        row["step"] = int(row["step"])
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise InputError(
            f"{log_name} has a damaged line, which begins {line[:60].decode(errors='replace')!r}. "
            "Restore the file, or overwrite that line with spaces, which keeps the file's size."
        ) from None
    return row


def parse_info(data: bytes, location: str) -> dict[str, Any]:
    """Parse `data` as the `run.json` of the run at `location`, and check its format version."""
    try:
        info: dict[str, Any] = json.loads(data)
        version = info["format_version"] = int(info["format_version"])
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"{location}/{INFO_FILE} was not written by Tiltyard, or is damaged. "
            f"{INFO_RECOVERY_ADVICE}"
        ) from None
    if version > FORMAT_VERSION:
        raise InputError(
            f"{location} has format version {version}, and this Tiltyard reads up to "
            f"{FORMAT_VERSION}. Upgrade Tiltyard."
        )
    if 1 in (version, info.get("migrated_from")):  # Format 1 recorded changed keys in clear text.
        for attempt in info.get("attempts", []):
            if "changes" in attempt:
                attempt["changes"] = [*map(redact_change, attempt["changes"])]
    return info
