"""The published layout: a directory of gzipped TFRecord shards and their `splits.json`."""

import gzip
import io
import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from PIL import Image
from pydantic import TypeAdapter, ValidationError

from tiltyard.configs.errors import InputError
from tiltyard.envs.games.android import synthetic
from tiltyard.envs.games.android.published import decode_demonstration, encode_demonstration
from tiltyard.envs.games.android.steps import SPLITS, Demonstration
from tiltyard.envs.games.android.tfrecord import frame_record, read_records

SPLITS_FILE = "splits.json"
MAX_SPLITS_BYTES = 64 * 2**20


def find_shards(directory: Path) -> list[Path]:
    if not (paths := sorted(directory.glob("android_control-*-of-*"))):
        raise InputError(
            f"{directory} has no file like android_control-00000-of-00020. Pass the directory "
            f"that contains the shards and {SPLITS_FILE}."
        )
    return paths


def read_splits(path: Path) -> dict[int, str]:
    """Return the split name of each episode id."""
    hint = 'Write {"train": [...], "validation": [...], "test": [...]} with episode ids, in UTF-8.'
    if not path.is_file():
        raise InputError(f"There is no file {path}. It is published beside the shards.")
    if path.stat().st_size > MAX_SPLITS_BYTES:
        raise InputError(f"{path} is over 64 MiB. {hint}")
    try:
        ids_by_split = TypeAdapter(dict[str, list[int]]).validate_json(path.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except ValidationError as error:
        error_details = error.errors()[0]
        location = "".join(f"[{key!r:.80}]" for key in error_details["loc"])
        raise InputError(f"{path}{location}: {error_details['msg']}. {hint}") from None
    split_by_episode: dict[int, str] = {}
    for split, episode_ids in ids_by_split.items():
        if split not in SPLITS:
            raise InputError(f"{path} has an unknown split {split!r:.80}. {hint}")
        for episode_id in episode_ids:
            if split_by_episode.setdefault(episode_id, split) != split:
                raise InputError(
                    f"{path} has episode {episode_id} in {split_by_episode[episode_id]} and in "
                    f"{split}. Remove it from one split."
                )
    return split_by_episode


def read_shard(file: IO[bytes], path: Path) -> Iterator[Demonstration]:
    """Yield the demonstrations in `file`, one record at a time. `path` is for error messages."""
    record_count = 0
    try:
        with gzip.GzipFile(fileobj=file) as decompressed_file:
            for record in read_records(decompressed_file):
                yield decode_demonstration(record)
                record_count += 1
        if not record_count:
            raise ValueError("the file is empty")
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(
            f"Record {record_count + 1} of {path} cannot be read: {error}. Download the shard "
            "again, and leave it gzipped."
        ) from None


def generate_synthetic_files(shard_count: int, seed: int) -> Iterator[tuple[str, bytes]]:
    """Yield the file name and content of each shard, and then of the splits file."""
    screen_size, blank_screenshot = (synthetic.SCREEN_WIDTH, synthetic.SCREEN_HEIGHT), io.BytesIO()
    Image.new("1", screen_size).save(blank_screenshot, "PNG")
    ids_by_split: dict[str, list[int]] = {split: [] for split in SPLITS}
    for shard in range(shard_count):
        episode_ids = synthetic.get_episode_ids(shard)
        records = (
            encode_demonstration(
                synthetic.generate_demonstration(seed, episode_id),
                blank_screenshot.getvalue(),
                screen_size,
            )
            for episode_id in episode_ids
        )
        yield f"android_control-{shard:05d}-of-{shard_count:05d}", pack_shard(records)
        for episode_id in episode_ids:
            ids_by_split[synthetic.get_split(episode_id)].append(episode_id)
    yield SPLITS_FILE, json.dumps(ids_by_split).encode()


def pack_shard(records: Iterable[bytes]) -> bytes:
    return gzip.compress(b"".join(map(frame_record, records)), mtime=0)
