"""Times the learner's gradient on a GPU, against flat batches and transformers with PEFT and Liger.

Weights and tokens are random. It needs neither Ray nor vLLM, and runs from a checkout as
`PYTHONPATH=src python benchmarks/gpu_learner.py qwen3-4b`.
"""

import argparse
import gc
import itertools
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from harness import ALPHA, RANK, RunnerProcess, Timing, format_ratios, run_rounds, wait_for_enter
from peft import LoraConfig, get_peft_model
from shapes import SHAPES, build_model
from torch.nn.attention import SDPBackend, sdpa_kernel
from workloads import (
    TokenSampler,
    Turns,
    build_samples,
    build_shared_turns,
    build_transcript_turns,
    build_unshared_turns,
    count_tokens,
    create_token_sampler,
    remove_sharing,
)

from tiltyard.configs.schema import LearnerConfig
from tiltyard.doctor.reference import copy_trainable
from tiltyard.learner.decoder import compile_layers
from tiltyard.learner.gradient import GradientAccumulator
from tiltyard.learner.losses.ppo import Objective
from tiltyard.learner.planner import MicroBatchPlanner
from tiltyard.learner.prefix_tree import pack_sequences
from tiltyard.models.causal_lm import CausalLM
from tiltyard.models.device import resolve_dtype, use_expandable_segments
from tiltyard.models.layers.lora import Lora, get_target_shapes

WORKLOADS: dict[str, dict[str, Callable[[TokenSampler], Turns]]] = {
    "cpu": {"transcript": partial(build_transcript_turns, context_length=512, game_count=1)},
    "cuda": {
        "flat": lambda sample_tokens: [(sample_tokens(1), sample_tokens(16_384)) for _ in range(2)],
        "unshared": partial(build_unshared_turns, prompt_count=32),
        "shared": partial(build_shared_turns, prompt_count=32),
        "transcript": partial(build_transcript_turns, context_length=8192, game_count=2),
    },
}
# A flat token's cost does not depend on the number of turns, so flat runs get about this many.
FLAT_TOKEN_COUNT = 50_000
# The baseline's micro-batch. A longer sequence runs alone, with every layer recomputed.
BASELINE_TOKEN_COUNT = 8192
BASELINE_KERNELS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


class LearnerRunner:
    """Holds its model only while it is timed, so that each runner has all of the GPU's memory."""

    def __init__(self, shape: str, device: torch.device) -> None:
        use_expandable_segments(device)
        self._shape, self._device = shape, device

    def time_gradient(
        self, turns: Turns, recompute: bool | None = None, **overrides: Any
    ) -> Timing:
        """Time the second of two gradients of `turns`."""
        device = self._device
        model = build_model(self._shape, device, resolve_dtype("auto", device), **overrides)
        compute_gradient = self._create_gradient_function(model, recompute)
        compute_gradient(turns)
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        start_time = time.perf_counter()
        compute_gradient(turns)
        seconds, peak_bytes = time.perf_counter() - start_time, torch.cuda.max_memory_allocated()
        del model, compute_gradient
        gc.collect()
        torch.cuda.empty_cache()
        return Timing(seconds, count_tokens(turns), peak_bytes)

    def _create_gradient_function(
        self, model: Any, recompute: bool | None
    ) -> Callable[[Turns], object]:
        """Return a function that computes a gradient, and returns once the device has finished."""
        raise NotImplementedError


class TiltyardRunner(LearnerRunner):
    def _create_gradient_function(
        self, model: Any, recompute: bool | None
    ) -> Callable[[Turns], object]:
        causal_lm = CausalLM(model)
        lora = Lora.initialize(get_target_shapes(model), RANK, ALPHA, seed=0, b_std=0.01)
        lora = copy_trainable(lora, model.device)
        if model.device.type == "cuda":
            compile_layers(causal_lm, [lora])
            if not causal_lm.is_compiled:
                raise RuntimeError("The model failed a start-up probe, so it is not timed.")
        config = LearnerConfig(gradient_checkpointing=recompute)
        planner = MicroBatchPlanner.from_causal_lm(causal_lm, config, [lora])

        def compute_gradient(turns: Turns) -> object:
            return GradientAccumulator(
                causal_lm, build_samples(turns), Objective(), planner
            ).accumulate_gradients(lora)

        return compute_gradient


class BaselineRunner(LearnerRunner):
    """Cross-entropy on the replies, with no padding, cuDNN's attention and bfloat16 adapters."""

    def _create_gradient_function(
        self, model: Any, recompute: bool | None
    ) -> Callable[[Turns], object]:
        cross_entropy: Any = torch.nn.CrossEntropyLoss()
        if model.device.type == "cuda":
            from liger_kernel import transformers as liger

            apply_kernels = getattr(liger, f"apply_liger_kernel_to_{model.config.model_type}")
            apply_kernels(model=model, fused_linear_cross_entropy=False)
            # Full logits with the in-place kernel take more memory and less time than chunks.
            cross_entropy = liger.LigerCrossEntropyLoss()
        config = LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
        get_peft_model(model, config, autocast_adapter_dtype=False).train()

        def compute_gradient(turns: Turns) -> object:
            losses = []
            for lengths, same_length_turns in itertools.groupby(
                turns, lambda turn: tuple(map(len, turn))
            ):
                rows = torch.tensor(
                    [prompt + reply for prompt, reply in same_length_turns], device=model.device
                )
                if sum(lengths) > BASELINE_TOKEN_COUNT:
                    model.gradient_checkpointing_enable({"use_reentrant": False})
                for ids in rows.split(max(1, BASELINE_TOKEN_COUNT // sum(lengths))):
                    with sdpa_kernel(BASELINE_KERNELS, set_priority=True):
                        hidden_states = model.model(input_ids=ids[:, :-1], use_cache=False)[0]
                        logits = model.lm_head(hidden_states[:, lengths[0] - 1 :].flatten(0, 1))
                        loss = cross_entropy(logits, ids[:, lengths[0] :].flatten())
                        del logits
                        loss.backward()
                    losses.append(loss.detach())
            return torch.stack(losses).sum().item()

        return compute_gradient


def subsample_turns(turns: Turns) -> Turns:
    """Return the first game of a transcript, or else the first `FLAT_TOKEN_COUNT` tokens."""
    if len({len(prompt) for prompt, _ in turns}) > 1:
        return turns[:12]
    return turns[: max(1, len(turns) * FLAT_TOKEN_COUNT // count_tokens(turns))]


def count_flops(shape: str, turns: Turns) -> float:
    """Return the FLOPs of both passes over one tree, with frozen weights and no recomputation."""
    model = build_model(shape, torch.device("meta"), torch.bfloat16)
    config = model.config
    [tree] = pack_sequences([prompt + reply[:-1] for prompt, reply in turns], max_node_count=2**62)
    weight_count = sum(rows * columns for rows, columns in get_target_shapes(model).values())
    head_product_count = (
        config.hidden_size * config.vocab_size * sum(len(reply) for _, reply in turns)
    )
    attention_width = config.num_attention_heads * config.head_dim * config.num_hidden_layers
    return (
        4.0 * (weight_count * len(tree) + head_product_count)
        + 12.0 * np.sum(tree.depths + 1) * attention_width
    )


def format_rate(timings: list[Timing]) -> str:
    rate = statistics.median(timing.unit_count / timing.seconds for timing in timings)
    return f"{rate:,.0f} tokens/s in {max(t.peak_bytes for t in timings) / 2**30:.1f} GiB"


def get_speedups(fast: list[Timing], slow: list[Timing]) -> list[float]:
    return [
        b.seconds / b.unit_count * a.unit_count / a.seconds for a, b in zip(fast, slow, strict=True)
    ]


def compare_runners(
    name: str, turns: Turns, tiltyard: RunnerProcess, baseline: RunnerProcess, arguments: Any
) -> None:
    flat_turns = subsample_turns(turns)
    variants = {
        "flat": partial(tiltyard.call_method, "time_gradient", turns, True),
        "transcript": partial(tiltyard.call_method, "time_gradient", remove_sharing(flat_turns)),
    }
    functions = [
        partial(tiltyard.call_method, "time_gradient", turns),
        partial(baseline.call_method, "time_gradient", flat_turns),
    ]
    functions += [variants[name]] if name in variants else []
    timings, baseline_timings, *variant_timings = run_rounds(arguments.rounds, *functions)
    flops = count_flops(arguments.shape, turns)
    teraflops = flops / statistics.median(timing.seconds for timing in timings) / 1e12
    print(f"{name}: {format_rate(timings)}, {teraflops:.0f} TFLOP/s of needed work")
    speedup = format_ratios(get_speedups(timings, baseline_timings))
    print(
        f"{name}: the baseline has {format_rate(baseline_timings)}; speed-up {speedup}", flush=True
    )
    if name == "flat":
        print(f"{name}: with every layer recomputed, {format_rate(variant_timings[0])}", flush=True)
    if name == "transcript":
        speedups = get_speedups(timings, variant_timings[0])
        flop_ratio = count_flops(arguments.shape, remove_sharing(turns)) / flops
        print(
            f"{name}: with no sharing, {format_rate(variant_timings[0])}; speed-up "
            f"{format_ratios(speedups)}, or {statistics.median(speedups) / flop_ratio:.0%} of the "
            f"ratio of FLOPs, {flop_ratio:.2f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("workloads", nargs="*", help="default: all")
    parser.add_argument("--device", choices=WORKLOADS, default="cuda")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--pause", action="store_true", help="wait for Enter before timing")
    arguments = parser.parse_args()
    device, builders = torch.device(arguments.device), WORKLOADS[arguments.device]
    vocabulary_size = build_model(arguments.shape, torch.device("meta"), torch.bfloat16).vocab_size
    workloads = {
        name: builders[name](create_token_sampler(vocabulary_size, seed=0))
        for name in arguments.workloads or builders
    }

    def start_runner(runner_class: type[LearnerRunner]) -> RunnerProcess:
        runner = RunnerProcess(runner_class, arguments.shape, device)
        for turns in workloads.values():  # Kernels are compiled on two layers.
            runner.call_method("time_gradient", subsample_turns(turns), num_hidden_layers=2)
        return runner

    with ThreadPoolExecutor() as threads:
        tiltyard, baseline = threads.map(start_runner, (TiltyardRunner, BaselineRunner))
    with tiltyard, baseline:
        wait_for_enter(arguments.pause)
        print(f"{arguments.shape}, LoRA of rank {RANK}, torch {torch.__version__}")
        for name, turns in workloads.items():
            compare_runners(name, turns, tiltyard, baseline, arguments)


if __name__ == "__main__":
    main()
