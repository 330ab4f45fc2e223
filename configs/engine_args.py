"""Rejects reserved keys of `engine.args`, without importing vLLM, which the head may lack."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from tiltyard.configs.errors import InputError

# Space-separated patterns of vLLM arguments, by the config key that determines their values.
DERIVED_ARGS = {
    "model.name": "model model_weights hf_config_path tokenizer",
    "model.revision": "revision *_revision",
    "model.dtype": "dtype lora_dtype",
    "model.quantization": "quantization quantization_config load_format model_loader_extra_config",
    "model.context": "max_model_len",
    "engine.memory": "gpu_memory_utilization",
    "engine.gpus": "tensor_parallel_size pipeline_parallel_size prefill_context_parallel_size "
    "distributed_executor_backend device_ids nnodes node_rank",
    "rollout.workers": "data_parallel_*",
    "rollout.max_in_flight": "max_num_queued_*",
    "rollout.temperature": "generation_config override_generation_config",
    "policies.<name>.rank": "enable_lora max_lora_rank max_expert_lora_rank",
    "policies.<name>.targets": "lora_target_modules",
    "league.opponents and rollout.max_staleness": "max_loras",
    "seed": "seed",
}
SAMPLING_ARGS = (
    "convert default_mm_loras diffusion_config disable_sliding_window hf_overrides kv_cache_dtype "
    "kv_sharing_fast_prefill kv_transfer_config logits_processors logprobs_mode masked_token_ids "
    "max_logprobs model_class_overrides reasoning_* runner skip_tokenizer_init spec_* "
    "speculative_config structured_outputs_config tokenizer_mode tokens_only trust_remote_code "
    "watermark_config"
)
REJECTION_REASONS = {
    **{
        patterns: f"is derived from the config. Set {config_key} instead."
        for config_key, patterns in DERIVED_ARGS.items()
    },
    SAMPLING_ARGS: "would make the sampler differ from the learner. Remove it.",
    "disable_log_stats enable_log_requests": "has no effect. See metrics.jsonl and turns/ instead.",
    "download_dir": "would download the model a second time. Set HF_HOME on each node instead.",
    "token *_token *_key *_secret *password": "would be recorded with the run. Keys come from the "
    "environment: set HF_TOKEN on each node instead.",
}


def check_engine_args(keys: Iterable[str], section_key: str) -> None:
    """Raise `InputError` if one of `keys`, from the config's `<section_key>.args`, is reserved.

    The message omits the value, which may be a secret.
    """
    for key in keys:
        name = key.lower().replace("-", "_").lstrip("_")
        for patterns, reason in REJECTION_REASONS.items():
            if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
                raise InputError(f"{section_key}.args.{key} {reason}")
