"""Runs the learner's GPU path on CPU tensors: FlexAttention, and tracing without codegen."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch

from tiltyard.learner import decoder, logprobs, tree_attention


@contextmanager
def use_flex_on_cpu(backend="aot_eager"):
    """With `aot_eager`, dynamo and AOTAutograd trace as on a GPU, and torch runs their graphs."""
    reset_compiler()
    try:
        with (
            patch("torch.nn.attention.flex_attention._validate_device", lambda *inputs: None),
            patch.object(tree_attention, "prepare_tree", tree_attention.prepare_flex_tree),
            patch.object(torch, "compile", partial(torch.compile, backend=backend)),
        ):
            yield
    finally:
        reset_compiler()


def reset_compiler():
    torch.compiler.reset()
    decoder._compile_forward.cache_clear()
    logprobs._compile_chunk_function.cache_clear()
    tree_attention._compile_flex.cache_clear()


def count_graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]
