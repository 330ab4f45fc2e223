"""Runs one worker, its engines and one learner on threads of the calling process."""

import tiltyard.models.preload  # noqa: F401

# isort: split
import asyncio
import contextlib
import socket
import traceback
from collections.abc import Awaitable, Callable, Collection, Iterator
from dataclasses import replace

import torch

from tiltyard.cluster.metrics import Utilization, collect_metrics
from tiltyard.cluster.placement import Nodes, PlacementPlan, format_resources, plan_placement
from tiltyard.cluster.rule_watchdog import wait_for_hung_rule
from tiltyard.cluster.services import LearnerService, LoadedVersions, WorkerService
from tiltyard.configs.errors import InputError, RunError
from tiltyard.configs.schema import BASE_MODEL, ModelConfig
from tiltyard.learner.distributed import SINGLE_PROCESS
from tiltyard.models.causal_lm import CausalLM
from tiltyard.models.metadata import read_model_metadata
from tiltyard.orchestrator.backend import Hardware, LearnerFailedError, ResumeState
from tiltyard.orchestrator.supervisor import Supervisor
from tiltyard.records.adapter import Weights
from tiltyard.records.arrow import PackedGroup
from tiltyard.records.results import ExploitabilityResult, GroupResult, StepResult
from tiltyard.rollout.engines.base import Engine
from tiltyard.rollout.engines.factory import LoadModel, start_engines
from tiltyard.rollout.engines.local.engine import LocalEngine
from tiltyard.specs.group_spec import GroupSpec, Rankings
from tiltyard.specs.run_spec import RunSpec

POLL_SECONDS = 0.25
CLOSE_SECONDS = 20
# A thread that takes longer to end is blocked by a game.
JOIN_SECONDS = 5


def get_local_nodes() -> Nodes:
    return [{"CPU": torch.get_num_threads(), "GPU": torch.cuda.device_count()}]


async def start_standalone_engines(
    run_spec: RunSpec, plan: PlacementPlan | None = None, load_model: LoadModel = CausalLM.load
) -> dict[str, Engine]:
    """Start one engine for each model that plays, obeying `engine.gpus` and `engine.memory`.

    On a machine with no GPU both keys are ignored, so that a run from a cluster plays on a laptop.
    """
    gpu_count, engines = torch.cuda.device_count(), dict[str, Engine]()
    plan = plan or plan_placement(run_spec, get_local_nodes(), is_training=False)
    specs = [spec for spec in replace(plan, learners=None).actor_specs if spec.model_names]
    gpu_specs = [spec for spec in specs if spec.resources.gpus and gpu_count]
    for spec in gpu_specs:
        if spec.resources.gpu_count > gpu_count:
            raise InputError(
                f"{spec.config_keys[1]} is {spec.resources.gpu_count}, but this machine has "
                f"{format_resources({'GPU': gpu_count})}. Set {spec.config_keys[1]} = {gpu_count}."
            )
    async with contextlib.AsyncExitStack() as close_on_error:
        for spec in specs:
            # Every engine uses the first GPU, so each gets an equal part of its configured memory.
            memory = spec.resources.gpu_memory_fraction if spec in gpu_specs else None
            engines |= await start_engines(
                run_spec,
                memory and memory / len(gpu_specs),
                spec.model_names,
                spec.resources.gpu_count if spec in gpu_specs else 0,
                load_model,
            )
            for name in spec.model_names:
                close_on_error.push_async_callback(engines[name].close)
        close_on_error.pop_all()
    return engines


@contextlib.contextmanager
def _convert_errors() -> Iterator[None]:
    """Raise the same error types as the Ray backend does."""
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        details = "".join(traceback.format_exception(error))
        raise RunError(f"The learner or a worker failed:\n{details}") from error


class _Worker(WorkerService):
    """It has the engines of all models, including those that get a pool on a cluster."""

    def __init__(self, plan: PlacementPlan, load_model: LoadModel) -> None:
        super().__init__()
        self._plan, self._load_model = plan, load_model

    async def _start_engines(self) -> dict[str, Engine]:
        return await start_standalone_engines(self._run_spec, self._plan, self._load_model)


class _Learner(LearnerService):
    async def start(self, causal_lm: CausalLM | None) -> None:
        """Use `causal_lm` as the base model, or load one if it is None."""

        def load_learner() -> None:
            model = causal_lm or CausalLM.load(self._run_spec.config.model, self.device)
            self._create_learner(model, SINGLE_PROCESS)

        if self.device.type == "cuda":
            await self._compute(torch.cuda.set_device, self.device)  # For that thread only.
        await self._compute(load_learner)


class ProcessBackend:
    """Also its own `WorkerGroup` and `LearnerGroup`. It restarts nothing."""

    def __init__(
        self,
        run_spec: RunSpec,
        plan: PlacementPlan,
        supervisor: Supervisor,
        _: Callable[[str], None],
    ) -> None:
        self.worker_group, self.learner_group = self, self if plan.learners else None
        self._run_spec, self._plan, self._supervisor = run_spec, plan, supervisor
        self._worker, self._learner = _Worker(plan, self._load_engine_model), _Learner()
        self._weights: dict[int, Weights] = {}
        self._versions = LoadedVersions(
            lambda v: self._spawn_call(self._worker.load_weights(v, self._weights[v])),
            lambda v: self._spawn_call(self._worker.unload_weights(v)),
        )
        self._utilization = Utilization()
        self._hardware: dict[str, list[Hardware]] = {}
        self._shared_model: CausalLM | None = None
        self._is_worker_started, self._is_blocked = asyncio.Event(), False
        self._original_thread_count = torch.get_num_threads()
        # Engines start from the first GPU. The learner takes the next one, or shares the first.
        engine_gpu_count = max(s.resources.gpu_count for s in (plan.workers, *plan.pools.values()))
        self._learner.gpu_index = engine_gpu_count * (engine_gpu_count < torch.cuda.device_count())

    async def resolve_models(self) -> RunSpec:
        metadata = await self._spawn_call(asyncio.to_thread(read_model_metadata, self._run_spec))
        self._run_spec = self._run_spec.with_metadata(metadata)
        return self._run_spec

    async def check_nodes(self) -> None:
        services = (self._worker, self._plan.workers), (self._learner, self._plan.learners)
        self._hardware = {
            f"{spec.name}s": [
                await service.initialize(self._run_spec, spec) | {"host": socket.gethostname()}
            ]
            for service, spec in services
            if spec
        }

    async def start_attempt(self) -> None:
        await self.check_nodes()
        if self._plan.learners and not self._plan.total_resources.get("GPU"):
            # It applies to the threads that compute from now on. `close` restores it.
            torch.set_num_threads(self._plan.workers.resources.thread_count)
        await self._spawn_call(self._worker.start())
        self._is_worker_started.set()
        self._spawn_call(self._watch_worker())

    def get_hardware(self) -> dict[str, list[Hardware]]:
        return self._hardware

    def get_metrics(self) -> dict[str, float]:
        with _convert_errors():
            self._utilization.engine_stats = {
                name: engine.get_stats() for name, engine in self._worker.engines.items()
            }
        return collect_metrics([self._utilization], (), restart_count=0)

    def publish_weights(self, version: int, weights: Weights) -> None:
        self._weights[version] = weights

    def retain_versions(self, versions: Collection[int]) -> None:
        self._weights = {v: weights for v, weights in self._weights.items() if v in versions}
        self._versions.retain_versions(versions)

    async def run_group(self, group_spec: GroupSpec) -> GroupResult:
        with self._track_call():
            await self._versions.load_versions(list(group_spec.versions.values()))
            return await self._worker.run_group(group_spec)

    async def fit_blind_baseline(self, group_specs: list[GroupSpec]) -> Rankings:
        with self._track_call():
            return await self._worker.fit_blind_baseline(group_specs)

    async def compute_exploitability(
        self, suite_name: str, version: int | None
    ) -> ExploitabilityResult:
        with self._track_call():
            await self._versions.load_versions(() if version is None else (version,))
            return await self._worker.compute_exploitability(suite_name, version)

    async def start_learners(self, resume_state: ResumeState | None) -> Weights:
        # vLLM measures free memory as it starts, so the learner loads after the engines.
        await self._is_worker_started.wait()
        engine = self._worker.engines[BASE_MODEL]
        overlaps = (
            self._run_spec.config.rollout.max_staleness and self._learner.device.type == "cpu"
        )
        if self._shared_model and isinstance(engine, LocalEngine) and not overlaps:
            # One thread needs one team of OpenMP threads, and cannot disturb its own CUDA graphs.
            self._learner.compute_executor.shutdown()
            self._learner.compute_executor = engine.executor
        with _convert_errors():
            await self._learner.start(self._shared_model)
            if resume_state:
                await self._learner.restore_state(resume_state)
            return await self._learner.get_weights()

    async def watch_learners(self) -> None:
        """The learner fails only inside a call, so this returns at once."""

    async def add_group(self, packed_group: PackedGroup) -> None:
        await self._learner.add_group(packed_group)

    async def train_step(
        self, step: int, rollout_weights: Weights | None
    ) -> tuple[StepResult, Weights]:
        timeout_seconds = self._run_spec.config.learner.stall_seconds
        training = asyncio.create_task(self._learner.train_step(step, rollout_weights))
        watchdog = asyncio.create_task(
            wait_for_hung_rule(
                self._learner.rule_tracker.get_call, self._supervisor, timeout_seconds
            )
        )
        try:
            done, _ = await asyncio.wait([training, watchdog], return_when=asyncio.FIRST_COMPLETED)
        finally:
            training.cancel()
            watchdog.cancel()
        if training in done:
            with _convert_errors():
                return training.result(), await self._learner.get_weights()
        if self._supervisor.is_interrupted:
            raise LearnerFailedError(watchdog.result())
        raise RunError(f"{watchdog.result()}\nIf it is only slow, raise learner.stall_seconds.")

    async def get_optimizer_state(self) -> bytes:
        return await self._learner.get_optimizer_state()

    async def close(self) -> None:
        """A thread that is blocked or still computing is left to finish, and to clean up, alone."""
        torch.set_num_threads(self._original_thread_count)
        is_computing = not self._learner.last_call.done()
        while self._is_blocked and self._worker.engines:
            await self._worker.engines.popitem()[1].close()
        self._worker.pack_executor.shutdown()
        self._learner.unpack_executor.shutdown()
        self._learner.compute_executor.shutdown(wait=not is_computing, cancel_futures=True)
        closing = self._worker.loop.stop_after(self._worker.close())
        if not (self._is_blocked or is_computing):
            await asyncio.wait([closing], timeout=CLOSE_SECONDS)
            self._worker.loop.thread.join(JOIN_SECONDS)

    def _load_engine_model(self, model: ModelConfig, device: torch.device) -> CausalLM:
        """Load a local engine's model. The learner gets the same weights, if on the same device."""
        causal_lm = CausalLM.load(model, device)
        if not self._plan.learners or model is not self._run_spec.config.model:
            return causal_lm
        if causal_lm.device == self._learner.device:
            self._shared_model, causal_lm = causal_lm, causal_lm.copy_with_shared_weights()
        return causal_lm

    def _spawn_call[T](self, call: Awaitable[T]) -> asyncio.Future[T]:
        async def run_call() -> T:
            with _convert_errors():
                return await call

        return self._supervisor.spawn_task(run_call())

    @contextlib.contextmanager
    def _track_call(self) -> Iterator[None]:
        self._utilization.add_calls(1)
        try:
            with _convert_errors():
                yield
        finally:
            self._utilization.add_calls(-1)

    async def _watch_worker(self) -> None:
        while not (stall := (await self._worker.get_heartbeat()).stall):
            await asyncio.sleep(POLL_SECONDS)
        self._is_blocked = True
        raise RunError(
            f"{stall.describe(self._run_spec.config.rollout.block_seconds)}A thread cannot be "
            'killed, so the run ends. With cluster.kind = "ray", only that episode is dropped.'
        )
