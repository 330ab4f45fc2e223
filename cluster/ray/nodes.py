"""Checks each node, and fetches each model onto it once, before an actor loads any weights."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Awaitable
from dataclasses import replace

from ray.actor import ActorHandle
from ray.exceptions import RayTaskError

from tiltyard.cluster.placement import ActorSpec
from tiltyard.cluster.ray.actors import Actor, Node, get_package_version
from tiltyard.cluster.ray.runtime import call_actor, put_argument
from tiltyard.configs.errors import InputError
from tiltyard.orchestrator.backend import Hardware
from tiltyard.specs.run_spec import RunSpec


class NodeInitializer:
    def __init__(self, run_spec: RunSpec) -> None:
        self.resolved_spec: asyncio.Future[RunSpec] = asyncio.Future()
        """`run_spec` with the metadata that the first actor reads."""
        self.may_load = asyncio.Event()
        """Until it is set, actors are only checked."""
        self._run_spec = run_spec
        # The head needs no model libraries, so the first node to use each one sets its version.
        self._expected_versions = {"tiltyard": ("the head's", get_package_version("tiltyard"))}
        self._fetched_models: set[tuple[str, str]] = set()
        self._metadata_lock = asyncio.Lock()
        self._fetch_locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._load_locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def check_node[A: Actor](
        self, handle: ActorHandle[A], actor_spec: ActorSpec, node: Node
    ) -> Hardware:
        """Send the run's spec to the actor, and return the hardware that it will use."""
        for name, version in node.package_versions.items():
            owner, expected = self._expected_versions.setdefault(
                name, (f"node {node.host}", version)
            )
            if version != expected:
                raise InputError(
                    f"Node {node.host} differs from {owner}: it has {name} {version}, not "
                    f"{expected}. Install the same versions on every node, or start them from one "
                    "image."
                )
        await _name_node(node, call_actor(handle, Actor.configure_process, actor_spec))
        async with self._metadata_lock:
            if not self.resolved_spec.done():
                # Only the orchestrator needs the training tasks, which can be large.
                spec = replace(self._run_spec, game_specs=[])
                metadata = await _name_node(
                    node, call_actor(handle, Actor.read_model_metadata, spec)
                )
                self._spec_argument = put_argument(spec.with_metadata(metadata))
                self.resolved_spec.set_result(self._run_spec.with_metadata(metadata))
        call = call_actor(handle, Actor.initialize, self._spec_argument, actor_spec)
        return await _name_node(node, call) | {"host": node.host, "node": node.id[:8]}

    async def fetch_models[A: Actor](
        self, handle: ActorHandle[A], actor_spec: ActorSpec, node: Node
    ) -> None:
        await self.may_load.wait()
        async with self._fetch_locks[node.id]:
            for name in actor_spec.model_names:
                if (node.id, name) not in self._fetched_models:
                    model = self._run_spec.config.get_model_config(name)
                    await _name_node(node, call_actor(handle, Actor.fetch_model, model))
                    self._fetched_models.add((node.id, name))

    def get_load_lock(
        self, actor_spec: ActorSpec, node: Node
    ) -> contextlib.AbstractAsyncContextManager[None]:
        """Actors that share a GPU load in turn, since vLLM measures free memory as it starts."""
        shares_gpu = 0 < actor_spec.resources.gpus < 1
        return self._load_locks[node.id] if shares_gpu else contextlib.nullcontext()


async def _name_node[T](node: Node, call: Awaitable[T]) -> T:
    """Return the result of `call`, adding the node's host name to an `InputError`."""
    try:
        return await call
    except RayTaskError as error:
        if isinstance(error.cause, InputError):
            raise InputError(f"On node {node.host}: {error.cause}") from None
        raise
