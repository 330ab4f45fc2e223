"""Compares a run with its own files and with a new run spec, and decides what may change."""

import json
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tiltyard.configs.changes import diff_configs
from tiltyard.configs.errors import InputError
from tiltyard.configs.loading import resolve_config_paths, validate_config
from tiltyard.configs.schema import BASE_MODEL, Config
from tiltyard.lifecycle.config_source import (
    is_config_file_damaged,
    read_config_file,
    read_trained_config,
)
from tiltyard.lifecycle.fork import is_new_fork
from tiltyard.lifecycle.saved_inputs import (
    diff_digests,
    hash_adapters,
    hash_files,
    hash_format_1_adapters,
    hash_tasks,
    read_adapter_digests,
    read_file_digests,
)
from tiltyard.records.atomic_files import read_files
from tiltyard.records.checkpoints import list_checkpoint_steps, read_latest_manifest
from tiltyard.records.checksums import Damage, format_damage
from tiltyard.records.run_directory import RunDirectory
from tiltyard.specs.model_digest import hash_local_model, is_weight_file
from tiltyard.specs.run_spec import RunSpec

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunChange:
    description: str
    is_fixed: bool = False
    """The run cannot resume with this change."""
    is_guarded: bool = True
    """The change needs --accept-changes, even if the command names the run."""
    is_harmless: bool = False
    """The change never needs --accept-changes."""
    is_immediate: bool = False
    """The change takes effect without a new step, so a finished run accepts it."""

    def needs_acceptance(self, names_run: bool) -> bool:
        """A command that names the run starts from its config, so each override is deliberate."""
        return self.is_guarded or not (self.is_harmless or names_run)


def check_changes(
    run: RunDirectory,
    run_spec: RunSpec,
    accept_changes: bool,
    names_run: bool = False,
    fork_step: int | None = None,
) -> list[RunChange]:
    """Return the changes, guarded ones first. Raise `InputError` if `run` may not resume.

    With `fork_step`, check instead a new fork of `run` from that step.
    """
    if fork_step is not None:
        step, subject, is_fork = fork_step, f"A fork of {run.path}@{fork_step}", True
    elif manifest := read_latest_manifest(run):
        step, subject, is_fork = manifest.progress.step, str(run.path), is_new_fork(run)
    else:  # Before the first checkpoint nothing has been trained, so anything may change.
        return []
    changes = sorted(diff_run(run, run_spec, is_fork), key=lambda change: not change.is_guarded)
    new_run = "start a new run with --run-dir" + (" and no --from" if is_fork else "")
    new_run += ", and give the new run another mirror." if run_spec.config.mirror else "."
    if fixed := [change for change in changes if change.is_fixed]:
        raise InputError(
            f"{subject} cannot resume with these changes:{format_changes(fixed)}\n"
            f"Undo them, or {new_run}"
        )
    deferred = [change for change in changes if not change.is_immediate]
    if deferred and run_spec.config.train.steps == step:
        raise InputError(
            f"{subject} has completed its {step} steps, so these changes would train nothing:"
            f"{format_changes(deferred)}\nRaise train.steps, or {new_run}"
        )
    refused = [change for change in changes if change.needs_acceptance(names_run)]
    if refused and not (accept_changes or is_fork):
        raise InputError(
            f"{run.path} was trained with other inputs or settings:{format_changes(refused)}\n"
            "Pass --accept-changes to resume anyway. To leave that run as it is, fork it with "
            f"--from {run.path}@{step}, or {new_run}"
        )
    if run_spec.config.train.steps < step:
        raise InputError(f"{subject} is at step {step}. Set train.steps to {step} or more.")
    return changes


def verify_inputs(
    run: RunDirectory, accept_changes: bool = False, config: Config | None = None
) -> None:
    """Raise `InputError` if the files of `run` or its local models have changed since training.

    `config` is the command's, by default the run's. A model that it replaces is not compared.
    This imports no user code, so a damaged file is named before it can cause another error.
    """
    if not (run.exists and list_checkpoint_steps(run)):
        return
    if damage := _find_tokenizer_damage(run):
        raise InputError(
            f"{run.path} is damaged: {format_damage(damage)}. Restore it from a backup, its "
            "mirror or another run of the same model."
        )
    changes = [*find_edits(run), *_diff_models(run, config or read_trained_config(run))]
    if fixed := [change for change in changes if change.is_fixed]:
        raise InputError(
            f"The weights in {run.path} do not fit these changes:{format_changes(fixed)}\n"
            "Undo them, or start a new run with --run-dir."
        )
    refused = [change for change in changes if change.needs_acceptance(names_run=True)]
    if refused and not accept_changes:
        raise InputError(
            f"Files of {run.path} have changed since it was trained:{format_changes(refused)}\n"
            "Restore them, or pass --accept-changes to continue anyway."
        )
    if changes:
        logger.warning(f"Files of {run.path} have changed:{format_changes(changes)}")


def find_edits(run: RunDirectory) -> Iterator[RunChange]:
    """Yield the differences between the input files of `run` and what `run.json` recorded."""
    trained_config = read_trained_config(run)
    if is_config_file_damaged(run):
        yield RunChange(f"{run.config.name} is missing or truncated (run.json has a copy)")
    else:
        for change in _diff_configs(trained_config, read_config_file(run)):
            yield replace(change, description=f"in {run.config.name}, {change.description}")
    patterns = [pattern for game in trained_config.game_configs for pattern in game.files]
    for directory in (run.code, run.tokenizer, run.input_adapters):
        # A game may write other files beside its source.
        yield from _diff_directory(
            run, directory, ["**/*.py", *patterns] if directory == run.code else ["*"]
        )


def diff_run(run: RunDirectory, run_spec: RunSpec, is_fork: bool = False) -> Iterator[RunChange]:
    """Yield the changes from what `run` was trained with to `run_spec`."""
    moves = _find_moved_adapters(run, run_spec)
    old_config = validate_config(
        resolve_config_paths(
            read_trained_config(run).model_dump(mode="json", exclude_unset=True),
            {"adapter": lambda directory: moves.get(directory, directory)},
        )
    )
    yield from _diff_configs(old_config, run_spec.config, is_fork)
    code_digests = hash_files(run_spec.code.files)
    for name, predicate in diff_digests(read_file_digests(run, run.code), code_digests):
        yield RunChange(f"{name} {predicate}")
    if run.read_info().get("tasks_digest") != hash_tasks(run_spec):
        yield RunChange("the game's tasks have changed")
    yield from _diff_directory(run, run.tokenizer, ["*"])
    yield from _diff_models(run, run_spec.config)
    yield from _diff_adapters(run, run_spec)


def _find_tokenizer_damage(run: RunDirectory) -> Damage:
    """Return the recorded files of the tokenizer that are missing, emptied or no longer JSON."""
    files, damage = read_files(run.tokenizer), {}
    digests = hash_files(files)
    for name, recorded_digest in read_file_digests(run, run.tokenizer).items():
        if digests.get(name) == recorded_digest:
            continue
        relative_path = f"{run.tokenizer.name}/{name}"
        if not files.get(name):
            damage[relative_path] = "is empty" if name in files else "is missing"
        elif name.endswith(".json"):
            try:
                json.loads(files[name])
            except ValueError:
                damage[relative_path] = "is not valid JSON"
    return damage


def _diff_configs(old: Config, new: Config, is_fork: bool = False) -> Iterator[RunChange]:
    if old.policies.keys() != new.policies.keys():
        description = f"the policies were {list(old.policies)} and are now {list(new.policies)}"
        yield RunChange(description, is_fixed=True)
    for change in diff_configs(old, new):
        is_fixed = change.is_fixed and not (is_fork and change.is_allowed_in_fork)
        yield RunChange(
            str(change), is_fixed, change.is_guarded, change.is_harmless, change.is_immediate
        )


def _diff_directory(
    run: RunDirectory, directory: Path, new_file_patterns: Iterable[str]
) -> Iterator[RunChange]:
    """A new file counts only if it matches one of `new_file_patterns`, and is not hidden."""
    old_digests = read_file_digests(run, directory)
    input_paths = {
        path
        for pattern in new_file_patterns
        if not (Path(pattern).is_absolute() or ".." in Path(pattern).parts)
        for path in directory.glob(pattern)
        if not path.name.startswith(".")
    }
    for name, predicate in diff_digests(old_digests, hash_files(read_files(directory))):
        if name in old_digests or directory / name in input_paths:
            yield RunChange(f"{directory.name}/{name} {predicate}")


def _diff_models(run: RunDirectory, config: Config) -> Iterator[RunChange]:
    """Yield the changes to each local model that `config` names at the same path as `run`."""
    trained_config = read_trained_config(run)
    for model_name, old_digests in run.read_info().get("model_digests", {}).items():
        is_base = model_name == BASE_MODEL
        if not (old_digests and (is_base or model_name in config.models)):
            continue
        directory = Path(config.get_model_config(model_name).name)
        if (
            str(directory) == trained_config.get_model_config(model_name).name
            and directory.is_dir()
        ):
            for name, predicate in diff_digests(old_digests, hash_local_model(config, model_name)):
                yield RunChange(f"{directory / name} {predicate}", is_base and is_weight_file(name))


def _diff_adapters(run: RunDirectory, run_spec: RunSpec) -> Iterator[RunChange]:
    if "adapter_copies" in run.read_info():
        old_digests, new_digests = read_adapter_digests(run), hash_adapters(run_spec)
        prefix = "unlike the copy that `train RUN` would use, "
    else:
        old_digests = read_adapter_digests(run, "adapters")
        new_digests, prefix = hash_format_1_adapters(run_spec), ""
    for directory, digest in new_digests.items():
        if old_digests.get(directory, digest) != digest:
            # A starting adapter's rank, alpha and layers determine what the saved weights mean.
            is_start = any(p.start == directory for p in run_spec.config.policies.values())
            yield RunChange(f"{prefix}the adapter in {directory} has changed", is_fixed=is_start)


def _find_moved_adapters(run: RunDirectory, run_spec: RunSpec) -> dict[str, str]:
    """Return the new directory of each adapter that `run_spec` has at another path, by the old."""
    old_digests, new_digests = read_adapter_digests(run), hash_adapters(run_spec)
    new_directories = {d: name for name, d in new_digests.items() if name not in old_digests}
    return {
        directory: new_directories[digest]
        for directory, digest in old_digests.items()
        if directory not in new_digests and digest in new_directories
    }


def format_changes(changes: list[RunChange]) -> str:
    """Return `changes` as an indented bullet list, with a newline before each item."""
    return "".join(f"\n  - {change.description}" for change in changes)
