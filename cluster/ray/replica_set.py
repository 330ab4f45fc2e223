"""Keeps a number of workers, or of another model's engines, running."""

import asyncio
import logging
from collections.abc import Callable

from ray.exceptions import RayTaskError
from ray.util.placement_group import PlacementGroup, remove_placement_group

from tiltyard.cluster.placement import ActorSpec
from tiltyard.cluster.ray.actors import EngineActor, WorkerActor
from tiltyard.cluster.ray.managed_actor import (
    ActorFailedError,
    ManagedActor,
    create_placement_group,
)
from tiltyard.cluster.ray.nodes import NodeInitializer
from tiltyard.cluster.services import EngineService
from tiltyard.configs.errors import InputError, RunError
from tiltyard.configs.schema import Config

# Per replica, with no group finished. An episode that is known to block is not played again, so
# those restarts have the higher limit.
MAX_RESTARTS = 3
MAX_RESTARTS_AFTER_BLOCKS = 12
RETRY_SECONDS = 20

logger = logging.getLogger(__name__)


class ReplicaSet[A: EngineActor | WorkerActor]:
    """Each replica has a placement group of its own, so that it starts and fails independently."""

    def __init__(
        self,
        actor_class: type[A],
        actor_spec: ActorSpec,
        config: Config,
        initializer: NodeInitializer,
    ) -> None:
        self.actor_spec = actor_spec
        self.actors: list[ManagedActor[A]] = []
        self.restart_count = self.consecutive_restart_count = 0
        self._actor_class, self._config, self._initializer = actor_class, config, initializer
        self._groups: list[PlacementGroup] = []
        self._change_event = asyncio.Event()
        self._has_started = False

    @property
    def ready_actors(self) -> list[ManagedActor[A]]:
        return [actor for actor in self.actors if actor.is_ready]

    def scale_to(self, count: int) -> asyncio.Future[list[None]]:
        """Add replicas up to `count`. The future replaces those that fail, until it is canceled."""
        indices = range(len(self._groups), count)
        self._groups += [create_placement_group(self.actor_spec, 1) for _ in indices]
        self.actors += [self._create_actor(index) for index in indices]
        return asyncio.gather(*map(self._maintain_replica, indices))

    async def wait_for_least_busy(
        self, is_eligible: Callable[[ManagedActor[A]], bool] = lambda _: True
    ) -> ManagedActor[A]:
        while not (actors := list(filter(is_eligible, self.ready_actors))):
            await self._change_event.wait()
        return min(actors, key=lambda actor: actor.utilization.call_count)

    async def wait_until_checked(self) -> None:
        while not all(actor.hardware for actor in self.actors):
            await self._change_event.wait()

    async def wait_until_ready(self, count: int) -> None:
        await self.wait_for_least_busy(lambda _: len(self.ready_actors) >= count)

    def notify_waiters(self) -> None:
        self._change_event.set()
        self._change_event = asyncio.Event()

    async def close(self) -> None:
        await asyncio.gather(*(actor.close() for actor in self.actors))
        for group in self._groups:
            remove_placement_group(group)

    def _create_actor(self, index: int) -> ManagedActor[A]:
        return ManagedActor(
            self._actor_class, self.actor_spec, self._config, self._initializer, self._groups[index]
        )

    async def _start_actor(self, actor: ManagedActor[A]) -> None:
        """Once any replica has started, the config is valid, so a failure to start is retried."""
        try:
            node = await actor.wait_unless_failed(actor.wait_for_node())
            await actor.check_node(node)
            self.notify_waiters()
            await actor.fetch_models(node)
            await actor.load_models(node, lambda: actor.call(EngineService.start))
        except (InputError, RayTaskError) as error:
            if not self._has_started:
                raise
            actor.kill(f"A {self.actor_spec.name} did not start: {getattr(error, 'cause', error)}")
            await asyncio.sleep(RETRY_SECONDS)
            raise actor.failure.result() from None
        self._has_started = True

    async def _maintain_replica(self, index: int) -> None:
        while True:
            try:
                await self._start_actor(self.actors[index])
                self.notify_waiters()
                await self.actors[index].watch_heartbeats()
            except ActorFailedError as error:
                limit = MAX_RESTARTS_AFTER_BLOCKS if error.blocking_label else MAX_RESTARTS
                if self.consecutive_restart_count >= limit * len(self.actors):
                    raise RunError(
                        f"A {self.actor_spec.name} was replaced {self.consecutive_restart_count} "
                        f"times with no group finished. {error}"
                    ) from None
                logger.warning(
                    f"{str(error).rstrip()}\nThe {self.actor_spec.name} is replaced, and its "
                    "groups are played again."
                )
            self.restart_count += 1
            self.consecutive_restart_count += 1
            self.actors[index] = self._create_actor(index)
