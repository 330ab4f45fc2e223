"""Blockwise attention, compared with torch's attention in float64."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from support.memory import SavedTensorTracker
from tiltyard.models.layers.attention import AttentionBlock, LayerSpec, attend_blocks

TOKEN_COUNT = 200
LAYER = LayerSpec(0, 32**-0.5, None, None)


def attend_causally(query, key, value):
    depth = torch.arange(TOKEN_COUNT)
    blocks = [
        AttentionBlock(depth[: rows[-1] + 1], depth[: rows[-1] + 1] <= rows[:, None], rows, depth)
        for rows in depth.split(64)
    ]
    return attend_blocks(blocks, LAYER, query, key[0].transpose(0, 1), value[0].transpose(0, 1))


def create_random_inputs():
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(1, head_count, TOKEN_COUNT, 32, generator=generator) for head_count in (6, 2, 2)
    ]


@pytest.mark.parametrize("common_key_value", [0, 20, 128])
def test_bfloat16_keeps_small_differences_of_large_scores(common_key_value):
    query, key, value = create_random_inputs()
    if common_key_value:
        query[..., :4], key[..., :4] = 5, common_key_value
    inputs = [x.bfloat16() for x in (query, key, value)]
    expected = scaled_dot_product_attention(
        *(x.double() for x in inputs), is_causal=True, enable_gqa=True
    )
    assert (attend_causally(*inputs) - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
def test_the_gradients_match_torch(dtype, tolerance):
    actual_inputs = [x.to(dtype).requires_grad_() for x in create_random_inputs()]
    reference_inputs = [x.detach().double().requires_grad_() for x in actual_inputs]
    attend_causally(*actual_inputs).square().sum().backward()
    scaled_dot_product_attention(
        *reference_inputs, is_causal=True, enable_gqa=True
    ).square().sum().backward()
    for actual, expected in zip(actual_inputs, reference_inputs, strict=True):
        assert (actual.grad - expected.grad).norm() < tolerance * expected.grad.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_scores_are_saved_for_the_backward_pass(dtype):
    query, key, value = (x.to(dtype).requires_grad_() for x in create_random_inputs())
    tracker = SavedTensorTracker()
    with tracker:
        attend_causally(query, key, value)
    # Each of the four blocks refers to the same keys and values.
    assert 0 < tracker.max_element_count <= query.numel() + 4 * (key.numel() + value.numel())
