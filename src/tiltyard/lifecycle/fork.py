"""Starts a new run from a checkpoint of another."""

import logging
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tiltyard.configs.errors import InputError
from tiltyard.records.checkpoints import (
    Manifest,
    get_manifest_name,
    parse_manifest,
    read_latest_manifest,
)
from tiltyard.records.integrity import check_lost_checkpoints
from tiltyard.records.paths import is_uri, redact_uri, resolve_existing_path, split_step
from tiltyard.records.run_directory import RunDirectory

if TYPE_CHECKING:
    from tiltyard.records.store import Store

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ForkParent:
    run: str
    """A run directory, or a mirror's URI."""
    step: int

    @classmethod
    def parse(cls, text: str | Path) -> "ForkParent":
        run, step = split_step(text)
        if step is None:
            raise InputError(f"--from {text} has no step. Write RUN@STEP, as in runs/first@100.")
        return cls(run if is_uri(run) else str(resolve_existing_path(run)), step)

    @property
    def is_local(self) -> bool:
        return not is_uri(self.run)

    @property
    def child_name(self) -> str:
        return f"{Path(self.run.partition('?')[0]).name}-from-{self.step}"

    def __str__(self) -> str:
        return f"{redact_uri(self.run)}@{self.step}"


def fork_run(parent: ForkParent, run: RunDirectory) -> bool:
    """Copy the checkpoint `parent` into the locked `run`. Return False if it was copied before."""
    if read_latest_manifest(run):
        if run.read_info().get("forked_from") != str(parent):
            raise InputError(
                f"{run.path} holds a run that is not a fork of {parent}. Pass a new --run-dir."
            )
        return False

    if run.exists and run.read_info().get("attempts"):  # Otherwise a copy was interrupted.
        check_lost_checkpoints(run)

    from tiltyard.records.run_copy import download_run
    from tiltyard.records.store import Store

    try:
        store = Store(parent.run)
        fork_info = {"id": uuid.uuid4().hex, "forked_from": str(parent), "attempts": []}
        info = store.read_info() | fork_info | {"state": "stopped"}
        backup_directory = download_run(store, [_read_manifest(store, parent)], info, run)
    except OSError as error:
        raise InputError(
            f"{parent} cannot be read as a run, or copied to {run.path}. Check its path, and the "
            f"free disk space. ({error})"
        ) from None
    if backup_directory:
        logger.warning(f"{run.path} had no checkpoint. Its files are now in {backup_directory}.")
    return True


def _read_manifest(store: "Store", parent: ForkParent) -> Manifest:
    """Read only the manifest of `parent.step`, so that the others may be damaged."""
    from tiltyard.records.store import is_manifest

    name, names = get_manifest_name(parent.step), store.list_files("checkpoints")
    if name in names:
        return parse_manifest(store.read(name), redact_uri(parent.run), name)
    steps = sorted(int(name.split("/")[1]) for name in names if is_manifest(name))
    advice = "Pass one of those. To keep more, raise train.keep_checkpoints."
    if any(Path(file).parent.name == str(parent.step) for file in store.list_files("adapters")):
        advice = (
            "Pass one of those, or start a new run from that step's weights, with a new optimizer: "
            f"`tiltyard export {parent} DIR`, then train with policies.<name>.start=DIR and a new "
            "--run-dir."
        )
    raise InputError(
        f"{parent} is not among the run's checkpoints: {steps}, as it has no {name}. {advice}"
    )


def is_new_fork(run: RunDirectory) -> bool:
    """Return whether `run` is a fork that has not begun its first attempt."""
    return "forked_from" in run.read_info() and not run.read_info()["attempts"]
