"""LoRA applied to a frozen model from outside.

An adapter is a value, not a submodule, so switching between policies and versions copies no
weights. The tests compare the results and the files with PEFT's.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tiltyard.configs.errors import InputError
from tiltyard.configs.section import suggest_name
from tiltyard.records.adapter import Adapter

# Input and output widths, by layer name.
LayerShapes = Mapping[str, tuple[int, int]]


def get_target_shapes(model: PreTrainedModel, targets: Sequence[str] | None = None) -> LayerShapes:
    """Return the shapes of the linear layers whose names end in one of `targets`.

    None selects all linear layers. The output head is always excluded.
    """
    head = model.get_output_embeddings()
    shapes = {
        name: (layer.nx, layer.nf)
        if isinstance(layer, Conv1D)
        else (layer.in_features, layer.out_features)
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and layer is not head
    }
    if targets is None:
        return shapes
    selected_names = set()
    for target in targets:
        matching_names = {name for name in shapes if f".{name}".endswith(f".{target}")}
        if not matching_names:
            raise InputError(
                f"LoRA cannot target {target!r}: only linear layers can be adapted, and not the "
                "output head. " + suggest_name(target, {name.rpartition(".")[2] for name in shapes})
            )
        selected_names |= matching_names
    return {name: shape for name, shape in shapes.items() if name in selected_names}


@dataclass(frozen=True)
class LoraFactors:
    """An adapter's matrices for one linear layer."""

    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]
    scale: float | Tensor

    def apply(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        """Return the base layer's `outputs` plus the low-rank update of its `inputs`."""
        low_rank = linear(inputs, self.a.to(inputs.dtype)) * self.scale
        return linear(low_rank, self.b.to(inputs.dtype)).add_(outputs)


def apply_lora_factors(module: Any, inputs: tuple[Tensor], outputs: Tensor) -> Tensor:
    """Forward hook that adds the update of `module.lora_factors` to `outputs`.

    It reads no layer name, so all decoder layers can share a compiled graph.
    """
    factors: LoraFactors | None = module.lora_factors
    return outputs if factors is None else factors.apply(inputs[0], outputs)


@dataclass(frozen=True)
class Lora:
    """An adapter as torch tensors."""

    alpha: float
    layers: dict[str, tuple[Tensor, Tensor]]
    """A [rank, in] and B [out, rank], by layer name. The learner trains them in float32."""

    @classmethod
    def initialize(
        cls, shapes: LayerShapes, rank: int, alpha: float, seed: int, b_std: float = 0
    ) -> "Lora":
        """Initialize A as PEFT does. B is normal with standard deviation `b_std`, by default 0."""
        generator = torch.Generator().manual_seed(seed)
        layers = {}
        for name, (input_width, output_width) in shapes.items():
            a = (2 * torch.rand(rank, input_width, generator=generator) - 1) / math.sqrt(
                input_width
            )
            layers[name] = (a, b_std * torch.randn(output_width, rank, generator=generator))
        return cls(alpha, layers)

    @classmethod
    def from_adapter(cls, adapter: Adapter) -> "Lora":
        # NumPy copies the matrices, so that the calling thread starts no OpenMP threads.
        layers = {
            name: (torch.from_numpy(a.copy()), torch.from_numpy(b.copy()))
            for name, (a, b) in adapter.layers.items()
        }
        return cls(adapter.alpha, layers)

    def to_adapter(self, base_model: str) -> Adapter:
        layers = {
            name: (a.numpy(force=True).copy(), b.numpy(force=True).copy())
            for name, (a, b) in self.layers.items()
        }
        return Adapter(base_model, self.alpha, layers)

    def to(self, target: torch.device | torch.dtype) -> "Lora":
        layers = {name: (a.to(target), b.to(target)) for name, (a, b) in self.layers.items()}
        return Lora(self.alpha, layers)

    def copy_detached(self) -> "Lora":
        """Return a copy that optimizer steps do not change."""
        layers = {
            name: (a.detach().clone(), b.detach().clone()) for name, (a, b) in self.layers.items()
        }
        return Lora(self.alpha, layers)

    def with_zero_b(self) -> "Lora":
        """Return an adapter of the same shapes that produces the base model's outputs."""
        layers = {name: (a.detach(), torch.zeros_like(b)) for name, (a, b) in self.layers.items()}
        return Lora(self.alpha, layers)

    def parameters(self) -> list[Tensor]:
        return [matrix for pair in self.layers.values() for matrix in pair]

    @cached_property
    def factors(self) -> Mapping[str, LoraFactors]:
        """The scaled factors, by layer name."""
        return {
            name: LoraFactors(a, b, self.alpha / len(a)) for name, (a, b) in self.layers.items()
        }
