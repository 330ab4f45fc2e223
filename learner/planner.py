"""Selects the micro-batch size and the number of recomputed layers from the free memory."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tiltyard.configs.schema import LearnerConfig
from tiltyard.learner.memory import ADAPTER_COPY_COUNT, ActivationMemory, get_gathered_bytes
from tiltyard.learner.prefix_tree import count_nodes
from tiltyard.models.causal_lm import CausalLM
from tiltyard.models.device import get_free_bytes
from tiltyard.models.layers.lora import Lora

# Below `MIN_NODE_COUNT` a device is underused, and above `GPU_NODE_COUNT` it is no faster.
MIN_NODE_COUNT, GPU_NODE_COUNT = 2_048, 16_384
# Candidate tree sizes for long turns, as multiples of the longest turn.
LONGEST_TURN_MULTIPLES = (1.5, 2, 3, 4)
# Of the free memory. The remainder allows for fragmentation and for kernel workspaces.
USABLE_FRACTION = 0.93
# A layer's forward pass, as a fraction of its forward and backward passes.
RECOMPUTATION_COST = 0.4

logger = logging.getLogger(__name__)


@dataclass
class MicroBatchPlanner:
    memory: ActivationMemory
    free_bytes: float = math.inf
    """For activations. It is infinite on a CPU."""
    node_count: int | None = None
    """`learner.micro_batch_tokens`."""
    recompute: bool | None = None
    """`learner.gradient_checkpointing`."""
    _node_limit: int = 2**62

    @classmethod
    def from_causal_lm(
        cls, causal_lm: CausalLM, config: LearnerConfig, loras: Iterable[Lora] = ()
    ) -> "MicroBatchPlanner":
        """Plan for the memory that is free now, minus the copies of `loras` that training makes."""
        memory = ActivationMemory.from_model(causal_lm.model, causal_lm.is_compiled)
        reserved_bytes = ADAPTER_COPY_COUNT * sum(
            matrix.nbytes for lora in loras for matrix in lora.parameters()
        )
        reserved_bytes += get_gathered_bytes(causal_lm.model) if causal_lm.is_sharded else 0
        return cls.from_free_bytes(
            memory, config, get_free_bytes(causal_lm.device) - reserved_bytes
        )

    @classmethod
    def from_free_bytes(
        cls, memory: ActivationMemory, config: LearnerConfig, free_bytes: float
    ) -> "MicroBatchPlanner":
        usable_bytes = USABLE_FRACTION * free_bytes
        return cls(memory, usable_bytes, config.micro_batch_tokens, config.gradient_checkpointing)

    @property
    def max_node_count(self) -> int:
        """The size of the largest tree that fits, which is also the limit on a turn's length."""
        return self.memory.get_max_node_count(self.free_bytes, self._get_recompute_range()[1])

    def select_node_count(self, sequences: Sequence[tuple[int, ...]]) -> int:
        """Return the limit on a tree's node count at which `sequences` are cheapest to compute."""
        candidates = self.list_node_counts(max(map(len, sequences), default=0))
        if len(candidates) == 1:
            return candidates[0]
        # Small trees duplicate ancestors at each split, and large ones recompute layers.
        costs = [
            sum(map(self._estimate_cost, sizes)) for sizes in count_nodes(sequences, candidates)
        ]
        return candidates[costs.index(min(costs))]

    def list_node_counts(self, longest_length: int) -> list[int]:
        """Return the tree sizes to choose from, smallest first."""
        if self.node_count is not None:
            return [min(self.node_count, self._node_limit)]
        if math.isinf(self.free_bytes):
            # A turn that fills a micro-batch shares no prefix with another turn.
            return [max(MIN_NODE_COUNT, longest_length * 3 // 2)]
        fitting_count = self.memory.get_max_node_count(
            self.free_bytes, self._get_recompute_range()[0]
        )
        preferred_count = min(max(fitting_count, MIN_NODE_COUNT), GPU_NODE_COUNT)
        sizes = [
            max(preferred_count, int(longest_length * n)) for n in (0, *LONGEST_TURN_MULTIPLES)
        ]
        return sorted({min(size, self.max_node_count, self._node_limit) for size in sizes})

    def get_recomputed_layer_count(self, node_count: int) -> int:
        min_count, max_count = self._get_recompute_range()
        required_count = self.memory.get_recomputed_layer_count(self.free_bytes, node_count)
        return min(max(required_count, min_count), max_count)

    def can_recompute_more(self, node_count: int) -> bool:
        return self.get_recomputed_layer_count(node_count) < self._get_recompute_range()[1]

    def halve_micro_batch(self, failed_node_count: int) -> None:
        """Plan for half of the nodes and half of the memory of a micro-batch that did not fit."""
        layer_count = self.get_recomputed_layer_count(failed_node_count)
        half_count = max(1, failed_node_count // 2)
        # A single turn cannot be split, so its memory is halved by recomputing more layers.
        self.free_bytes = min(self.free_bytes, self.memory.get_bytes(half_count, layer_count))
        self._node_limit = min(self._node_limit, half_count)
        logger.warning(
            f"A learner ran out of GPU memory on a micro-batch of {failed_node_count:,} tokens. "
            f"The step is computed again with learner.micro_batch_tokens = {self._node_limit}."
        )

    def _get_recompute_range(self) -> tuple[int, int]:
        """Return the minimum and the maximum number of recomputed layers."""
        layer_count = self.memory.layer_count
        return layer_count if self.recompute else 0, 0 if self.recompute is False else layer_count

    def _estimate_cost(self, node_count: int) -> float:
        """Return the compute cost, in units of one node without recomputation."""
        fraction = self.get_recomputed_layer_count(node_count) / self.memory.layer_count
        return node_count * (1 + RECOMPUTATION_COST * fraction)
