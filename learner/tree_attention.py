"""Attention over a prefix tree: FlexAttention on a GPU, and block by block on a CPU."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from tiltyard.learner.dynamic_shapes import mark_dynamic
from tiltyard.learner.flex_options import has_flex_kernel, select_kernel_options
from tiltyard.learner.prefix_tree import PrefixTree
from tiltyard.models.device import get_capability
from tiltyard.models.layers.attention import Attention, AttentionBlock, LayerSpec, attend_blocks

CPU_BLOCK_SIZE = 256
FLEX_BLOCK_SIZE = 128


def prepare_tree(tree: PrefixTree, device: torch.device) -> tuple[PrefixTree, Attention]:
    """Return `tree`, padded as its attention requires, and that attention."""
    if device.type != "cuda":  # FlexAttention has no backward pass on a CPU.
        return tree, BlockTreeAttention(tree, device)
    return prepare_flex_tree(tree, device)


def prepare_flex_tree(
    tree: PrefixTree, device: torch.device
) -> tuple[PrefixTree, "FlexTreeAttention"]:
    # At least two blocks, since the compiler specializes on a size of 1.
    padded_tree = tree.pad(max(-len(tree) % FLEX_BLOCK_SIZE, 2 * FLEX_BLOCK_SIZE - len(tree)))
    return padded_tree, FlexTreeAttention(padded_tree, device)


class BlockTreeAttention:
    """In depth-first order, a block attends only to itself and to its first node's ancestors."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        depths, subtree_ends = (
            torch.as_tensor(x, device=device) for x in (tree.depths, tree.subtree_ends)
        )
        self._blocks = []
        for rows in torch.arange(len(tree), device=device).split(CPU_BLOCK_SIZE):
            columns = torch.cat([(subtree_ends[: rows[0]] > rows[0]).nonzero()[:, 0], rows])
            is_visible = (columns <= rows[:, None]) & (rows[:, None] < subtree_ends[columns])
            self._blocks.append(AttentionBlock(columns, is_visible, depths[rows], depths[columns]))

    def __call__(self, layer: LayerSpec, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = key[0].transpose(0, 1), value[0].transpose(0, 1)
        return attend_blocks(self._blocks, layer, query, keys, values)


@dataclass(frozen=True)
class FlexMask:
    """The attention of one window over one tree, as tensors that a compiled graph takes as inputs.

    All are int32, to save shared memory, which the kernel nearly fills on sm_86 and sm_89.
    """

    subtree_ends: Tensor  # [nodes]
    depths: Tensor  # [nodes]
    min_depths: Tensor  # [nodes], the minimum depth that each node attends to
    block_lists: tuple[Tensor, ...]
    """The counts and indices of partial and full blocks, by query and by key, as in `BlockMask`."""
    capability: tuple[int, int]

    def get_block_mask(self, node_count: int) -> BlockMask:
        subtree_ends, depths, min_depths = self.subtree_ends, self.depths, self.min_depths

        def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < subtree_ends[key]) & (depths[key] >= min_depths[query])

        block_lists: Any = self.block_lists
        options: dict[str, Any] = {
            "BLOCK_SIZE": (FLEX_BLOCK_SIZE, FLEX_BLOCK_SIZE),
            "mask_mod": is_visible,
        }
        return BlockMask((node_count, node_count), *block_lists, **options)

    def __call__(self, layer: LayerSpec, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        cap = layer.softcap or 0.0

        def cap_score(
            score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor
        ) -> Tensor:
            return torch.tanh(score / cap) * cap

        output: Tensor = flex_attention(
            query,
            key,
            value,
            score_mod=cap_score if cap else None,
            block_mask=self.get_block_mask(query.shape[2]),
            scale=layer.scale,
            enable_gqa=True,
            kernel_options=select_kernel_options(self.capability, query.dtype, query.shape[3]),
        )
        return output


class FlexTreeAttention:
    """The tree's size must be a multiple of `FLEX_BLOCK_SIZE`."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._subtree_ends, self._depths = (
            torch.as_tensor(x.astype(np.int32), device=device)
            for x in (tree.subtree_ends, tree.depths)
        )
        self._tree, self._capability = tree, get_capability(device)
        self._masks: dict[int | None, FlexMask] = {}

    def __call__(self, layer: LayerSpec, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if not has_flex_kernel(self._capability, query.shape[3]):
            return self._block_attention(layer, query, key, value)
        inputs = [mark_dynamic(x.contiguous(), 2) for x in (query, key, value)]
        # Without its index and window, every layer of a model has the same specification.
        shared_layer = LayerSpec(0, layer.scale, None, layer.softcap)
        output: Tensor = _compile_flex()(self.get_mask(layer.window), shared_layer, *inputs)
        return output

    @cached_property
    def _block_attention(self) -> BlockTreeAttention:
        return BlockTreeAttention(self._tree, self._subtree_ends.device)

    def get_mask(self, window: int | None) -> FlexMask:
        if window not in self._masks:
            self._masks[window] = self._build_mask(window)
        return self._masks[window]

    def _build_mask(self, window: int | None) -> FlexMask:
        """Classify blocks by their minima and maxima, without a [nodes, nodes] tensor."""
        subtree_ends, depths = self._subtree_ends, self._depths
        min_depths = torch.zeros_like(depths) if window is None else depths - window + 1
        block_depths, block_ends, block_min_depths = (
            x.view(-1, FLEX_BLOCK_SIZE) for x in (depths, subtree_ends, min_depths)
        )
        key_starts = torch.arange(
            0, len(subtree_ends), FLEX_BLOCK_SIZE, device=subtree_ends.device
        )  # [blocks]
        query_starts = key_starts[:, None]
        # [query blocks, key blocks]
        is_nonempty = (key_starts <= query_starts) & (query_starts < block_ends.amax(1))
        is_nonempty &= block_depths.amax(1) >= block_min_depths.amin(1)[:, None]
        is_full = (key_starts < query_starts) & (
            query_starts + FLEX_BLOCK_SIZE <= block_ends.amin(1)
        )
        is_full &= block_depths.amin(1) >= block_min_depths.amax(1)[:, None]
        is_partial = is_nonempty & ~is_full
        block_lists = [
            x
            for blocks in (is_partial, is_full, is_partial.T, is_full.T)
            for x in _build_block_list(blocks)
        ]
        return FlexMask(
            mark_dynamic(subtree_ends, 0),
            mark_dynamic(depths, 0),
            mark_dynamic(min_depths, 0),
            tuple(block_lists),
            self._capability,
        )


def _build_block_list(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Return, for each row of `blocks`, the number of true columns, and their indices first."""
    order = blocks.int().argsort(dim=1, descending=True, stable=True)
    counts, indices = blocks.sum(1).int()[None, None], order.int().contiguous()[None, None]
    return mark_dynamic(counts, 2), mark_dynamic(indices, 2, 3)


@cache
def _compile_flex() -> Callable[..., Any]:
    return torch.compile(FlexMask.__call__, fullgraph=True)
