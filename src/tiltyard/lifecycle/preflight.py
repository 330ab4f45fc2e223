"""Checks a training command against the run that it would continue, before anything is written."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from tiltyard.configs.errors import InputError
from tiltyard.configs.schema import Config
from tiltyard.lifecycle.compatibility import check_changes, verify_inputs
from tiltyard.lifecycle.download import download_temporarily
from tiltyard.lifecycle.fork import ForkParent
from tiltyard.records.checkpoints import list_checkpoint_steps
from tiltyard.records.mirror import find_mirror_to_download
from tiltyard.records.paths import redact_uri
from tiltyard.records.run_directory import RunDirectory
from tiltyard.specs.run_spec import RunSpec


def resolve_checked_spec(
    resolve_spec: Callable[[RunDirectory], RunSpec],
    config: Config,
    run: RunDirectory,
    parent: ForkParent | None,
    accept_changes: bool,
    names_run: bool,
) -> RunSpec:
    """Return the spec, or raise `InputError` if `config` may not continue the existing run.

    That run is the mirror's if it is ahead, else `run`, else `parent`. It is passed to
    `resolve_spec`, because it may hold the only copy of an adapter.
    """
    source: AbstractContextManager[RunDirectory] = nullcontext(run)
    fork_step = None
    if store := find_mirror_to_download(run, config):
        if parent and store.read_info().get("forked_from") != str(parent):
            raise InputError(
                f"The mirror {redact_uri(store.uri)} holds a run that is not a fork of {parent}. "
                "Give the fork another mirror."
            )
        # The command's config was read from `run`, so it may be older than the mirror's.
        source, names_run = _open_remote_run(store.uri), False
    elif parent and not list_checkpoint_steps(run):
        fork_step = parent.step
        source = (
            nullcontext(RunDirectory(Path(parent.run)))
            if parent.is_local
            else _open_remote_run(parent.run, parent.step)
        )
    with source as existing_run:
        verify_inputs(existing_run, accept_changes, config)
        run_spec = resolve_spec(existing_run)
        # `fork_run` refuses a missing checkpoint and an unrelated run, before it copies anything.
        info = existing_run.read_info() if existing_run.exists else {}
        if parent and fork_step is not None:
            if info and (not parent.is_local or fork_step in list_checkpoint_steps(existing_run)):
                check_changes(existing_run, run_spec, accept_changes, fork_step=fork_step)
        elif not parent or info.get("forked_from") == str(parent):
            check_changes(existing_run, run_spec, accept_changes, names_run)
        return run_spec


@contextmanager
def _open_remote_run(location: str, step: int | None = None) -> Iterator[RunDirectory]:
    """Yield a temporary copy of the run at `location`. Errors name `location`, not the copy."""
    with download_temporarily(location, step) as copy:
        try:
            yield copy
        except InputError as error:
            raise InputError(str(error).replace(str(copy.path), redact_uri(location))) from None
