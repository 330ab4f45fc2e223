"""Estimates the GPU memory for training a model, from its shapes alone."""

import math
from dataclasses import dataclass
from typing import Any

from tiltyard.models.causal_lm import get_decoder_layers
from tiltyard.models.layers.lora import get_target_shapes

# Logits in one chunk. On a CPU they stay under 32 MiB, above which freed memory is not reused.
CHUNK_LOGIT_COUNT = {"cpu": 7 << 20, "cuda": 5 << 26}
# On a GPU, fewer rows leave multiprocessors idle in the product for the state gradients.
MAX_CHUNK_ROW_COUNT = 2048
# Values that a layer saves for the backward pass, for each input and output of its linear layers.
# An eager layer also saves its norms in float32, and the results of elementwise operations.
SAVED_VALUE_RATIO = {"compiled": 1.05, "eager": 1.6}
# Float32 copies of an adapter beside its weights: the gradient, Adam's two moments, the weights at
# the start of the step, the KL reference, and the rollout weights for the log-prob mismatch.
ADAPTER_COPY_COUNT = 6


def get_chunk_row_count(vocabulary_size: int, device_type: str) -> int:
    """Return the number of terms whose logits are computed at once."""
    return max(1, min(MAX_CHUNK_ROW_COUNT, CHUNK_LOGIT_COUNT[device_type] // vocabulary_size))


def get_gathered_bytes(model: Any) -> int:
    """Return the bytes that FSDP gathers: the current and the next layer, each with a buffer."""
    layers = get_decoder_layers(model)
    return 4 * max(sum(p.numel() * p.element_size() for p in x.parameters()) for x in layers)


@dataclass(frozen=True)
class ActivationMemory:
    """The peak memory of one micro-batch's forward and backward passes on a GPU."""

    layer_count: int
    layer_bytes: int
    """The activations that one layer saves for each node."""
    hidden_bytes: int
    """One node's hidden state, which is all that a recomputed layer saves."""
    chunk_bytes: int

    @classmethod
    def from_model(cls, model: Any, is_compiled: bool) -> "ActivationMemory":
        """`model` may be on the meta device."""
        config, mode = model.config.get_text_config(), "compiled" if is_compiled else "eager"
        layer_count, item_size = max(1, len(get_decoder_layers(model))), model.dtype.itemsize
        value_count = sum(map(sum, get_target_shapes(model).values()))
        # A mixture of experts stacks their weights, and each node uses `num_experts_per_tok`.
        expert_shapes = [p.shape[1:] for p in model.parameters() if p.ndim == 3]
        value_count += 2 * getattr(config, "num_experts_per_tok", 0) * sum(map(sum, expert_shapes))
        vocabulary_size, width = model.get_output_embeddings().weight.shape
        row_count = get_chunk_row_count(vocabulary_size, "cuda")
        return cls(
            layer_count=layer_count,
            layer_bytes=round(SAVED_VALUE_RATIO[mode] * value_count * item_size / layer_count),
            hidden_bytes=width * item_size,
            # The logits, their gradient, and the entropy's gradient.
            chunk_bytes=3 * item_size * row_count * vocabulary_size,
        )

    def get_bytes(self, node_count: int, recomputed_layer_count: int) -> int:
        return self.chunk_bytes + node_count * self._get_node_bytes(recomputed_layer_count)

    def get_max_node_count(self, free_bytes: float, recomputed_layer_count: int) -> int:
        node_count = (free_bytes - self.chunk_bytes) / self._get_node_bytes(recomputed_layer_count)
        return int(max(1, min(node_count, 2**62)))

    def get_recomputed_layer_count(self, free_bytes: float, node_count: int) -> int:
        """Return the fewest layers to recompute so that `node_count` nodes fit, or all of them."""
        excess_bytes = max(0, self.get_bytes(node_count, 0) - free_bytes)
        freed_bytes = node_count * (self.layer_bytes - self.hidden_bytes)
        return min(self.layer_count, math.ceil(excess_bytes / max(1, freed_bytes)))

    def _get_node_bytes(self, recomputed_layer_count: int) -> int:
        # The backward pass of a layer needs the memory of about two more layers. The head holds
        # the final norm, the terms' states and their gradients, partly in float32.
        saved_layer_count = self.layer_count - recomputed_layer_count + 2
        hidden_count = recomputed_layer_count + 10
        return saved_layer_count * self.layer_bytes + hidden_count * self.hidden_bytes
