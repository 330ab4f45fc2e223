"""Tests a placement plan on the cluster, as far as that is possible without loading weights."""

import logging
from collections import Counter
from dataclasses import replace

from tiltyard.cluster.launch import ManagedBackend, open_cluster
from tiltyard.cluster.placement import (
    ActorSpec,
    PlacementPlan,
    describe_nodes,
    find_resource_shortage,
    format_resources,
    plan_placement,
)
from tiltyard.configs.errors import InputError
from tiltyard.configs.schema import Config
from tiltyard.orchestrator.backend import InsufficientResourcesError
from tiltyard.orchestrator.supervisor import Supervisor
from tiltyard.specs.run_spec import RunSpec

logger = logging.getLogger(__name__)


def describe_plan(run_spec: RunSpec) -> str:
    """Return the plan and each actor's hardware.

    Raises `InputError`, with the plan in its message, if the cluster cannot run the plan now.
    """
    config = run_spec.config
    no_wait = config.cluster.model_copy(update={"wait_minutes": 0})
    run_spec = replace(run_spec, config=config.model_copy(update={"cluster": no_wait}))

    async def check_nodes(_: RunSpec, backend: ManagedBackend, supervisor: Supervisor) -> list[str]:
        await supervisor.wait_for(backend.check_nodes())
        return [
            f"  {spec.format_count(count)}: " + ", ".join(f"{key} {value}" for key, value in facts)
            for spec in plan.actor_specs
            for facts, count in Counter(
                tuple(actor.items()) for actor in backend.get_hardware().get(f"{spec.name}s", ())
            ).items()
        ]

    with open_cluster(config.cluster.kind) as cluster:
        plan = plan_placement(run_spec, cluster.nodes)
        lines = ["The plan:", *(f"  {_describe_actors(config, s)}" for s in plan.actor_specs)]
        if "GPU" in plan.total_resources:
            lines += cluster.run_with_torch(lambda: _describe_memory(config, plan))
        if shortage := find_resource_shortage(plan, cluster.nodes):
            raise InputError("\n".join([*lines, shortage]))
        lines += [
            f"It needs {format_resources(plan.total_resources)}. {describe_nodes(cluster.nodes)}",
            "Reserved and checked:",
        ]
        try:
            return "\n".join(
                lines + cluster.run_backend(run_spec, plan, logger.warning, check_nodes)
            )
        except InsufficientResourcesError:
            raise InputError(
                "The cluster is large enough, but other jobs hold the resources that the plan "
                "needs. Wait for them, or add nodes."
            ) from None


def _describe_actors(config: Config, spec: ActorSpec) -> str:
    phrases = [str(spec), *(config.get_model_config(name).name for name in spec.model_names)]
    if spec.resources.gpus > 1:
        phrases.append("tensor-parallel")
    if spec.resources.gpu_memory_fraction:
        phrases.append(f"up to {spec.resources.gpu_memory_fraction:.0%} of a GPU's memory")
    if spec.min_count < spec.count:
        phrases.append(f"starting with {spec.min_count}")
    return ", ".join(phrases)


def _describe_memory(config: Config, plan: PlacementPlan) -> list[str]:
    from tiltyard.cluster.memory_report import describe_memory
    from tiltyard.models.metadata import load_skeleton, resolve_context

    skeleton = load_skeleton(config.model)
    model = config.model.model_copy(update={"context": resolve_context(config.model, skeleton)})
    return describe_memory(config.model_copy(update={"model": model}), skeleton, plan)
