"""The local engine's attention kernel compiles for each GPU, within its shared memory."""

from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch
from transformers import Qwen3Config

from support.triton_on_cpu import SHARED_MEMORY_BYTES, Kernel, format_target, get_default_dtype
from tiltyard.models.kernels import paged_attention
from tiltyard.rollout.engines.local.paged_model_runner import _get_tile_token_count

# By head width: query heads, key heads and soft cap, as in SmolLM2-135M, Qwen2.5-7B and Gemma 2 9B.
HEADS = {64: (9, 3, None), 128: (28, 4, None), 256: (16, 8, 50.0)}


def build_kernel(capability, head_dim, phase):
    """Return the kernel that `attend_paged` launches."""
    (head_count, key_head_count, softcap), dtype = HEADS[head_dim], get_default_dtype(capability)
    config = Qwen3Config(
        num_attention_heads=head_count, num_key_value_heads=key_head_count, head_dim=head_dim
    )
    causal_lm = SimpleNamespace(model=SimpleNamespace(config=config), dtype=dtype)
    query, keys = (
        torch.empty(1, count, head_dim, dtype=dtype) for count in (head_count, key_head_count)
    )
    with patch.object(paged_attention, "attend_kernel", MagicMock()) as launcher:
        paged_attention.attend_paged(
            query,
            keys,
            keys,
            scale=head_dim**-0.5,
            window=None,
            softcap=softcap,
            slots=torch.zeros(1, dtype=torch.int32),
            tiles=torch.zeros(1, 4, dtype=torch.int32),
            tile_token_count=_get_tile_token_count(causal_lm) if phase == "prompt" else 1,
        )
    args, kwargs = launcher.__getitem__.return_value.call_args
    return Kernel.from_launch(paged_attention.attend_kernel, capability, args, kwargs)


@pytest.mark.parametrize("phase", ["decoding", "prompt"])
@pytest.mark.parametrize("head_dim", HEADS)
@pytest.mark.parametrize("capability", SHARED_MEMORY_BYTES, ids=format_target)
def test_the_kernel_fits_shared_memory(capability, head_dim, phase):
    assert build_kernel(capability, head_dim, phase).shared_bytes <= SHARED_MEMORY_BYTES[capability]


@pytest.mark.parametrize("capability", SHARED_MEMORY_BYTES, ids=format_target)
def test_the_kernel_compiles_to_machine_code(capability):
    binary = build_kernel(capability, 128, "prompt").compile()
    assert binary.asm["cubin"]
    assert binary.metadata.shared <= SHARED_MEMORY_BYTES[capability]


def test_larger_key_blocks_do_not_fit_sm_75(monkeypatch):
    monkeypatch.setattr(paged_attention, "KEY_BLOCK_BYTES", 4 * paged_attention.KEY_BLOCK_BYTES)
    assert build_kernel((7, 5), 256, "prompt").shared_bytes > SHARED_MEMORY_BYTES[7, 5]
