"""The training loop: submits groups ahead, steps the learner, publishes weights and checkpoints."""

import asyncio
import contextlib
import logging
import time
from dataclasses import replace
from typing import Any, Protocol

from tiltyard.configs.errors import RunError
from tiltyard.orchestrator.backend import (
    Backend,
    InsufficientResourcesError,
    LearnerFailedError,
    ResumeState,
)
from tiltyard.orchestrator.evaluation.evaluator import Evaluator
from tiltyard.orchestrator.evaluation.report import build_evaluation_rows
from tiltyard.orchestrator.health import HealthMonitor, TooManyDropsError
from tiltyard.orchestrator.metrics import compute_step_metrics
from tiltyard.orchestrator.run_writer import RunWriter
from tiltyard.orchestrator.spec_builder import GroupSpecBuilder
from tiltyard.orchestrator.supervisor import StopRequestedError, Supervisor
from tiltyard.records.adapter import Weights
from tiltyard.records.checkpoints import (
    TrainingProgress,
    begin_attempt,
    read_latest_manifest,
    read_optimizer_state,
)
from tiltyard.records.mirror import Mirror
from tiltyard.records.results import GroupResult
from tiltyard.records.run_directory import RunDirectory
from tiltyard.specs.group_spec import GroupSpec
from tiltyard.specs.run_spec import RunSpec

# Each evaluation keeps a version in memory, so training waits rather than start more.
MAX_PENDING_EVALUATIONS = 2
# Counted since the run last passed its highest step.
MAX_LEARNER_FAILURES = 5

logger = logging.getLogger(__name__)


class Observer(Protocol):
    def print_message(self, text: str, /) -> None: ...

    def on_start(self, step: int, /) -> None: ...

    def on_step(self, row: dict[str, float], /) -> None: ...

    def on_evaluation(self, report: dict[str, Any], /) -> None: ...


async def run_training(
    run_spec: RunSpec,
    backend: Backend,
    supervisor: Supervisor,
    run: RunDirectory,
    observer: Observer,
    mirror: Mirror | None = None,
) -> None:
    """Train the locked `run` from its last checkpoint to its last step."""
    highest_step = failure_count = 0
    while True:
        loop = TrainingLoop(run_spec, backend, supervisor.create_child(), run, observer, mirror)
        try:
            return await loop.run_attempt()
        except LearnerFailedError as error:
            failure_count = 1 if loop.step > highest_step else failure_count + 1
            highest_step = max(highest_step, loop.step)
            if failure_count > MAX_LEARNER_FAILURES:
                raise RunError(
                    f"A learner was lost {failure_count} times with no new step taken. If host "
                    f"memory ran out, lower learner.micro_batch_tokens. {error}"
                ) from None
            logger.warning(f"{error}\nThe run goes back to its last checkpoint.")
            supervisor.raise_if_interrupted()
            begin_attempt(run, reason=str(error))


class TrainingLoop:
    """One attempt, which ends when a learner fails."""

    def __init__(
        self,
        run_spec: RunSpec,
        backend: Backend,
        supervisor: Supervisor,
        run: RunDirectory,
        observer: Observer,
        mirror: Mirror | None,
    ) -> None:
        assert backend.learner_group
        self.step = self._update_count = 0
        self._config = config = run_spec.config
        self._backend, self._supervisor = backend, supervisor
        self._worker_group, self._learner_group = backend.worker_group, backend.learner_group
        self._run, self._observer, self._mirror = run, observer, mirror
        self._spec_builder = GroupSpecBuilder(run_spec)
        self._writer = RunWriter(config, run)
        self._health = HealthMonitor(config)
        self._weights: dict[int, Weights] = {}
        """The published versions."""
        self._submitted: dict[int, list[tuple[GroupSpec, asyncio.Future[GroupResult]]]] = {}
        """By step, the groups that have not been learned from."""
        self._evaluations: dict[int, asyncio.Future[None]] = {}
        max_eval_episodes = max(64, config.train.groups_per_step * config.rollout.group_size // 2)
        self._evaluator = Evaluator(run_spec, self._worker_group, self._health, max_eval_episodes)
        self._checkpoint_time = self._metrics_time = time.monotonic()

    async def run_attempt(self) -> None:
        try:
            await self._supervisor.wait_for(self._restore_state())
            try:
                await self._run_steps()
            except (StopRequestedError, TooManyDropsError, InsufficientResourcesError):
                # After any other error, the latest weights may be the cause.
                with contextlib.suppress(LearnerFailedError):
                    await self._save_checkpoint()
                # An evaluation must not write after the checkpoint.
                await self._supervisor.cancel_tasks()
                await self._writer.wait_for_writes()
                raise
        except LearnerFailedError:
            await self._writer.wait_for_writes()  # A pending checkpoint is still valid.
            raise
        finally:
            await self._supervisor.cancel_tasks()
            self._health.log_error_counts()
            self._writer.close()

    async def _run_steps(self) -> None:
        train = self._config.train
        self._submit_groups()
        while self.step < train.steps:
            await self._run_step(self.step + 1)
            self._evaluate_if_due()
            is_overdue = time.monotonic() - self._checkpoint_time > 60 * train.checkpoint_minutes
            if self.step % train.checkpoint_every == 0 or is_overdue:
                await self._save_checkpoint()
            await self._wait_for_evaluations(MAX_PENDING_EVALUATIONS)
            await self._writer.wait_for_writes(max_pending_count=2)
        await self._wait_for_evaluations(0)
        await self._save_checkpoint()
        await self._writer.wait_for_writes()
        if not self._update_count:
            raise RunError(
                f"{train.steps} steps made no update: every episode was dropped, or every group's "
                "rewards were equal. See dropped/* and signal/* in metrics.jsonl."
            )

    async def _restore_state(self) -> None:
        """Start workers and learners from the last checkpoint, or from step 0 if there is none."""
        manifest, resume_state = read_latest_manifest(self._run), None
        progress = manifest.progress if manifest else TrainingProgress()
        if manifest:
            weights = self._run.load_weights(manifest.policies, progress.step)
            resume_state = ResumeState(weights, read_optimizer_state(self._run, manifest))
        workers_ready = self._supervisor.spawn_task(self._backend.start_attempt())
        weights = await self._learner_group.start_learners(resume_state)
        self._supervisor.spawn_task(self._learner_group.watch_learners())
        await workers_ready
        self._run.update_info(hardware=self._backend.get_hardware())
        self._backend.get_metrics()  # Discards the idle time of the start.
        self._metrics_time = time.monotonic()
        self.step, self._update_count = progress.step, progress.updates
        self._publish_weights(self.step, weights)
        self._publish_saved_versions(set(manifest.versions if manifest else ()))
        if self._config.eval.every or progress.pending_evaluations:
            await self._evaluator.exclude_recorded_tasks(self._run.path)
        for version in progress.pending_evaluations:
            self._start_evaluation(version)
        self._spec_builder.restore_state(progress)
        self._observer.on_start(self.step)
        if self.step not in {
            *self._evaluations,
            *(r["step"] for r in self._run.read_evaluations()),
        }:
            self._evaluate_if_due()
        await self._save_checkpoint()

    async def _run_step(self, step: int) -> None:
        start_time = time.perf_counter()
        specs = [spec for spec, _ in self._submitted[step]]
        results = await self._wait_for_groups(step)
        summaries = [result.summary for result in results]
        wait_seconds = time.perf_counter() - start_time

        version = self._spec_builder.get_rollout_version(step)
        checks_mismatch = (step - 1) % self._config.learner.gap_every == 0
        step_result, weights = await self._learner_group.train_step(
            step, self._weights[version] if checks_mismatch else None
        )
        self._publish_weights(step, weights)
        self.step, self._update_count = step, self._update_count + step_result.update_count
        del self._submitted[step]
        self._evaluator.trained_tasks.add_groups(specs)
        if self._spec_builder.observe_step(specs, summaries):
            self._writer.write_weights(step, weights)
            await self._writer.wait_for_writes()  # From now on, this member is read from disk.
        self._submit_groups()
        self._release_versions()

        sides = self._spec_builder.sides_by_game
        row = {"step": step, **compute_step_metrics(summaries, bool(self._config.games), sides)}
        previous_time, self._metrics_time = self._metrics_time, time.monotonic()
        row |= {
            **step_result.metrics,
            "staleness": step - 1 - version,
            "tokens_per_second": row["sampled_tokens"] / (self._metrics_time - previous_time),
            **self._backend.get_metrics(),
            **self._spec_builder.get_metrics(step),
            **(self._mirror.get_metrics() if self._mirror else {}),
            "seconds/waiting": wait_seconds,
            "seconds/step": time.perf_counter() - start_time,
        }
        groups = [(spec, result.full_group) for spec, result in zip(specs, results, strict=True)]
        self._writer.write_step(row, groups, step_result.advantages)
        self._observer.on_step(row)
        self._health.check_step(specs, summaries, row)

    def _submit_groups(self) -> None:
        """Submit every step whose rollout version exists. Nothing else bounds staleness."""
        step, builder = max(self._submitted, default=self.step) + 1, self._spec_builder
        while step <= self._config.train.steps and builder.get_rollout_version(step) <= self.step:
            specs = builder.build_group_specs(step)
            self._publish_saved_versions({v for spec in specs for v in spec.versions.values()})
            self._submitted[step] = [
                (spec, self._supervisor.spawn_task(self._run_group(spec))) for spec in specs
            ]
            step += 1

    async def _run_group(self, group_spec: GroupSpec) -> GroupResult:
        """Play the group and send it to the learners. The result omits `training_group`."""
        result = await self._worker_group.run_group(group_spec)
        assert result.training_group
        await self._learner_group.add_group(result.training_group)
        return replace(result, training_group=None)

    async def _wait_for_groups(self, step: int) -> list[GroupResult]:
        """A step waits for all of its own groups, so that long games are never left out."""

        def describe_wait() -> str:
            group_ids = [spec.group_id for spec, task in self._submitted[step] if not task.done()]
            return f"Step {step} waits for {len(group_ids)} groups: {', '.join(group_ids[:4])}."

        return await self._supervisor.wait_for(
            asyncio.gather(*(task for _, task in self._submitted[step])), describe_wait
        )

    def _publish_weights(self, version: int, weights: Weights) -> None:
        self._weights[version] = weights
        self._worker_group.publish_weights(version, weights)

    def _publish_saved_versions(self, versions: set[int]) -> None:
        for version in versions - self._weights.keys():
            self._publish_weights(version, self._run.load_weights(self._config.policies, version))

    def _release_versions(self) -> None:
        """Free the versions that no submitted group, later step or evaluation plays."""
        specs = (spec for groups in self._submitted.values() for spec, _ in groups)
        versions = {version for spec in specs for version in spec.versions.values()}
        versions |= {*self._spec_builder.get_live_versions(self.step), *self._evaluations}
        self._weights = {v: weights for v, weights in self._weights.items() if v in versions}
        self._worker_group.retain_versions(versions)

    def _evaluate_if_due(self) -> None:
        interval, step = self._config.eval.every, self.step
        if interval and (step % interval == 0 or step == self._config.train.steps):
            self._start_evaluation(step)

    def _start_evaluation(self, version: int) -> None:
        async def evaluate() -> None:
            result = await self._evaluator.evaluate_version(version)
            # With no await between these two lines, a checkpoint has it as rows or as pending.
            self._writer.write_evaluation(build_evaluation_rows(result.report), result.groups)
            del self._evaluations[version]
            self._observer.on_evaluation(result.report)

        self._writer.write_weights(version, self._weights[version])  # It is never pruned.
        self._evaluations[version] = self._supervisor.spawn_task(evaluate())

    async def _wait_for_evaluations(self, max_pending_count: int) -> None:
        while len(self._evaluations) > max_pending_count:
            await self._supervisor.wait_for(self._evaluations[min(self._evaluations)])

    async def _save_checkpoint(self) -> None:
        optimizer_state = await self._learner_group.get_optimizer_state()
        self._release_versions()
        progress = TrainingProgress(
            step=self.step,
            updates=self._update_count,
            pending_evaluations=sorted(self._evaluations),
            leagues=self._spec_builder.leagues,
            curricula=self._spec_builder.curricula,
        )
        self._writer.write_checkpoint(progress, dict(self._weights), optimizer_state)
        self._checkpoint_time = time.monotonic()
