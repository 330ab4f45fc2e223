"""Checkpoints. The only commit point is a manifest, which lists the files that belong to a run."""

import logging
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from itertools import product
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from tiltyard.configs.errors import InputError
from tiltyard.records.adapter import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, Weights
from tiltyard.records.atomic_files import (
    PARTIAL_SUFFIX,
    create_atomically,
    fsync_path,
    remove_path,
    write_file_atomically,
    write_files,
)
from tiltyard.records.checksums import (
    Checksum,
    Damage,
    compute_checksum,
    find_damaged_files,
    format_damage,
)
from tiltyard.records.run_directory import (
    BACKUP_DIRECTORY,
    LOG_FILES,
    RECORD_DIRECTORIES,
    RUN_ENTRIES,
    RunDirectory,
)

MANIFEST_FILE = "manifest.json"
OPTIMIZER_FILE = "optimizer.pt"

logger = logging.getLogger(__name__)


class _ManifestModel(
    BaseModel, frozen=True, extra="forbid", serialize_by_alias=True, validate_by_name=True
):
    """Each field's alias is its stored key, which must stay the same if the field is renamed."""


class LeagueState(_ManifestModel, frozen=True):
    """The league as of one version."""

    members: Annotated[tuple[int, ...], Field(alias="members")] = (0,)
    results: Annotated[dict[str, dict[int, tuple[float, float]]], Field(alias="results")] = {}
    """Exponentially decayed (points won, games played) against a member, by policy and version."""


# The state of each game's curriculum as of one version, by the game's label.
CurriculumStates = dict[str, dict[str, Any]]


class TrainingProgress(_ManifestModel, frozen=True):
    """The training loop's state. It omits group specs, which follow from it and their step."""

    step: Annotated[int, Field(alias="step")] = 0
    updates: Annotated[int, Field(alias="updates")] = 0
    """The number of optimizer steps, summed over all policies."""
    pending_evaluations: Annotated[list[int], Field(alias="pending_evaluations")] = []
    leagues: Annotated[dict[int, LeagueState], Field(alias="leagues")] = {}
    """By version, for each version that a future step plays. Empty in a run without a league."""
    curricula: Annotated[dict[int, CurriculumStates], Field(alias="curricula")] = {}
    """By version, for each version that a future step plays."""


class Manifest(_ManifestModel, frozen=True):
    progress: Annotated[TrainingProgress, Field(alias="progress")]
    policies: Annotated[list[str], Field(alias="policies")]
    versions: Annotated[list[int], Field(alias="versions")]
    """The versions in `adapters/` that the next steps and the pending evaluations play."""
    tables: Annotated[list[str], Field(alias="tables")]
    """The Parquet files, relative to the run directory."""
    log_bytes: Annotated[dict[str, int], Field(alias="log_bytes")]
    """The committed size of each log file, by file name."""
    evaluated_versions: Annotated[
        list[int], Field(alias="evaluated_versions", exclude_if=lambda value: not value)
    ] = []
    """The versions in `adapters/` that are never pruned."""
    checksums: Annotated[
        dict[str, Checksum], Field(alias="checksums", exclude_if=lambda value: not value)
    ] = {}
    """By name in `files`. A file that was written in format 1 has none."""

    @property
    def name(self) -> str:
        """The manifest's own path, relative to the run directory."""
        return get_manifest_name(self.progress.step)

    @property
    def required_versions(self) -> set[int]:
        """The versions that a resume needs, including the league's members."""
        members = (league.members for league in self.progress.leagues.values())
        return set(self.versions).union(*members)

    @property
    def retained_versions(self) -> set[int]:
        return self.required_versions.union(self.evaluated_versions)

    @property
    def required_files(self) -> set[str]:
        """Those of `files` that a resume reads."""
        optimizer_file = f"checkpoints/{self.progress.step}/{OPTIMIZER_FILE}"
        return {optimizer_file, *list_adapter_files(self.policies, self.required_versions)}

    @property
    def files(self) -> set[str]:
        """The immutable files (all but the logs) that it lists, relative to the run directory."""
        evaluated_files = list_adapter_files(self.policies, self.evaluated_versions)
        return {*self.required_files, *self.tables, *evaluated_files}

    def serialize(self) -> bytes:
        return self.model_dump_json(indent=2).encode()


def get_manifest_name(step: int) -> str:
    return f"checkpoints/{step}/{MANIFEST_FILE}"


def list_adapter_files(policies: Iterable[str], versions: Iterable[int]) -> set[str]:
    """Return the files of each policy's `versions`, relative to the run directory."""
    files = product(policies, versions, (ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE))
    return {f"adapters/{policy}/{version}/{name}" for policy, version, name in files}


def parse_manifest(data: bytes, location: str, name: str = MANIFEST_FILE) -> Manifest:
    """Parse the manifest `name` of the run at `location`. Raise `InputError` if it is invalid."""
    try:
        manifest = Manifest.model_validate_json(data, by_name=False)
    except ValidationError as error:
        detail = error.errors()[0]
        key = ".".join(map(str, detail["loc"]))
        raise InputError(
            f"{location} has a {MANIFEST_FILE} with the unknown key {key!r}. If a newer release "
            "wrote the run, upgrade Tiltyard."
            if detail["type"] == "extra_forbidden"
            else f"{location} has a damaged {MANIFEST_FILE} ({key or 'file'}: {detail['msg']}). "
            f"Restore {name} from a backup."
        ) from None
    for path in map(PurePosixPath, {*manifest.files, *manifest.log_bytes}):
        if path.is_absolute() or ".." in path.parts:
            raise InputError(f"{location} lists '{path}', which is outside it. Pass another run.")
    return manifest


def list_checkpoint_steps(run: RunDirectory) -> list[int]:
    """Return the steps that have a directory in `checkpoints/`, in increasing order."""
    return sorted(int(path.name) for path in run.checkpoints.glob("*") if path.name.isdecimal())


def read_latest_manifest(run: RunDirectory) -> Manifest | None:
    """Raise `InputError` if the last checkpoint's manifest is missing or invalid."""
    while steps := list_checkpoint_steps(run):
        try:
            return _read_manifest(run, steps[-1])
        except FileNotFoundError:
            if list_checkpoint_steps(run) == steps:  # Otherwise a live run has pruned it.
                damage = {get_manifest_name(steps[-1]): "is missing"}
                raise create_damage_error(run, damage) from None
        except InputError as error:
            raise InputError(f"{error} {describe_recovery(run)}") from None
    return None


def read_intact_manifests(run: RunDirectory) -> list[Manifest]:
    """Return the manifests that can be parsed, in order of increasing step."""
    manifests = []
    for step in list_checkpoint_steps(run):
        with suppress(FileNotFoundError, InputError):
            manifests.append(_read_manifest(run, step))
    return manifests


def create_damage_error(run: RunDirectory, damage: Damage) -> InputError:
    return InputError(
        f"{run.path} is damaged: {format_damage(damage)}. Restore it from a backup or its mirror. "
        f"{describe_recovery(run)}"
    )


def describe_recovery(run: RunDirectory) -> str:
    """Return a sentence that names the last checkpoint from which `run` can be forked."""
    for manifest in reversed(read_intact_manifests(run)):
        if not find_damaged_files(run.path, manifest.required_files, manifest.checksums):
            return (
                f"The last intact checkpoint is {run.path}@{manifest.progress.step}: pass that to "
                "train --from, eval, play or export."
            )
    return (
        "No checkpoint is intact. A run with a new --run-dir can start from a directory in "
        "adapters/, as policies.<name>.start."
    )


def read_optimizer_state(run: RunDirectory, manifest: Manifest) -> bytes:
    return (run.checkpoints / str(manifest.progress.step) / OPTIMIZER_FILE).read_bytes()


def commit_checkpoint(
    run: RunDirectory,
    progress: TrainingProgress,
    weights_by_version: Mapping[int, Weights],
    optimizer_state: bytes,
) -> None:
    """Write a checkpoint that commits all records on disk. Flush the recorder first."""
    run.check_lock()
    for version, weights in weights_by_version.items():
        run.save_weights(version, weights)
    directory = run.checkpoints / str(progress.step)
    policies, versions = list(weights_by_version[progress.step]), sorted(weights_by_version)
    if directory.exists():  # Only evaluations have finished since this step's last commit.
        manifest = _build_manifest(run, progress, policies, versions, directory)
        write_file_atomically(directory / MANIFEST_FILE, manifest.serialize())
    else:
        with create_atomically(directory) as partial_path:
            write_files(partial_path, {OPTIMIZER_FILE: optimizer_state})
            manifest = _build_manifest(run, progress, policies, versions, partial_path)
            write_files(partial_path, {MANIFEST_FILE: manifest.serialize()})


def _build_manifest(
    run: RunDirectory,
    progress: TrainingProgress,
    policies: list[str],
    versions: list[int],
    checkpoint_directory: Path,
) -> Manifest:
    """Sync the logs, and list the files of `run` and the optimizer in `checkpoint_directory`.

    A file keeps its first checksum, and a deleted one stays listed, so damage is never committed.
    """
    for name in LOG_FILES:
        run.repair_log(name)
    previous_manifests = read_intact_manifests(run)
    evaluated_versions = {row["step"] for row in run.read_evaluations()}
    evaluated_versions &= {version for version, _ in run.list_adapters()}
    tables, listed_files = set(_list_record_files(run)), set[str]()
    checksums: dict[str, Checksum] = {}
    log_bytes = {}
    for path in (run.path / name for name in LOG_FILES if (run.path / name).exists()):
        fsync_path(path)
        log_bytes[path.name] = path.stat().st_size
    for previous in previous_manifests:
        evaluated_versions.update(previous.evaluated_versions)
        tables.update(previous.tables)
        listed_files |= previous.files
        checksums |= previous.checksums
    manifest = Manifest(
        progress=progress,
        policies=policies,
        versions=versions,
        tables=sorted(tables),
        log_bytes=log_bytes,
        evaluated_versions=sorted(evaluated_versions),
    )
    for name in manifest.files - listed_files:
        is_optimizer = name.startswith("checkpoints/")
        path = checkpoint_directory / OPTIMIZER_FILE if is_optimizer else run.path / name
        checksums[name] = compute_checksum(path)
    checksums = {name: checksums[name] for name in sorted(manifest.files & checksums.keys())}
    run.check_lock()  # Writing and hashing the files may have taken seconds.
    return manifest.model_copy(update={"checksums": checksums})


def prune_checkpoints(run: RunDirectory, keep_count: int) -> None:
    """Delete all but the last `keep_count` checkpoints, and the adapters that those do not list."""
    run.check_lock()
    manifests = read_intact_manifests(run)[-keep_count:]
    retained_versions = set[int]().union(*(manifest.retained_versions for manifest in manifests))
    for step in set(list_checkpoint_steps(run)) - {m.progress.step for m in manifests}:
        remove_path(run.checkpoints / str(step))
    for version, directory in list(run.list_adapters()):
        if version not in retained_versions:
            remove_path(directory)


def begin_attempt(run: RunDirectory, **details: Any) -> None:
    """Append an attempt with `details` to `run.json`, and roll back to the last checkpoint."""
    run.migrate_format()
    info = run.read_info() if run.exists else {}
    attempts, manifest = info.get("attempts", []), read_latest_manifest(run)
    attempt = {
        "id": uuid.uuid4().hex,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "from_step": manifest.progress.step if manifest else 0,
        **details,
    }
    with run.checkpoint_lock:
        run_id = info.get("id", attempt["id"])
        run.update_info(id=run_id, state="running", error=None, attempts=[*attempts, attempt])
        roll_back_run(run, manifest, len(attempts))


def roll_back_run(run: RunDirectory, manifest: Manifest | None, attempt: int) -> None:
    """Move all data written after `manifest` to `set_aside/<attempt>/`. This is idempotent."""
    run.check_lock()
    backup_directory = run.path / BACKUP_DIRECTORY / str(attempt)
    # The mirror, wandb and a report may be writing to directories outside `RUN_ENTRIES`.
    nested_paths = [
        path for entry in RUN_ENTRIES for path in (run.path / entry).rglob(f".*{PARTIAL_SUFFIX}")
    ]
    for partial_path in [*run.path.glob(f".*{PARTIAL_SUFFIX}"), *nested_paths]:
        remove_path(partial_path)
    committed_files = set(manifest.tables if manifest else ())
    last_step = manifest.progress.step if manifest else -1
    uncommitted_paths = [
        run.path / name for name in _list_record_files(run) if name not in committed_files
    ]
    uncommitted_paths += [path for version, path in run.list_adapters() if version > last_step]
    for path in uncommitted_paths:
        backup_path = backup_directory / path.relative_to(run.path)
        backup_path.parent.mkdir(parents=True, exist_ok=True)
        remove_path(backup_path)
        path.replace(backup_path)
    run.log_sizes.clear()
    for name in LOG_FILES:
        if (run.path / name).exists():
            with (run.path / name).open("r+b") as log:
                committed_size = log.seek(manifest.log_bytes.get(name, 0) if manifest else 0)
                if tail := log.read():
                    write_file_atomically(backup_directory / name, tail)
                    log.truncate(committed_size)
                    uncommitted_paths.append(run.path / name)
    if uncommitted_paths:
        entries = sorted({path.relative_to(run.path).parts[0] for path in uncommitted_paths})
        logger.warning(
            f"The run resumes from step {max(last_step, 0)}. What it wrote to "
            f"{', '.join(entries)} after that checkpoint is now in {backup_directory}."
        )


def _read_manifest(run: RunDirectory, step: int) -> Manifest:
    name = get_manifest_name(step)
    return parse_manifest((run.path / name).read_bytes(), str(run.path), name)


def _list_record_files(run: RunDirectory) -> list[str]:
    """Return the sorted paths of the Parquet files, relative to the run directory."""
    return sorted(
        f"{directory}/{path.name}"
        for directory in RECORD_DIRECTORIES
        for path in (run.path / directory).glob("*.parquet")
    )
