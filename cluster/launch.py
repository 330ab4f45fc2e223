"""Starts the backend that `cluster.kind` names, and runs training or an evaluation on it."""

import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from tiltyard.cluster.placement import Nodes, PlacementPlan, find_resource_shortage, plan_placement
from tiltyard.cluster.socket_paths import shorten_socket_paths
from tiltyard.configs.errors import InputError
from tiltyard.configs.schema import BASE_MODEL
from tiltyard.orchestrator.backend import Backend
from tiltyard.orchestrator.evaluation.evaluator import Evaluator
from tiltyard.orchestrator.health import HealthMonitor
from tiltyard.orchestrator.supervisor import Supervisor, run_supervised
from tiltyard.rollout.engines.vllm.process_cleanup import preserve_environment
from tiltyard.specs.run_spec import RunSpec

PrintMessage = Callable[[str], None]

logger = logging.getLogger(__name__)


class ManagedBackend(Backend, Protocol):
    async def resolve_models(self) -> RunSpec:
        """Return the run's spec with its metadata. No weights load before `start_attempt`."""

    async def check_nodes(self) -> None:
        """Wait until every initial actor is placed, and `get_hardware` describes it."""

    async def close(self) -> None: ...


@dataclass(frozen=True)
class Cluster:
    nodes: Nodes
    can_grow: bool
    create_backend: Callable[[RunSpec, PlacementPlan, Supervisor, PrintMessage], ManagedBackend]
    run_with_torch: Callable[[Callable[[], Any]], Any]
    """Returns the result of a function, which it calls in a process that may import torch."""

    def run_backend[T](
        self,
        run_spec: RunSpec,
        plan: PlacementPlan,
        print_message: PrintMessage,
        main: Callable[[RunSpec, ManagedBackend, Supervisor], Awaitable[T]],
    ) -> T:
        """Return the result of `main`, which gets `run_spec` with its metadata."""

        async def run_main(supervisor: Supervisor) -> T:
            backend = self.create_backend(run_spec, plan, supervisor, print_message)
            try:
                return await main(
                    await supervisor.wait_for(backend.resolve_models()), backend, supervisor
                )
            finally:
                try:
                    await supervisor.cancel_tasks()
                finally:  # A second signal may cancel the line above.
                    await backend.close()

        return run_supervised(run_main)


def check_cluster_kind(run_spec: RunSpec, is_training: bool) -> None:
    """Raise `InputError` if the config needs a cluster, but `cluster.kind` is "process"."""
    config = run_spec.config
    counts = {
        "rollout.workers": config.rollout.workers,
        "learner.count": config.learner.count * is_training,
        **{
            f"models.{n}.workers": config.models[n].workers
            for n in run_spec.model_names
            if n != BASE_MODEL
        },
    }
    for key, count in counts.items():
        if count > 1 and config.cluster.kind == "process":
            raise InputError(
                f'{key} is {count}, but cluster.kind = "process" runs only one. Set {key} = 1, or '
                'cluster.kind = "ray".'
            )


@contextlib.contextmanager
def open_cluster(kind: str) -> Iterator[Cluster]:
    """Only "ray" imports Ray, and only "process" imports torch."""
    if kind == "process":
        with shorten_socket_paths(), preserve_environment():  # torch sets variables as it loads.
            from tiltyard.cluster.process_backend import ProcessBackend, get_local_nodes

            yield Cluster(get_local_nodes(), False, ProcessBackend, lambda function: function())
    else:
        from tiltyard.cluster.ray.backend import RayBackend
        from tiltyard.cluster.ray.runtime import connect_to_ray, get_live_nodes, run_in_task

        with shorten_socket_paths(), connect_to_ray() as is_private:
            yield Cluster(get_live_nodes(), not is_private, RayBackend, run_in_task)


def launch_backend[T](
    run_spec: RunSpec,
    is_training: bool,
    print_message: PrintMessage,
    main: Callable[[RunSpec, Backend, Supervisor], Awaitable[T]],
) -> T:
    """Return the result of `main`. It waits for missing resources only if the cluster can grow."""
    with open_cluster(run_spec.config.cluster.kind) as cluster:
        plan = plan_placement(run_spec, cluster.nodes, is_training)
        if shortage := find_resource_shortage(plan, cluster.nodes):
            if not (cluster.can_grow and (minutes := run_spec.config.cluster.wait_minutes)):
                raise InputError(shortage)
            logger.warning(
                f"{shortage} The run waits for up to cluster.wait_minutes ({minutes:g})."
            )
        return cluster.run_backend(run_spec, plan, print_message, main)


def launch_evaluator[T](run_spec: RunSpec, main: Callable[[Evaluator], Awaitable[T]]) -> T:
    """Return the result of `main`, whose evaluator has all the workers to itself."""

    async def run_main(run_spec: RunSpec, backend: Backend, supervisor: Supervisor) -> T:
        await supervisor.wait_for(backend.start_attempt())
        config = run_spec.config
        max_in_flight = config.rollout.workers * config.rollout.max_in_flight
        health = HealthMonitor(config)
        evaluator = Evaluator(run_spec, backend.worker_group, health, max_in_flight)
        try:
            return await supervisor.wait_for(main(evaluator))
        finally:
            health.log_error_counts()

    check_cluster_kind(run_spec, is_training=False)
    return launch_backend(run_spec, False, logger.warning, run_main)
