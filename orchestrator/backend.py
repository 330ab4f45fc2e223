"""What the orchestrator needs of workers and learners. Retries and placement stay behind it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol

from tiltyard.configs.errors import RunError
from tiltyard.records.adapter import Weights
from tiltyard.records.arrow import PackedGroup
from tiltyard.records.results import ExploitabilityResult, GroupResult, StepResult
from tiltyard.specs.group_spec import GroupSpec, Rankings

# Facts about one actor, such as its `device` and `dtype`.
Hardware = dict[str, str]


class LearnerFailedError(Exception):
    """A learner's optimizer state is lost, so the run must return to its last checkpoint."""


class InsufficientResourcesError(RunError):
    """The cluster cannot place the run's actors. The latest weights are still valid."""


@dataclass(frozen=True)
class ResumeState:
    weights: Weights
    optimizer_state: bytes


class WorkerGroup(Protocol):
    def publish_weights(self, version: int, weights: Weights) -> None:
        """Make `version` playable. A worker loads it when it first needs it."""

    def retain_versions(self, versions: Collection[int]) -> None:
        """Free every published version that is not in `versions`."""

    async def run_group(self, group_spec: GroupSpec) -> GroupResult: ...

    async def fit_blind_baseline(self, group_specs: list[GroupSpec]) -> Rankings: ...

    async def compute_exploitability(
        self, suite_name: str, version: int | None
    ) -> ExploitabilityResult: ...


class LearnerGroup(Protocol):
    """Any method may raise `LearnerFailedError`."""

    async def start_learners(self, resume_state: ResumeState | None) -> Weights:
        """Start the learners, replacing any earlier ones, and return their weights."""

    async def watch_learners(self) -> None:
        """Raise `LearnerFailedError` as soon as a started learner fails, even between calls."""

    async def add_group(self, packed_group: PackedGroup) -> None:
        """Store a group until the step that its episodes name."""

    async def train_step(
        self, step: int, rollout_weights: Weights | None
    ) -> tuple[StepResult, Weights]:
        """Learn from the groups of `step`, and return the result and the new weights.

        If `rollout_weights` is given, also compare the engine's log-probs with the learner's.
        """

    async def get_optimizer_state(self) -> bytes: ...


class Backend(Protocol):
    @property
    def worker_group(self) -> WorkerGroup: ...

    @property
    def learner_group(self) -> LearnerGroup | None:
        """None outside training."""

    async def start_attempt(self) -> None:
        """Discard any earlier attempt's work and weights, and wait until workers are ready."""

    def get_hardware(self) -> dict[str, list[Hardware]]:
        """Return the hardware of each actor, by its kind in the plural, such as "workers"."""

    def get_metrics(self) -> dict[str, float]:
        """Return the workers' and engines' utilization since the previous call."""
