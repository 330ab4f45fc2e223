"""Compares a 4-bit base with PEFT on a model that transformers quantized."""

import asyncio
import json
import sys

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from support.flat import (
    compute_flat_gradient,
    compute_reference_logprobs,
    compute_relative_error,
    compute_tree_gradient,
    make_random_samples,
    make_sample,
)
from support.learner_steps import CPU, LOSS_SETTINGS, make_group
from support.models import create_byte_tokenizer, create_random_lora, create_tiny_model
from support.runs import make_config, make_run_spec, write_config
from tiltyard import InputError
from tiltyard.configs.schema import ModelConfig
from tiltyard.learner.learner import Learner
from tiltyard.learner.losses.ppo import Objective
from tiltyard.lifecycle.export import write_export
from tiltyard.models.causal_lm import CausalLM
from tiltyard.records.checkpoints import begin_attempt
from tiltyard.records.run_directory import RunDirectory
from tiltyard.rollout.engines.base import SamplingRequest
from tiltyard.rollout.engines.local.engine import LocalEngine

PROMPT = tuple(range(3, 20))


def load_quantized(directory):
    return CausalLM.load(ModelConfig(name=str(directory), dtype="float32", quantization="nf4"), CPU)


def load_reference(directory):
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model = AutoModelForCausalLM.from_pretrained(directory, quantization_config=nf4, device_map=CPU)
    for layer in model.modules():  # That kernel computes in bfloat16, and has no backward pass.
        layer.support_avx512bf16_for_cpu = False
    return model


def test_the_weights_equal_those_of_vllms_quantization_call(model_dir):
    model, original = load_quantized(model_dir).model, create_tiny_model()
    for name in create_random_lora(original, 0).layers:
        actual, weight = model.get_submodule(name).weight, original.get_submodule(name).weight
        expected = quantize_4bit(weight.data, compress_statistics=True, quant_type="nf4")
        assert torch.equal(
            dequantize_4bit(actual.data, actual.quant_state), dequantize_4bit(*expected)
        )
    assert torch.equal(model.lm_head.weight, original.lm_head.weight)


def test_the_gradient_equals_pefts_even_on_a_cpu_with_an_inference_kernel(model_dir, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    causal_lm, objective = load_quantized(model_dir), Objective(**LOSS_SETTINGS)
    lora, samples = create_random_lora(causal_lm.model, 0), make_random_samples(0, turn_count=6)
    _, actual = compute_tree_gradient(causal_lm, lora, samples, objective, 100, recompute=True)
    _, expected = compute_flat_gradient(load_reference(model_dir), lora, samples, objective)
    assert causal_lm.supports_packing
    assert compute_relative_error(actual, expected) < 1e-4


def test_a_4_bit_base_trains_and_both_exports_match_the_engine(model_dir, tmp_path):
    samples = [make_sample(PROMPT, (token,), [-9], reward) for token, reward in [(7, 1), (8, 0)]]
    learner = Learner(make_run_spec(model_dir).config, load_quantized(model_dir))
    for step in range(1, 4):
        learner.train_step(step, [make_group("main", samples)])

    async def sample_reply():
        engine = LocalEngine(load_quantized(model_dir), 256)
        await engine.load_adapter("a", learner.get_weights()["main"])
        return await engine.generate(SamplingRequest(PROMPT, "a"), 9, (), 0)

    run, reply = RunDirectory(tmp_path / "run"), asyncio.run(sample_reply())
    run.path.mkdir()
    begin_attempt(run)
    create_byte_tokenizer().save_pretrained(run.tokenizer)
    write_config(
        run.config, make_config(model_dir, model__quantization="nf4", model__revision="v1")
    )
    for name in ("adapter", "merged"):
        write_export(run, learner.get_weights()["main"], tmp_path / name, merge=name == "merged")
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["revision"] == "v1"

    base_logprob = compute_reference_logprobs(load_reference(model_dir), PROMPT, (7,))[0]
    for model in (
        PeftModel.from_pretrained(load_reference(model_dir), tmp_path / "adapter"),
        AutoModelForCausalLM.from_pretrained(tmp_path / "merged"),
    ):
        assert compute_reference_logprobs(model, PROMPT, (7,))[0] > base_logprob + 1
        logprobs = compute_reference_logprobs(model, PROMPT, reply.token_ids)
        assert logprobs == pytest.approx(reply.logprobs, abs=1e-4)
    unquantized = PeftModel.from_pretrained(create_tiny_model(), tmp_path / "adapter")
    logprobs = compute_reference_logprobs(unquantized, PROMPT, reply.token_ids)
    assert logprobs != pytest.approx(reply.logprobs, abs=0.02)


def test_unsupported_quantization_is_rejected_with_the_fix(model_dir, tmp_path, monkeypatch):
    create_tiny_model("mixtral", num_local_experts=2).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r'experts\. Set it to "none"'):
        load_quantized(tmp_path)
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(InputError, match=r"tiltyard\[qlora\]"):
        load_quantized(model_dir)
