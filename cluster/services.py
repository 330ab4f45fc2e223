"""The worker, a pool's engine and the learner behind async methods, for either backend.

Each computes off its caller's event loop, which therefore keeps answering heartbeats. The Ray
backend imports these classes in the orchestrator's process, so torch is imported inside methods.
"""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar

from tiltyard.cluster.learner_progress import LearnerProgress
from tiltyard.cluster.placement import ActorSpec
from tiltyard.cluster.rule_watchdog import RuleTracker
from tiltyard.configs.errors import InputError
from tiltyard.orchestrator.backend import Hardware, ResumeState
from tiltyard.records.adapter import Weights
from tiltyard.records.arrow import PackedGroup
from tiltyard.records.episodes import Group
from tiltyard.records.results import ExploitabilityResult, GroupResult, StepResult
from tiltyard.rollout.engines.base import Engine, EngineStats
from tiltyard.rollout.watchdog import Stall, WatchedLoop
from tiltyard.rollout.worker_context import EMPTY_CONTEXT, CallContext
from tiltyard.specs.group_spec import GroupSpec, Rankings
from tiltyard.specs.model_digest import verify_local_models
from tiltyard.specs.run_spec import RunSpec

if TYPE_CHECKING:
    import torch

    from tiltyard.learner.distributed import DistributedContext
    from tiltyard.learner.learner import Learner
    from tiltyard.models.causal_lm import CausalLM
    from tiltyard.rollout.worker import Worker

T = TypeVar("T")


@dataclass(frozen=True)
class Heartbeat:
    stall: Stall | None = None
    engine_stats: dict[str, EngineStats] = field(default_factory=dict)
    learner: LearnerProgress = field(default_factory=LearnerProgress)


class Service:
    async def initialize(self, run_spec: RunSpec, actor_spec: ActorSpec) -> Hardware:
        """Check that this machine can run the service, without loading a model."""
        self._run_spec, self._actor_spec = run_spec, actor_spec
        await asyncio.to_thread(verify_local_models, run_spec.config, run_spec.model_digests)
        return self._resolve_hardware()

    async def get_heartbeat(self) -> Heartbeat:
        raise NotImplementedError

    async def close(self) -> None:
        """Free the service's engines and the games' resources."""

    def _resolve_hardware(self) -> Hardware:
        raise NotImplementedError


class EngineService(Service):
    def __init__(self) -> None:
        self.engines: dict[str, Engine] = {}
        self.loop = WatchedLoop()

    async def start(self) -> None:
        async def store_engines() -> None:  # On the loop, so that a canceled call loses none.
            self.engines = await self._start_engines()

        await self.loop.run_coroutine(store_engines())

    async def get_heartbeat(self) -> Heartbeat:
        return Heartbeat(None, {name: engine.get_stats() for name, engine in self.engines.items()})

    async def close(self) -> None:
        for engine in self.engines.values():
            await self.loop.run_coroutine(engine.close())

    def _resolve_hardware(self) -> Hardware:
        from tiltyard.rollout.engines.factory import resolve_engine

        config, gpu_count, hardware = (
            self._run_spec.config,
            self._actor_spec.resources.gpu_count,
            {},
        )
        for name in self._actor_spec.model_names:
            hardware = resolve_engine(
                config.get_engine_config(name), config.get_model_config(name), gpu_count
            )
        return hardware

    async def _start_engines(self) -> dict[str, Engine]:
        from tiltyard.rollout.engines.factory import start_engines

        resources, names = self._actor_spec.resources, self._actor_spec.model_names
        return await start_engines(
            self._run_spec, resources.gpu_memory_fraction, names, resources.gpu_count
        )


class WorkerService(EngineService):
    def __init__(self) -> None:
        super().__init__()
        self.pack_executor = ThreadPoolExecutor(1, "pack")
        self._worker: Worker
        self._is_started = False
        self._attempt = 0
        self._tasks: set[asyncio.Task[Any]] = set()

    async def start(self) -> None:
        from tiltyard.rollout.worker import Worker

        await super().start()
        self._worker = await asyncio.to_thread(Worker, self._run_spec, self.engines)
        await self.loop.run_coroutine(self._worker.open())
        self._is_started = True

    async def get_heartbeat(self) -> Heartbeat:
        if not self._is_started:
            return Heartbeat()
        stall = self.loop.find_stall(self._run_spec.config.rollout.block_seconds)
        return replace(await super().get_heartbeat(), stall=stall)

    async def load_weights(self, version: int, weights: Weights) -> None:
        await self.loop.run_coroutine(self._worker.load_weights(version, weights))

    async def unload_weights(self, version: int) -> None:
        await self.loop.run_coroutine(self._worker.unload_weights(version))

    async def run_group(
        self, group_spec: GroupSpec, context: CallContext = EMPTY_CONTEXT
    ) -> GroupResult:
        group = await self._run_task(context, lambda: self._worker.run_group(group_spec, context))
        return await asyncio.wrap_future(
            self.pack_executor.submit(GroupResult.from_group, group, group_spec.is_training)
        )

    async def fit_blind_baseline(
        self, group_specs: list[GroupSpec], context: CallContext = EMPTY_CONTEXT
    ) -> Rankings:
        return await self._run_task(
            context, lambda: self._worker.fit_blind_baseline(group_specs, context)
        )

    async def compute_exploitability(
        self, suite_name: str, version: int | None, context: CallContext = EMPTY_CONTEXT
    ) -> ExploitabilityResult:
        return await self._run_task(
            context, lambda: self._worker.compute_exploitability(suite_name, version, context)
        )

    async def cancel_before(self, attempt: int) -> None:
        """Cancel all calls of earlier attempts, including those that have not arrived yet."""

        async def cancel_tasks() -> None:
            self._attempt = attempt
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

        await self.loop.run_coroutine(cancel_tasks())

    async def close(self) -> None:
        if self._is_started:
            await self.loop.run_coroutine(self._worker.close())
        await super().close()

    def _resolve_hardware(self) -> Hardware:
        games = [game_config.name for game_config in self._run_spec.config.game_configs]
        try:
            for game in games + [suite.game_spec.game for suite in self._run_spec.suites.values()]:
                self._run_spec.code.load_game(game)
        except InputError as error:
            raise InputError(f"{error}\nInstall what the game imports on every node.") from None
        return super()._resolve_hardware()

    async def _run_task(self, context: CallContext, function: Callable[[], Awaitable[T]]) -> T:
        async def run_unless_canceled() -> T:
            if context.attempt < self._attempt:
                raise asyncio.CancelledError
            task = asyncio.ensure_future(function())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            return await task

        return await self.loop.run_coroutine(run_unless_canceled())


class LearnerService(Service):
    """It accepts the groups of later steps while it computes a step."""

    def __init__(self) -> None:
        self.compute_executor = ThreadPoolExecutor(1, "learner")
        self.unpack_executor = ThreadPoolExecutor(1, "unpack")
        self.gpu_index = 0
        self.rule_tracker = RuleTracker()
        self._learner: Learner
        self._groups: dict[int, dict[str, Group]] = defaultdict(dict)
        self.last_call: Future[Any] = self.compute_executor.submit(threading.get_ident)
        self._finished_call_count = 0

    @property
    def device(self) -> "torch.device":
        import torch

        return torch.device(f"cuda:{self.gpu_index}" if self._actor_spec.resources.gpus else "cpu")

    async def restore_state(self, state: ResumeState) -> None:
        await self._compute(self._learner.restore_state, state.weights, state.optimizer_state)

    async def add_group(self, packed_group: PackedGroup) -> None:
        group = await asyncio.wrap_future(self.unpack_executor.submit(packed_group.unpack))
        self._groups[group.episodes[0].step][group.episodes[0].group_id] = group

    async def train_step(self, step: int, rollout_weights: Weights | None) -> StepResult:
        import torch

        groups = list(self._groups.pop(step).values())
        result = await self._compute(self._learner.train_step, step, groups, rollout_weights)
        if self._actor_spec.resources.gpus:
            result.metrics["gpu_bytes/learner"] = torch.cuda.max_memory_reserved(self.device)
            torch.cuda.reset_peak_memory_stats(self.device)
        return result

    async def get_weights(self) -> Weights:
        return await self._compute(self._learner.get_weights)

    async def get_optimizer_state(self) -> bytes:
        return await self._compute(self._learner.get_optimizer_state)

    def _resolve_hardware(self) -> Hardware:
        from tiltyard.models.device import describe_device, resolve_dtype

        dtype = resolve_dtype(self._run_spec.config.model.dtype, self.device)
        return describe_device(self.device, dtype)

    def _create_learner(self, causal_lm: "CausalLM", context: "DistributedContext") -> None:
        from tiltyard.learner.credit import CREDIT_RULES, load_credit_rules
        from tiltyard.learner.learner import Learner
        from tiltyard.models.metadata import load_chat_template

        run_spec, template = self._run_spec, load_chat_template(self._run_spec)
        rules = load_credit_rules(run_spec.config, run_spec.code)
        for name in rules.keys() - CREDIT_RULES.keys():
            rules[name] = self.rule_tracker.wrap_rule(name, rules[name])
        self._learner = Learner(
            run_spec.config, causal_lm, rules, run_spec.adapters, template, context
        )

    async def _compute(self, function: Callable[..., T], *arguments: Any) -> T:
        self.last_call = future = self.compute_executor.submit(function, *arguments)
        try:
            return await asyncio.wrap_future(future)
        finally:
            self._finished_call_count += 1


class LoadedVersions:
    """Tracks the versions that one worker has loaded, from its caller's side."""

    def __init__(
        self, load: Callable[[int], Awaitable[None]], unload: Callable[[int], Awaitable[None]]
    ) -> None:
        """`load` and `unload` start their call at once, and return a future."""
        self.loads: dict[int, Awaitable[None]] = {}
        self._unloads: dict[int, Awaitable[None]] = {}
        self._load, self._unload = load, unload

    async def load_versions(self, versions: Sequence[int]) -> None:
        for version in versions:
            # A league member may be sampled again while it is still being unloaded.
            for old_version, future in list(self._unloads.items()):
                await future
                if self._unloads.get(old_version) is future:
                    del self._unloads[old_version]
            if version not in self.loads:
                self.loads[version] = self._load(version)
            await self.loads[version]

    def retain_versions(self, versions: Collection[int]) -> None:
        for version in self.loads.keys() - set(versions):
            del self.loads[version]
            self._unloads[version] = self._unload(version)
