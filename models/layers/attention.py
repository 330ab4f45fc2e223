"""Attention over tokens packed into one row, where each attends only to its own prefix."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

PACKED_IMPLEMENTATION = "tiltyard_packed"
REFERENCE_IMPLEMENTATION = "tiltyard_float32"


@dataclass(frozen=True)
class LayerSpec:
    """The attention parameters of one decoder layer."""

    index: int
    scale: float
    window: int | None
    """The number of positions that a token attends to, including its own. None is unlimited."""
    softcap: float | None


class Attention(Protocol):
    def __call__(self, layer: LayerSpec, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All tensors are [1, heads, tokens, width]. `key` and `value` may have fewer heads."""


@dataclass(frozen=True)
class AttentionBlock:
    """Consecutive queries, with only the keys that at least one query attends to."""

    key_indices: Tensor  # [keys]
    visible: Tensor  # [queries, keys], bool
    query_depth: Tensor  # [queries]
    key_depth: Tensor  # [keys]
    _biases: dict[int | None, Tensor] = field(default_factory=dict, init=False)

    def get_bias(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """Return the additive mask, [queries, keys]: 0 for a visible key, else minus infinity."""
        if window not in self._biases:
            visible = self.visible
            if window is not None:
                visible = visible & (self.key_depth > self.query_depth[:, None] - window)
            self._biases[window] = torch.where(visible, 0, -torch.inf).to(dtype)
        return self._biases[window]


def attend_blocks(
    blocks: Sequence[AttentionBlock], layer: LayerSpec, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """Return the attention output for `query`. Both are [1, heads, queries, width].

    `key` and `value` are [tokens, key heads, width], and each block's `key_indices` selects rows.
    """
    # The backward pass recomputes the scores, which are larger than all other activations together.
    attend_checkpointed = partial(
        checkpoint, _attend_block, use_reentrant=False, preserve_rng_state=False
    )
    attend = attend_checkpointed if torch.is_grad_enabled() else _attend_block
    key, value = key.contiguous(), value.contiguous()
    queries = query[0].split([len(block.visible) for block in blocks], dim=1)
    outputs = [
        attend(block, layer, block_query, key, value)
        for block, block_query in zip(blocks, queries, strict=True)
    ]
    return torch.cat(outputs).transpose(0, 1)[None]


def _attend_block(
    block: AttentionBlock, layer: LayerSpec, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """Return the output, [queries, heads, width], for `query`, [heads, queries, width].

    On a CPU, torch's fused attention is faster in float32, and half as fast in bfloat16.
    """
    head_count, query_count, width = query.shape
    # One copy both gathers the keys and sorts them by head.
    key_head_count = key.shape[1]
    index = (
        block.key_indices * key_head_count
        + torch.arange(key_head_count, device=key.device)[:, None]
    ).flatten()
    k, v = (
        x.flatten(0, 1).index_select(0, index).unflatten(0, (key_head_count, -1))
        for x in (key, value)
    )
    bias = block.get_bias(layer.window, query.dtype)
    if layer.softcap is None and (query.dtype == torch.float32 or query.is_cuda):
        fused_output = scaled_dot_product_attention(
            query[None], k[None], v[None], bias, scale=layer.scale, enable_gqa=True
        )
        return fused_output[0].transpose(0, 1)
    q = query.reshape(key_head_count, -1, width)  # One matrix product per key head.
    if layer.softcap is None:
        # Keys may have a large common component, as in Qwen2. Each row's mean score is subtracted
        # inside the product, since bfloat16 would round away the differences of large scores.
        mean_scores = (q.detach() * k.detach().mean(1, keepdim=True)).sum(2) * layer.scale
        scores = (
            (bias - mean_scores.view(head_count, query_count, 1))
            .view(key_head_count, -1, k.shape[1])
            .detach()
        )
        scores.baddbmm_(q, k.mT, alpha=layer.scale)
    else:
        scores = torch.tanh(q @ k.mT * (layer.scale / layer.softcap)) * layer.softcap
        scores = scores + bias.repeat(head_count // key_head_count, 1)
    output: Tensor = scores.softmax(2) @ v
    return output.view(head_count, query_count, -1).transpose(0, 1)


def _compute_packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packed_attention: Attention,
    packed_windows: Sequence[int | None] | None,
    scaling: float | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Adapt `packed_attention` to transformers' attention interface.

    `packed_windows` is None if `packed_attention` already applies this layer's window.
    """
    index: Any = 0 if packed_windows is None else module.layer_idx
    window = None if packed_windows is None else packed_windows[index]
    layer = LayerSpec(index, scaling or query.shape[-1] ** -0.5, window, softcap)
    return packed_attention(layer, query, key, value).transpose(1, 2).contiguous(), None


def _compute_reference_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """Run the model's own eager attention in float32.

    Fused kernels omit features such as soft-capping. Eager attention has all features, but in
    bfloat16 it rounds away the differences between scores as large as Qwen2's.
    """
    modeling_module: Any = inspect.getmodule(type(module))
    inputs = (query.float(), key.float(), value.float())
    output, _ = modeling_module.eager_attention_forward(module, *inputs, *args, **kwargs)
    return output.to(query.dtype), None


AttentionInterface.register(PACKED_IMPLEMENTATION, _compute_packed_attention)
AttentionInterface.register(REFERENCE_IMPLEMENTATION, _compute_reference_attention)
AttentionMaskInterface.register(REFERENCE_IMPLEMENTATION, AttentionMaskInterface()["eager"])
