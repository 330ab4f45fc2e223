"""FlexAttention's kernel options for each GPU."""

from typing import Any

import torch

# Inductor has no tiles for sm_75, and gives sm_86 and sm_89 those of sm_80, which has more shared
# memory. If the tiles do not fit, it silently disables pipelining, or fails.
# The keys are the dtype and `head_dim`, rounded up to a power of two as in the kernels.
_SM_75_TILES = {
    (torch.float32, 128): {"fwd_BLOCK_M": 64, "fwd_BLOCK_N": 32},
}
_SM_86_TILES = {
    (torch.float32, 128): {"fwd_BLOCK_M": 32, "fwd_BLOCK_N": 32},
    (torch.float32, 256): {"fwd_BLOCK_M": 16, "fwd_BLOCK_N": 16},
    (torch.bfloat16, 256): {
        "fwd_BLOCK_M": 32,
        "fwd_BLOCK_N": 32,
        **{f"bwd_BLOCK_{axis}": 32 for axis in ("M1", "N1", "M2", "N2")},
    },
}
_TILES = {(7, 5): _SM_75_TILES, (8, 6): _SM_86_TILES, (8, 9): _SM_86_TILES}


def has_flex_kernel(capability: tuple[int, int], head_dim: int) -> bool:
    """On sm_75, the backward kernel for `head_dim` > 128 needs 65 KiB with the smallest tiles."""
    return head_dim >= 16 and (capability != (7, 5) or head_dim <= 128)


def select_kernel_options(capability: tuple[int, int], dtype: torch.dtype, head_dim: int) -> Any:
    """Return FlexAttention's options for a GPU of this compute capability."""
    rounded_head_dim = 1 << (head_dim - 1).bit_length()
    tiles = _TILES.get(capability, {}).get((dtype, rounded_head_dim), {})
    # Trees are padded to whole blocks, so the kernel needs no bounds checks.
    return {"IS_DIVISIBLE": True, **tiles}
