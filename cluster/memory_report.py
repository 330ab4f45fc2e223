"""Estimates how many tokens fit on GPUs of common sizes, without loading weights."""

from dataclasses import dataclass
from typing import Any

import torch

from tiltyard.cluster.placement import PlacementPlan
from tiltyard.configs.schema import Config
from tiltyard.learner.memory import ADAPTER_COPY_COUNT, ActivationMemory, get_gathered_bytes
from tiltyard.learner.planner import MicroBatchPlanner
from tiltyard.models.layers.lora import get_target_shapes

GPU_GIGABYTES = (16, 24, 48, 80)
# Four bits per weight, and a quantized scale per block of 64 weights.
NF4_BYTES_PER_WEIGHT = 0.516


@dataclass(frozen=True)
class MemoryEstimate:
    """Capacities on one GPU size. A count of 0 means that the weights fill the memory."""

    micro_batch_node_count: int
    """The prefix-tree nodes in a micro-batch of short turns."""
    max_turn_token_count: int
    cache_token_count: int
    """An upper bound, since the engine also needs memory for its activations."""


class MemoryEstimator:
    def __init__(self, config: Config, meta_model: Any, placement_plan: PlacementPlan) -> None:
        """`meta_model` is on the meta device, and `placement_plan` must have learners."""
        assert placement_plan.learners
        self._config, self._learners, self._workers = (
            config,
            placement_plan.learners,
            placement_plan.workers,
        )
        model = meta_model.to(torch.float32 if config.model.dtype == "float32" else torch.bfloat16)
        item_size = model.dtype.itemsize
        linear_weight_count = sum(
            rows * columns for rows, columns in get_target_shapes(model).values()
        )
        bytes_per_linear_weight = (
            NF4_BYTES_PER_WEIGHT if config.model.quantization == "nf4" else item_size
        )
        other_bytes = (model.num_parameters() - linear_weight_count) * item_size
        self.weight_bytes = other_bytes + linear_weight_count * bytes_per_linear_weight
        unsharded_bytes = item_size * sum(
            weight.numel()
            for weight in {
                model.get_input_embeddings().weight,
                model.get_output_embeddings().weight,
            }
        )
        shard_count = config.learner.count if config.learner.shard else 1
        adapter_weight_count = sum(
            policy.rank * sum(map(sum, get_target_shapes(model, policy.targets).values()))
            for policy in config.policies.values()
        )
        self._learner_bytes = unsharded_bytes + (self.weight_bytes - unsharded_bytes) / shard_count
        self._learner_bytes += 4 * adapter_weight_count * (1 + ADAPTER_COPY_COUNT)
        self._learner_bytes += get_gathered_bytes(model) if shard_count > 1 else 0
        self._activations = ActivationMemory.from_model(model, config.learner.compile)
        text_config = model.config.get_text_config()
        head_count = text_config.num_attention_heads
        head_dim = getattr(text_config, "head_dim", None) or text_config.hidden_size // head_count
        key_head_count = getattr(text_config, "num_key_value_heads", None) or head_count
        self._cache_bytes_per_token = (
            2 * text_config.num_hidden_layers * key_head_count * head_dim * item_size
        )

    def estimate_capacity(self, gpu_bytes: float) -> MemoryEstimate:
        free_bytes = (
            gpu_bytes * (self._learners.resources.gpu_memory_fraction or 0) - self._learner_bytes
        )
        planner = MicroBatchPlanner.from_free_bytes(
            self._activations, self._config.learner, free_bytes
        )
        worker_resources = self._workers.resources
        cache_bytes = (
            gpu_bytes * (worker_resources.gpu_memory_fraction or 0) * worker_resources.gpu_count
            - self.weight_bytes
        )
        cache_token_count = max(0, int(cache_bytes / self._cache_bytes_per_token))
        if planner.max_node_count <= 1:
            return MemoryEstimate(0, 0, cache_token_count)
        node_count = planner.list_node_counts(longest_length=0)[0]
        return MemoryEstimate(node_count, planner.max_node_count, cache_token_count)


def describe_memory(config: Config, meta_model: Any, placement_plan: PlacementPlan) -> list[str]:
    """Return the lines of a capacity table, or [] if the learners or the workers use no GPU."""
    if not (
        placement_plan.learners
        and placement_plan.learners.resources.gpus
        and placement_plan.workers.resources.gpus
    ):
        return []
    estimator = MemoryEstimator(config, meta_model, placement_plan)
    lines = [
        f"The weights take {estimator.weight_bytes / 1e9:.1f} GB. Tokens that fit beside them, "
        f"for a model.context of {config.model.context:,}:",
        f"  {'GPU':>5} {'micro-batch':>12} {'longest turn':>13} {'engine cache':>13}",
    ]
    for gigabytes in GPU_GIGABYTES:
        estimate = estimator.estimate_capacity(gigabytes * 1e9)
        lines.append(
            f"  {gigabytes} GB {estimate.micro_batch_node_count:>12,} "
            f"{estimate.max_turn_token_count:>13,} {estimate.cache_token_count:>13,}"
        )
    return lines
