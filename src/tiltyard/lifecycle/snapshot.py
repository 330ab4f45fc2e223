"""Copies a tournament's versions, since a live run may prune them before they are played."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tiltyard.records.atomic_files import open_temporary_directory
from tiltyard.records.checkpoints import list_checkpoint_steps, read_intact_manifests
from tiltyard.records.integrity import load_version, require_manifest, retry_if_pruned
from tiltyard.records.run_directory import RunDirectory

logger = logging.getLogger(__name__)


@contextmanager
def snapshot_versions(
    run: RunDirectory, select_versions: Callable[[list[int]], list[int]]
) -> Iterator[tuple[RunDirectory, list[int]]]:
    """Yield a temporary directory with verified copies of some versions, and those versions.

    `select_versions` chooses among the league's members, or without a league all saved versions.
    """

    def copy_versions() -> list[int]:
        versions = select_versions(_list_versions(run))
        for version in versions:
            snapshot.save_weights(*load_version(run, version))
        return versions

    with open_temporary_directory() as directory:
        snapshot = RunDirectory(directory)
        yield snapshot, retry_if_pruned(copy_versions, lambda: list_checkpoint_steps(run))


def _list_versions(run: RunDirectory) -> list[int]:
    manifest = require_manifest(run)
    progress = manifest.progress
    if league := progress.leagues.get(progress.step):
        return sorted({progress.step, *league.members})
    versions = manifest.retained_versions.union(
        *(older_manifest.retained_versions for older_manifest in read_intact_manifests(run))
    )
    saved_versions = {progress.step, *(version for version, _ in run.list_adapters())}
    if deleted_versions := sorted(versions - saved_versions):
        logger.warning(f"{run.path}/adapters lacks the versions {deleted_versions}.")
    return sorted(versions & saved_versions)
