"""All of a command's Ray actors: places them, reports on their start, and closes them."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from tiltyard.cluster.metrics import collect_metrics
from tiltyard.cluster.placement import PlacementPlan, describe_unplaced_actors
from tiltyard.cluster.ray.actors import EngineActor, WorkerActor
from tiltyard.cluster.ray.learner_group import RayLearnerGroup
from tiltyard.cluster.ray.managed_actor import READY, UNPLACED
from tiltyard.cluster.ray.nodes import NodeInitializer
from tiltyard.cluster.ray.replica_set import ReplicaSet
from tiltyard.cluster.ray.runtime import get_live_nodes
from tiltyard.cluster.ray.worker_group import RayWorkerGroup
from tiltyard.configs.errors import RunError
from tiltyard.orchestrator.backend import Hardware, InsufficientResourcesError, LearnerFailedError
from tiltyard.orchestrator.supervisor import Supervisor
from tiltyard.specs.run_spec import RunSpec

POLL_SECONDS = 1.0
REPORT_SECONDS = 30
# Ray takes a moment to place even the actors that fit.
MIN_PLACEMENT_TIMEOUT_SECONDS = 10

ActorSet = ReplicaSet[Any] | RayLearnerGroup


class RayBackend:
    def __init__(
        self,
        run_spec: RunSpec,
        plan: PlacementPlan,
        supervisor: Supervisor,
        print_message: Callable[[str], None],
    ) -> None:
        self._config, self._plan, self._supervisor = run_spec.config, plan, supervisor
        self._initializer = NodeInitializer(run_spec)
        arguments = run_spec.config, self._initializer
        workers = ReplicaSet(WorkerActor, plan.workers, *arguments)
        pools = {
            name: ReplicaSet(EngineActor, spec, *arguments) for name, spec in plan.pools.items()
        }
        self._replica_sets: list[ReplicaSet[Any]] = [workers, *pools.values()]
        self.worker_group = RayWorkerGroup(workers, pools)
        self.learner_group: RayLearnerGroup | None = None
        for spec in plan.actor_specs:
            if spec is plan.learners:
                self.learner_group = RayLearnerGroup(spec, *arguments)
                supervisor.spawn_task(self.learner_group.watch_credit_rules(supervisor))
            else:
                [replica_set] = [s for s in self._replica_sets if s.actor_spec is spec]
                supervisor.spawn_task(replica_set.scale_to(spec.min_count))
        self._actor_sets: list[ActorSet] = [
            *filter(None, [self.learner_group]),
            *self._replica_sets,
        ]
        self._has_started = False
        supervisor.spawn_task(self._watch_placement(print_message))

    async def resolve_models(self) -> RunSpec:
        return await asyncio.shield(self._initializer.resolved_spec)

    async def check_nodes(self) -> None:
        try:
            if self.learner_group:
                await self.learner_group.check_nodes()
        except LearnerFailedError as error:
            raise RunError(str(error)) from None
        for replica_set in self._replica_sets:
            await replica_set.wait_until_checked()

    async def start_attempt(self) -> None:
        self._initializer.may_load.set()
        await self.worker_group.start_attempt()
        for replica_set in self._replica_sets:
            await replica_set.wait_until_ready(self._get_min_count(replica_set))
        self._has_started = True

    def get_hardware(self) -> dict[str, list[Hardware]]:
        return {
            f"{actor_set.actor_spec.name}s": [a.hardware for a in actor_set.actors if a.hardware]
            for actor_set in self._actor_sets
        }

    def get_metrics(self) -> dict[str, float]:
        workers, *pools = ([a.utilization for a in s.ready_actors] for s in self._replica_sets)
        restart_count = sum(actor_set.restart_count for actor_set in self._actor_sets)
        return collect_metrics(workers, [e for pool in pools for e in pool], restart_count)

    async def close(self) -> None:
        await asyncio.gather(*(actor_set.close() for actor_set in self._actor_sets))

    def _get_min_count(self, actor_set: ActorSet) -> int:
        """Once a run has started, one replica of each set is enough."""
        is_elastic = self._has_started and isinstance(actor_set, ReplicaSet)
        return 1 if is_elastic else actor_set.actor_spec.min_count

    async def _watch_placement(self, print_message: Callable[[str], None]) -> None:
        """Report on a slow start, and raise if required actors stay unplaced for too long."""
        timeout_seconds = max(MIN_PLACEMENT_TIMEOUT_SECONDS, 60 * self._config.cluster.wait_minutes)
        placed_time = ready_time = report_time = time.monotonic()
        while True:
            await asyncio.sleep(POLL_SECONDS)
            now = time.monotonic()
            stages = {s: Counter(actor.stage for actor in s.actors) for s in self._actor_sets}
            unplaced = [
                (actor_set.actor_spec, count)
                for actor_set, counts in stages.items()
                if (count := self._get_min_count(actor_set) - counts.total() + counts[UNPLACED]) > 0
            ]
            if not unplaced:
                placed_time = now
                # Only now, so that optional replicas cannot take the required actors' resources.
                for replica_set in (
                    self._replica_sets if self._initializer.may_load.is_set() else ()
                ):
                    if len(replica_set.actors) < replica_set.actor_spec.count:
                        self._supervisor.spawn_task(
                            replica_set.scale_to(replica_set.actor_spec.count)
                        )
            elif now - placed_time > timeout_seconds:
                raise InsufficientResourcesError(
                    f"{describe_unplaced_actors(self._plan, unplaced, get_live_nodes())} If it has "
                    "enough, other jobs hold them. To wait longer, raise cluster.wait_minutes."
                )
            if all(counts[READY] >= self._get_min_count(s) for s, counts in stages.items()):
                ready_time = report_time = now
            elif now - report_time > REPORT_SECONDS:
                phrases = (
                    f"{actor_set.actor_spec.format_count(count)} {stage}"
                    for actor_set, counts in stages.items()
                    for stage, count in counts.items()
                )
                elapsed = timedelta(seconds=int(now - ready_time))
                print_message(f"Starting for {elapsed}: {', '.join(phrases)}.")
                report_time = now
