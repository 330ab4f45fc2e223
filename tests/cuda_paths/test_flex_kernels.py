"""The tree's FlexAttention compiles for each GPU, fits its shared memory, and is correct.

Inductor drops the pipelining of a kernel that does not fit. These kernels keep all their stages.
"""

from dataclasses import replace
from functools import cache

import pytest
import torch

from support.flat import compute_relative_error
from support.triton_on_cpu import (
    SHARED_MEMORY_BYTES,
    format_target,
    get_default_dtype,
    lower_flex_attention,
)
from tiltyard.learner import tree_attention
from tiltyard.learner.prefix_tree import pack_sequences
from tiltyard.learner.tree_attention import BlockTreeAttention, FlexTreeAttention
from tiltyard.models.layers.attention import LayerSpec

CPU = torch.device("cpu")
# Three blocks of nodes, with padding. The mask has full blocks, partial blocks and empty blocks.
[TREE] = pack_sequences([(1,) * 140 + (2,) * 130, (1,) * 140 + (3,) * 50], 1000)
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 0.02}
# By head width. Gemma 2 has a width of 256, a soft cap and a window.
LAYERS = {
    64: LayerSpec(0, 64**-0.5, None, None),
    128: LayerSpec(0, 128**-0.5, None, None),
    256: LayerSpec(0, 256**-0.5, 100, 2.0),
}
# Each is a capability, a dtype and a head width. No tiles fit a width of 256 on sm_75.
DEFAULT_CASES = [
    (capability, get_default_dtype(capability), head_dim)
    for head_dim in LAYERS
    for capability in SHARED_MEMORY_BYTES
    if (capability, head_dim) != ((7, 5), 256)
]
FLOAT32_CASES = [((8, 9), torch.float32, 128), ((8, 9), torch.float32, 256)]
# Interpreting takes seconds, so widths other than 128 get one GPU each.
INTERPRETED_CASES = [case for case in DEFAULT_CASES if case[2] == 128]
INTERPRETED_CASES += [((8, 0), torch.bfloat16, 64), ((8, 6), torch.bfloat16, 256)]


def parametrize_cases(cases):
    ids = [f"{format_target(capability)}-{dtype}-{width}" for capability, dtype, width in cases]
    return pytest.mark.parametrize(("capability", "dtype", "head_dim"), cases, ids=ids)


def compute_gradients(attention, node_count, dtype, head_dim, compute_dtype=None):
    """Return the output, then the gradients of the query, key and value, for seeded inputs."""
    generator = torch.Generator().manual_seed(0)
    *inputs, output_gradient = (
        torch.randn(1, head_count, node_count, head_dim, generator=generator)
        .to(dtype)
        .to(compute_dtype or dtype)
        .requires_grad_()
        for head_count in (2, 1, 1, 2)
    )
    output = attention(LAYERS[head_dim], *inputs)
    return [output, *torch.autograd.grad(output, inputs, output_gradient)]


def run_flex(capability, dtype, head_dim, interpret=False):
    """Return the forward and backward kernels, and with `interpret` their largest error."""
    with lower_flex_attention(capability, interpret) as kernels:
        tree, attention = tree_attention.prepare_flex_tree(TREE, CPU)
        actual = compute_gradients(attention, len(tree), dtype, head_dim)
    assert len(kernels) == 2
    if not interpret:
        return kernels, None
    reference = BlockTreeAttention(tree, CPU)
    expected = compute_gradients(reference, len(tree), dtype, head_dim, torch.float32)
    return kernels, torch.tensor(list(map(compute_relative_error, actual, expected))).max().item()


@cache
def run_flex_once(capability, dtype, head_dim):
    return run_flex(capability, dtype, head_dim, (capability, dtype, head_dim) in INTERPRETED_CASES)


@parametrize_cases(DEFAULT_CASES + FLOAT32_CASES)
def test_both_kernels_fit_shared_memory(capability, dtype, head_dim):
    for kernel in run_flex_once(capability, dtype, head_dim)[0]:
        assert kernel.shared_bytes <= SHARED_MEMORY_BYTES[capability]


@parametrize_cases(INTERPRETED_CASES)
def test_the_kernels_compute_the_output_and_gradients(capability, dtype, head_dim):
    assert run_flex_once(capability, dtype, head_dim)[1] < TOLERANCE[dtype]


def test_machine_code_has_the_computed_shared_memory():
    """LLVM and ptxas take ten seconds a case, so they get the one with the smallest margin."""
    for kernel in run_flex_once((8, 6), torch.bfloat16, 128)[0]:
        binary = kernel.compile()
        assert binary.asm["cubin"]
        assert binary.metadata.shared == kernel.shared_bytes


def patch_masks(monkeypatch, transform):
    build_mask = FlexTreeAttention._build_mask
    monkeypatch.setattr(
        FlexTreeAttention, "_build_mask", lambda *args: transform(build_mask(*args))
    )


@pytest.mark.parametrize("capability", [(8, 6), (8, 9)], ids=format_target)
def test_int64_masks_with_the_default_options_do_not_fit(capability, monkeypatch):
    """Without `IS_DIVISIBLE`, the kernel also buffers `min_depths` in shared memory."""

    def widen_mask(mask):
        names = ("subtree_ends", "depths", "min_depths")
        return replace(mask, **{name: getattr(mask, name).long() for name in names})

    patch_masks(monkeypatch, widen_mask)
    monkeypatch.setattr(tree_attention, "select_kernel_options", lambda *_: {})
    [forward, _], _ = run_flex(capability, torch.bfloat16, 128)
    assert forward.shared_bytes > SHARED_MEMORY_BYTES[capability]


def test_the_default_options_do_not_fit_sm_75(monkeypatch):
    monkeypatch.setattr(tree_attention, "select_kernel_options", lambda *_: {})
    [forward, _], _ = run_flex((7, 5), torch.float32, 128)
    assert forward.shared_bytes > SHARED_MEMORY_BYTES[7, 5]


def test_a_block_missing_from_the_lists_by_key_is_detected(monkeypatch):
    """Only the backward kernel reads those lists, and eager FlexAttention reads none."""

    def drop_full_blocks(mask):
        mask.block_lists[6].zero_()
        return mask

    patch_masks(monkeypatch, drop_full_blocks)
    _, error = run_flex((8, 0), torch.bfloat16, 64, interpret=True)
    assert error > 10 * TOLERANCE[torch.bfloat16]
