"""Collects vLLM's token counts, KV cache usage and GPU memory usage."""

from typing import Any

from vllm.platforms import current_platform
from vllm.utils.import_utils import import_pynvml
from vllm.v1.metrics.loggers import StatLoggerBase

from tiltyard.rollout.engines.base import EngineCounters


class StatLogger(StatLoggerBase):  # type: ignore[misc]
    """vLLM calls `record` after every step, so `counters` increase during a generation."""

    def __init__(self, counters: EngineCounters) -> None:
        self._counters = counters
        self.kv_cache_usage = 0.0

    def record(self, scheduler_stats: Any, iteration_stats: Any, *_: Any, **__: Any) -> None:
        if scheduler_stats:
            self.kv_cache_usage = scheduler_stats.kv_cache_usage
        if iteration_stats:
            prompt_stats = iteration_stats.prompt_token_stats
            self._counters.add_tokens(prompt=prompt_stats.total, cached=prompt_stats.cached_tokens)
            self._counters.add_tokens(sampled=iteration_stats.num_generation_tokens)

    def log_engine_initialized(self) -> None:
        pass


def get_used_gpu_bytes(gpu_count: int) -> int:
    """Return the memory in use on the first `gpu_count` GPUs.

    NVML needs no CUDA context, which would itself use memory.
    """
    if not current_platform.is_cuda():
        return 0
    nvml = import_pynvml()
    try:
        nvml.nvmlInit()
        indices = map(current_platform.device_id_to_physical_device_id, range(gpu_count))
        handles = map(nvml.nvmlDeviceGetHandleByIndex, indices)
        return sum(nvml.nvmlDeviceGetMemoryInfo(handle).used for handle in handles)
    except nvml.NVMLError:
        # The query fails on GPUs with unified memory, and a metric must not end a run.
        return 0
