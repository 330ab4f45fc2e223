"""Appends groups and metrics to a run directory."""

import json
import logging
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tiltyard.records.arrow import ZSTD_LEVEL, PackedGroup
from tiltyard.records.atomic_files import create_atomically
from tiltyard.records.checkpoints import read_intact_manifests
from tiltyard.records.run_directory import FORMAT_VERSION, RECORD_DIRECTORIES, RunDirectory

MAX_BUFFER_BYTES = 128 << 20
FLUSH_INTERVAL_SECONDS = 60
# Reading one episode decompresses this many bytes.
ROW_GROUP_BYTES = 16 << 20
# Dictionary encoding bit-packs token ids, which hides the prompts' repetitions from zstd.
PARQUET_OPTIONS = {"compression": "zstd", "compression_level": ZSTD_LEVEL, "use_dictionary": False}

# By episode id and turn index.
Advantages = Mapping[tuple[str, int], float]

logger = logging.getLogger(__name__)


def write_parquet_file(arrow_table: pa.Table, path: Path) -> None:
    """Write `arrow_table` atomically, with the format version in its metadata."""
    versioned_table = arrow_table.replace_schema_metadata(
        {"tiltyard_format_version": str(FORMAT_VERSION)}
    )
    row_count = max(
        1, len(arrow_table) * ROW_GROUP_BYTES // max(arrow_table.nbytes, ROW_GROUP_BYTES)
    )
    with create_atomically(path) as partial_path:
        pq.write_table(versioned_table, partial_path, row_group_size=row_count, **PARQUET_OPTIONS)


class Recorder:
    def __init__(self, run: RunDirectory) -> None:
        self._run = run
        self._buffers: dict[str, list[pa.Table]] = {name: [] for name in RECORD_DIRECTORIES}
        self._buffered_bytes = 0
        self._last_flush_time = time.monotonic()
        # A manifest still lists a deleted file, whose name must not be reused.
        names = [name for manifest in read_intact_manifests(run) for name in manifest.tables]
        paths = [*run.path.glob("episodes/*.parquet"), *map(Path, names)]
        self._file_index = max((int(p.stem) for p in paths if p.stem.isdecimal()), default=0)
        self._checked_file_index = self._file_index
        self._has_warned = False

    def add_group(self, group: PackedGroup, advantages: Advantages, keep_turns: bool) -> None:
        self._buffer_table("episodes", group.to_episode_table())
        if keep_turns:
            turns = group.to_turn_table()
            keys = zip(turns["episode_id"].to_pylist(), turns["turn"].to_pylist(), strict=True)
            column = pa.array([advantages.get(key) for key in keys], pa.float64())
            column_index = turns.schema.get_field_index("advantage")
            self._buffer_table("turns", turns.set_column(column_index, "advantage", column))
        if (
            self._buffered_bytes > MAX_BUFFER_BYTES
            or time.monotonic() - self._last_flush_time > FLUSH_INTERVAL_SECONDS
        ):
            self.flush()

    def add_row(self, log_name: str, row: Mapping[str, Any]) -> None:
        self._run.check_lock()
        self._run.repair_log(log_name)
        with (self._run.path / log_name).open("ab") as file:
            file.write(f"{json.dumps(row, allow_nan=False)}\n".encode())
            size = file.tell()
        self._run.log_sizes[log_name] = size

    def flush(self) -> None:
        self._file_index += bool(self._buffers["episodes"])
        for name, arrow_tables in self._buffers.items():
            if arrow_tables:
                self._run.check_lock()
                path = self._run.path / name / f"{self._file_index:06d}.parquet"
                write_parquet_file(pa.concat_tables(arrow_tables), path)
                arrow_tables.clear()
        self._buffered_bytes, self._last_flush_time = 0, time.monotonic()

    def check_disk_space(self, step: int, total_steps: int) -> None:
        """Warn once if the remaining steps, at the mean size so far, exceed the free space."""
        if self._has_warned or self._checked_file_index == self._file_index:
            return
        self._checked_file_index = self._file_index
        written_bytes = sum(
            path.stat().st_size
            for name in RECORD_DIRECTORIES
            for path in self._run.path.glob(f"{name}/*")
        )
        required_bytes, free_bytes = (
            written_bytes / step * (total_steps - step),
            shutil.disk_usage(self._run.path).free,
        )
        if required_bytes > free_bytes:
            self._has_warned = True
            logger.warning(
                f"The remaining steps will write about {required_bytes / 1e9:.1f} GB, and the disk "
                f"has {free_bytes / 1e9:.1f} GB free. Free disk space, or lower record.fraction."
            )

    def _buffer_table(self, name: str, arrow_table: pa.Table) -> None:
        self._buffers[name].append(arrow_table)
        self._buffered_bytes += arrow_table.nbytes
