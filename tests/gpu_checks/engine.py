"""Compares the local engine's log-probs on this device with PEFT's."""

import asyncio
import copy

import torch

from support.flat import compute_reference_logprobs, load_peft_model
from support.models import FAMILIES, create_random_lora, create_tiny_model
from tiltyard.models.causal_lm import CausalLM
from tiltyard.rollout.engines.base import SamplingRequest
from tiltyard.rollout.engines.local.engine import LocalEngine

PROMPTS = [(*range(3, 90), 4), (*range(3, 90), 5), (7, 8), (*range(3, 40), 9), (7,)]


def measure_mismatch(model, dtype, token_count=12):
    """Return the engine, and its mean log-prob error over three adapters and the base."""
    loras = {"a": create_random_lora(model, 0), "b": create_random_lora(model, 1), None: None}
    loras["c"] = create_random_lora(model, 2, rank=8)
    requests = [
        SamplingRequest(prompt, name) for prompt, name in zip(PROMPTS, [*loras, "a"], strict=True)
    ]
    engine = LocalEngine(CausalLM(copy.deepcopy(model).to(dtype)), 512)

    async def sample_replies():
        for name in filter(None, loras):
            await engine.load_adapter(name, loras[name].to_adapter("tiny"))
        return await asyncio.gather(
            *(engine.generate(request, token_count, (), 0) for request in requests)
        )

    errors = []
    for request, reply in zip(requests, asyncio.run(sample_replies()), strict=True):
        reference = load_peft_model(model, loras[request.adapter]) if request.adapter else model
        expected = compute_reference_logprobs(reference, request.prompt_ids, reply.token_ids)
        errors += [abs(a - b) for a, b in zip(reply.logprobs, expected, strict=True)]
    return engine, sum(errors) / len(errors)


def check_engine(device, dtype):
    cases = [(family, settings, torch.float32) for family, settings in FAMILIES.items()]
    # Qwen2.5-7B's groups of seven heads, and a width that is no power of two.
    cases.append(("qwen2", {"num_attention_heads": 7, "head_dim": 96}, torch.float32))
    cases += [(family, FAMILIES[family], dtype) for family in ("llama", "gemma2", "qwen3_moe")]
    # Experts may fail their graph capture, which must not disturb another case.
    for family, settings, case_dtype in sorted(cases, key=lambda case: "moe" in case[0]):
        engine, error = measure_mismatch(
            create_tiny_model(family, **settings).to(device), case_dtype
        )
        name, tolerance = f"{family}, {case_dtype}", 1e-4 if case_dtype == torch.float32 else 0.05
        yield f"{name}: mean log-prob error", error, tolerance
        if device.type == "cuda" and "moe" not in family:
            yield f"{name}: decodes without CUDA graphs", not engine._runner.uses_graphs, 0
