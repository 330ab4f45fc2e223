"""The check runs on PEFT here. `test_engines.py` runs it on vLLM."""

import asyncio
from dataclasses import replace

import pytest
import torch

from support.flat import load_peft_model
from support.models import VOCABULARY_SIZE, create_tiny_model
from tiltyard.models.layers.lora import Lora, get_target_shapes
from tiltyard.rollout.engines.vllm.adapter_check import find_ignored_layers


def run_check(model, targets, ignored_name):
    """Return the ignored patterns of an engine that drops `ignored_name` and adds 1% noise."""
    generator = torch.Generator().manual_seed(0)

    def add_noise(_module, _inputs, output):
        return output * (1 + 0.01 * torch.randn(output.shape, generator=generator))

    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(add_noise)

    async def compute_logits(probe, prompts, token_ids):
        layers = {name: pair for name, pair in probe.layers.items() if ignored_name not in name}
        lora = Lora.from_adapter(replace(probe, layers=layers))
        adapted = load_peft_model(model, lora) if layers else model
        with torch.no_grad():
            return adapted(torch.tensor(prompts)).logits[:, -1, token_ids].log_softmax(-1).tolist()

    adapter = Lora.initialize(get_target_shapes(model, targets), 4, 8.0, seed=0).to_adapter("tiny")
    return asyncio.run(find_ignored_layers(adapter, VOCABULARY_SIZE, compute_logits))


# The logits' standard deviations are 0.16, 0.8 and 4: no absolute threshold suits all three.
@pytest.mark.parametrize("head_scale", [0.2, 1, 5])
def test_only_the_ignored_layers_are_reported_despite_noise(head_scale):
    model = create_tiny_model("qwen3")
    model.lm_head.weight.data *= head_scale
    assert run_check(model, None, "k_proj") == ["model.layers.*.self_attn.k_proj"]


def test_an_adapter_of_a_single_layer_passes():
    model = create_tiny_model("qwen3", initializer_range=0.02)
    assert run_check(model, ["layers.0.self_attn.q_proj"], "k_proj") == []
