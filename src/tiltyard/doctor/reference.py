"""The reference gradient: the model's own forward pass, one flat sequence at a time.

It uses none of the learner's attention, compiled layers or log-prob code.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.nn.utils.parametrize import register_parametrization
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from tiltyard.configs.schema import ModelConfig
from tiltyard.learner.sample import TrainingSample
from tiltyard.models.device import resolve_dtype
from tiltyard.models.layers.lora import Lora
from tiltyard.models.loader import load_base_model

# By kind of matrix, such as "q_proj.A", the gradients of all layers as one vector on the CPU.
# Over all matrices at once, the large gradients would hide an error in the small ones.
Gradients = Mapping[str, Tensor]


def compute_reference_gradients(
    config: ModelConfig, device: torch.device, lora: Lora, samples: Sequence[TrainingSample]
) -> tuple[Gradients, dict[str, float]]:
    """Return the policy gradient in float32, and the relative error that the model's dtype adds."""
    dtype = resolve_dtype(config.dtype, device)
    model = load_base_model(config, device, dtype).eval().requires_grad_(False)
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # The default, SDPA, omits soft-capping.
    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    rounded = expected = _compute_flat_gradients(model, device, lora, samples)
    if dtype != torch.float32:
        _compute_in_float32(model)
        expected = _compute_flat_gradients(model, device, lora, samples)
    return expected, compute_relative_errors(rounded, expected)


def copy_trainable(lora: Lora, device: torch.device) -> Lora:
    copy = lora.copy_detached().to(device)
    for matrix in copy.parameters():
        matrix.requires_grad_()
    return copy


def collect_gradients(lora: Lora) -> Gradients:
    gradients = defaultdict(list)
    for name, pair in lora.layers.items():
        for letter, matrix in zip("AB", pair, strict=True):
            gradient = torch.zeros_like(matrix) if matrix.grad is None else matrix.grad
            gradients[f"{name.rpartition('.')[2]}.{letter}"].append(gradient.flatten().cpu())
    return {kind: torch.cat(vectors) for kind, vectors in gradients.items()}


def compute_relative_errors(actual: Gradients, expected: Gradients) -> dict[str, float]:
    """The error is 0 where both gradients are 0, as in a layer that text never reaches."""
    return {
        kind: ((actual[kind] - vector).norm() / vector.norm().clamp(min=1e-30)).item()
        for kind, vector in expected.items()
    }


def _compute_flat_gradients(
    model: Any, device: torch.device, lora: Lora, samples: Sequence[TrainingSample]
) -> Gradients:
    lora = copy_trainable(lora, device)

    def add_lora(
        a: Tensor, b: Tensor, _: nn.Module, inputs: tuple[Tensor], base_output: Tensor
    ) -> Tensor:
        update = linear(linear(inputs[0], a.to(base_output.dtype)), b.to(base_output.dtype))
        return base_output + update * (lora.alpha / len(a))

    with ExitStack() as hooks:
        for name, pair in lora.layers.items():
            hook = partial(add_lora, *pair)
            hooks.enter_context(model.get_submodule(name).register_forward_hook(hook))
        for sample in samples:
            turn = sample.turn
            token_ids = torch.tensor(turn.prompt_ids + turn.reply_ids, device=device)
            logits = model(input_ids=token_ids[None, :-1], use_cache=False).logits[0]
            reply_logits = logits[len(turn.prompt_ids) - 1 :].float()  # [reply tokens, vocabulary]
            logprobs = reply_logits.log_softmax(1).gather(
                1, token_ids[len(turn.prompt_ids) :, None]
            )
            (-sample.weight * sample.advantage * logprobs.sum()).backward()
    return collect_gradients(lora)


class _ToFloat32(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def _compute_in_float32(model: nn.Module) -> None:
    """Cast each weight when it is read, so that the full model is never in float32."""
    for module in list(model.modules()):
        if hasattr(module, "compute_dtype"):  # A 4-bit layer.
            module.compute_dtype = torch.float32  # type: ignore[assignment]
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.is_floating_point():
                register_parametrization(module, name, _ToFloat32(), unsafe=True)
