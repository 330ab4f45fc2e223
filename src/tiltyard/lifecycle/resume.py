"""Starts or resumes a run, and records the outcome of each attempt."""

import contextlib
import logging
from collections.abc import Iterator
from importlib.metadata import distributions

from tiltyard.configs.errors import RunError
from tiltyard.configs.loading import dump_config
from tiltyard.lifecycle.compatibility import check_changes, diff_run, find_edits, format_changes
from tiltyard.lifecycle.saved_inputs import save_inputs
from tiltyard.records.checkpoints import begin_attempt, read_latest_manifest
from tiltyard.records.run_directory import RunDirectory
from tiltyard.specs.run_spec import RunSpec

RECORDED_PACKAGES = ("tiltyard", "torch", "transformers", "peft", "ray", "pyarrow", "vllm")

logger = logging.getLogger(__name__)


def is_finished(run: RunDirectory, run_spec: RunSpec) -> bool:
    """Return whether `run` has completed all steps and evaluations of `run_spec`, unchanged."""
    if not (run.exists and run.read_info().get("state") == "finished"):
        return False
    # After an interrupted upload, a mirror may be marked "finished" but lack the last checkpoint.
    manifest, steps = read_latest_manifest(run), run_spec.config.train.steps
    if not manifest or manifest.progress.step != steps or manifest.progress.pending_evaluations:
        return False
    if run_spec.adapter_files and "adapter_copies" not in run.read_info():
        return False  # Only an attempt can compare the adapters of format 1, and it copies them.
    return not (any(diff_run(run, run_spec)) or any(find_edits(run)))


@contextlib.contextmanager
def record_attempt(
    run: RunDirectory,
    run_spec: RunSpec,
    accept_changes: bool,
    requested_revisions: dict[str, str],
) -> Iterator[None]:
    """Roll `run` back to its last checkpoint, save its inputs, and record the outcome."""
    # The caller has checked the settings. Only the adapters of format 1 needed the metadata.
    changes = check_changes(run, run_spec, accept_changes, names_run=True)
    if read_latest_manifest(run):
        requested_revisions = requested_revisions | run.read_info().get("asked_revisions", {})
    if changes:
        logger.warning(f"Resuming with changes:{format_changes(changes)}")
    dump_config(run_spec.config)  # A config that cannot be saved must fail before any write.
    packages = {
        package.name: package.version
        for package in distributions()
        if package.name in RECORDED_PACKAGES
    }
    try:
        begin_attempt(run, changes=[change.description for change in changes], packages=packages)
        save_inputs(run, run_spec)
        run.update_info(asked_revisions=requested_revisions)
        yield
    except BaseException as error:
        is_interrupt = isinstance(error, KeyboardInterrupt)
        with contextlib.suppress(OSError):  # A full disk must not hide the first failure.
            run.update_info(
                state="stopped" if is_interrupt else "failed",
                error=None if is_interrupt else str(error),
            )
        if isinstance(error, OSError):
            raise RunError(
                f"Training in {run.path} failed: {error}. Fix that error; the same command then "
                "resumes."
            ) from error
        raise
    run.update_info(state="finished")
