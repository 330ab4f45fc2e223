"""The Python API. Ray or torch is imported only after the config and its games are validated."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tiltyard.configs.errors import InputError
from tiltyard.configs.loading import LoadedConfig
from tiltyard.configs.players import PlayerSpec
from tiltyard.configs.section import suggest_name
from tiltyard.console.output import ignore_closed_output
from tiltyard.lifecycle.config_source import (
    ConfigSource,
    get_requested_revisions,
    load_config_source,
    pin_model_revisions,
)
from tiltyard.lifecycle.disclosure import describe_copied_files, reject_private_inputs
from tiltyard.lifecycle.download import open_version
from tiltyard.lifecycle.fork import ForkParent, fork_run
from tiltyard.lifecycle.snapshot import snapshot_versions
from tiltyard.lifecycle.trust import record_trust, require_trust
from tiltyard.records.adapter import Weights
from tiltyard.records.atomic_files import check_links
from tiltyard.records.integrity import (
    check_lost_checkpoints,
    load_version,
    require_manifest,
    verify_last_checkpoint,
)
from tiltyard.records.paths import (
    is_uri,
    redact_uri,
    resolve_existing_path,
    resolve_persistent_path,
    split_step,
)
from tiltyard.records.run_directory import RunDirectory
from tiltyard.tracking.launch import require_wandb, track_run

if TYPE_CHECKING:
    from tiltyard.orchestrator.backend import Backend
    from tiltyard.orchestrator.evaluation.evaluator import Evaluator
    from tiltyard.orchestrator.supervisor import Supervisor
    from tiltyard.specs.run_spec import RunSpec


@dataclass(frozen=True)
class TrainResult:
    run_dir: Path
    step: int
    evaluations: list[dict[str, Any]]
    """The lines of `evals.jsonl`, by step."""


@ignore_closed_output()
def train(
    config: ConfigSource | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    run_dir: str | Path | None = None,
    fork_from: str | Path | None = None,
    accept_changes: bool = False,
    trust: bool = False,
    quiet: bool = False,
) -> TrainResult:
    """Train, or resume the unfinished run in `run_dir` (default: `runs/<config's name>`).

    `config` is a preset's name, a TOML file, a mapping or a run directory. `overrides` maps dotted
    keys to values. `accept_changes` lets a run resume with changed inputs or settings.
    `fork_from` is `RUN@STEP`: a new run continues from that checkpoint, by default with its config.
    `trust` allows the code and servers of a run that this account did not make.
    Raises `InputError` or `RunError`; after Ctrl-C it checkpoints and raises `KeyboardInterrupt`.
    """
    parent = ForkParent.parse(fork_from) if fork_from else None
    loaded, source_run = _load_training_config(config, overrides, parent)
    require_trust(source_run, trust, loaded.config)
    run = _choose_run_directory(loaded, source_run, parent, run_dir)
    is_new_run = not run.exists
    names_run = source_run is not None and source_run.path == run.path

    from tiltyard.cluster.launch import launch_backend
    from tiltyard.console.progress import open_progress_display
    from tiltyard.lifecycle.compatibility import check_changes
    from tiltyard.lifecycle.preflight import resolve_checked_spec
    from tiltyard.lifecycle.resume import is_finished, record_attempt
    from tiltyard.orchestrator.training_loop import run_training
    from tiltyard.records.mirror import open_mirror

    async def run_attempt(
        run_spec: "RunSpec", backend: "Backend", supervisor: "Supervisor"
    ) -> None:
        revisions = get_requested_revisions(loaded.config)
        attempt_stack.enter_context(record_attempt(run, run_spec, accept_changes, revisions))
        record_trust(run, run_spec, is_new_run)
        if message := describe_copied_files(run_spec):
            display.print_message(message)
        tracking_stack.enter_context(track_run(run, run_spec.config.wandb, display.print_message))
        await run_training(run_spec, backend, supervisor, run, display, mirror)

    steps = loaded.config.train.steps
    resolve_spec = partial(_resolve_for_training, loaded, is_new_fork=bool(parent) and is_new_run)
    with run.hold_writer_lock(), open_progress_display(run, steps, quiet) as display:
        verify_last_checkpoint(run)
        run_spec = resolve_checked_spec(
            resolve_spec, loaded.config, run, parent, accept_changes, names_run
        )
        with (
            # Tracking ends after the attempt and the mirror, so neither waits for wandb.
            ExitStack() as tracking_stack,
            open_mirror(run, run_spec.config, display.print_message) as mirror,
            ExitStack() as attempt_stack,
        ):
            # A fork or a download brings the models' commits and a tokenizer.
            if (parent and fork_run(parent, run)) or (mirror and mirror.has_downloaded_run):
                require_trust(source_run, trust)  # The download may have replaced its code.
                run_spec = resolve_spec(run)
            check_lost_checkpoints(run)
            if is_finished(run, run_spec):
                record_trust(run, run_spec, is_new_run)
                display.print_message(
                    f"{run.path} has its {steps} steps. Raise train.steps to go on."
                )
                tracking_stack.enter_context(
                    track_run(run, run_spec.config.wandb, display.print_message)
                )
            else:
                # A fork or a download may have replaced the run that was checked above.
                check_changes(run, run_spec, accept_changes, names_run)
                launch_backend(run_spec, True, display.print_message, run_attempt)
        result = TrainResult(run.path, steps, run.read_evaluations())
        display.on_finish(result.evaluations)
    return result


def dry_run(
    config: ConfigSource, overrides: Mapping[str, Any] | None = None, *, trust: bool = False
) -> str:
    """Check a config as `train` does, and return a description of its placement and resources.

    Raises `InputError` if the cluster lacks them now. It loads no weights and writes nothing.
    """
    loaded, run = load_config_source(config, overrides)
    require_trust(run, trust)
    run_spec = _resolve_for_training(loaded, run)

    from tiltyard.cluster.dry_run import describe_plan

    return f"{describe_plan(run_spec)}\n{describe_copied_files(run_spec)}".rstrip()


def evaluate(
    config: ConfigSource,
    overrides: Mapping[str, Any] | None = None,
    *,
    accept_changes: bool = False,
    trust: bool = False,
) -> dict[str, Any]:
    """Play held-out seeds with a run's last checkpoint, or with a config's untrained policies.

    A run is a directory or a mirror's URI, optionally with `@STEP`. Returns what
    `tiltyard eval --json` prints.
    """

    async def evaluate_version(evaluator: "Evaluator") -> dict[str, Any]:
        if run and version is not None:
            evaluator.worker_group.publish_weights(version, weights)
            # A mirror's records are not downloaded with its weights.
            location = split_step(str(config))[0] if is_uri(config) else run.path
            await evaluator.exclude_recorded_tasks(location)
        return (await evaluator.evaluate_version(version)).report

    with open_version(config) as (source, step):
        loaded, run = load_config_source(source, overrides)
        run_spec, version, weights = _resolve_for_playing(
            loaded, run, accept_changes, step, trust=trust
        )

        from tiltyard.cluster.launch import launch_evaluator

        return launch_evaluator(run_spec, evaluate_version)


def tournament(
    run_dir: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    versions: int = 6,
    suite: str | None = None,
    accept_changes: bool = False,
    trust: bool = False,
) -> dict[str, Any]:
    """Play up to `versions` of a run's saved versions, and `league.anchor`, against each other.

    Returns what `tiltyard tournament --json` prints.
    """
    run = RunDirectory(resolve_existing_path(run_dir))
    require_manifest(run)
    loaded, _ = load_config_source(run.path, overrides)
    if versions < 1:
        raise InputError(f"versions is {versions}, but a tournament needs at least one version.")
    anchor = loaded.config.league.anchor
    run_spec, _, _ = _resolve_for_playing(
        loaded, run, accept_changes, substitutes=[anchor], trust=trust
    )

    from tiltyard.cluster.launch import launch_evaluator
    from tiltyard.orchestrator.evaluation.tournament import Tournament, subsample_versions
    from tiltyard.specs.run_spec import check_substitute

    if suite is not None and suite not in run_spec.suites:
        raise InputError(f"The run has no suite {suite!r}. {suggest_name(suite, run_spec.suites)}")
    suite_spec = run_spec.suites[suite or next(iter(run_spec.suites))]
    check_substitute(anchor, [suite_spec.game_spec], run_spec.code)
    with snapshot_versions(run, lambda saved: subsample_versions(saved, versions)) as (copy, steps):
        schedule = Tournament(suite_spec.game_spec, [anchor, *steps], suite_spec.episode_count)
        return launch_evaluator(
            run_spec, lambda evaluator: evaluator.play_tournament(schedule, copy)
        )


def play(
    config: ConfigSource,
    overrides: Mapping[str, Any],
    side: str | None,
    seed: int,
    accept_changes: bool = False,
    *,
    trust: bool = False,
) -> None:
    with open_version(config) as (source, step):
        loaded, run = load_config_source(source, overrides)
        run_spec, version, weights = _resolve_for_playing(
            loaded, run, accept_changes, step, trust=trust
        )

        from tiltyard.console.interactive_play import play_episode

        play_episode(run_spec, version, weights, side, seed)


def export(
    run_dir: str | Path,
    out: str | Path,
    *,
    policy: str | None = None,
    merge: bool = False,
    accept_changes: bool = False,
) -> Path:
    """Write a policy's last checkpoint as a PEFT adapter or, with `merge`, as a whole model.

    `run_dir` may be a mirror's URI, and may end in `@STEP`.
    """
    from tiltyard.lifecycle.compatibility import verify_inputs
    from tiltyard.lifecycle.export import write_export

    output_directory = _resolve_output_directory(out)
    with open_version(run_dir) as (source, step):
        run = RunDirectory(resolve_existing_path(source))
        _, weights = load_version(run, step)
        verify_inputs(run, accept_changes)
        if policy is None and len(weights) > 1:
            raise InputError(f"The run has several policies. Name one: {', '.join(weights)}.")
        policy = policy or next(iter(weights))
        _require_policy(weights, policy)
        write_export(run, weights[policy], output_directory, merge)
    return output_directory


def report(run_dir: str | Path, out: str | Path | None = None) -> Path:
    """Write a run as one HTML file and PNG plots, and return the HTML file's path.

    `run_dir` may be a mirror's URI. The directory `out` is by default the run's `report`, and for a
    mirror `<its name>-report`.
    """
    from tiltyard.analysis.run_reader import RunReader
    from tiltyard.reporting.page import write_report

    reader = RunReader(run_dir)
    default_directory = (
        f"{reader.name}-report" if is_uri(run_dir) else resolve_existing_path(run_dir) / "report"
    )
    if not out:
        check_links(Path(default_directory), recursive=False)
    return write_report(reader, _resolve_output_directory(out or default_directory))


def _resolve_output_directory(out: str | Path) -> Path:
    if is_uri(out):
        raise InputError(f"{redact_uri(str(out))} is a URI. Name a directory on this machine.")
    return resolve_persistent_path(out)


def _load_training_config(
    config: ConfigSource | None, overrides: Mapping[str, Any] | None, parent: ForkParent | None
) -> tuple[LoadedConfig, RunDirectory | None]:
    """Return the config, and the run that it was read from, if any."""
    if config is None:
        if not (parent and parent.is_local):
            raise InputError("Name a preset, a config file or a run directory to train.")
        config = parent.run
    loaded, source_run = load_config_source(config, overrides)
    if parent and source_run and "mirror" not in (overrides or {}):  # The parent owns its mirror.
        loaded = replace(loaded, config=loaded.config.model_copy(update={"mirror": None}))
    return loaded, source_run


def _choose_run_directory(
    loaded: LoadedConfig,
    source_run: RunDirectory | None,
    parent: ForkParent | None,
    run_dir: str | Path | None,
) -> RunDirectory:
    if run_dir:
        return RunDirectory(resolve_persistent_path(run_dir))
    if parent:
        return RunDirectory(resolve_persistent_path(Path("runs", parent.child_name)))
    if source_run and resolve_persistent_path(source_run.path) != source_run.path:
        raise InputError(
            f"{source_run.path} lies in this job's temporary copy, which Ray deletes. "
            "To continue from it, pass it to --from."
        )
    return source_run or RunDirectory(resolve_persistent_path(Path("runs", loaded.name)))


def _resolve_for_training(
    loaded: LoadedConfig, run: RunDirectory | None, is_new_fork: bool = False
) -> "RunSpec":
    require_wandb(loaded.config.wandb)

    from tiltyard.cluster.launch import check_cluster_kind
    from tiltyard.learner.credit import load_credit_rules
    from tiltyard.specs.run_spec import resolve_run_spec

    run_spec = resolve_run_spec(*pin_model_revisions(loaded, run))
    reject_private_inputs(run_spec, run, is_new_fork)
    load_credit_rules(run_spec.config, run_spec.code)
    check_cluster_kind(run_spec, is_training=True)
    return run_spec


def _resolve_for_playing(
    loaded: LoadedConfig,
    run: RunDirectory | None,
    accept_changes: bool,
    step: int | None = None,
    substitutes: Sequence[PlayerSpec] = (),
    trust: bool = False,
) -> tuple["RunSpec", int | None, Weights]:
    """Return the spec, with version `step` of `run` and its weights (None and {} with no run)."""
    version, weights = load_version(run, step) if run else (None, {})

    from tiltyard.lifecycle.compatibility import verify_inputs
    from tiltyard.specs.run_spec import resolve_run_spec

    if run:
        verify_inputs(run, accept_changes, loaded.config)
    require_trust(run, trust)
    run_spec = resolve_run_spec(*pin_model_revisions(loaded, run), False, substitutes)
    policies = run_spec.config.policies if run else {}
    for policy in policies:
        _require_policy(weights, policy)
    return run_spec, version, {policy: weights[policy] for policy in policies}


def _require_policy(weights: Weights, policy: str) -> None:
    if policy not in weights:
        raise InputError(f"The run has no policy {policy!r}. {suggest_name(policy, list(weights))}")
