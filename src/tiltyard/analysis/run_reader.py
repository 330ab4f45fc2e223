"""Reads a run, live or finished, on this machine or at a mirror's URI."""

import functools
import glob
import re
import tempfile
import threading
import time
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
from pyarrow import fs

from tiltyard.analysis.log_reader import LogReader, Row, Series, extend_series
from tiltyard.analysis.storage import Storage
from tiltyard.configs.credentials import redact_credentials
from tiltyard.configs.errors import InputError
from tiltyard.records.arrow import SCHEMAS
from tiltyard.records.checkpoints import parse_manifest
from tiltyard.records.checksums import Damage, diagnose_size
from tiltyard.records.episodes import Episode, Turn
from tiltyard.records.findings import RECENT_STEPS
from tiltyard.records.paths import redact_error, redact_uri
from tiltyard.records.run_directory import INFO_FILE, LOG_FILES, RECORD_DIRECTORIES
from tiltyard.records.store import is_manifest

CONFIG_FILE, TOKENIZER_DIRECTORY, TOKENIZER_FILE = "config.toml", "tokenizer", "tokenizer.json"
RECORD_FILE_PATTERN = re.compile(r"\d+\.parquet")
DUCKDB_CONFIG = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "memory_limit": "512MB",
    "threads": 2,
}


@dataclass(frozen=True, eq=False)
class RecordFile:
    """An episodes file and its turns file. The same object is reused while both are unchanged."""

    index: int
    first_step: int
    last_step: int
    episodes: fs.FileInfo
    turns: fs.FileInfo | None


class RunReader:
    """A run as of the last `refresh`. Methods raise `InputError` if a file is unreadable."""

    def __init__(self, location: str | Path) -> None:
        self.info: dict[str, Any] = {}
        """`run.json`."""
        self.config: dict[str, Any] = {}
        """`config.toml`, with every default. Empty until the run has written it."""
        self.metrics: dict[str, Series] = {}
        """`metrics.jsonl`, by key."""
        self.recent_rows: list[Row] = []
        """The last `RECENT_STEPS` lines of `metrics.jsonl`."""
        self.evaluations: list[Row] = []
        """The lines of `evals.jsonl`, by step."""
        self.modified_time = 0.0
        """When `run.json` or a log last changed, in seconds since the epoch."""
        self.revision = 0
        """Incremented whenever a refresh finds a change."""
        try:
            self._storage = Storage(location)
        except OSError as error:
            raise make_unreadable_error(location, error) from None
        self.name = self._storage.name
        self._metrics_log, self._evaluations_log = (
            LogReader(self._storage, name) for name in LOG_FILES
        )
        self._record_files: dict[tuple[Any, ...], RecordFile] = {}
        self._table_directories: dict[str, fs.FileInfo] = {}
        self._is_listing_current = self._are_mtimes_reliable = False
        self._signatures: Any = None
        self._lock = threading.RLock()
        self.refresh()

    @property
    def step(self) -> int:
        """The last step that is logged."""
        return int(self.metrics["step"].steps[-1]) if self.metrics else 0

    @property
    def record_files(self) -> list[RecordFile]:
        """The run's Parquet files, in the order in which they were written."""
        with self._lock:
            if not self._is_listing_current:
                self._are_mtimes_reliable = all(
                    map(_is_mtime_reliable, self._table_directories.values())
                )
                try:
                    self._list_record_files(
                        *(self._list_table_files(name) for name in RECORD_DIRECTORIES)
                    )
                except OSError as error:
                    raise make_unreadable_error(self._storage.uri, error) from None
            return list(self._record_files.values())

    def refresh(self) -> None:
        """Read what has changed since the last call."""
        with self._lock:
            try:
                self._refresh(self._storage.list_entries())
            except OSError as error:
                raise make_unreadable_error(self._storage.uri, error) from None

    def find_damage(self) -> Damage:
        """Return the committed logs, Parquet files and config that are missing or truncated."""
        try:
            entries = self._storage.list_entries()
            names = self._storage.list_files("checkpoints") if "checkpoints" in entries else ()
            # The mirror uploads a manifest last, so its files are listed after it is read.
            name = max(filter(is_manifest, names), key=lambda name: (len(name), name), default="")
            if not (name and self._storage.resolve_symlinks(self._storage.join(name))):
                return {}
            manifest = parse_manifest(self._storage.read(name), self.name, name)
            sizes = {name: entry.size for name, entry in self._storage.list_entries().items()}
            for directory in sizes.keys() & RECORD_DIRECTORIES:
                files = self._storage.list_entries(directory)
                sizes |= {f"{directory}/{name}": file.size for name, file in files.items()}
        except OSError:  # A live run has pruned the checkpoint.
            return {}
        except InputError:
            return {name: "cannot be parsed"}
        min_sizes = {CONFIG_FILE: 1, **manifest.log_bytes} | {
            name: manifest.checksums[name].size if name in manifest.checksums else 1
            for name in manifest.tables
        }
        return {
            name: problem
            for name, min_size in min_sizes.items()
            if (problem := diagnose_size(sizes.get(name), min_size))
        }

    def read_tokenizer_json(self) -> bytes | None:
        if (
            TOKENIZER_DIRECTORY in self._storage.list_entries()
            and TOKENIZER_FILE in self._storage.list_entries(TOKENIZER_DIRECTORY)
        ):
            return self._storage.read(f"{TOKENIZER_DIRECTORY}/{TOKENIZER_FILE}")
        return None

    def get_record_files(self, first_step: int, last_step: int) -> list[RecordFile]:
        """Return the files that overlap the steps `first_step` to `last_step`, inclusive."""
        return [
            record_file
            for record_file in self.record_files
            if record_file.first_step <= last_step and first_step <= record_file.last_step
        ]

    def query(
        self,
        sql: str,
        parameters: Mapping[str, Any] | Sequence[Any] = (),
        *,
        steps: tuple[int, int] | None = None,
        record_files: Sequence[RecordFile] | None = None,
    ) -> list[Row]:
        """Return the rows of DuckDB `sql` over the possibly empty tables `episodes` and `turns`.

        With `steps`, an inclusive range, both tables hold only those steps, and other files are not
        read. With `record_files`, they hold only those files. Episodes also have `file_index`, an
        index into `record_files`, and `file_row_number`. Maps are returned as dictionaries.
        """
        if record_files is None:
            record_files = self.get_record_files(*steps) if steps else self.record_files
        try:
            with _get_database().cursor() as cursor:
                self._create_views(
                    cursor, record_files, steps, bool(re.search(r"(?i)\bturns\b", sql))
                )
                rows = cursor.execute(sql, parameters).fetchall()
                names = [column[0] for column in cursor.description]
        except (duckdb.Error, OSError) as error:
            raise make_unreadable_error(self._storage.uri, error) from None
        return [dict(zip(names, row, strict=True)) for row in rows]

    def _create_views(
        self,
        cursor: duckdb.DuckDBPyConnection,
        record_files: Sequence[RecordFile],
        steps: tuple[int, int] | None,
        needs_turns: bool,
    ) -> None:
        episodes = self._build_source_sql(
            cursor, Episode, [record_file.episodes for record_file in record_files]
        )
        step_filter = f"WHERE step BETWEEN {steps[0]:d} AND {steps[1]:d}" if steps else ""
        columns = (
            "*, file_index, file_row_number"
            if record_files
            else "*, 0 file_index, 0 file_row_number"
        )
        cursor.execute(
            f"CREATE TEMP VIEW episodes AS SELECT {columns} FROM {episodes} {step_filter}"
        )
        if needs_turns:
            turns = self._build_source_sql(
                cursor,
                Turn,
                [record_file.turns for record_file in record_files if record_file.turns],
            )
            step_filter = "SEMI JOIN episodes USING (episode_id)" if steps else ""
            cursor.execute(f"CREATE TEMP VIEW turns AS FROM {turns} {step_filter}")

    def _build_source_sql(
        self, cursor: duckdb.DuckDBPyConnection, record_type: type, files: Sequence[fs.FileInfo]
    ) -> str:
        """Return a SQL table expression that reads `files`."""
        if not files:
            cursor.register(f"no_{record_type.__name__}", SCHEMAS[record_type].empty_table())
            return f"no_{record_type.__name__}"
        with self._lock:
            paths = [glob.escape(self._storage.get_local_path(file)) for file in files]
        quoted_paths = ", ".join("'" + path.replace("'", "''") + "'" for path in paths)
        # A sweep's directory, such as seed=1, is not a Hive partition.
        return f"read_parquet([{quoted_paths}], hive_partitioning = false)"

    def _refresh(self, entries: Mapping[str, fs.FileInfo]) -> None:
        if INFO_FILE not in entries:
            raise InputError(
                f"{redact_uri(self._storage.uri)} is not a run directory: it has no {INFO_FILE}. "
                "Check the path."
            )
        directories = {name: entries[name] for name in RECORD_DIRECTORIES if name in entries}
        directory_signatures = [*map(_get_signature, directories.values())]
        self._is_listing_current &= self._are_mtimes_reliable and directory_signatures == [
            *map(_get_signature, self._table_directories.values())
        ]
        self._table_directories = directories
        files = [entries[name] for name in (INFO_FILE, CONFIG_FILE, *LOG_FILES) if name in entries]
        if (signatures := [*map(_get_signature, files), *directory_signatures]) == self._signatures:
            return
        self.info = self._storage.read_info()
        self.config = read_config(self._storage) if CONFIG_FILE in entries else {}
        rows, is_reset = self._metrics_log.read_new_rows(LOG_FILES[0] in entries)
        self.metrics = extend_series({} if is_reset else self.metrics, rows)
        self.recent_rows = (rows if is_reset else self.recent_rows + rows)[-RECENT_STEPS:]
        rows, is_reset = self._evaluations_log.read_new_rows(LOG_FILES[1] in entries)
        self.evaluations = sorted(
            rows if is_reset else self.evaluations + rows, key=lambda row: row["step"]
        )
        self.modified_time = max(file.mtime_ns for file in files) / 1e9
        self._signatures, self.revision = signatures, self.revision + 1

    def _list_table_files(self, name: str) -> dict[str, fs.FileInfo]:
        return self._storage.list_entries(name) if name in self._table_directories else {}

    def _list_record_files(
        self, episodes: Mapping[str, fs.FileInfo], turns: Mapping[str, fs.FileInfo]
    ) -> None:
        record_files = {}
        for name in sorted(
            filter(RECORD_FILE_PATTERN.fullmatch, episodes), key=lambda name: (len(name), name)
        ):
            files = episodes[name], turns.get(name)
            key = tuple(_get_signature(file) for file in files if file)
            record_files[key] = self._record_files.get(key) or RecordFile(
                int(name.partition(".")[0]), *self._read_step_range(episodes[name]), *files
            )
        self._record_files, self._is_listing_current = record_files, True

    def _read_step_range(self, file: fs.FileInfo) -> tuple[int, int]:
        """Return the lowest and the highest step in the Parquet `file`."""
        try:
            footer = self._storage.read_footer(file)
            column = footer.schema.names.index("step")
            row_groups = map(footer.row_group, range(footer.num_row_groups))
            statistics = [row_group.column(column).statistics for row_group in row_groups]
            return min(bounds.min for bounds in statistics), max(
                bounds.max for bounds in statistics
            )
        except (pa.ArrowException, ValueError):
            raise InputError(
                f"episodes/{file.base_name} is damaged, or is still being copied. Wait, restore "
                "it, or move it away."
            ) from None


def read_config(storage: Storage) -> dict[str, Any]:
    try:
        config = tomllib.loads(storage.read(CONFIG_FILE).decode("utf-8-sig"))
        return dict(redact_credentials(config))  # A run of format 1 may have recorded keys.
    except (ValueError, RecursionError) as error:
        raise InputError(f"{CONFIG_FILE} is damaged. Restore it. ({error})") from None


def make_unreadable_error(location: str | Path, error: Exception) -> InputError:
    return InputError(
        f"{redact_uri(str(location))} cannot be read. Check the path and its files, and for a "
        f"mirror the keys in the environment. ({redact_error(error, str(location))})"
    )


def _is_mtime_reliable(directory: fs.FileInfo) -> bool:
    """Return whether the next change to `directory` is certain to change its mtime.

    A directory in an object store has no mtime, and two changes within one clock tick get the same.
    """
    if not directory.mtime_ns:
        return False
    resolution_seconds = 0.02 if directory.mtime_ns % 10**9 else 2
    return bool(time.time() - directory.mtime_ns / 1e9 > resolution_seconds)


def _get_signature(entry: fs.FileInfo) -> tuple[Any, ...]:
    return entry.path, entry.size, entry.mtime_ns


@functools.cache
def _get_spill_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="tiltyard-")


@functools.cache
def _get_database() -> duckdb.DuckDBPyConnection:
    config: dict[str, Any] = {**DUCKDB_CONFIG, "temp_directory": _get_spill_directory().name}
    return duckdb.connect(config=config)
