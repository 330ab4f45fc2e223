"""The services as Ray actors. Each has a process to itself, and so may configure that process.

The orchestrator's process imports these classes, so torch is imported inside methods.
"""

import asyncio
import gc
import os
import socket
import sys
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from importlib.metadata import distributions
from typing import Any

import ray

from tiltyard.cluster.learner_progress import LOAD_STALL_FACTOR, LearnerProgress
from tiltyard.cluster.placement import ActorSpec
from tiltyard.cluster.services import (
    EngineService,
    Heartbeat,
    LearnerService,
    Service,
    WorkerService,
)
from tiltyard.configs.errors import InputError
from tiltyard.configs.schema import ModelConfig
from tiltyard.rollout.engines.base import SamplingRequest
from tiltyard.specs.run_spec import ModelMetadata, RunSpec

# These define tokens, masks and the messages between nodes. Ray checks its own version.
PACKAGES = ("tiltyard", "torch", "transformers", "tokenizers", "llguidance")


@dataclass(frozen=True)
class Node:
    id: str
    host: str
    package_versions: dict[str, str]


def get_package_version(name: str) -> str:
    """Return the version without the build's suffix, since CPU and GPU nodes may be mixed."""
    versions = (package.version.partition("+")[0] for package in distributions(name=name))
    return next(versions, "from a checkout")


def _freeze_loaded_objects() -> None:
    """Exclude all loaded objects from later collections, which would take half a second each."""
    gc.collect()
    gc.freeze()


class Actor(Service):
    def __init__(self) -> None:
        import tiltyard.models.preload  # noqa: F401

        gc.freeze()  # Excludes the libraries, so that `_freeze_loaded_objects` is fast.
        super().__init__()

    async def call_method(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Return the method's result. A library's error is raised as text.

        Otherwise the orchestrator would import that library, to unpickle the error.
        """
        try:
            return await getattr(self, name)(*args, **kwargs)
        except Exception as error:
            if type(error).__module__.partition(".")[0] in ("builtins", "tiltyard"):
                raise
            raise RuntimeError(traceback.format_exc()) from None

    async def close(self) -> None:
        await super().close()
        self._run_spec.code.close()

    async def get_node(self) -> Node:
        versions = {name: get_package_version(name) for name in PACKAGES}
        return Node(ray.get_runtime_context().get_node_id(), socket.gethostname(), versions)

    async def configure_process(self, actor_spec: ActorSpec) -> None:
        import torch

        from tiltyard.models.device import configure_malloc

        torch.set_num_threads(min(actor_spec.resources.thread_count, os.cpu_count() or 1))
        if not actor_spec.resources.gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
            configure_malloc()
        elif not torch.cuda.is_available():
            raise InputError(
                "Ray counts GPUs here, but torch finds none. Install a CUDA build of torch and "
                f"its driver, or set {actor_spec.config_keys[1]} = 0."
            )

    async def read_model_metadata(self, run_spec: RunSpec) -> dict[str, ModelMetadata]:
        from tiltyard.models.metadata import read_model_metadata

        return await asyncio.to_thread(read_model_metadata, run_spec)

    async def fetch_model(self, model: ModelConfig) -> None:
        from tiltyard.models.hub import fetch_model

        await asyncio.to_thread(fetch_model, model)


class EngineActor(Actor, EngineService):
    async def start(self) -> None:
        from tiltyard.models.metadata import load_chat_template

        await super().start()
        self._chat_template = load_chat_template(self._run_spec, *self.engines)
        _freeze_loaded_objects()

    async def call_engine(
        self,
        method: Callable[..., Awaitable[Any]],
        request: SamplingRequest,
        grammar_source: str | None,
        *arguments: Any,
    ) -> Any:
        """Return the result of the engine's override of `method`."""
        from tiltyard.models.tokenization.grammar import Grammar

        [engine] = self.engines.values()
        if grammar_source:
            request = replace(request, grammar=Grammar(grammar_source, self._chat_template))
        return await self.loop.run_coroutine(getattr(engine, method.__name__)(request, *arguments))


class WorkerActor(Actor, WorkerService):
    async def start(self) -> None:
        await super().start()
        _freeze_loaded_objects()


class LearnerActor(Actor, LearnerService):
    def __init__(self) -> None:
        super().__init__()
        self._compute_thread_id = self.last_call.result()
        self._is_loaded = False

    async def get_gpu_ids(self) -> list[str]:
        return [str(gpu_id) for gpu_id in ray.get_gpu_ids()]

    async def set_visible_gpus(self, gpu_ids: list[str]) -> None:
        """Call it before `configure_process`: CUDA reads `CUDA_VISIBLE_DEVICES` only once."""
        [gpu_id] = await self.get_gpu_ids()
        self.gpu_index = gpu_ids.index(gpu_id)
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpu_ids)

    async def get_heartbeat(self) -> Heartbeat:
        from tiltyard.learner.distributed import get_collective_count

        progress = LearnerProgress(
            is_computing=not self.last_call.done(),
            call_count=self._finished_call_count,
            micro_batch_count=self._learner.micro_batch_count if self._is_loaded else 0,
            collective_count=get_collective_count(),
            rule_call=self.rule_tracker.get_call(),
        )
        return Heartbeat(learner=progress)

    async def format_compute_stack(self) -> str:
        frame = sys._current_frames()[self._compute_thread_id]
        return "".join(traceback.format_stack(frame, limit=8))

    async def start_rendezvous(self) -> tuple[str, int]:
        """Return the address and port at which all learners join the process group."""
        from tiltyard.learner.distributed import start_rendezvous_store

        address = ray.util.get_node_ip_address()
        self._store, port = start_rendezvous_store(address)
        return address, port

    async def start(self, rank: int, address: str, port: int) -> None:
        await self._compute(self._load_learner, rank, address, port)
        self._is_loaded = True
        _freeze_loaded_objects()

    async def halve_micro_batch(self, failed_node_count: int) -> None:
        self._learner.planner.halve_micro_batch(failed_node_count)

    def _load_learner(self, rank: int, address: str, port: int) -> None:
        import torch

        from tiltyard.learner.distributed import MIN_COLLECTIVE_TIMEOUT, join_process_group
        from tiltyard.learner.sharding import load_causal_lm
        from tiltyard.models.device import use_expandable_segments

        config, spec, device = self._run_spec.config, self._actor_spec, self.device
        use_expandable_segments(device)
        if device.type == "cuda":
            # For this thread only. Collectives on Python objects use the current device.
            torch.cuda.set_device(device)
        if spec.resources.gpu_memory_fraction:
            torch.cuda.set_per_process_memory_fraction(float(spec.resources.gpu_memory_fraction))
        # Twice the orchestrator's longest timeout, so that the orchestrator names the hung learner.
        timeout = timedelta(seconds=2 * LOAD_STALL_FACTOR * config.learner.stall_seconds)
        context = join_process_group(
            rank, spec.count, address, port, device, max(timeout, MIN_COLLECTIVE_TIMEOUT)
        )
        self._create_learner(load_causal_lm(config, device, context), context)
