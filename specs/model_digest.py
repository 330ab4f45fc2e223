"""Identifies a model in a local directory, without torch and without reading all its weights."""

import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from tiltyard.configs.errors import InputError
from tiltyard.configs.schema import BASE_MODEL, Config

WEIGHT_PATTERNS = ("*.safetensors", "pytorch_model*.bin")
CONFIG_PATTERNS = ("config.json", "generation_config.json", "*.index.json")
TOKENIZER_PATTERNS = (
    *("tokenizer*", "chat_template*", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.*", "merges.txt", "*.model", "*.tiktoken"),
)
# A larger file is sampled.
MAX_FULL_HASH_BYTES = 64 << 20
BLOCK_BYTES = 8 << 10
EVENLY_SPACED_BLOCK_COUNT = 256
MAX_HEADER_BYTES = 100_000_000  # The limit of the safetensors format.


def hash_local_model(config: Config, model_name: str) -> dict[str, str]:
    """Return the digests of a model's files by name, or {} unless it is a local directory.

    The base model's tokenizer is omitted, because a run uses its own copy.
    """
    directory = Path(config.get_model_config(model_name).name)
    return hash_model_files(directory, model_name != BASE_MODEL) if directory.is_dir() else {}


def verify_local_models(config: Config, model_digests: Mapping[str, Mapping[str, str]]) -> None:
    """Raise `InputError` if this machine's copy of a model differs from `model_digests`.

    A missing file is left to the loader, since this machine may not load that model.
    """
    for model_name, expected in model_digests.items():
        for name, digest in hash_local_model(config, model_name).items():
            if expected.get(name, digest) != digest:
                raise InputError(
                    f"{Path(config.get_model_config(model_name).name, name)} differs from the file "
                    "that this command started with. Put the same model on every node."
                )


def hash_model_files(directory: Path, includes_tokenizer: bool) -> dict[str, str]:
    """Return a digest of each file in `directory` that determines the model, by file name."""
    patterns = WEIGHT_PATTERNS + CONFIG_PATTERNS + TOKENIZER_PATTERNS * includes_tokenizer
    paths = sorted({p for pattern in patterns for p in directory.glob(pattern) if p.is_file()})

    def hash_path(path: Path) -> str:
        return _hash_file(path, path.stat().st_ino, path.stat().st_ctime_ns)

    try:
        with ThreadPoolExecutor() as executor:  # A network file system has a high latency.
            return dict(zip((p.name for p in paths), executor.map(hash_path, paths), strict=True))
    except OSError as error:
        raise InputError(f"The model in {directory} cannot be read: {error}.") from None


def is_weight_file(name: str) -> bool:
    return any(map(Path(name).match, WEIGHT_PATTERNS))


@lru_cache(maxsize=4096)
def _hash_file(path: Path, inode: int, change_time: int) -> str:
    """`inode` and `change_time` only invalidate the cache: a copy has the same digest."""
    size = path.stat().st_size
    with path.open("rb") as file:
        if size <= MAX_FULL_HASH_BYTES:
            return hashlib.file_digest(file, "sha256").hexdigest()
        header, boundaries = _read_header(file)
        digest = hashlib.sha256(str(size).encode() + header)
        count = EVENLY_SPACED_BLOCK_COUNT
        # A block around a boundary has the end of one tensor and the start of the next.
        for offset in sorted({*boundaries, *(size * index // count for index in range(count + 1))}):
            file.seek(min(max(0, offset - BLOCK_BYTES // 2), size))
            digest.update(file.read(BLOCK_BYTES))
    return digest.hexdigest()


def _read_header(file: BinaryIO) -> tuple[bytes, list[int]]:
    """Return a safetensors header and each tensor's offset, or empty values for another format."""
    header_size = int.from_bytes(file.read(8), "little")
    header = file.read(header_size) if header_size <= MAX_HEADER_BYTES else b""
    try:
        tensors = [entry for name, entry in json.loads(header).items() if name != "__metadata__"]
        return header, [8 + header_size + int(tensor["data_offsets"][0]) for tensor in tensors]
    except (ValueError, LookupError, TypeError, AttributeError):
        return b"", []
