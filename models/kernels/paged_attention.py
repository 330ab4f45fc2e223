"""A Triton kernel that attends to the local engine's KV cache in place, without gathering it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

NO_WINDOW = 2**30
# Bytes in a block of keys, such that the kernel fits the 64 KiB of shared memory of sm_75.
KEY_BLOCK_BYTES = 16_384


def attend_paged(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    scale: float,
    window: int | None,
    softcap: float | None,
    slots: Tensor,
    tiles: Tensor,
    tile_token_count: int,
) -> Tensor:
    """Return the attention of `query` [tokens, heads, width] over the cache.

    `keys` and `values` are [slots, key heads, width], and `slots` is the concatenated paths. A row
    of `tiles` [tiles, 4] describes up to `tile_token_count` consecutive tokens of one path: the
    first token's index in `query`, the token count, the path's offset in `slots`, and the first
    token's depth.
    """
    output = query.new_empty(*query.shape[:2], values.shape[2])
    constants = get_kernel_constants(query, keys, values, tile_token_count, scale, softcap)
    inputs = (query.contiguous(), keys, values, output, slots, tiles)
    attend_kernel[len(tiles), keys.shape[1]](*inputs, window or NO_WINDOW, **constants)
    return output


def get_kernel_constants(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    tile_token_count: int,
    scale: float,
    softcap: float | None,
) -> dict[str, Any]:
    """Return the compile-time arguments and launch options of `attend_kernel`."""
    group_size, width = query.shape[1] // keys.shape[1], max(keys.shape[2], values.shape[2])
    group_block, width_block = map(triton.next_power_of_2, (group_size, max(16, width)))
    return {
        "SCALE": scale,
        "SOFTCAP": softcap or 0.0,
        "KEY_HEAD_COUNT": keys.shape[1],
        "GROUP_SIZE": group_size,
        "KEY_WIDTH": keys.shape[2],
        "VALUE_WIDTH": values.shape[2],
        "GROUP_BLOCK": group_block,
        "WIDTH_BLOCK": width_block,
        "ROW_BLOCK": max(16, tile_token_count * group_block),
        "KEY_BLOCK": max(16, min(64, KEY_BLOCK_BYTES // width_block // query.itemsize)),
        "num_stages": 1 if query.dtype == torch.float32 else 2,
    }


@triton.jit  # type: ignore[untyped-decorator]
def attend_kernel(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,
    slots: tl.tensor,
    tiles: tl.tensor,
    window: tl.tensor,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    KEY_HEAD_COUNT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
) -> None:
    """Each program computes one tile, for all query heads that share one key head."""
    tile, key_head = tiles + 4 * tl.program_id(0), tl.program_id(1)
    first_token, token_count = tl.load(tile), tl.load(tile + 1)
    path, first_depth = slots + tl.load(tile + 2), tl.load(tile + 3)

    token, head = tl.arange(0, ROW_BLOCK) // GROUP_BLOCK, tl.arange(0, ROW_BLOCK) % GROUP_BLOCK
    is_row = ((token < token_count) & (head < GROUP_SIZE))[:, None]
    row = (((first_token + token) * KEY_HEAD_COUNT + key_head) * GROUP_SIZE + head)[:, None]
    depth, column = (first_depth + token)[:, None], tl.arange(0, WIDTH_BLOCK)[None, :]
    queries = tl.load(query + row * KEY_WIDTH + column, is_row & (column < KEY_WIDTH), 0.0)

    # An online softmax. A finite minimum keeps a row with no visible key so far from becoming NaN.
    maximum = tl.full([ROW_BLOCK], -1e30, tl.float32)
    normalizer = tl.zeros([ROW_BLOCK], tl.float32)
    weighted_sum = tl.zeros([ROW_BLOCK, WIDTH_BLOCK], tl.float32)
    end = first_depth + token_count
    for start in range(tl.maximum(first_depth - window + 1, 0), end, KEY_BLOCK):
        position = start + tl.arange(0, KEY_BLOCK)
        slot = tl.load(path + position, position < end, 0).to(tl.int64)
        is_key, key_row = (position < end)[:, None], (slot * KEY_HEAD_COUNT + key_head)[:, None]
        key = tl.load(keys + key_row * KEY_WIDTH + column, is_key & (column < KEY_WIDTH), 0.0)
        scores = tl.dot(queries, tl.trans(key), input_precision="ieee") * SCALE
        if SOFTCAP > 0:
            scores = (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1) * SOFTCAP  # tanh
        distance = depth - position[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_maximum[:, None]), tl.exp(maximum - new_maximum)
        value = tl.load(
            values + key_row * VALUE_WIDTH + column, is_key & (column < VALUE_WIDTH), 0.0
        )
        update = tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        weighted_sum = weighted_sum * decay[:, None] + update
        maximum, normalizer = new_maximum, normalizer * decay + tl.sum(weights, 1)
    attention_output = (weighted_sum / normalizer[:, None]).to(output.dtype.element_ty)
    tl.store(output + row * VALUE_WIDTH + column, attention_output, is_row & (column < VALUE_WIDTH))
