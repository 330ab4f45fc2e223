"""The learners. They compute with collectives, so the failure of one is the failure of all."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Concatenate

from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import remove_placement_group

from tiltyard.cluster.learner_progress import LOAD_STALL_FACTOR, find_hung_learners
from tiltyard.cluster.placement import ActorSpec
from tiltyard.cluster.ray.actors import LearnerActor, Node
from tiltyard.cluster.ray.managed_actor import (
    HEARTBEAT_SECONDS,
    ActorFailedError,
    ManagedActor,
    create_placement_group,
)
from tiltyard.cluster.ray.nodes import NodeInitializer
from tiltyard.cluster.ray.runtime import put_argument
from tiltyard.cluster.rule_watchdog import RuleCall, wait_for_hung_rule
from tiltyard.configs.errors import InputError
from tiltyard.configs.schema import Config
from tiltyard.orchestrator.backend import LearnerFailedError, ResumeState
from tiltyard.orchestrator.supervisor import Supervisor
from tiltyard.records.adapter import Weights
from tiltyard.records.arrow import PackedGroup
from tiltyard.records.results import ShardedOutOfMemoryError, StepResult

STACK_TIMEOUT_SECONDS = 5


class RayLearnerGroup:
    def __init__(self, actor_spec: ActorSpec, config: Config, initializer: NodeInitializer) -> None:
        self.actor_spec, self.restart_count = actor_spec, 0
        self._config, self._initializer = config, initializer
        self._group = create_placement_group(actor_spec, actor_spec.count)
        # Created at once, so that they import torch while a worker reads the model's metadata.
        self.actors = self._create_actors()
        self._is_first_start, self._has_started = True, False
        self._watch_task: asyncio.Future[None] = asyncio.Future()
        self._failed_node_counts: list[int] = []
        """Of the micro-batches on which sharded learners ran out of memory."""

    async def check_nodes(self) -> list[Node]:
        """Return the node of each learner, once all are placed and checked."""
        nodes = await self._gather(actor.wait_for_node() for actor in self.actors)
        if self.actor_spec.resources.gpus:
            await self._share_visible_gpus(nodes)
        await self._gather(map(ManagedActor.check_node, self.actors, nodes))
        return nodes

    async def start_learners(self, resume_state: ResumeState | None) -> Weights:
        if not self._is_first_start:
            self._watch_task.cancel()
            for actor in self.actors:
                actor.kill("Another learner was lost.")
            self.actors, self.restart_count = self._create_actors(), self.restart_count + 1
        self._is_first_start = False
        try:
            await self._load_models(await self.check_nodes())
        except (InputError, RayTaskError) as error:
            if not self._has_started:
                raise
            cause = getattr(error, "cause", error)
            raise LearnerFailedError(f"A learner did not start: {cause}") from None
        self._has_started, self._watch_task = True, asyncio.create_task(self._kill_all_on_failure())
        if resume_state:
            await self._call_all(LearnerActor.restore_state, put_argument(resume_state))
        return await self._call_first(LearnerActor.get_weights)

    async def watch_learners(self) -> None:
        raise LearnerFailedError(str(await asyncio.shield(self.actors[0].failure)))

    async def watch_credit_rules(self, supervisor: Supervisor) -> None:
        """Warn of a rule that hangs, and kill the learners if it keeps the run from stopping."""

        def get_call() -> RuleCall | None:
            calls = (actor.heartbeat.learner.rule_call for actor in self.actors if actor.is_ready)
            return next(filter(None, calls), None)

        message = await wait_for_hung_rule(get_call, supervisor)
        for actor in self.actors:
            actor.kill(message)

    async def add_group(self, packed_group: PackedGroup) -> None:
        await self._call_all(LearnerActor.add_group, put_argument(packed_group))

    async def train_step(
        self, step: int, rollout_weights: Weights | None
    ) -> tuple[StepResult, Weights]:
        try:
            results = await self._call_all(
                LearnerActor.train_step, step, put_argument(rollout_weights)
            )
        except RayTaskError as error:
            if not isinstance(error.cause, ShardedOutOfMemoryError):
                raise
            self._failed_node_counts += error.cause.args
            raise LearnerFailedError("A sharded learner ran out of GPU memory.") from None
        return results[0], await self._call_first(LearnerActor.get_weights)

    async def get_optimizer_state(self) -> bytes:
        return await self._call_first(LearnerActor.get_optimizer_state)

    async def close(self) -> None:
        self._watch_task.cancel()
        await asyncio.gather(*(actor.close() for actor in self.actors))
        remove_placement_group(self._group)

    def _create_actors(self) -> list[ManagedActor[LearnerActor]]:
        spec, config, initializer = self.actor_spec, self._config, self._initializer
        return [
            ManagedActor(LearnerActor, spec, config, initializer, self._group, rank)
            for rank in range(spec.count)
        ]

    async def _load_models(self, nodes: Sequence[Node]) -> None:
        # All fetch before any loads, so that no collective waits for a download.
        await self._gather(map(ManagedActor.fetch_models, self.actors, nodes))
        address = await self._call_first(LearnerActor.start_rendezvous) if nodes[1:] else ("", 0)
        loads = (
            actor.load_models(nodes[rank], partial(actor.call, LearnerActor.start, rank, *address))
            for rank, actor in enumerate(self.actors)
        )
        await self._gather_with_watchdog(loads, LOAD_STALL_FACTOR)
        for node_count in self._failed_node_counts:
            await self._call_all(LearnerActor.halve_micro_batch, node_count)

    async def _kill_all_on_failure(self) -> None:
        """When one learner dies, goes silent or hangs, kill all, so that every call raises."""
        actors = self.actors
        try:
            await self._gather_with_watchdog((actor.watch_heartbeats() for actor in actors), 1)
        except LearnerFailedError as error:
            for actor in actors:
                actor.kill(str(error))

    async def _share_visible_gpus(self, nodes: Sequence[Node]) -> None:
        """Show each learner the GPUs of all learners on its node, as Ray Train does.

        Ray shows an actor only its own GPU, and NCCL needs to see a peer's to reach it directly.
        """
        gpu_ids_by_node: dict[str, set[str]] = defaultdict(set)
        for node, gpu_ids in zip(
            nodes, await self._call_all(LearnerActor.get_gpu_ids), strict=True
        ):
            gpu_ids_by_node[node.id].update(gpu_ids)
        await self._gather(
            actor.call(LearnerActor.set_visible_gpus, sorted(gpu_ids_by_node[node.id]))
            for actor, node in zip(self.actors, nodes, strict=True)
        )

    async def _gather_with_watchdog(
        self, awaitables: Iterable[Awaitable[None]], stall_factor: int
    ) -> None:
        timeout_seconds = stall_factor * self._config.learner.stall_seconds
        watchdog = asyncio.create_task(self._kill_on_stall(timeout_seconds))
        try:
            await self._gather(awaitables)
        finally:
            watchdog.cancel()

    async def _kill_on_stall(self, timeout_seconds: float) -> None:
        """While any learner advances, the others may be waiting for it, so none counts as hung."""
        actors, stalled_seconds = self.actors, 0.0
        progress = [actor.heartbeat.learner for actor in actors]
        while stalled_seconds < timeout_seconds:
            # Counted in sleeps, so that time in which this process was suspended is left out.
            await asyncio.sleep(HEARTBEAT_SECONDS)
            previous, progress = progress, [actor.heartbeat.learner for actor in actors]
            is_stalled = progress == previous and any(p.is_computing for p in progress)
            stalled_seconds = stalled_seconds + HEARTBEAT_SECONDS if is_stalled else 0
        ranks = find_hung_learners(progress)
        names = (f"{rank} on {actors[rank].hardware['host']}" for rank in ranks)
        message = (
            f"Learner{'s' * (len(ranks) > 1)} {', '.join(names)} made no progress for "
            f"{timeout_seconds:g} s. If the work is only slow, raise learner.stall_seconds."
        )
        if rule_call := progress[ranks[0]].rule_call:
            message += f" It is in the credit rule {rule_call.name}."
        elif len(ranks) == len(actors) > 1:
            message += " If all wait in a collective, check their network and NCCL_SOCKET_IFNAME."
        with contextlib.suppress(TimeoutError, RayError):
            call = actors[ranks[0]].call(LearnerActor.format_compute_stack)
            stack = await asyncio.wait_for(call, STACK_TIMEOUT_SECONDS)
            message += f"\nStack of learner {ranks[0]}:\n{stack}"
        for actor in actors:  # A call that is waiting on any one of them must raise.
            actor.kill(message)

    async def _call_first[T](self, method: Callable[[LearnerActor], Awaitable[T]]) -> T:
        return (await self._gather([self.actors[0].call(method)]))[0]

    async def _call_all[**P, T](
        self,
        method: Callable[Concatenate[LearnerActor, P], Awaitable[T]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[T]:
        return await self._gather(actor.call(method, *args, **kwargs) for actor in self.actors)

    async def _gather[T](self, awaitables: Iterable[Awaitable[T]]) -> list[T]:
        """Return the results of `awaitables`, which belong to the learners in rank order."""
        actors = self.actors
        tasks = [
            asyncio.create_task(actor.wait_unless_failed(awaitable))
            for actor, awaitable in zip(actors, awaitables, strict=False)
        ]
        try:
            try:
                return await asyncio.gather(*tasks)
            except RayTaskError:
                # A broken connection to a dead learner may be reported before its death is.
                await asyncio.gather(
                    *(a.wait_unless_failed(a.call(LearnerActor.get_heartbeat)) for a in actors)
                )
                raise
        except ActorFailedError as error:
            raise LearnerFailedError(str(error)) from None
        finally:
            for task in tasks:
                task.cancel()
