"""A frozen base model that runs packed tokens under any adapter, for engine and learner."""

import copy
import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from transformers.modeling_layers import GradientCheckpointingLayer

from tiltyard.configs.errors import InputError
from tiltyard.configs.schema import ModelConfig
from tiltyard.models.device import resolve_dtype
from tiltyard.models.layers.attention import (
    PACKED_IMPLEMENTATION,
    REFERENCE_IMPLEMENTATION,
    Attention,
    AttentionBlock,
    LayerSpec,
    attend_blocks,
)
from tiltyard.models.layers.lora import Lora, apply_lora_factors, get_target_shapes
from tiltyard.models.loader import load_base_model
from tiltyard.records.adapter import Adapter

PROBE_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}

logger = logging.getLogger(__name__)


class CausalLM:
    """Wraps a transformers model with LoRA hooks and packed attention.

    The model stays in evaluation mode, since dropout would make sampler and learner differ.
    """

    def __init__(self, model: Any, is_sharded: bool = False) -> None:
        self.model = model.eval().requires_grad_(False)
        self.is_sharded = is_sharded
        """Whether the weights are split between learners, all of which must run every pass."""
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.layers = get_decoder_layers(model)
        self.is_compiled = False
        """Whether the learner runs `layers` compiled. `compile_layers` sets it."""
        self._text_config = config = model.config.get_text_config()
        self._lm_head = model.get_output_embeddings()
        self._logit_scale = (getattr(config, "logit_scale", None) or 1) / (
            getattr(config, "logits_scaling", None) or 1
        )
        self._logit_cap = getattr(config, "final_logit_softcapping", None)
        self._lora: Lora | None = None
        self._target_shapes = get_target_shapes(model)
        self._target_modules = {name: model.get_submodule(name) for name in self._target_shapes}
        for module in self._target_modules.values():
            if not hasattr(module, "lora_factors"):
                module.register_forward_hook(apply_lora_factors)
        self._set_lora(None)
        self.sliding_windows: list[int | None] = []
        """The size of each layer's sliding window, or None for full attention."""
        self.supports_packing = False
        """Whether `compute_hidden_states` accepts packed tokens, or only a single sequence."""
        self._verify_forward_pass()

    @classmethod
    def load(cls, config: ModelConfig, device: torch.device) -> "CausalLM":
        return cls(load_base_model(config, device, resolve_dtype(config.dtype, device)))

    def copy_with_shared_weights(self) -> "CausalLM":
        """Return a copy that another thread can run concurrently, over the same parameters.

        The copy has separate modules, hooks, buffers and config, and no active adapter. Call this
        on an unsharded model, between passes and before `prepack_weights`.
        """
        parameters = list(self.model.parameters())
        # A 4-bit layer also references its weight's scales, as `quant_state`.
        shared_objects = [*parameters, *(getattr(p, "quant_state", None) for p in parameters)]
        clone = copy.deepcopy(self, {id(value): value for value in shared_objects})
        clone.is_compiled = False
        clone._set_lora(None)
        return clone

    @property
    def vocabulary_size(self) -> int:
        return len(self._lm_head.weight)

    def load_adapter(self, adapter: Adapter) -> Lora:
        """Copy `adapter` to the device. Raise `InputError` if a layer's name or shape differs."""
        mismatched_names = [
            name
            for name, (a, b) in adapter.layers.items()
            if self._target_shapes.get(name) != (a.shape[1], b.shape[0])
        ]
        if mismatched_names:
            raise InputError(
                f"{self.model.name_or_path} has no layers that fit the adapter's "
                f"{', '.join(mismatched_names[:4])}. Use the adapter with its base model, "
                f"{adapter.base_model}."
            )
        return Lora.from_adapter(adapter).to(self.device)

    @contextmanager
    def use_lora(self, lora: Lora | None) -> Iterator[None]:
        """Activate `lora` inside the block. None selects the base model.

        Run the backward pass inside the block too, since it recomputes checkpointed layers.
        """
        previous_lora = self._lora
        self._set_lora(lora)
        try:
            yield
        finally:
            self._set_lora(previous_lora)

    def compute_hidden_states(
        self, tokens: Tensor, depth: Tensor | None = None, attention: Attention | None = None
    ) -> Tensor:
        """Return the last layer's hidden states, [tokens, width].

        For packed `tokens`, `depth` holds the position ids and `attention` applies the mask.
        """
        packing_kwargs: dict[str, Any] = {}
        if self.supports_packing and depth is not None:
            packing_kwargs = {"packed_attention": attention, "packed_windows": self.sliding_windows}
            packing_kwargs["position_ids"] = depth[None]
        output = self.model.base_model(input_ids=tokens[None], use_cache=False, **packing_kwargs)
        hidden_states: Tensor = output.last_hidden_state[0]
        return hidden_states

    def compute_logits(self, hidden_states: Tensor, token_ids: Tensor | None = None) -> Tensor:
        """Return float32 logits, [rows, vocabulary], or only the columns of `token_ids`."""
        head = self._lm_head
        logits: Tensor
        if token_ids is None:
            logits = head(hidden_states).float()
        else:
            bias = None if head.bias is None else head.bias[token_ids]
            logits = linear(hidden_states, head.weight[token_ids], bias).float()
        if self._logit_scale != 1:
            logits = logits * self._logit_scale
        if self._logit_cap:
            logits = torch.tanh(logits / self._logit_cap) * self._logit_cap
        return logits

    def backpropagate_logits(self, logits: Tensor, logit_gradient: Tensor) -> Tensor:
        """Return the gradient of the hidden states that produced `logits`, [rows, width]."""
        if self._logit_cap:
            logit_gradient = logit_gradient * (1 - (logits / self._logit_cap).square())
        if self._logit_scale != 1:
            logit_gradient = logit_gradient * self._logit_scale
        weight: Tensor = self._lm_head.weight
        return logit_gradient.to(weight.dtype) @ weight

    def _set_lora(self, lora: Lora | None) -> None:
        self._lora, factors = lora, lora.factors if lora else {}
        for name, module in self._target_modules.items():
            vars(module)["lora_factors"] = factors.get(name)  # Module.__setattr__ is slow.

    @torch.no_grad()
    def _verify_forward_pass(self) -> None:
        """Compare `compute_logits` and packed attention with the model's own forward pass.

        Sets `supports_packing` and `sliding_windows`. Raises `InputError` if the logits of a single
        sequence differ.
        """
        name, original_implementation = (
            self.model.name_or_path,
            self.model.config._attn_implementation,
        )
        # A trunk of 6 tokens with two branches of 5. The second must not attend to the first.
        tokens = torch.arange(16, device=self.device) * 7 % self.vocabulary_size
        path_indices = torch.tensor([*range(6), *range(11, 16)], device=self.device)
        modeling_module = inspect.getmodule(type(self.model))
        has_interface = hasattr(modeling_module, "eager_attention_forward")
        self.model.set_attn_implementation(REFERENCE_IMPLEMENTATION if has_interface else "eager")
        expected = (
            self.model(input_ids=tokens[path_indices][None], use_cache=False).logits[0].float()
        )

        def matches_reference(hidden_states: Tensor) -> bool:
            error = (self.compute_logits(hidden_states) - expected).norm() / expected.norm()
            return bool(error <= PROBE_TOLERANCE[self.dtype])

        if not matches_reference(self.compute_hidden_states(tokens[path_indices])):
            raise InputError(
                f"{name} computes its logits in a way that Tiltyard does not reproduce, or they "
                "are not finite, so its gradients would be wrong. Choose another model."
            )
        depth = torch.tensor([*range(11), *range(6, 11)], device=self.device)
        visible = torch.ones(16, 16, dtype=torch.bool, device=self.device).tril()
        visible[11:, 6:11] = False
        block = AttentionBlock(torch.arange(16, device=self.device), visible, depth, depth)

        attended_layers = set()

        def attend(layer: LayerSpec, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            attended_layers.add(layer.index)
            keys, values = key[0].transpose(0, 1), value[0].transpose(0, 1)
            return attend_blocks([block], layer, query, keys, values)

        try:
            self.sliding_windows = _get_sliding_windows(self._text_config)
            self.model.set_attn_implementation(PACKED_IMPLEMENTATION)
            self.supports_packing = True
            hidden_states = self.compute_hidden_states(tokens, depth, attend)[path_indices]
            # In bfloat16, rounding errors can hide a layer that bypassed `attend`.
            if len(attended_layers) < len(self.sliding_windows):
                raise ValueError("not all of its layers use the common attention interface")
            if not matches_reference(hidden_states):
                raise ValueError("its logits change when tokens are packed")
        except (TypeError, ValueError, AttributeError, RuntimeError) as error:
            self.supports_packing = False
            self.model.set_attn_implementation(original_implementation)
            logger.warning(
                f"{name} cannot share prefixes ({error}). It runs one sequence at a time, which "
                "is correct but slower."
            )


def get_decoder_layers(model: Any) -> list[Any]:
    modules = model.get_decoder().modules()
    return [module for module in modules if isinstance(module, GradientCheckpointingLayer)]


def _get_sliding_windows(config: Any) -> list[int | None]:
    """Return each layer's window size. Raise `ValueError` for a layer that is not attention."""
    window = getattr(config, "sliding_window", None) or None
    layer_types = (
        getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    )
    if unsupported_types := set(layer_types) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"it has layers of type {', '.join(sorted(unsupported_types))}")
    return [window if layer_type == "sliding_attention" else None for layer_type in layer_types]
