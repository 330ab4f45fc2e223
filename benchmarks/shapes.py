"""Models with the shapes of published ones, and random weights."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

FIELDS = (
    *("model_type", "num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"),
    "tie_word_embeddings",
)
SHAPES = {
    "small": ("qwen3", 2, 128, 512, 4, 2, 32, 2048, True),
    "qwen3-0.6b": ("qwen3", 28, 1024, 3072, 16, 8, 128, 151_936, True),
    "qwen2.5-1.5b": ("qwen2", 28, 1536, 8960, 12, 2, 128, 151_936, True),
    "qwen2.5-3b": ("qwen2", 36, 2048, 11_008, 16, 2, 128, 151_936, True),
    "qwen3-4b": ("qwen3", 36, 2560, 9728, 32, 8, 128, 151_936, True),
    "qwen2.5-7b": ("qwen2", 28, 3584, 18_944, 28, 4, 128, 152_064, False),
}


def build_model(shape: str, device: torch.device, dtype: torch.dtype, **overrides: Any) -> Any:
    settings = dict(zip(FIELDS, SHAPES[shape], strict=True), max_position_embeddings=32_768)
    torch.manual_seed(0)
    with device:
        config = AutoConfig.for_model(**settings | overrides)
        return AutoModelForCausalLM.from_config(config, dtype=dtype)
