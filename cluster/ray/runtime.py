"""Connects to an existing Ray cluster, or starts a private one for the duration of a command."""

import gc
import logging
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, Concatenate, cast
from unittest.mock import patch

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tiltyard.configs.errors import InputError, RunError
from tiltyard.orchestrator.supervisor import block_sighup

PRIVATE_CLUSTER_ENVIRONMENT = {
    # Ray's name, on every platform, for "one machine: listen on loopback only".
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # With no Ray dashboard, nothing would read these, and task events fill memory.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_HOST_IP": "127.0.0.1",
}
MAX_START_ATTEMPTS = 3

logger = logging.getLogger(__name__)


@contextmanager
def connect_to_ray() -> Iterator[bool]:
    """Yield whether the cluster is private. Ray's errors become `InputError` or `RunError`."""
    was_connected, address = ray.is_initialized(), os.environ.get("RAY_ADDRESS")
    try:
        if not was_connected and address:
            ray.init(logging_level=logging.ERROR)
        elif not was_connected:
            _start_private_cluster()
        gc.freeze()  # Collections then skip existing objects, so that none delays a step.
        yield not (was_connected or address)
    except RayError as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, InputError | RunError):
            raise error.cause from None
        raise RunError(f"The learner or a worker failed:\n{error}") from error
    finally:
        gc.unfreeze()
        if not was_connected:
            ray.shutdown()


@block_sighup()
@patch.dict(os.environ, PRIVATE_CLUSTER_ENVIRONMENT)
@patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
# Even with its dashboard and usage statistics off, this server queries cloud metadata services,
# and Ray has no setting to prevent that.
@patch("ray._private.node.Node.start_api_server", lambda *_, **__: None)
def _start_private_cluster() -> None:
    for remaining_count in reversed(range(MAX_START_ATTEMPTS)):
        try:
            ray.init("local", include_dashboard=False, logging_level=logging.ERROR)
            return
        except Exception as error:
            # Ray gives its own agent a fixed 15 s to start, which busy cores can exceed.
            if not (remaining_count and "timed out during startup" in str(error)):
                raise
            logger.warning("Ray was too slow to start, so it is started again.")
            ray.shutdown()


def get_live_nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def run_in_task(function: Callable[[], Any]) -> Any:
    """Return the result of `function`, called in a new process on the largest live node."""
    node = max(ray.nodes(), key=lambda n: [n["Resources"].get(key, 0) for key in ("GPU", "CPU")])
    strategy: Any = NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)
    return ray.get(
        ray.remote(num_cpus=0, max_calls=1, scheduling_strategy=strategy)(function).remote()
    )


def put_argument[T](value: T) -> T:
    """Store `value` on this node, and return a reference that Ray resolves as an argument."""
    return cast(T, ray.put(value))


def call_actor[A, **P, T](
    handle: ActorHandle[A],
    method: Callable[Concatenate[A, P], Awaitable[T]],
    *args: P.args,
    **kwargs: P.kwargs,
) -> Awaitable[T]:
    """Start a remote call of `method`, and return its `ObjectRef`. mypy checks the arguments."""
    return cast(Awaitable[T], handle.call_method.remote(method.__name__, *args, **kwargs))
