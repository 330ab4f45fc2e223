"""Prepacks a CPU engine's weights into oneDNN's layout.

Otherwise each call reorders them again, which takes as long as multiplying a few dozen rows.
"""

from collections.abc import Mapping
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from tiltyard.models.layers.lora import Lora, LoraFactors

# The layout is chosen for about this many rows, and works for any number.
LAYOUT_ROW_COUNT = 32


def prepack_weights(model: nn.Module) -> None:
    """Make the linear layers of `model` use prepacked copies of their weights.

    `model` then has no backward pass. Quantized layers and layers on a GPU are unchanged.
    """
    for layer in model.modules():
        if type(layer) is nn.Linear and _supports_prepacking(layer.weight):
            forward = partial(_apply_linear, weight=_prepack_weight(layer.weight), bias=layer.bias)
            layer.forward = forward  # type: ignore[method-assign]


def prepack_lora(lora: Lora, dtype: torch.dtype) -> Lora:
    """Return `lora` in `dtype`, prepacked if possible. float32 is fast without prepacking."""
    cast_lora = lora.to(dtype)
    if dtype == torch.float32 or not all(map(_supports_prepacking, cast_lora.parameters())):
        return cast_lora
    layers = {
        name: (_prepack_weight(a), _prepack_weight(b * (lora.alpha / len(a))))
        for name, (a, b) in cast_lora.layers.items()
    }
    return _PackedLora(lora.alpha, layers)


class _PackedLora(Lora):
    """A prepacked adapter whose B matrices include the scale."""

    @cached_property
    def factors(self) -> Mapping[str, LoraFactors]:
        return {name: _PackedFactors(a, b, 1.0) for name, (a, b) in self.layers.items()}


class _PackedFactors(LoraFactors):
    def apply(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        add = torch.ops.mkldnn._linear_pointwise.binary
        adapted_outputs: Tensor = add(_apply_linear(inputs, self.a), outputs, self.b, None, "add")
        return adapted_outputs


def _supports_prepacking(weight: Tensor) -> bool:
    return (
        weight.is_cpu
        and torch.backends.mkldnn.is_available()
        and (weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


def _prepack_weight(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, LAYOUT_ROW_COUNT)
    return packed


def _apply_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs
