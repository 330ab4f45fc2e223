"""Measures and frees memory between the engine, the reference and the learner."""

import gc

import psutil
import torch


def release_memory() -> None:
    """Free unreferenced models, whose hooks form reference cycles, and torch's cached blocks."""
    gc.collect()
    torch.cuda.empty_cache()


def measure_resident_bytes() -> int:
    """Return the resident memory of this process and its children, such as vLLM's core."""
    process = psutil.Process()
    return sum(p.memory_info().rss for p in (process, *process.children(recursive=True)))


def format_bytes(byte_count: float) -> str:
    return f"{byte_count / 2**30:.1f} GiB"
