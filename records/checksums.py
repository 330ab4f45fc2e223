"""Detects files that are missing, truncated or modified."""

import hashlib
import json
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field
from safetensors import SafetensorError, safe_open

PARQUET_MAGIC = b"PAR1"
MAX_LISTED_FILES = 5

# By a file's path relative to the run directory, what is wrong with it, such as "is missing".
Damage = dict[str, str]


class Checksum(BaseModel, frozen=True, extra="forbid"):
    size: Annotated[int, Field(alias="size")]
    sha256: Annotated[str | None, Field(alias="sha256")] = None
    """None for Parquet, of which a run may have too much to read at every resume."""


def compute_checksum(path: Path) -> Checksum:
    if path.suffix == ".parquet":
        return Checksum(size=path.stat().st_size)
    with path.open("rb") as file:
        return Checksum(sha256=hashlib.file_digest(file, "sha256").hexdigest(), size=file.tell())


def find_damaged_files(
    directory: Path, names: Iterable[str], checksums: Mapping[str, Checksum]
) -> Damage:
    """Compare each of `names` with its checksum. Format 1 has none, so its files are parsed."""
    return {
        name: problem
        for name in sorted(names)
        if (problem := _diagnose_file(directory / name, checksums.get(name)))
    }


def find_truncated_logs(directory: Path, log_bytes: Mapping[str, int]) -> Damage:
    """Return the logs that are shorter than their committed size in `log_bytes`."""
    return {
        name: problem
        for name, committed_size in log_bytes.items()
        if (problem := diagnose_size(_read_size(directory / name), committed_size))
    }


def diagnose_size(actual_size: int | None, min_size: int) -> str | None:
    """Return what is wrong with a file of `actual_size`, which is None if it does not exist."""
    if actual_size is None:
        return "is missing"
    return f"has {actual_size} of its {min_size} bytes" if actual_size < min_size else None


def format_damage(damage: Damage) -> str:
    items = [f"{name} {problem}" for name, problem in damage.items()]
    if len(items) > MAX_LISTED_FILES:
        items[MAX_LISTED_FILES:] = [f"and {len(items) - MAX_LISTED_FILES} more"]
    return "; ".join(items)


def _read_size(path: Path) -> int | None:
    return path.stat().st_size if path.is_file() else None


def _diagnose_file(path: Path, checksum: Checksum | None) -> str | None:
    try:
        if problem := diagnose_size(_read_size(path), checksum.size if checksum else 0):
            return problem
        if checksum:
            return None if compute_checksum(path) == checksum else "differs from its checksum"
        return None if _is_well_formed(path) else "is truncated or corrupt"
    except OSError as error:
        return f"cannot be read ({error.strerror or error})"


def _is_well_formed(path: Path) -> bool:
    try:
        match path.suffix:
            case ".json":
                json.loads(path.read_bytes())
            case ".safetensors":
                safe_open(path, "numpy")
            case ".pt":
                with zipfile.ZipFile(path) as archive:
                    return archive.testzip() is None
            case ".parquet":
                with path.open("rb") as file:
                    file.seek(max(1, path.stat().st_size - len(PARQUET_MAGIC)))
                    return file.read() == PARQUET_MAGIC
    except (ValueError, SafetensorError, zipfile.BadZipFile):
        return False
    return True
