"""Checks the learner's memory estimate, and its recovery from out-of-memory errors."""

import random
from contextlib import nullcontext

import torch
from shapes import build_model

from support.flat import (
    compute_relative_error,
    create_planner,
    flatten_gradients,
    make_sample,
)
from support.memory import LargestTensorTracker, limit_tree_size
from support.models import create_random_lora, create_tiny_model
from tiltyard.doctor.reference import copy_trainable
from tiltyard.learner.decoder import compile_layers
from tiltyard.learner.gradient import GradientAccumulator
from tiltyard.learner.losses.ppo import Objective
from tiltyard.models.causal_lm import CausalLM


def build_samples(sample_count, length, vocabulary_size):
    rng = random.Random(0)
    replies = [rng.choices(range(vocabulary_size), k=length) for _ in range(sample_count)]
    return [make_sample([3], reply, [-12] * length) for reply in replies]


def compute_gradient(causal_lm, lora, samples, planner):
    lora = copy_trainable(lora, causal_lm.device)
    GradientAccumulator(causal_lm, samples, Objective(), planner).accumulate_gradients(lora)
    return flatten_gradients(lora)


def check_memory(device, dtype):
    if device.type == "cpu":
        causal_lm, samples = (
            CausalLM(create_tiny_model(vocab_size=150_000)),
            build_samples(4, 250, 150_000),
        )
        with LargestTensorTracker() as largest_tensor:
            compute_gradient(
                causal_lm,
                create_random_lora(causal_lm.model, 0),
                samples,
                create_planner(causal_lm),
            )
        yield (
            "largest tensor over all logits",
            largest_tensor.max_element_count / (4 * 250 * 150_000),
            0.2,
        )
        return
    causal_lm = CausalLM(build_model("qwen3-0.6b", device, dtype, num_hidden_layers=8))
    lora = create_random_lora(causal_lm.model, 0, rank=16, b_std=0.01).to(device)
    samples = build_samples(16, 512, causal_lm.vocabulary_size)
    for mode in ("eager", "compiled"):
        if mode == "compiled":
            compile_layers(causal_lm, [lora])
        for recompute in (False, True):
            planner = create_planner(causal_lm, 8192, recompute)
            compute_gradient(causal_lm, lora, samples, planner)  # Compiling takes memory too.
            torch.cuda.reset_peak_memory_stats()
            start_bytes = torch.cuda.memory_allocated()
            compute_gradient(causal_lm, lora, samples, planner)
            peak_bytes = torch.cuda.max_memory_allocated() - start_bytes
            ratio = peak_bytes / planner.memory.get_bytes(8192, 8 * recompute)
            name = f"{mode}, recompute={recompute}"
            yield f"{name}: peak memory over its estimate", ratio, 1
            yield f"{name}: estimate over peak memory", 1 / ratio, 2


def check_out_of_memory(device, dtype):
    """On a GPU the allocator runs out of memory. On a CPU, the error is simulated."""
    causal_lm = CausalLM(
        create_tiny_model(num_hidden_layers=8, intermediate_size=512).to(device, dtype)
    )
    lora = create_random_lora(causal_lm.model, 0).to(device)
    is_on_gpu = device.type == "cuda"
    samples = build_samples(512 if is_on_gpu else 8, 128, causal_lm.vocabulary_size)
    node_count = 128 * len(samples)
    if is_on_gpu:
        compile_layers(causal_lm, [lora])
    expected = compute_gradient(causal_lm, lora, samples, create_planner(causal_lm, node_count))
    planner = create_planner(causal_lm, node_count)
    if is_on_gpu:
        torch.cuda.empty_cache()
        limit_bytes = torch.cuda.memory_reserved() + planner.memory.get_bytes(node_count // 4, 0)
        torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info()[1])
    with nullcontext() if is_on_gpu else limit_tree_size(node_count // 4):
        actual = compute_gradient(causal_lm, lora, samples, planner)
    yield "micro-batch over the first", planner.list_node_counts(128)[0] / node_count, 0.5
    yield (
        "gradient error",
        compute_relative_error(actual, expected),
        1e-4 if dtype == torch.float32 else 0.02,
    )
