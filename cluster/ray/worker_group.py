"""Balances calls over the rollout workers, and retries those whose worker failed."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, proxy

from ray.exceptions import RayTaskError

from tiltyard.cluster.ray.actors import EngineActor, WorkerActor
from tiltyard.cluster.ray.engine_client import EngineClient, PoolError
from tiltyard.cluster.ray.managed_actor import ActorFailedError, ManagedActor
from tiltyard.cluster.ray.replica_set import ReplicaSet
from tiltyard.cluster.ray.runtime import put_argument
from tiltyard.cluster.services import LoadedVersions
from tiltyard.records.adapter import Weights
from tiltyard.records.results import ExploitabilityResult, GroupResult
from tiltyard.rollout.engines.base import EngineError
from tiltyard.rollout.worker_context import CallContext
from tiltyard.specs.group_spec import GroupSpec, Rankings

ManagedWorker = ManagedActor[WorkerActor]

# After this many workers have crashed while playing a group, that group plays in isolation.
ISOLATE_AFTER_CRASHES = 2
CRASH_MESSAGE = (
    "Three workers died while they played this group, the last with no other group beside it. "
    "Look for a crash in native code, a call of os._exit, or memory that runs out."
)


class RayWorkerGroup:
    def __init__(
        self, workers: ReplicaSet[WorkerActor], pools: Mapping[str, ReplicaSet[EngineActor]]
    ) -> None:
        self._workers, self._pools = workers, pools
        self._replica_sets: list[ReplicaSet[Any]] = [workers, *pools.values()]
        self._weights: dict[int, Weights] = {}
        self._versions: WeakKeyDictionary[ManagedWorker, LoadedVersions] = WeakKeyDictionary()
        self._isolated_workers: WeakSet[ManagedWorker] = WeakSet()
        self._blocklist: dict[str, str] = {}
        self._attempt = 0

    def publish_weights(self, version: int, weights: Weights) -> None:
        # A copy on this node, since an object is lost with the node that holds it.
        self._weights[version] = put_argument(weights)

    def retain_versions(self, versions: Collection[int]) -> None:
        self._weights = {v: weights for v, weights in self._weights.items() if v in versions}
        for worker in self._workers.ready_actors:
            self._get_versions(worker).retain_versions(versions)

    async def start_attempt(self) -> None:
        """Discard all calls and weights, since a new attempt reuses version numbers."""

        async def cancel_calls(worker: ManagedWorker) -> None:
            call = worker.call(WorkerActor.cancel_before, self._attempt)
            loads = self._get_versions(worker).loads.values()
            try:
                await worker.wait_unless_failed(asyncio.gather(call, *loads))
            except (ActorFailedError, RayTaskError) as error:
                worker.kill(f"A worker failed: {error}")

        self._attempt += 1
        await asyncio.gather(*map(cancel_calls, self._workers.ready_actors))
        self.retain_versions(())

    async def run_group(self, group_spec: GroupSpec) -> GroupResult:
        return await self._call_worker(
            lambda worker, context: worker.call(WorkerActor.run_group, group_spec, context),
            list(group_spec.versions.values()),
            group_spec.group_id,
        )

    async def fit_blind_baseline(self, group_specs: list[GroupSpec]) -> Rankings:
        return await self._call_worker(
            lambda worker, context: worker.call(
                WorkerActor.fit_blind_baseline, group_specs, context
            )
        )

    async def compute_exploitability(
        self, suite_name: str, version: int | None
    ) -> ExploitabilityResult:
        return await self._call_worker(
            lambda worker, context: worker.call(
                WorkerActor.compute_exploitability, suite_name, version, context
            ),
            () if version is None else (version,),
        )

    def _get_versions(self, worker: ManagedWorker) -> LoadedVersions:
        if worker not in self._versions:
            weak_worker: ManagedWorker = proxy(worker)
            self._versions[worker] = LoadedVersions(
                lambda v: weak_worker.call(WorkerActor.load_weights, v, self._weights[v]),
                lambda v: weak_worker.call(WorkerActor.unload_weights, v),
            )
        return self._versions[worker]

    async def _call_worker[T](
        self,
        start_call: Callable[[ManagedWorker, CallContext], Awaitable[T]],
        versions: Sequence[int] = (),
        group_id: str = "",
    ) -> T:
        """Return the result of `start_call` on a worker with `versions`, with retries."""
        crash_count = 0
        while True:
            is_isolated = crash_count == ISOLATE_AFTER_CRASHES
            worker, engines = await self._acquire_actors(is_isolated)
            clients = {name: EngineClient(name, engine.handle) for name, engine in engines.items()}
            try:
                await worker.wait_unless_failed(self._get_versions(worker).load_versions(versions))
                context = CallContext(self._attempt, self._blocklist, clients)
                result = await worker.wait_unless_failed(start_call(worker, context))
            except PoolError as error:
                cause: PoolError = getattr(error, "cause", error)
                engines[cause.model_name].kill(
                    f"An engine of {cause.model_name} failed: {cause.reason}"
                )
            except EngineError as error:
                worker.kill(f"A worker failed: {getattr(error, 'cause', error)}")
            except ActorFailedError as error:
                if error.blocking_label:
                    self._blocklist[error.blocking_label] = str(error)
                elif group_id and error.has_crashed:
                    crash_count += 1
                    if is_isolated:
                        self._blocklist[group_id] = CRASH_MESSAGE
            else:
                for replica_set in self._replica_sets:
                    replica_set.consecutive_restart_count = 0
                return result
            finally:
                self._isolated_workers.discard(worker)
                for utilization in (worker.utilization, *(e.utilization for e in engines.values())):
                    utilization.add_calls(-1)
                self._workers.notify_waiters()

    async def _acquire_actors(
        self, is_isolated: bool
    ) -> tuple[ManagedWorker, dict[str, ManagedActor[EngineActor]]]:
        """Return the least busy worker and each pool's least busy engine, with the call counted."""

        def is_eligible(worker: ManagedWorker) -> bool:
            return not (
                worker.utilization.call_count if is_isolated else worker in self._isolated_workers
            )

        while True:
            engines = {name: await pool.wait_for_least_busy() for name, pool in self._pools.items()}
            worker = await self._workers.wait_for_least_busy(is_eligible)
            if not any(engine.failure.done() for engine in engines.values()):
                break
        if is_isolated:
            self._isolated_workers.add(worker)
        for utilization in (worker.utilization, *(e.utilization for e in engines.values())):
            utilization.add_calls(1)
        return worker, engines
