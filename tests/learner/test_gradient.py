"""Compares gradients over prefix trees with PEFT's on flat sequences."""

import asyncio
import copy
import random

import pytest
import torch

from support.flat import (
    compute_flat_gradient,
    compute_reference_logprobs,
    compute_relative_error,
    compute_tree_gradient,
    create_accumulator,
    load_peft_model,
    make_random_samples,
    make_sample,
)
from support.memory import LargestTensorTracker, SavedTensorTracker
from support.models import FAMILIES, add_large_keys, create_random_lora, create_tiny_model
from tiltyard import InputError
from tiltyard.configs.schema import ModelConfig
from tiltyard.doctor.reference import copy_trainable
from tiltyard.learner.losses.ppo import Objective
from tiltyard.learner.prefix_tree import pack_sequences
from tiltyard.learner.tree_attention import prepare_tree
from tiltyard.models.causal_lm import CausalLM
from tiltyard.models.metadata import resolve_context
from tiltyard.rollout.engines.base import SamplingRequest
from tiltyard.rollout.engines.local.engine import LocalEngine
from tiltyard.rollout.engines.local.onednn import prepack_lora, prepack_weights

FULL_OBJECTIVE = Objective(entropy=0.3, explore=0.2, text_entropy=0.1, kl=0.4, max_ratio=1.5)
# Convolutions and linear attention mix neighboring tokens, regardless of the attention mask.
HYBRID_FAMILIES = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": {
        "layer_types": ["linear_attention", "full_attention"],
        "mlp_only_layers": [0, 1],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
    },
}


def assert_tree_equals_flat(model, causal_lm, samples, node_counts):
    lora = create_random_lora(model, 0)
    expected_loss, expected_gradient = compute_flat_gradient(model, lora, samples, FULL_OBJECTIVE)
    for node_count in node_counts:
        loss, gradient = compute_tree_gradient(causal_lm, lora, samples, FULL_OBJECTIVE, node_count)
        assert compute_relative_error(gradient, expected_gradient) < 1e-4
        assert loss == pytest.approx(expected_loss, rel=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_random_forests_give_the_flat_gradient_at_every_tree_size(seed):
    samples = make_random_samples(seed, max_segment_length=120 if seed % 2 else 10)
    assert_tree_equals_flat(
        create_tiny_model(), CausalLM(create_tiny_model()), samples, (1, 64, 300, 10_000)
    )


def test_unrelated_prompts_in_one_micro_batch_do_not_attend_to_each_other():
    samples = [
        make_sample(range(3, 30), (5, 6, 2), [-6] * 3),
        make_sample(range(40, 60), (7, 2), [-6] * 2),
    ]
    assert_tree_equals_flat(create_tiny_model(), CausalLM(create_tiny_model()), samples, (10_000,))


def test_turns_longer_than_a_micro_batch_still_share_their_prompt():
    causal_lm, prompt = CausalLM(create_tiny_model()), [3] * 3000
    samples = [make_sample(prompt, (token_id, 2)) for token_id in range(4, 12)]
    assert create_accumulator(causal_lm, samples, Objective()).tree_node_count == 3000 + 8


def test_gradient_checkpointing_saves_memory_and_preserves_the_gradient():
    causal_lm, samples, results = CausalLM(create_tiny_model()), make_random_samples(1), []
    for recompute in (False, True):
        saved_tensors = SavedTensorTracker()
        with saved_tensors:
            _, gradient = compute_tree_gradient(
                causal_lm,
                create_random_lora(causal_lm.model, 0),
                samples,
                FULL_OBJECTIVE,
                300,
                recompute=recompute,
            )
        results.append((saved_tensors.max_element_count, gradient))
    assert results[1][0] < results[0][0] / 4
    assert compute_relative_error(results[1][1], results[0][1]) < 1e-6


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", FAMILIES | HYBRID_FAMILIES)
def test_learner_and_local_engine_match_each_familys_own_forward_pass(family, caplog):
    model = create_tiny_model(family, **(FAMILIES | HYBRID_FAMILIES)[family])
    causal_lm = CausalLM(copy.deepcopy(model))
    assert (
        causal_lm.supports_packing
        == (family in FAMILIES)
        == ("cannot share prefixes" not in caplog.text)
    )
    assert_tree_equals_flat(model, causal_lm, make_random_samples(0, turn_count=8), (100,))

    lora, prompts = create_random_lora(model, 0), [(*range(3, 20), token_id) for token_id in (4, 5)]
    prepack_weights(causal_lm.model)

    async def sample_replies():
        engine = LocalEngine(causal_lm, 256)
        await engine.load_adapter("a", lora.to_adapter("tiny"))
        return await asyncio.gather(
            *(engine.generate(SamplingRequest(p, "a"), 9, (), 0) for p in prompts)
        )

    for prompt, reply in zip(prompts, asyncio.run(sample_replies()), strict=True):
        expected = compute_reference_logprobs(load_peft_model(model, lora), prompt, reply.token_ids)
        assert reply.logprobs == pytest.approx(expected, abs=1e-4)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_prepacked_weights_in_bfloat16_give_pefts_logits(family):
    model, token_ids = create_tiny_model(family), torch.arange(3, 40)
    lora = create_random_lora(model, 0, rank=4, alpha=12)
    causal_lm = CausalLM(copy.deepcopy(model).bfloat16())
    prepack_weights(causal_lm.model)
    depths = torch.arange(len(token_ids))
    _, attention = prepare_tree(
        pack_sequences([tuple(token_ids.tolist())], 99)[0], causal_lm.device
    )
    with torch.no_grad(), causal_lm.use_lora(prepack_lora(lora, torch.bfloat16)):
        logits = causal_lm.compute_logits(
            causal_lm.compute_hidden_states(token_ids, depths, attention)
        )
        adapted_logits, base_logits = (
            m(token_ids[None]).logits[0] for m in (load_peft_model(model, lora), model)
        )
    assert (logits - adapted_logits).norm() < 0.1 * (base_logits - adapted_logits).norm()


def test_the_probe_detects_an_undeclared_layer_that_mixes_tokens():
    model = create_tiny_model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(1))
    assert not CausalLM(model).supports_packing


def test_large_keys_in_bfloat16_do_not_disable_packing():
    model = add_large_keys(create_tiny_model("qwen2"))
    token_ids = torch.arange(3, 20)[None]
    expected = model(token_ids).logits
    # The model uses eager attention, in which large keys amplify rounding errors.
    assert compute_relative_error(model.bfloat16()(token_ids).logits.float(), expected) > 0.1
    assert CausalLM(model).supports_packing


def test_rounding_does_not_hide_a_model_that_keeps_its_own_attention():
    model = create_tiny_model("bloom", initializer_range=0.02).bfloat16()
    assert not CausalLM(model).supports_packing


def test_the_context_ends_where_positions_would_depend_on_the_batch():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
    model = create_tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=64)
    assert resolve_context(ModelConfig(name="tiny"), model) == 64


def test_an_unsupported_lm_head_is_rejected():
    model = create_tiny_model()
    model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits * 2))
    with pytest.raises(InputError, match="computes its logits"):
        CausalLM(model)


@pytest.mark.slow
def test_long_replies_over_a_large_vocabulary_never_materialize_all_logits():
    model, rng = create_tiny_model(vocab_size=150_000), random.Random(0)
    samples = [make_sample([3], rng.choices(range(150_000), k=250), [-12] * 250) for _ in range(2)]
    causal_lm, saved_tensors = CausalLM(copy.deepcopy(model)), SavedTensorTracker()
    with LargestTensorTracker() as largest_tensor, saved_tensors:
        _, gradient = compute_tree_gradient(
            causal_lm, create_random_lora(model, 0), samples, Objective(), 2048
        )
    assert (
        max(largest_tensor.max_element_count, saved_tensors.max_element_count)
        <= 2**24
        < 500 * 150_000 / 4
    )
    expected_gradient = compute_flat_gradient(
        model, create_random_lora(model, 0), samples, Objective()
    )[1]
    assert compute_relative_error(gradient, expected_gradient) < 1e-4


def test_the_end_token_is_trained_although_it_is_the_pad_token():
    model = create_tiny_model(pad_token_id=2)
    lora = copy_trainable(create_random_lora(model, 0), model.device)
    sample = make_sample((3, 4), (2,), [-6])
    old_logprobs = compute_reference_logprobs(load_peft_model(model, lora), (3, 4), (2,))
    causal_lm = CausalLM(copy.deepcopy(model))
    create_accumulator(causal_lm, [sample], Objective(), 64).accumulate_gradients(lora)
    torch.optim.SGD(lora.parameters(), lr=0.01).step()
    new_logprobs = compute_reference_logprobs(load_peft_model(model, lora), (3, 4), (2,))
    assert new_logprobs[0] > old_logprobs[0] + 0.01
