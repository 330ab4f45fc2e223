"""The process group of a run's learners, and its collectives.

Rank 0 calls `start_rendezvous_store` with its own address, and keeps the store until it exits. All
ranks, including rank 0, then call `join_process_group` concurrently. A process joins at most one
group: when a learner dies or raises, the others block or raise too, and all must be replaced.
"""

import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

# A collective's timeout is a fallback. It cannot distinguish a slow learner from a hung one, or
# identify either, so it must exceed the orchestrator's timeout, `learner.stall_seconds`.
MIN_COLLECTIVE_TIMEOUT = timedelta(hours=2)


@dataclass(frozen=True)
class DistributedContext:
    """One learner's view of the process group. All ranks must make the same calls in order."""

    rank: int = 0
    world_size: int = 1

    def all_gather[T](self, value: T) -> list[T]:
        """Return every learner's `value`, by rank. Tensors in `value` must be on the CPU."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        distributed.all_gather_object(values, value)
        return values

    def sum_gradients(self, parameters: list[Tensor]) -> None:
        """Replace the gradient of each of `parameters` by its sum over all ranks."""
        if self.world_size == 1:
            return
        local_gradients = (torch.zeros_like(p) if p.grad is None else p.grad for p in parameters)
        buffer = torch.cat([gradient.flatten() for gradient in local_gradients])
        distributed.all_reduce(buffer)
        summed_gradients = buffer.split([parameter.numel() for parameter in parameters])
        for parameter, gradient in zip(parameters, summed_gradients, strict=True):
            parameter.grad = gradient.view_as(parameter)


SINGLE_PROCESS = DistributedContext()


def start_rendezvous_store(host: str) -> tuple[object, int]:
    """Return a store that listens on the address `host`, and its port."""
    # By default, the store would listen on every interface.
    listener = socket.create_server(
        (host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET
    )
    port = listener.getsockname()[1]
    return TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    ), port


def join_process_group(
    rank: int,
    world_size: int,
    host: str,
    port: int,
    device: torch.device,
    timeout: timedelta = MIN_COLLECTIVE_TIMEOUT,
) -> DistributedContext:
    """On CUDA, each rank needs a different `device`: NCCL rejects two ranks on one GPU."""
    if world_size > 1:
        distributed.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=TCPStore(host, port, timeout=timeout),
            rank=rank,
            world_size=world_size,
            timeout=timeout,
            # Without `device_id`, torch 2.16 binds NCCL to GPU `rank` modulo the number of GPUs.
            device_id=device if device.type == "cuda" else None,
        )
    return DistributedContext(rank, world_size)


def get_collective_count() -> int:
    """Return how many collectives this process has entered, FSDP's included, from any thread."""
    process_group: Any = distributed.group.WORLD
    return 0 if process_group is None else int(process_group._get_sequence_number_for_group())
