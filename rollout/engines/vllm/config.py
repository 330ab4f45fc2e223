"""Builds vLLM's config from Tiltyard's settings and the user's `engine.args`."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

from vllm import AsyncEngineArgs
from vllm.config import StructuredOutputsConfig
from vllm.config.lora import MaxLoRARanks
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext

from tiltyard.configs.errors import InputError
from tiltyard.configs.section import suggest_name
from tiltyard.envs.request_types import MAX_CHOICES

# The seats of an episode can have requests at the same time.
SEQUENCES_PER_EPISODE = 2
MIN_SEQUENCES = 32
# The sampler reserves several rows of logits for each sequence, at the expense of the KV cache.
# This is vLLM's own default ratio on a 16 GiB GPU, and near that on an H100.
MAX_SEQUENCES_PER_GIB = 16


def compute_max_sequences(max_in_flight: int, memory_bytes: float) -> int:
    """Return `max_num_seqs` for `max_in_flight` episodes and `memory_bytes` on each GPU."""
    memory_limit = MAX_SEQUENCES_PER_GIB * int(memory_bytes / 2**30)
    return max(MIN_SEQUENCES, min(SEQUENCES_PER_EPISODE * max_in_flight, memory_limit))


def build_vllm_config(
    model_directory: Path,
    *,
    dtype: str,
    is_nf4: bool,
    context_length: int,
    max_rank: int,
    max_adapters: int,
    max_in_flight: int,
    gpu_memory_fraction: float | None,
    gpu_count: int,
    extra_args: Mapping[str, Any],
) -> Any:
    """Return a `VllmConfig`. `gpu_memory_fraction` applies to each GPU. None sets no limit."""
    valid_names = [field.name for field in fields(AsyncEngineArgs)]
    for key in extra_args:
        if key not in valid_names:
            raise InputError(
                f"engine.args: vLLM has no argument {key!r}. {suggest_name(key, valid_names)}"
            )
    default_args: dict[str, Any] = {
        "model": str(model_directory),
        "dtype": dtype,
        "max_model_len": context_length,
        # The library and the tokenizer from which the learner computes a grammar's masks.
        "structured_outputs_config": StructuredOutputsConfig(backend="guidance"),
        "tokenizer_mode": "hf",
        # Keeps the model's own top-k, top-p and penalties out of the samples.
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",
        "max_logprobs": MAX_CHOICES,
        "enable_prefix_caching": True,
    }
    if current_platform.is_cpu():
        # The CPU build's core crashes when it splits the prompt of a seeded request.
        default_args["enable_chunked_prefill"] = False
        default_args["enforce_eager"] = True
    elif not gpu_count:
        raise InputError(
            "engine.gpus is 0, but the installed vLLM is a CUDA build, which needs a GPU. "
            'Raise engine.gpus, or set engine.kind = "local".'
        )
    else:
        memory_bytes = current_platform.get_device_total_memory() * (gpu_memory_fraction or 1)
        max_sequences = compute_max_sequences(max_in_flight, memory_bytes)
        # vLLM refuses more sequences than tokens in a step.
        if isinstance(max_tokens := extra_args.get("max_num_batched_tokens"), int):
            max_sequences = min(max_sequences, max_tokens)
        default_args |= {
            "gpu_memory_utilization": gpu_memory_fraction,
            "max_num_seqs": max_sequences,
        }
    if max_adapters:
        lora_rank = min(rank for rank in get_args(MaxLoRARanks) if rank >= max(max_rank, 8))
        default_args |= {"enable_lora": True, "max_loras": max_adapters, "max_lora_rank": lora_rank}
    if gpu_count > 1:
        # By default in a placement group, vLLM would request this actor's GPUs from Ray again.
        default_args |= {"tensor_parallel_size": gpu_count, "distributed_executor_backend": "mp"}
    if is_nf4:
        # The plugin quantizes while loading: NF4 in blocks of 64, with quantized scales.
        default_args |= {"quantization": "bitsandbytes", "load_format": "bitsandbytes"}
    try:
        # This context selects the GPU's `max_num_batched_tokens` for throughput, not latency.
        return AsyncEngineArgs(**{**default_args, **extra_args}).create_engine_config(
            UsageContext.LLM_CLASS
        )
    except (TypeError, ValueError) as error:
        raise InputError(
            f"vLLM refuses its settings. Check [model], engine.gpus and engine.args. ({error})"
        ) from None
