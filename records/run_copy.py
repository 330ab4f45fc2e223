"""Copies a run from a mirror or from a fork's parent, and verifies what it copies."""

import json
import logging
import shutil
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from tiltyard.configs.errors import InputError
from tiltyard.records.atomic_files import (
    PARTIAL_SUFFIX,
    fsync_path,
    remove_path,
    write_file_atomically,
)
from tiltyard.records.checkpoints import Manifest, list_adapter_files
from tiltyard.records.checksums import (
    Damage,
    find_damaged_files,
    find_truncated_logs,
    format_damage,
)
from tiltyard.records.paths import is_uri, redact_uri
from tiltyard.records.run_directory import (
    BACKUP_DIRECTORY,
    INFO_FILE,
    INPUT_ENTRIES,
    RUN_ENTRIES,
    RunDirectory,
)
from tiltyard.records.store import Store

logger = logging.getLogger(__name__)


def download_weights(store: Store, manifest: Manifest, version: int, directory: Path) -> None:
    """Copy to `directory` what is needed to play `version`, which `manifest` lists."""
    adapter_files = list_adapter_files(manifest.policies, [version])
    _download_files(store, {INFO_FILE, *adapter_files}, directory)
    if damage := find_damaged_files(directory, adapter_files, manifest.checksums):
        raise _create_damage_error(store, damage)
    write_file_atomically(directory / manifest.name, manifest.serialize())


def download_run(
    store: Store, manifests: Sequence[Manifest], info: dict[str, Any], run: RunDirectory
) -> Path | None:
    """Replace `run` with the run in `store` as of `manifests`, and write `info` as its `run.json`.

    Return the directory to which the previous files of `run` were moved, or None if it had none.
    If this is interrupted, `run` has no checkpoint, so the next attempt downloads it again.
    """
    staging_directory = run.path / f".fetched{PARTIAL_SUFFIX}"
    remove_path(staging_directory)
    try:
        _stage_run(store, manifests, staging_directory)
        run.check_lock()
        backup_directory = run.path / BACKUP_DIRECTORY / f"replaced-{uuid.uuid4().hex[:8]}"
        for entry in reversed(RUN_ENTRIES):
            if (run.path / entry).exists():
                backup_directory.mkdir(parents=True, exist_ok=True)
                (shutil.copy if entry == INFO_FILE else shutil.move)(
                    run.path / entry, backup_directory / entry
                )
        write_file_atomically(run.path / INFO_FILE, json.dumps(info, indent=2).encode())
        for entry in RUN_ENTRIES:
            if (staging_directory / entry).exists():
                (staging_directory / entry).replace(run.path / entry)
        fsync_path(run.path)
    finally:
        remove_path(staging_directory)
    return backup_directory if backup_directory.exists() else None


def _stage_run(store: Store, manifests: Sequence[Manifest], directory: Path) -> None:
    """Copy the files of `manifests`, without damaged ones that the last does not require."""
    last_manifest = manifests[-1]
    names = set[str]().union(*(manifest.files for manifest in manifests))
    checksums = {name: value for m in manifests for name, value in m.checksums.items()}
    _download_files(store, {*names, *last_manifest.log_bytes}, directory)
    damage = find_damaged_files(directory, names, checksums)
    if required_names := sorted(damage.keys() & last_manifest.required_files):
        raise _create_damage_error(store, {name: damage[name] for name in required_names})
    for name in damage:
        remove_path(directory / name)
    if damage := damage | find_truncated_logs(directory, last_manifest.log_bytes):
        logger.warning(
            f"{redact_uri(store.uri)} is damaged: {format_damage(damage)}. The copy omits the "
            "damaged data, which training does not need."
        )
    log_sizes = {
        name: _truncate_log(directory / name, size)
        for name, size in last_manifest.log_bytes.items()
    }
    for manifest in manifests:
        log_bytes = {name: min(size, log_sizes[name]) for name, size in manifest.log_bytes.items()}
        data = manifest.model_copy(update={"log_bytes": log_bytes}).serialize()
        write_file_atomically(directory / manifest.name, data)


def _download_files(store: Store, names: Iterable[str], directory: Path) -> None:
    """Download the run's inputs, and those of `names` that exist."""
    if not is_uri(store.uri):
        RunDirectory(Path(store.uri)).check_links()
    elif store.uri.startswith("file:"):
        RunDirectory(Path(unquote(urlsplit(store.uri).path))).check_links()
    input_files = {name for name in store.list_files() if name.partition("/")[0] in INPUT_ENTRIES}
    # Parquet files come last, because a live run prunes only the others.
    for name in sorted({*names, *input_files}, key=lambda name: name.endswith(".parquet")):
        if not (directory / name).resolve().is_relative_to(directory.resolve()):
            raise InputError(
                f"{redact_uri(store.uri)} lists {name!r}, which is outside it. Pass another run."
            )
        with suppress(FileNotFoundError):
            store.download(name, directory / name)
            fsync_path(directory / name)


def _truncate_log(path: Path, max_size: int) -> int:
    """Keep the complete lines within the first `max_size` bytes, and return their size."""
    data = path.read_bytes()[:max_size] if path.exists() else b""
    data = data[: data.rfind(b"\n") + 1]
    write_file_atomically(path, data)
    return len(data)


def _create_damage_error(store: Store, damage: Damage) -> InputError:
    return InputError(
        f"{redact_uri(store.uri)} is damaged: {format_damage(damage)}. Restore it from a backup, "
        "or pass another step as RUN@STEP."
    )
