"""Micro-batch sizes derived from free memory, and recovery from out-of-memory errors."""

import math

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import AutoConfig, AutoModelForCausalLM

from support.flat import (
    compute_relative_error,
    create_accumulator,
    make_random_samples,
    make_sample,
)
from support.learner_steps import make_group, make_learner
from support.memory import limit_tree_size
from support.models import create_random_lora, create_tiny_model
from tiltyard import RunError
from tiltyard.configs.schema import LearnerConfig
from tiltyard.doctor.reference import copy_trainable
from tiltyard.learner.distributed import SINGLE_PROCESS
from tiltyard.learner.losses.ppo import Objective
from tiltyard.learner.memory import ADAPTER_COPY_COUNT, ActivationMemory
from tiltyard.learner.planner import USABLE_FRACTION, MicroBatchPlanner
from tiltyard.models.causal_lm import CausalLM


@pytest.fixture(scope="module")
def memory():
    """The activation memory of Qwen2.5-7B in bfloat16."""
    shape = {"hidden_size": 3584, "intermediate_size": 18_944, "num_hidden_layers": 28}
    heads = {"num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152_064}
    with torch.device("meta"):
        config = AutoConfig.for_model("qwen2", **shape, **heads)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return ActivationMemory.from_model(model, is_compiled=True)


def create_planner(memory, gigabytes, **settings):
    return MicroBatchPlanner.from_free_bytes(memory, LearnerConfig(**settings), gigabytes * 1e9)


def build_sequences(prompt_length, reply_length, sequence_count):
    return [(0,) * prompt_length + (index + 1,) * reply_length for index in range(sequence_count)]


@pytest.mark.parametrize("gigabytes", [6, 12, 30, 60, 120])
@pytest.mark.parametrize("length", [200, 4000])
def test_the_default_micro_batch_fits_and_recomputes_the_fewest_layers(memory, gigabytes, length):
    planner = create_planner(memory, gigabytes)
    node_count = planner.select_node_count(build_sequences(length - 100, 100, 200))
    layer_count = planner.get_recomputed_layer_count(node_count)
    assert node_count >= max(2048, length)
    assert memory.get_bytes(node_count, layer_count) <= gigabytes * 1e9
    if layer_count:
        assert memory.get_bytes(node_count, layer_count - 1) > planner.free_bytes


def test_short_turns_get_smaller_trees_instead_of_recomputation(memory):
    planner = create_planner(memory, 30)
    node_count = planner.select_node_count(build_sequences(100, 100, 500))
    assert node_count < 16_384
    assert planner.get_recomputed_layer_count(node_count) == 0


def test_long_shared_prompts_get_recomputation_instead_of_splits(memory):
    planner = create_planner(memory, 30)
    assert planner.select_node_count(build_sequences(8000, 500, 40)) >= 2 * 8500


def test_the_config_overrides_the_plan(memory):
    sequences = build_sequences(8000, 500, 40)
    assert create_planner(memory, 30, micro_batch_tokens=77).select_node_count(sequences) == 77
    always, never = (create_planner(memory, 30, gradient_checkpointing=x) for x in (True, False))
    assert always.get_recomputed_layer_count(10) == 28
    assert never.get_recomputed_layer_count(10**6) == 0


def test_a_turn_that_cannot_be_split_recomputes_more_layers_after_running_out_of_memory(memory):
    planner = create_planner(memory, 120)
    assert planner.get_recomputed_layer_count(16_000) == 0
    planner.halve_micro_batch(16_000)
    layer_count = planner.get_recomputed_layer_count(16_000)
    assert memory.get_bytes(16_000, layer_count) < 0.55 * memory.get_bytes(16_000, 0)


@pytest.mark.parametrize("failing_epoch", [0, 1])
def test_running_out_of_memory_halves_the_micro_batch_and_takes_the_same_step(
    model_dir, caplog, failing_epoch
):
    groups = [make_group("one", make_random_samples(1, max_segment_length=8))]
    deltas, metrics = [], []
    for max_node_count in (math.inf, 60):
        learner, updates = make_learner(model_dir, SINGLE_PROCESS)[0], []
        initial_weights = torch.cat(
            [p.detach().flatten() for p in learner.loras["one"].parameters()]
        )
        with (
            register_optimizer_step_post_hook(lambda *_, updates=updates: updates.append(None)),
            limit_tree_size(max_node_count, lambda updates=updates: len(updates) >= failing_epoch),
        ):
            metrics.append(learner.train_step(1, groups).metrics)
        deltas.append(
            torch.cat([p.flatten() for p in learner.loras["one"].parameters()]) - initial_weights
        )
    assert caplog.text.count("learner.micro_batch_tokens = ") == 1
    assert metrics[1]["nodes/one"] > metrics[0]["nodes/one"]
    assert metrics[1]["loss/one"] == pytest.approx(metrics[0]["loss/one"], rel=1e-4)
    assert metrics[1]["grad_norm/one"] == pytest.approx(metrics[0]["grad_norm/one"], rel=1e-4)
    assert compute_relative_error(deltas[1], deltas[0]) < 1e-2


def test_a_turn_that_never_fits_ends_the_run_and_names_the_keys():
    causal_lm = CausalLM(create_tiny_model())
    accumulator = create_accumulator(causal_lm, [make_sample(range(3, 103), (5, 2))], Objective())
    lora = copy_trainable(create_random_lora(causal_lm.model, 0), causal_lm.device)
    with limit_tree_size(50), pytest.raises(RunError, match=r"101 tokens.*model\.context"):
        accumulator.accumulate_gradients(lora)


def test_the_plan_reserves_memory_for_copies_of_each_adapter(monkeypatch):
    monkeypatch.setattr("tiltyard.learner.planner.get_free_bytes", lambda _: 1e9)
    causal_lm = CausalLM(create_tiny_model())
    lora = create_random_lora(causal_lm.model, 0)
    planner = MicroBatchPlanner.from_causal_lm(causal_lm, LearnerConfig(), [lora, lora])
    reserved_bytes = 2 * ADAPTER_COPY_COUNT * sum(matrix.nbytes for matrix in lora.parameters())
    assert planner.free_bytes == USABLE_FRACTION * (1e9 - reserved_bytes)
