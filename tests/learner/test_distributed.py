"""Compares two learner processes with one learner, and with PEFT on flat sequences."""

import pickle

import pytest
import torch

from support.flat import compute_flat_gradient, compute_relative_error, load_peft_model
from support.learner_steps import (
    CPU,
    LAYOUTS,
    LOSS_SETTINGS,
    STEPS,
    make_learner,
    run_rank,
    run_steps,
)
from support.models import create_random_lora, create_tiny_model
from support.runs import make_run_spec
from tiltyard import InputError
from tiltyard.learner.distributed import (
    SINGLE_PROCESS,
    DistributedContext,
    join_process_group,
    start_rendezvous_store,
)
from tiltyard.learner.losses.ppo import Objective
from tiltyard.learner.sharding import load_causal_lm

pytestmark = pytest.mark.slow

MODEL = create_tiny_model(tie_word_embeddings=True)
parametrize_layouts = pytest.mark.parametrize("layout", LAYOUTS)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("distributed")
    MODEL.save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def expected_steps(model_directory):
    """The steps of a single learner."""
    return run_steps(make_learner(model_directory, SINGLE_PROCESS)[0])


@pytest.fixture(scope="module")
def rank_results(model_directory):
    """The results of `run_rank` for two ranks."""
    _store, port = start_rendezvous_store("127.0.0.1")
    torch.multiprocessing.spawn(run_rank, (2, port, model_directory), nprocs=2, daemon=True)
    return [pickle.loads((model_directory / f"{rank}.pickle").read_bytes()) for rank in range(2)]


@parametrize_layouts
def test_two_learners_give_the_gradients_and_metrics_of_one(expected_steps, rank_results, layout):
    assert [len(step.gradients) for step in expected_steps.values()] == [4, 2, 0, 2]
    for name, expected in expected_steps.items():
        actual = rank_results[0][layout]["steps"][name]
        for gradients in zip(actual.gradients, expected.gradients, strict=True):
            assert compute_relative_error(*gradients) < 1e-4
        assert actual.result.advantages == expected.result.advantages
        for key, value in expected.result.metrics.items():
            if not key.startswith(("seconds/", "nodes/")):
                assert actual.result.metrics[key] == pytest.approx(value, rel=1e-4, abs=1e-6), key


def test_two_learners_give_each_policy_the_flat_gradient(model_directory, rank_results):
    learner = make_learner(model_directory, SINGLE_PROCESS)[0]
    for seed, policy in enumerate(["one", "two"]):
        samples = learner.build_samples(policy, STEPS["unequal loads"])
        lora = create_random_lora(MODEL, seed)
        _, expected = compute_flat_gradient(
            MODEL, lora, samples, Objective(**LOSS_SETTINGS), reference=load_peft_model(MODEL, lora)
        )
        for results in rank_results[1].values():
            first_epoch_gradient = results["steps"]["unequal loads"].gradients[2 * seed]
            assert compute_relative_error(first_epoch_gradient, expected) < 1e-4


@parametrize_layouts
def test_learners_end_every_step_with_identical_state_and_results(rank_results, layout):
    first, second = (results[layout]["steps"] for results in rank_results)
    for name in STEPS:
        assert torch.equal(first[name].state, second[name].state)
        assert first[name].result == second[name].result


@parametrize_layouts
def test_a_non_finite_gradient_on_one_rank_is_skipped_by_all(rank_results, layout):
    for steps in (results[layout]["steps"] for results in rank_results):
        assert steps["not finite"].result.metrics["skipped/two"] == 2
        assert torch.equal(steps["not finite"].state, steps["one turn"].state)


def test_when_one_learner_runs_out_of_memory_both_halve_their_micro_batches(rank_results):
    first, second = (results["out of memory"]["node_counts"] for results in rank_results)
    assert first == second
    assert first[0] <= 50


def test_even_a_single_micro_batch_is_partitioned(expected_steps, rank_results):
    steps = rank_results[0]["data-parallel"]["steps"]
    assert expected_steps["unequal loads"].result.metrics["nodes/two"] < 100
    for policy in ("one", "two"):
        assert 1 < steps["unequal loads"].result.metrics[f"imbalance/{policy}"] < 1.3
    assert steps["one turn"].result.metrics["imbalance/one"] == 2


def test_sharded_learners_hold_half_of_the_layer_weights_and_run_equal_passes(rank_results):
    total_bytes = sum(weight.nbytes for weight in MODEL.model.layers.parameters())
    assert rank_results[0]["data-parallel"]["passes"] != rank_results[1]["data-parallel"]["passes"]
    for layout in ("sharded", "sharded, recomputing"):
        assert [results[layout]["bytes"] for results in rank_results] == [total_bytes / 2] * 2
        assert rank_results[0][layout]["passes"] == rank_results[1][layout]["passes"]


def test_sharding_a_4_bit_base_is_rejected(model_dir):
    config = make_run_spec(model_dir).config
    model = config.model.model_copy(update={"quantization": "nf4"})
    learner = config.learner.model_copy(update={"shard": True, "count": 2})
    config = config.model_copy(update={"model": model, "learner": learner})
    with pytest.raises(InputError, match="cannot split a 4-bit base"):
        load_causal_lm(config, CPU, DistributedContext(0, 2))


def test_nccl_is_bound_to_the_learners_gpu_and_not_to_its_rank(monkeypatch):
    arguments = {}
    monkeypatch.setattr(
        torch.distributed, "init_process_group", lambda _, **options: arguments.update(options)
    )
    _store, port = start_rendezvous_store("127.0.0.1")
    join_process_group(0, 2, "127.0.0.1", port, torch.device("cuda:1"))
    assert arguments["device_id"] == torch.device("cuda:1")
