"""Reads and validates a LoRA adapter in PEFT's file format."""

import json
import math
from collections.abc import Mapping
from typing import Any

import safetensors.torch
from safetensors import SafetensorError

from tiltyard.configs.errors import InputError
from tiltyard.models.layers.lora import get_target_shapes
from tiltyard.records.adapter import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_WEIGHTS_FILE,
    PEFT_KEY_PREFIX,
    Adapter,
)

# Each option changes the computation, in some cases without adding a tensor.
UNSUPPORTED_OPTIONS = ("use_dora", "rank_pattern", "alpha_pattern", "alora_invocation_tokens")


def read_peft_adapter(directory: str, files: Mapping[str, bytes], skeleton: Any) -> Adapter:
    """Return the adapter in `files`, or raise `InputError` if `skeleton` cannot run it."""
    try:
        config = json.loads(files[ADAPTER_CONFIG_FILE])
        tensors = safetensors.torch.load(files[ADAPTER_WEIGHTS_FILE])
        rank, alpha = int(config["r"]), float(config["lora_alpha"])
    except (ValueError, KeyError, TypeError, SafetensorError) as error:
        raise InputError(
            f"{directory} holds no LoRA adapter ({error!r}). Name the directory that contains "
            f"{ADAPTER_CONFIG_FILE}."
        ) from None
    if unsupported_options := [option for option in UNSUPPORTED_OPTIONS if config.get(option)]:
        raise InputError(
            f"{directory} uses {unsupported_options[0]}. Merge it, and play it as model:<name>."
        )
    layers = {}
    for name, (input_width, output_width) in get_target_shapes(skeleton).items():
        a_key, b_key = (f"{PEFT_KEY_PREFIX}{name}.lora_{letter}.weight" for letter in "AB")
        shapes = [tuple(tensors[key].shape) for key in (a_key, b_key) if key in tensors]
        if shapes == [(rank, input_width), (output_width, rank)]:
            layers[name] = (tensors.pop(a_key).float().numpy(), tensors.pop(b_key).float().numpy())
    if tensors or not layers:
        raise InputError(
            f"{directory} has weights that fit no linear layer of {skeleton.name_or_path}: "
            f"{', '.join(list(tensors)[:3])}. Use its base model, or merge the adapter."
        )
    alpha *= math.sqrt(rank) if config.get("use_rslora") else 1
    return Adapter(skeleton.name_or_path, alpha, layers)
