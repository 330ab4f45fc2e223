"""Loads a base model's weights, unquantized or in 4 bits."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D
from transformers.utils.logging import EmptyTqdm, set_tqdm_hook

from tiltyard.configs.errors import InputError
from tiltyard.configs.schema import ModelConfig
from tiltyard.models.metadata import load_skeleton

# The tqdm hook is global, and so is the default dtype that `from_pretrained` sets temporarily.
_hook_lock = threading.RLock()


@contextmanager
def hide_progress_bars() -> Iterator[None]:
    """Hide transformers' progress bars inside the block only. One thread enters at a time."""
    with _hook_lock:
        previous_hook = set_tqdm_hook(lambda _, args, kwargs: EmptyTqdm(*args, **kwargs))
        try:
            yield
        finally:
            set_tqdm_hook(previous_hook)


@hide_progress_bars()
def load_base_model(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> Any:
    """Return the transformers model of `config` on `device`."""
    options = {
        "revision": config.revision,
        "dtype": dtype,
        "device_map": device,
        "trust_remote_code": False,
    }
    if config.quantization == "none":
        return AutoModelForCausalLM.from_pretrained(config.name, **options)
    _check_nf4_support(config)
    # The same quantization as vLLM applies on loading: all linear layers but the head, in blocks
    # of 64, with quantized scales.
    nf4_config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    model: Any = AutoModelForCausalLM.from_pretrained(
        config.name, quantization_config=nf4_config, **options
    )
    for layer in model.modules():
        # With AVX512-BF16, inference would repack the layer for a kernel with no backward pass.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    return model


def _check_nf4_support(config: ModelConfig) -> None:
    """Raise `InputError` if bitsandbytes is missing, or cannot quantize one of the layers."""
    if find_spec("bitsandbytes") is None:
        raise InputError(
            'model.quantization = "nf4" needs bitsandbytes. Install it on every node: '
            "pip install 'tiltyard[qlora]'."
        )
    for name, layer in load_skeleton(config).named_modules():
        # transformers skips fused experts, which vLLM quantizes, and cannot dequantize Conv1D.
        if isinstance(layer, Conv1D) or name.endswith(".experts"):
            raise InputError(
                f"model.quantization covers plain linear layers only, and {config.name} has "
                f'{name}. Set it to "none"; learner.shard can split a large base instead.'
            )
