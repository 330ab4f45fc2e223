"""Runs a forward pass over new tokens whose prefixes are in the local engine's KV cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tiltyard.models.causal_lm import CausalLM
from tiltyard.models.layers.attention import AttentionBlock, LayerSpec, attend_blocks
from tiltyard.models.layers.lora import Lora

MAX_BLOCK_ROW_COUNT = 256
# The number of query-key pairs that cost about as much as one more attention call.
CALL_COST_IN_PAIRS = 16_384


@dataclass(frozen=True)
class Span:
    """A path of cache slots, of which the last `len(tokens)` are not computed yet."""

    path: NDArray[np.int64]
    tokens: list[int]


class ModelRunner:
    """Computes and stores each slot's keys and values in every layer, and its last hidden state."""

    def __init__(self, causal_lm: CausalLM, capacity: int) -> None:
        self._causal_lm = causal_lm
        self._capacity = capacity
        self._buffers: dict[tuple[str, int], Tensor] = {}

    def get_hidden_states(self, slots: list[int]) -> Tensor:
        return self._buffers["hidden", 0][slots]

    def run_spans(self, spans: Sequence[Span], lora: Lora | None) -> None:
        """Compute the new slots of `spans` under `lora`.

        A span's prefix may be new in another span, since each layer stores before it attends.
        """
        device = self._causal_lm.device
        # Sorting makes spans with a common prefix adjacent.
        short_spans = sorted(_split_spans(spans), key=lambda span: span.path.tobytes())
        blocks = [_build_block(group, device) for group in _group_spans(short_spans)]
        tokens = torch.tensor(
            [token for span in short_spans for token in span.tokens], device=device
        )
        new_slots = np.concatenate([span.path[-len(span.tokens) :] for span in short_spans])
        depth = torch.cat([block.query_depth for block in blocks])
        slots = torch.as_tensor(new_slots, device=device)
        self._run_forward_pass(tokens, depth, slots, partial(attend_blocks, blocks), lora)

    def _run_forward_pass(
        self,
        tokens: Tensor,
        depth: Tensor,
        slots: Tensor,
        attend: Callable[[LayerSpec, Tensor, Tensor, Tensor], Tensor],
        lora: Lora | None,
    ) -> None:
        """Fill `slots`. `attend` gets a layer's entire cache, as [slots, heads, width]."""

        def store_and_attend(layer: LayerSpec, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys = self._write_slots(("key", layer.index), slots, key[0].transpose(0, 1))
            values = self._write_slots(("value", layer.index), slots, value[0].transpose(0, 1))
            return attend(layer, query, keys, values)

        with self._causal_lm.use_lora(lora):
            self._write_slots(
                ("hidden", 0),
                slots,
                self._causal_lm.compute_hidden_states(tokens, depth, store_and_attend),
            )

    def _write_slots(self, name: tuple[str, int], slots: Tensor, rows: Tensor) -> Tensor:
        """Write `rows` to `slots` of the buffer `name`, and return the entire buffer."""
        if name not in self._buffers:
            self._buffers[name] = rows.new_empty(self._capacity, *rows.shape[1:])
        return self._buffers[name].index_copy_(0, slots, rows)


def _split_spans(spans: Sequence[Span]) -> Iterator[Span]:
    """Yield `spans`, split into spans of at most `MAX_BLOCK_ROW_COUNT` new tokens."""
    for span in spans:
        cached_count = len(span.path) - len(span.tokens)
        for start in range(0, len(span.tokens), MAX_BLOCK_ROW_COUNT):
            tokens = span.tokens[start : start + MAX_BLOCK_ROW_COUNT]
            yield Span(span.path[: cached_count + start + len(tokens)], tokens)


def _group_spans(spans: Sequence[Span]) -> Iterator[list[tuple[Span, int]]]:
    """Yield the spans of each block, each with the number of slots it shares with the previous.

    A block ends where its masked query-key pairs would cost more than another attention call.
    """
    group: list[tuple[Span, int]] = []
    row_count = key_count = separate_cost = 0
    for span in spans:
        shared_count, span_cost = 0, len(span.tokens) * len(span.path)
        if group:
            previous_path = group[-1][0].path
            length = min(len(previous_path), len(span.path))
            shared_count = int(np.count_nonzero(previous_path[:length] == span.path[:length]))
            merged_cost = (row_count + len(span.tokens)) * (
                key_count + len(span.path) - shared_count
            )
            if merged_cost > separate_cost + span_cost + CALL_COST_IN_PAIRS:
                yield group
                group, row_count, key_count, separate_cost, shared_count = [], 0, 0, 0, 0
        group.append((span, shared_count))
        row_count, key_count, separate_cost = (
            row_count + len(span.tokens),
            key_count + len(span.path) - shared_count,
            separate_cost + span_cost,
        )
    yield group


def _build_block(group: list[tuple[Span, int]], device: torch.device) -> AttentionBlock:
    keys = np.concatenate([span.path[shared_count:] for span, shared_count in group])
    key_depth = np.concatenate(
        [np.arange(shared_count, len(span.path)) for span, shared_count in group]
    )
    depths = [np.arange(len(span.path) - len(span.tokens), len(span.path)) for span, _ in group]
    visible = np.zeros((sum(map(len, depths)), len(keys)), dtype=bool)
    columns, row, column = np.arange(0), 0, 0
    for (span, shared_count), depth in zip(group, depths, strict=True):
        added_count = len(span.path) - shared_count
        columns = np.concatenate([columns[:shared_count], np.arange(column, column + added_count)])
        visible[row : row + len(depth), columns] = np.arange(len(columns)) <= depth[:, None]
        row, column = row + len(depth), column + added_count
    arrays = (keys, visible, np.concatenate(depths), key_depth)
    return AttentionBlock(*(torch.as_tensor(array, device=device) for array in arrays))
