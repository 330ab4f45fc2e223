"""Verifies a run against its manifests, before it is resumed and when its weights are read."""

import logging
from collections.abc import Callable, Sequence

from tiltyard.configs.errors import InputError
from tiltyard.records.adapter import Weights
from tiltyard.records.checkpoints import (
    Manifest,
    create_damage_error,
    list_adapter_files,
    list_checkpoint_steps,
    read_intact_manifests,
    read_latest_manifest,
)
from tiltyard.records.checksums import find_damaged_files, find_truncated_logs, format_damage
from tiltyard.records.run_directory import RunDirectory

logger = logging.getLogger(__name__)


def verify_last_checkpoint(run: RunDirectory) -> None:
    """Raise `InputError` if `run` cannot resume from its last checkpoint, if it has one.

    Call this before the mirror is opened, which would upload the damage. Training reads neither
    earlier records nor evaluated adapters, so their damage is only logged.
    """
    if not (manifest := read_latest_manifest(run)):
        return
    damage = find_damaged_files(run.path, manifest.required_files, manifest.checksums)
    if damage := damage | find_truncated_logs(run.path, manifest.log_bytes):
        raise create_damage_error(run, damage)
    history_files = manifest.files - manifest.required_files
    if damage := find_damaged_files(run.path, history_files, manifest.checksums):
        logger.warning(
            f"{run.path} is damaged: {format_damage(damage)}. Training does not need these files."
        )


def check_lost_checkpoints(run: RunDirectory) -> None:
    """Raise `InputError` if the metrics of `run` prove that its last checkpoint was deleted.

    Step 0 is committed before the first row is logged, and a finished run has no uncommitted row.
    """
    log_path = run.path / "metrics.jsonl"
    if not (run.exists and log_path.exists()):
        return
    # A live run may finish or be extended between these reads, but is then not finished in both.
    info, manifest = run.read_info(), read_latest_manifest(run)
    if not manifest:
        raise create_damage_error(run, {"checkpoints/": "has no checkpoint of the logged steps"})
    if info.get("state") == "finished":
        with log_path.open("rb") as log:
            log.seek(manifest.log_bytes.get(log_path.name, 0))
            has_uncommitted_rows = b"\n" in log.read().lstrip()
        if has_uncommitted_rows and run.read_info() == info:
            raise create_damage_error(run, {"checkpoints/": "lacks the run's final checkpoint"})


def require_manifest(run: RunDirectory) -> Manifest:
    """Return the manifest of the last checkpoint, or raise `InputError`."""
    run.check_links()
    run.read_info()
    check_lost_checkpoints(run)
    if manifest := read_latest_manifest(run):
        return manifest
    raise InputError(f"{run.path} has no checkpoint yet. Train it first.")


def load_version(run: RunDirectory, version: int | None = None) -> tuple[int, Weights]:
    """Return `version`, by default the last checkpoint's, and its verified weights."""

    def load() -> tuple[int, Weights]:
        run.check_links()
        manifests = read_intact_manifests(run) if version is not None else []
        manifests = manifests or [require_manifest(run)]
        step = manifests[-1].progress.step if version is None else version
        # A version that was evaluated since the last checkpoint is in no manifest yet.
        saved_versions = [saved_version for saved_version, _ in run.list_adapters()]
        manifest = select_manifest(manifests, step, str(run.path), saved_versions)
        names = list_adapter_files(manifest.policies, [step])
        if damage := find_damaged_files(run.path, names, manifest.checksums):
            raise create_damage_error(run, damage)
        return step, run.load_weights(manifest.policies, step)

    return retry_if_pruned(load, lambda: list_checkpoint_steps(run))


def select_manifest(
    manifests: Sequence[Manifest], version: int, location: str, other_versions: Sequence[int] = ()
) -> Manifest:
    """Return the last of `manifests` that lists `version`, or for `other_versions` the last."""
    for manifest in reversed(manifests):
        if version in manifest.retained_versions:
            return manifest
    if version in other_versions:
        return manifests[-1]
    versions = set(other_versions).union(*(manifest.retained_versions for manifest in manifests))
    raise InputError(
        f"{location} has no weights of step {version}. Pass one of the steps {sorted(versions)}."
    )


def retry_if_pruned[Result](read: Callable[[], Result], list_steps: Callable[[], object]) -> Result:
    """Return `read()`, and retry if it fails while a live run changes its checkpoints."""
    while True:
        steps = list_steps()
        try:
            return read()
        except (InputError, OSError):
            if list_steps() == steps:
                raise
