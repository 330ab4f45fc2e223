import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.flex_on_cpu import use_flex_on_cpu
from support.models import create_random_lora, create_tiny_model
from tiltyard.configs.schema import ModelConfig
from tiltyard.learner.decoder import compile_layers
from tiltyard.models.causal_lm import CausalLM
from tiltyard.rollout.engines.local.onednn import prepack_weights

TOKENS = torch.arange(3, 23)


def compute_logits(causal_lm):
    def attend_causally(layer, query, key, value):
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=layer.scale, enable_gqa=True
        )

    hidden = causal_lm.compute_hidden_states(TOKENS, torch.arange(len(TOKENS)), attend_causally)
    return causal_lm.compute_logits(hidden)


def compute_gradient(causal_lm, lora):
    parameters = [matrix.requires_grad_() for matrix in lora.parameters()]
    with causal_lm.use_lora(lora):
        gradients = torch.autograd.grad(compute_logits(causal_lm).square().mean(), parameters)
    return torch.cat([gradient.flatten() for gradient in gradients])


@pytest.fixture(params=["none", "nf4"])
def causal_lm(request, model_dir):
    config = ModelConfig(name=str(model_dir), dtype="float32", quantization=request.param)
    return CausalLM.load(config, torch.device("cpu"))


def test_a_copy_shares_parameters_and_quantization_scales_but_no_module_or_config(causal_lm):
    clone = causal_lm.copy_with_shared_weights()
    for actual, expected in zip(clone.model.modules(), causal_lm.model.modules(), strict=True):
        assert actual is not expected
        assert getattr(actual, "config", clone.model.config) is clone.model.config
        assert getattr(actual, "quant_state", None) is getattr(expected, "quant_state", None)
    assert list(map(id, clone.model.parameters())) == list(map(id, causal_lm.model.parameters()))
    assert set(clone.layers) <= set(clone.model.modules())
    causal_lm.model.set_attn_implementation("eager")
    assert clone.model.config._attn_implementation != "eager"


def test_a_copy_does_not_inherit_the_active_adapter(causal_lm):
    expected = compute_logits(causal_lm)
    with causal_lm.use_lora(create_random_lora(causal_lm.model, 0)):
        assert torch.equal(compute_logits(causal_lm.copy_with_shared_weights()), expected)
        assert not torch.allclose(compute_logits(causal_lm), expected)


def run_beside_inference(causal_lm, function):
    """Return `function()`, and check that a prepacked copy computes correctly in the meantime."""
    clone, lora = causal_lm.copy_with_shared_weights(), create_random_lora(causal_lm.model, 1)
    with causal_lm.use_lora(lora):
        expected = compute_logits(causal_lm)
    prepack_weights(clone.model)
    started, finished = threading.Event(), threading.Event()

    @torch.inference_mode()
    def run_inference():
        with clone.use_lora(lora):
            started.set()
            while not finished.wait(0.005):
                assert torch.allclose(compute_logits(clone), expected, atol=1e-4)

    with ThreadPoolExecutor(1) as executor:
        inference = executor.submit(run_inference)
        try:
            assert started.wait(60)
            result = function()
        finally:
            finished.set()
        inference.result()
    return result


def test_the_original_trains_while_a_prepacked_copy_runs_another_adapter(causal_lm):
    lora = create_random_lora(causal_lm.model, 0)
    expected = compute_gradient(causal_lm, lora)
    gradients = run_beside_inference(
        causal_lm, lambda: [compute_gradient(causal_lm, lora) for _ in range(20)]
    )
    assert all(torch.allclose(gradient, expected, atol=1e-6) for gradient in gradients)


@pytest.mark.slow
def test_the_original_compiles_while_a_copy_runs():
    causal_lm = CausalLM(create_tiny_model(num_hidden_layers=1))
    lora = create_random_lora(causal_lm.model, 0)
    with use_flex_on_cpu():
        run_beside_inference(causal_lm, lambda: compile_layers(causal_lm, [lora]))
    assert causal_lm.is_compiled
    assert not causal_lm.copy_with_shared_weights().is_compiled
