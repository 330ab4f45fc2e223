"""The Parquet file of steps that the converter writes and the game reads."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tiltyard.configs.errors import InputError
from tiltyard.envs.games.android.steps import Step

ROWS_PER_BATCH = 2048
FORMAT_VERSION = b"1"
VERSION_KEY = b"tiltyard_android_format_version"
SCHEMA = pa.schema(
    {
        "split": pa.string(),
        "shard": pa.int64(),
        "episode_id": pa.int64(),
        "step": pa.int64(),
        "goal": pa.string(),
        "history": pa.list_(pa.string()),
        "tree": pa.string(),
        "code": pa.string(),
        "text": pa.string(),
    },
    metadata={VERSION_KEY: FORMAT_VERSION},
)


def write_steps(path: Path, steps: Iterable[Step]) -> None:
    rows = map(vars, steps)
    with pq.ParquetWriter(path, SCHEMA, compression="zstd") as writer:
        while batch := list(islice(rows, ROWS_PER_BATCH)):
            writer.write_table(pa.Table.from_pylist(batch, SCHEMA))


def read_steps(path: Path, split: str, shard_count: int | None) -> Iterator[Step]:
    """Yield the steps of `split` in the first `shard_count` shards, or in all if it is None."""
    path = Path(os.path.expanduser(path))
    if not path.is_file():
        raise InputError(
            f"game.options.tasks_file: there is no file {path.absolute()}. Set it to the "
            "output of `tiltyard android convert`."
        )
    available_shard_count = 0
    for step in _read_all_steps(path):
        available_shard_count = max(available_shard_count, step.shard + 1)
        if step.split == split and (shard_count is None or step.shard < shard_count):
            yield step
    if shard_count and shard_count > available_shard_count:
        raise InputError(
            f"game.options: {shard_count} shards were requested, but {path} has "
            f"{available_shard_count}. Lower train_shards or eval_shards."
        )


def _read_all_steps(path: Path) -> Iterator[Step]:
    hint = "Write it with `tiltyard android convert`."
    try:
        with pq.ParquetFile(path) as file:
            # Other tools drop the metadata when they filter a file, so the version may be absent.
            if (file.schema_arrow.metadata or {}).get(VERSION_KEY) not in (None, FORMAT_VERSION):
                raise InputError(f"{path} has a newer format version. Upgrade Tiltyard.")
            if missing_columns := [
                name for name in SCHEMA.names if name not in file.schema_arrow.names
            ]:
                raise InputError(f"{path} has no column {missing_columns[0]!r}. {hint}")
            batches = file.iter_batches(ROWS_PER_BATCH, columns=SCHEMA.names)
            rows = (row for batch in batches for row in batch.cast(SCHEMA).to_pylist())
            for row_number, row in enumerate(rows, start=1):
                if null_columns := [name for name, value in row.items() if value is None]:
                    raise InputError(f"Row {row_number} of {path} has no {null_columns[0]}. {hint}")
                if None in row["history"]:
                    raise InputError(
                        f"Row {row_number} of {path} has a null in its history. {hint}"
                    )
                yield Step(**row)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a Parquet file of steps ({error}). {hint}") from None
