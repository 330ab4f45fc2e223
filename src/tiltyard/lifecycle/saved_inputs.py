"""Saves a run's copies of its inputs, and their digests in `run.json`."""

import contextlib
import hashlib
import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from tiltyard.configs.credentials import find_credentials
from tiltyard.configs.loading import dump_config
from tiltyard.configs.schema import BASE_MODEL
from tiltyard.records.adapter import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE
from tiltyard.records.atomic_files import read_files, remove_path, write_file_atomically
from tiltyard.records.paths import relocate_job_path
from tiltyard.records.run_directory import BACKUP_DIRECTORY, RunDirectory

if TYPE_CHECKING:  # It imports the hub's client, which `tiltyard --help` should not wait for.
    from tiltyard.specs.run_spec import RunSpec

# The rest of a PEFT config, such as the order of `target_modules`, varies between equal adapters.
ADAPTER_SCALE_KEYS = ("r", "lora_alpha", "use_rslora")

logger = logging.getLogger(__name__)


def save_inputs(run: RunDirectory, run_spec: "RunSpec") -> None:
    """Write the inputs to `run`. `run_spec` needs its `metadata`."""
    config_text, adapter_digests = dump_config(run_spec.config), hash_adapters(run_spec)
    files_by_directory = {
        run.code: run_spec.code.files,
        run.tokenizer: run_spec.metadata[BASE_MODEL].tokenizer_files,
        run.input_adapters: {
            f"{digest}/{name}": data
            for directory, digest in adapter_digests.items()
            for name, data in run_spec.adapter_files[directory].items()
        },
    }
    digests = {
        "file_digests": {
            path.name: hash_files(files) for path, files in files_by_directory.items()
        },
        "model_digests": run_spec.model_digests,
        "tasks_digest": hash_tasks(run_spec),
        "adapter_copies": adapter_digests,
    }
    # A run of format 1 may hold a key, which must be gone once it is removed from `config.toml`.
    has_credentials = bool(find_credentials(run_spec.config.model_dump(mode="json")))
    with run.checkpoint_lock:  # The mirror must not stage files and digests that disagree.
        for directory, files in files_by_directory.items():
            _set_aside_unrecorded_files(run, directory, files)
            _sync_directory(directory, files)
        run.code.mkdir(exist_ok=True)
        write_file_atomically(run.config, config_text.encode())
        run.update_info(config="" if has_credentials else config_text, **digests)


def _set_aside_unrecorded_files(
    run: RunDirectory, directory: Path, files: Mapping[str, bytes]
) -> None:
    """Move the files of `directory` that are neither recorded inputs nor among the new `files`."""
    info = run.read_info()
    recorded_names = info.get("file_digests", {}).get(directory.name, {}).keys()
    if not (names := sorted(read_files(directory).keys() - recorded_names - files.keys())):
        return
    backup_directory = run.path / BACKUP_DIRECTORY / str(len(info["attempts"]) - 1)
    for name in names:
        backup_path = backup_directory / directory.name / name
        backup_path.parent.mkdir(parents=True, exist_ok=True)
        (directory / name).replace(backup_path)
    logger.warning(
        f"These files are not inputs of the run, and are now in {backup_directory}: "
        + ", ".join(f"{directory.name}/{name}" for name in names)
    )


def _sync_directory(directory: Path, files: Mapping[str, bytes]) -> None:
    """Update `directory` file by file, because it may hold the only copy of each."""
    old_files = read_files(directory)
    for name, data in files.items():
        if old_files.pop(name, None) != data:
            write_file_atomically(directory / name, data)
    for name in old_files:
        remove_path(directory / name)
        with contextlib.suppress(OSError):  # `rmdir` fails unless the directory is empty.
            (directory / name).parent.rmdir()


def read_file_digests(run: RunDirectory, directory: Path) -> dict[str, str]:
    """Return the digests that `run` recorded for its `directory`, by relative path.

    Format 1 recorded none, so its files are taken as they are.
    """
    digests: dict[str, str] | None = run.read_info().get("file_digests", {}).get(directory.name)
    return hash_files(read_files(directory)) if digests is None else digests


def read_adapter_digests(run: RunDirectory, info_key: str = "adapter_copies") -> dict[str, str]:
    """Return the digest of each input adapter of `run`, by its original directory."""
    digests = run.read_info().get(info_key, {})
    return {relocate_job_path(directory): digest for directory, digest in digests.items()}


def find_adapter_copies(run: RunDirectory) -> dict[str, Path]:
    """Return the directories of the copies that `run` holds, by the original directory."""
    copies = {name: run.input_adapters / d for name, d in read_adapter_digests(run).items()}
    return {
        directory: copy
        for directory, copy in copies.items()
        if copy.parent == run.input_adapters and holds_adapter(copy)
    }


def holds_adapter(directory: Path) -> bool:
    return all((directory / name).is_file() for name in (ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE))


def diff_digests(old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield the name of each file that differs, and a predicate such as "has changed"."""
    for name in sorted({*old, *new}):
        if name not in old:
            yield name, "is new"
        elif old[name] != new.get(name):
            yield name, "has changed" if name in new else "was removed"


def hash_files(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(data).hexdigest() for name, data in sorted(files.items())}


def hash_tasks(run_spec: "RunSpec") -> str:
    """Return a digest of the tasks of each training game and of that game's default suite."""
    suites = run_spec.suites.values()
    tasks = [
        (game_spec.tasks, suite.game_spec.tasks)
        for game_spec, suite in zip(run_spec.game_specs, suites, strict=False)
    ]
    return hashlib.sha256(json.dumps(tasks, sort_keys=True).encode()).hexdigest()


def hash_adapters(run_spec: "RunSpec") -> dict[str, str]:
    """Return a digest of each adapter that plays or that a policy starts from, by directory."""
    digests = {}
    for directory, files in sorted(run_spec.adapter_files.items()):
        digest = hashlib.sha256(files[ADAPTER_WEIGHTS_FILE])
        with contextlib.suppress(ValueError, TypeError, AttributeError):  # A worker reports these.
            peft_config = json.loads(files[ADAPTER_CONFIG_FILE])
            digest.update(
                repr([float(peft_config.get(k) or 0) for k in ADAPTER_SCALE_KEYS]).encode()
            )
        digests[directory] = digest.hexdigest()[:32]
    return digests


def hash_format_1_adapters(run_spec: "RunSpec") -> dict[str, str]:
    """Return the digests of format 1, by directory. It is empty until `run_spec` has metadata."""
    digests = {}
    for directory, adapter in sorted(run_spec.adapters.items()):
        digest = hashlib.sha256(repr([adapter.alpha, *adapter.layers]).encode())
        for a, b in adapter.layers.values():
            digest.update(a.tobytes() + b.tobytes())
        digests[directory] = digest.hexdigest()
    return digests
