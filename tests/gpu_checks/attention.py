"""Compares FlexAttention over trees with dense masks in float32."""

import torch

from support.flat import compute_relative_error, make_random_samples
from support.flex_on_cpu import count_graphs
from tiltyard.learner.prefix_tree import pack_sequences
from tiltyard.learner.tree_attention import FLEX_BLOCK_SIZE, prepare_flex_tree
from tiltyard.models.layers.attention import LayerSpec


def check_attention(device, dtype):
    yield "wrong entries in block masks", count_wrong_mask_entries(device), 0
    if device.type == "cuda":
        yield from check_kernels(device, dtype)
        yield "compilations for other tree sizes", count_recompilations(device, dtype), 0


def build_random_tree(seed):
    turns = [
        sample.turn for sample in make_random_samples(seed, turn_count=10, max_segment_length=400)
    ]
    return pack_sequences(
        [turn.prompt_ids + turn.reply_ids for turn in turns], max_node_count=10**6
    )[0]


def build_dense_mask(tree, window):
    """Build the mask from `tree.paths`, independently of `subtree_ends` and `depths`."""
    mask = torch.eye(len(tree), dtype=torch.bool)
    for path in map(torch.as_tensor, tree.paths.values()):
        causal_mask = torch.ones(len(path), len(path), dtype=torch.bool).tril()
        mask[path[:, None], path] = causal_mask.triu(1 - window) if window else causal_mask
    return mask


def expand_blocks(counts, indices):
    """Return a list of blocks as a mask over nodes."""
    is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[0, 0, :, None]
    blocks = torch.zeros_like(is_listed).scatter(1, indices[0, 0].long(), is_listed)
    return blocks.repeat_interleave(FLEX_BLOCK_SIZE, 0).repeat_interleave(FLEX_BLOCK_SIZE, 1)


def count_wrong_mask_entries(device):
    wrong_count = 0
    for seed in range(10):
        tree, attention = prepare_flex_tree(build_random_tree(seed), device)
        nodes = torch.arange(len(tree), device=device)
        for window in (None, 40, 300):
            blocks = attention.get_mask(window).get_block_mask(len(tree))
            is_partial = expand_blocks(blocks.kv_num_blocks, blocks.kv_indices)
            is_full = expand_blocks(blocks.full_kv_num_blocks, blocks.full_kv_indices)
            is_visible = is_full | (is_partial & blocks.mask_mod(0, 0, nodes[:, None], nodes))
            errors = [
                is_visible.cpu() != build_dense_mask(tree, window),
                is_full & is_partial,
                is_partial != expand_blocks(blocks.q_num_blocks, blocks.q_indices).T,
                is_full != expand_blocks(blocks.full_q_num_blocks, blocks.full_q_indices).T,
            ]
            wrong_count += sum(int(error.sum()) for error in errors)
    return wrong_count


def sample_heads(node_count, head_dim, device, dtype):
    shapes = [(1, head_count, node_count, head_dim) for head_count in (4, 2, 2)]
    return [torch.randn(s, device=device, dtype=dtype, requires_grad=True) for s in shapes]


def check_kernels(device, dtype):
    tree, attention = prepare_flex_tree(build_random_tree(1), device)
    tolerance = 1e-5 if dtype == torch.float32 else 2e-2
    for window, softcap, head_dim in [(None, None, 128), (150, 2.0, 64), (None, None, 256)]:
        torch.manual_seed(0)
        inputs, scale = sample_heads(len(tree), head_dim, device, dtype), head_dim**-0.5
        output = attention(LayerSpec(0, scale, window, softcap), *inputs).float()
        query, key, value = (x.float().repeat_interleave(4 // x.shape[1], 1) for x in inputs)
        scores = scale * query @ key.mT
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        is_masked = ~build_dense_mask(tree, window).to(device)
        expected = scores.masked_fill(is_masked, -torch.inf).softmax(-1) @ value
        name = f"heads of {head_dim}, window {window}, soft cap {softcap}"
        yield f"{name}: forward error", compute_relative_error(output, expected), tolerance
        output_gradient = torch.randn_like(expected)
        gradients = (torch.autograd.grad(y, inputs, output_gradient) for y in (output, expected))
        errors = (
            compute_relative_error(a.float(), b.float()) for a, b in zip(*gradients, strict=True)
        )
        yield f"{name}: backward error", max(errors), tolerance


def count_recompilations(device, dtype):
    graph_count = count_graphs()
    for node_count in (300, 5, 128, 1000, 4096, 20_000):
        tree, attention = prepare_flex_tree(
            pack_sequences([(0,) * node_count], node_count)[0], device
        )
        inputs = sample_heads(len(tree), 128, device, dtype)
        attention(LayerSpec(0, 128**-0.5, None, None), *inputs).sum().backward()
    return count_graphs() - graph_count
