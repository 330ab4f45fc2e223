"""One actor's life cycle, in the orchestrator: placed, checked, loaded, watched, closed."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate

import ray
from ray.actor import ActorHandle
from ray.exceptions import (
    ActorDiedError,
    NodeDiedError,
    ObjectLostError,
    OutOfMemoryError,
    RayActorError,
    RayError,
    RayTaskError,
)
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tiltyard.cluster.metrics import Utilization
from tiltyard.cluster.placement import ActorSpec
from tiltyard.cluster.ray.actors import Actor, Node
from tiltyard.cluster.ray.nodes import NodeInitializer
from tiltyard.cluster.ray.runtime import call_actor
from tiltyard.cluster.services import Heartbeat
from tiltyard.configs.errors import InputError
from tiltyard.configs.schema import Config
from tiltyard.orchestrator.backend import Hardware
from tiltyard.rollout.engines.base import EngineStats

HEARTBEAT_SECONDS = 1.0
# Loading holds the GIL for long periods, so heartbeats get this multiple of their timeout.
LOAD_TIMEOUT_FACTOR = 10
CLOSE_SECONDS = 20

# Ray raises these for a dead actor, also if its memory monitor killed it or a result was lost.
DEATH_ERRORS = (RayActorError, OutOfMemoryError, NodeDiedError, ObjectLostError)

UNPLACED = "waiting for room"
CHECKING = "checking the node"
FETCHING = "fetching the model"
LOADING = "loading the model"
READY = "ready"


class ActorFailedError(Exception):
    """The actor died or hung."""

    def __init__(self, reason: str, blocking_label: str | None, has_crashed: bool) -> None:
        super().__init__(reason)
        self.has_crashed = has_crashed
        """False if it was lost with its node, or killed by the orchestrator."""
        self.blocking_label = blocking_label
        """The label of the episode that blocked it, if one did."""


def create_placement_group(actor_spec: ActorSpec, count: int) -> PlacementGroup:
    """An autoscaler sees the group as demand. If its node is lost, Ray moves it to another."""
    group: PlacementGroup = placement_group([actor_spec.resources.bundle] * count, strategy="PACK")
    return group


class ManagedActor[A: Actor]:
    def __init__(
        self,
        actor_class: type[A],
        actor_spec: ActorSpec,
        config: Config,
        initializer: NodeInitializer,
        group: PlacementGroup,
        bundle_index: int = 0,
    ) -> None:
        self._stage: str | None = None
        self.hardware: Hardware = {}
        self.heartbeat, self.utilization = Heartbeat(), Utilization()
        self.failure: asyncio.Future[ActorFailedError] = asyncio.Future()
        self._spec, self._config, self._initializer, self._group = (
            actor_spec,
            config,
            initializer,
            group,
        )
        self._engine_progress_times: dict[str, float] = {}
        # Ray's retries and restarts stay off: the orchestrator decides what is played again.
        remote_class: Any = ray.remote(actor_class).options(
            num_cpus=actor_spec.resources.bundle.get("CPU", 0),
            num_gpus=actor_spec.resources.gpus,
            max_concurrency=100_000,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle_index),
        )
        self.handle: ActorHandle[A] = remote_class.remote()

    @property
    def stage(self) -> str:
        """Until the actor has answered, this queries Ray."""
        return self._stage or (
            CHECKING if placement_group_table(self._group)["state"] == "CREATED" else UNPLACED
        )

    @property
    def is_ready(self) -> bool:
        return self._stage == READY and not self.failure.done()

    def call[**P, T](
        self, method: Callable[Concatenate[A, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs
    ) -> Awaitable[T]:
        """Start a remote call of `method`, and return its `ObjectRef`."""
        return call_actor(self.handle, method, *args, **kwargs)

    async def wait_for_node(self) -> Node:
        try:
            node = await self.call(Actor.get_node)
        except ActorDiedError as error:
            if not error.actor_init_failed:
                raise
            raise InputError(
                f"A node cannot import Tiltyard. Install it on every node.\n{error}"
            ) from None
        self._stage = CHECKING
        return node

    async def check_node(self, node: Node) -> None:
        check = self._initializer.check_node(self.handle, self._spec, node)
        self.hardware = await self._wait_while_loading(check)

    async def fetch_models(self, node: Node) -> None:
        self._stage = FETCHING
        await self._wait_while_loading(
            self._initializer.fetch_models(self.handle, self._spec, node)
        )

    async def load_models(self, node: Node, start: Callable[[], Awaitable[None]]) -> None:
        """`start` calls the actor's method of that name."""

        async def start_in_turn() -> None:
            async with self._initializer.get_load_lock(self._spec, node):
                await start()

        self._stage = LOADING
        await self._wait_while_loading(start_in_turn())
        self._stage = READY
        self.utilization.pop_idle_seconds()

    async def watch_heartbeats(self) -> None:
        """Raise `ActorFailedError` once the actor has failed."""
        await self.wait_unless_failed(self._poll_heartbeats(1))
        raise self.failure.result()

    async def wait_unless_failed[T](self, awaitable: Awaitable[T]) -> T:
        """Raises `ActorFailedError` at once, whereas Ray is slow to give up on a silent node."""
        task = asyncio.ensure_future(awaitable)
        futures: list[asyncio.Future[Any]] = [task, self.failure]
        try:
            await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                return task.result()
        except DEATH_ERRORS as error:
            self._record_death(error)
        finally:
            task.cancel()
        raise self.failure.result()

    def kill(
        self, reason: str, blocking_label: str | None = None, has_crashed: bool = False
    ) -> None:
        if not self.failure.done():
            self.failure.set_result(ActorFailedError(reason, blocking_label, has_crashed))
            ray.kill(self.handle)

    async def close(self) -> None:
        # Closing lets games exit their resources, and removes vLLM's processes and temporary files.
        if self.hardware and self._stage != LOADING and not self.failure.done():
            closing = asyncio.gather(self.call(Actor.close), return_exceptions=True)
            await asyncio.wait([closing], timeout=CLOSE_SECONDS)
        self.kill("The run is over.")

    def _record_death(self, error: RayError) -> None:
        has_exited = isinstance(error, ActorDiedError | OutOfMemoryError)
        has_crashed = has_exited and "node has died" not in str(error)
        self.kill(f"A {self._spec.name} died: {error}", has_crashed=has_crashed)

    async def _wait_while_loading[T](self, awaitable: Awaitable[T]) -> T:
        polling = asyncio.create_task(self._poll_heartbeats(LOAD_TIMEOUT_FACTOR))
        try:
            return await self.wait_unless_failed(awaitable)
        finally:
            polling.cancel()

    async def _poll_heartbeats(self, timeout_factor: float) -> None:
        # A game that never releases the GIL also stops the heartbeat.
        timeout_seconds = timeout_factor * max(
            self._config.cluster.silence_seconds, self._config.rollout.block_seconds
        )
        while not self.failure.done():
            future = asyncio.ensure_future(self.call(Actor.get_heartbeat))
            try:
                # Counted in sleeps, so that time in which this process was suspended is left out.
                for _ in range(max(1, round(timeout_seconds / HEARTBEAT_SECONDS))):
                    await asyncio.sleep(HEARTBEAT_SECONDS)
                    if future.done():
                        self._check_heartbeat(future.result())
                        break
                else:
                    self.kill(
                        f"A {self._spec.name} gave no sign of life for {timeout_seconds:g} s."
                    )
            except DEATH_ERRORS as error:
                self._record_death(error)
            except RayTaskError as error:
                self.kill(f"A {self._spec.name} failed: {error.cause}")
            finally:
                future.cancel()

    def _check_heartbeat(self, heartbeat: Heartbeat) -> None:
        now, previous_stats = time.monotonic(), self.heartbeat.engine_stats
        self.heartbeat, self.utilization.engine_stats = heartbeat, heartbeat.engine_stats
        if stall := heartbeat.stall:
            self.kill(stall.describe(self._config.rollout.block_seconds), stall.label)
        for name, stats in heartbeat.engine_stats.items():
            timeout_seconds = self._config.get_engine_config(name).stall_seconds
            if not _is_stalled(previous_stats.get(name, EngineStats()), stats):
                self._engine_progress_times[name] = now
            elif now - self._engine_progress_times[name] > timeout_seconds:
                self.kill(
                    f"An engine had {stats.requests} requests and computed nothing for "
                    f"engine.stall_seconds ({timeout_seconds:g})."
                )


def _is_stalled(old: EngineStats, new: EngineStats) -> bool:
    is_unchanged = (old.prompt_tokens, old.sampled_tokens) == (
        new.prompt_tokens,
        new.sampled_tokens,
    )
    return bool(old.requests and new.requests and is_unchanged)
