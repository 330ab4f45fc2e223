"""Reads the tasks that a run has trained on from its episode records."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from tiltyard.configs.errors import InputError
from tiltyard.records.paths import is_uri, redact_uri
from tiltyard.records.store import Store


class _RemoteRecords(Store):
    def open_file(self, name: str) -> BinaryIO:
        """Return a seekable file, so that only the requested columns are downloaded."""
        file: BinaryIO = self._filesystem.open_input_file(str(self._root / name))
        return file


def read_trained_tasks(location: str | Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the game's label and the task of each training group. Tasks may repeat.

    `location` is a run directory or a mirror's URI.
    """
    store = _RemoteRecords(str(location)) if is_uri(location) else None
    name = "episodes"
    try:
        names = (
            store.list_files(name)
            if store
            else (f"episodes/{path.name}" for path in Path(location).glob("episodes/*"))
        )
        for name in sorted(name for name in names if name.endswith(".parquet")):
            with store.open_file(name) if store else Path(location, name).open("rb") as file:
                columns = pq.ParquetFile(file).read(["split", "game", "task"])
            for row in columns.group_by(columns.column_names).aggregate([]).to_pylist():
                if row["split"] == "train" and row["task"]:
                    yield row["game"], json.loads(row["task"])
    except (OSError, pa.ArrowException) as error:
        raise InputError(
            f"{redact_uri(str(location)) if store else location}/{name} cannot be read, so the "
            f"tasks that the run has trained on are unknown. Restore it from a copy. If the run "
            f"has no curriculum and its tasks have never changed, you may delete it. ({error})"
        ) from None
