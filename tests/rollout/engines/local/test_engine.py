import asyncio
import gc
import random

import pytest
import torch

from support.flat import compute_reference_logprobs
from support.models import create_random_lora, create_tiny_model
from tiltyard.models.causal_lm import CausalLM
from tiltyard.models.layers.lora import Lora
from tiltyard.rollout.engines.base import EngineError, SamplingRequest
from tiltyard.rollout.engines.local.engine import LocalEngine


def generate_all(engine, prompts, max_tokens):
    async def run_requests():
        requests = (
            engine.generate(SamplingRequest(prompt), max_tokens, (), seed)
            for seed, prompt in enumerate(prompts)
        )
        return await asyncio.gather(*requests)

    return asyncio.run(run_requests())


def test_a_shared_prefix_is_computed_once_and_cached():
    engine = LocalEngine(CausalLM(create_tiny_model()), 4096)
    prompts = [(*range(3, 303), 310 + index % 4) for index in range(200)]
    generate_all(engine, prompts, 1)
    assert engine.get_stats().prompt_tokens - engine.get_stats().cached_tokens == 300 + 4
    generate_all(engine, [(*prompts[0], 5, 6)], 1)
    assert engine.get_stats().prompt_tokens - engine.get_stats().cached_tokens == 300 + 4 + 2


@pytest.mark.parametrize("capacity", [400, 700, 100_000])
def test_log_probs_stay_correct_while_a_small_cache_evicts(capacity):
    rng, reference = random.Random(capacity), create_tiny_model()
    prefixes = [rng.choices(range(3, 9), k=350) for _ in range(4)]
    prompts = [
        (
            *rng.choice(prefixes)[: rng.randint(1, 350)],
            *rng.choices(range(3, 9), k=rng.randint(0, 9)),
        )
        for _ in range(60)
    ]
    engine = LocalEngine(CausalLM(create_tiny_model()), capacity)
    for prompt, output in zip(prompts, generate_all(engine, prompts, 6), strict=True):
        expected = compute_reference_logprobs(reference, prompt, output.token_ids)
        assert output.logprobs == pytest.approx(expected, abs=1e-4)
    assert engine.cache.unpinned_count == capacity


@pytest.mark.slow
def test_unloading_a_thousand_versions_leaks_no_slot_or_adapter():
    model = create_tiny_model()
    engine, adapter = (
        LocalEngine(CausalLM(model), 4096),
        create_random_lora(model, 0).to_adapter("tiny"),
    )

    def count_loras():
        gc.collect()
        return sum(type(value) is Lora for value in gc.get_objects())

    async def load_versions():
        for version in range(1000):
            await engine.load_adapter(str(version), adapter)
            await engine.compute_next_logits((3, 4, 5), str(version), (6, 7))
            await engine.unload_adapter(str(version))

    expected_count = count_loras()
    asyncio.run(load_versions())
    assert (len(engine.cache), count_loras()) == (0, expected_count)


def test_weights_that_are_not_finite_are_an_engine_error():
    model = create_tiny_model()
    engine, lora = LocalEngine(CausalLM(model), 4096), create_random_lora(model, 0, b_std=torch.nan)

    async def run_requests():
        await engine.load_adapter("bad", lora.to_adapter("tiny"))
        request = SamplingRequest((3, 4), "bad")
        with pytest.raises(EngineError, match="not finite"):
            await engine.sample_choice(request, ((5, 2), (6, 2)), 0)
        with pytest.raises(EngineError, match="not finite"):
            await engine.generate(request, 3, (), 0)

    asyncio.run(run_requests())
