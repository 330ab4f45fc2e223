"""The resources of each learner, worker and engine, and whether the cluster has them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tiltyard.configs.errors import InputError
from tiltyard.configs.schema import BASE_MODEL, Config
from tiltyard.specs.run_spec import RunSpec

# The resources of each live node, by Ray's names: "CPU" and "GPU".
Nodes = Sequence[Mapping[str, float]]

# Of an engine's fraction of a GPU. The remainder is for CUDA's own use.
DEFAULT_ENGINE_MEMORY_FRACTION = 0.9


@dataclass(frozen=True)
class ActorResources:
    cpus: float
    thread_count: int
    gpus: float = 0
    gpu_memory_fraction: float | None = None
    """The fraction of each GPU's memory that the actor may use."""

    @property
    def gpu_count(self) -> int:
        """The number of GPUs that the actor spans. A fraction of a GPU counts as one."""
        return math.ceil(self.gpus)

    @property
    def bundle(self) -> dict[str, float]:
        return {"GPU": self.gpus} if self.gpus else {"CPU": self.cpus}


@dataclass(frozen=True)
class ActorSpec:
    """A number of identical actors."""

    name: str
    count: int
    min_count: int
    """The run starts once this many are ready."""
    resources: ActorResources
    model_names: tuple[str, ...]
    config_keys: tuple[str, str]
    """The keys that set `count` and `resources.gpus`."""

    def format_count(self, count: int) -> str:
        return f"{count} {self.name}{'s' * (count != 1)}"

    def __str__(self) -> str:
        resources = format_resources(self.resources.bundle)
        return f"{self.format_count(self.count)} with {resources}{' each' * (self.count > 1)}"


@dataclass(frozen=True)
class PlacementPlan:
    workers: ActorSpec
    pools: dict[str, ActorSpec]
    """By model name, for the other models that have engines of their own."""
    learners: ActorSpec | None

    @property
    def actor_specs(self) -> list[ActorSpec]:
        """The largest first, so that small actors do not fragment the nodes for large ones."""
        specs = [*filter(None, [self.learners]), *self.pools.values(), self.workers]
        return sorted(specs, key=lambda spec: -spec.resources.gpus)

    @property
    def total_resources(self) -> dict[str, float]:
        total: dict[str, float] = {}
        for spec in self.actor_specs:
            for key, amount in spec.resources.bundle.items():
                total[key] = total.get(key, 0) + spec.count * amount
        return total


def plan_placement(run_spec: RunSpec, nodes: Nodes, is_training: bool = True) -> PlacementPlan:
    """Outside training, one worker is enough to start, and the others join when they fit."""
    config, model_names = run_spec.config, run_spec.served_model_names
    pool_sizes = {n: config.models[n].workers for n in model_names if n != BASE_MODEL}
    min_worker_count = (config.rollout.min_workers or config.rollout.workers) if is_training else 1
    is_elastic = not is_training or config.rollout.min_workers is not None
    min_pool_sizes = {name: 1 if is_elastic else size for name, size in pool_sizes.items() if size}
    learner_count = config.learner.count if is_training else 0
    engine_count = min_worker_count + sum(min_pool_sizes.values())

    cpu_count = max(1, int(sum(node.get("CPU", 0) for node in nodes)))
    # A whole number of actors per core, so that they fit however the cores are spread over nodes.
    cpus = math.floor(1e4 / math.ceil((engine_count + learner_count) / cpu_count)) / 1e4
    # With no staleness, engines and learners alternate, so each side may use all the cores.
    overlaps = is_training and config.rollout.max_staleness > 0
    engine_threads = max(1, cpu_count // (engine_count + learner_count * overlaps))
    learner_cpu_count = cpu_count - engine_count * engine_threads * overlaps
    default_gpus = _get_default_gpus(config, nodes, list(min_pool_sizes), learner_count)

    def build_engine_spec(
        name: str, count: int, min_count: int, model_name: str, served_names: tuple[str, ...]
    ) -> ActorSpec:
        engine = config.get_engine_config(model_name)
        section = "rollout" if model_name == BASE_MODEL else f"models.{model_name}"
        engine_section = "engine" if engine is config.engine else f"{section}.engine"
        gpus = (default_gpus if engine.gpus is None else engine.gpus) if served_names else 0
        memory = _resolve_memory(
            engine_section, gpus, engine.memory, DEFAULT_ENGINE_MEMORY_FRACTION
        )
        resources = ActorResources(cpus, engine_threads, gpus, memory)
        config_keys = f"{section}.workers", f"{engine_section}.gpus"
        return ActorSpec(name, count, min_count, resources, served_names, config_keys)

    hosted_names = tuple(name for name in model_names if name not in min_pool_sizes)
    workers = build_engine_spec(
        "worker", config.rollout.workers, min_worker_count, BASE_MODEL, hosted_names
    )
    pools = {
        name: build_engine_spec(f"{name} engine", pool_sizes[name], min_size, name, (name,))
        for name, min_size in min_pool_sizes.items()
    }
    if not is_training:
        return PlacementPlan(workers, pools, None)
    gpus = default_gpus if config.learner.gpus is None else config.learner.gpus
    if learner_count > 1 and 0 < gpus < 1:
        raise InputError(
            f"learner.gpus is {gpus:g}, but several learners need a GPU each. Set learner.gpus = 1."
        )
    memory = _resolve_memory("learner", gpus, config.learner.memory)
    resources = ActorResources(cpus, max(1, learner_cpu_count // learner_count), gpus, memory)
    config_keys = "learner.count", "learner.gpus"
    learners = ActorSpec(
        "learner", learner_count, learner_count, resources, (BASE_MODEL,), config_keys
    )
    return PlacementPlan(workers, pools, learners)


def find_resource_shortage(plan: PlacementPlan, nodes: Nodes) -> str | None:
    """Return a message if the initial actors do not fit on `nodes`, even with no other job."""
    free_cpus = [node.get("CPU", 0.0) for node in nodes]
    free_gpus = [[1.0] * int(node.get("GPU", 0)) for node in nodes]

    def try_reserve(resources: ActorResources) -> bool:
        count, amount = max(1, resources.gpu_count), min(1, resources.gpus or resources.cpus)
        for capacities in free_gpus if resources.gpus else [free_cpus]:
            indices = [index for index, free in enumerate(capacities) if free > amount - 1e-6]
            if len(indices) >= count:
                for index in sorted(indices, key=capacities.__getitem__)[:count]:
                    capacities[index] -= amount
                return True
        return False

    unplaced = [
        (spec, count)
        for spec in plan.actor_specs
        if (count := sum(not try_reserve(spec.resources) for _ in range(spec.min_count)))
    ]
    return describe_unplaced_actors(plan, unplaced, nodes) if unplaced else None


def describe_unplaced_actors(
    plan: PlacementPlan, unplaced: Sequence[tuple[ActorSpec, int]], nodes: Nodes
) -> str:
    actors = " and ".join(spec.format_count(count) for spec, count in unplaced)
    keys = dict.fromkeys(key for spec, _ in unplaced for key in spec.config_keys)
    return (
        f"There is no room for {actors}. The plan needs {format_resources(plan.total_resources)}: "
        f"{', '.join(map(str, plan.actor_specs))}. {describe_nodes(nodes)} Add nodes, or lower "
        f"{' or '.join(keys)}."
    )


def describe_nodes(nodes: Nodes) -> str:
    total = {key: sum(node.get(key, 0) for node in nodes) for key in ("GPU", "CPU")}
    max_gpus = max((node.get("GPU", 0) for node in nodes), default=0)
    suffix = f", with at most {format_resources({'GPU': max_gpus})} on one"
    return (
        f"The cluster has {format_resources(total)} on {len(nodes)} node{'s' * (len(nodes) != 1)}"
        f"{suffix * (max_gpus < total['GPU'])}."
    )


def format_resources(resources: Mapping[str, float]) -> str:
    return " and ".join(f"{round(n, 2):g} {key}{'s' * (n != 1)}" for key, n in resources.items())


def _get_default_gpus(
    config: Config, nodes: Nodes, pool_names: Sequence[str], learner_count: int
) -> float:
    """Return the GPUs of an actor whose config sets none.

    A cluster that scales up from its head shows no GPUs, so any request for one also counts.
    """
    gpu_count = sum(node.get("GPU", 0) for node in nodes)
    engines = (config.get_engine_config(name) for name in (BASE_MODEL, *pool_names))
    requests = [config.learner.gpus, *(engine.gpus for engine in engines)]
    if gpu_count == config.rollout.workers == learner_count == 1 and not (
        pool_names or 0 in requests
    ):
        return 0.5
    return 1 if gpu_count or any(requests) else 0


def _resolve_memory(
    section: str, gpus: float, memory: float | None, default_fraction: float = 1
) -> float | None:
    """Return the fraction of each GPU's memory for an actor, or None if it has no GPU.

    It cannot exceed `gpus`, so that the actors that share a GPU cannot overcommit it.
    """
    if gpus and memory and memory > gpus:
        raise InputError(
            f"{section}.memory is {memory:g}, which is more than its {gpus:g} of a GPU. Lower it, "
            f"or raise {section}.gpus."
        )
    return memory or default_fraction * min(1, gpus) if gpus else None
