"""Compares the learner's gradient on this device with PEFT's on flat sequences."""

import copy
import tempfile
from importlib.util import find_spec

import torch

from support.flat import (
    compute_flat_gradient,
    compute_relative_error,
    compute_tree_gradient,
    make_random_samples,
)
from support.flex_on_cpu import reset_compiler
from support.models import FAMILIES, add_large_keys, create_random_lora, create_tiny_model
from tiltyard.configs.schema import ModelConfig
from tiltyard.learner.decoder import compile_layers
from tiltyard.learner.distributed import DistributedContext
from tiltyard.learner.losses.ppo import Objective
from tiltyard.learner.sharding import _shard_layers
from tiltyard.models.causal_lm import CausalLM
from tiltyard.models.loader import load_base_model

OBJECTIVE = Objective(entropy=0.3, explore=0.2, text_entropy=0.1, kl=0.4)
SAMPLES = make_random_samples(1, max_segment_length=200)


def check_causal_lm(name, causal_lm, lora, expected, tolerance):
    """On a GPU, `causal_lm` is compiled first."""
    yield f"{name}: has no prefix tree", not causal_lm.supports_packing, 0
    if causal_lm.device.type == "cuda":
        compile_layers(causal_lm, [lora.to(causal_lm.device)])
        yield f"{name}: is not compiled", not causal_lm.is_compiled, 0
    for node_count, recompute in [(300, True), (100_000, False)]:
        _, actual = compute_tree_gradient(
            causal_lm, lora, SAMPLES, OBJECTIVE, node_count, None, recompute
        )
        yield (
            f"{name}, trees of {node_count}: error",
            compute_relative_error(actual, expected),
            tolerance,
        )


def compute_reference(model, lora, dtype):
    """Return the float32 gradient, and a tolerance: twice the error of flat PEFT in `dtype`."""
    expected = compute_flat_gradient(model, lora, SAMPLES, OBJECTIVE)[1]
    rounded = compute_flat_gradient(copy.deepcopy(model).to(dtype), lora, SAMPLES, OBJECTIVE)[1]
    return expected, max(1e-4, 2 * compute_relative_error(rounded, expected))


def check_gradient(device, dtype):
    for family in ("llama", "gemma2", "qwen3_moe"):
        model = create_tiny_model(family, **FAMILIES[family]).to(device)
        lora = create_random_lora(model, 0)
        reference = compute_reference(model, lora, dtype)
        yield from check_causal_lm(family, CausalLM(model.to(dtype)), lora, *reference)
    causal_lm = CausalLM(add_large_keys(create_tiny_model("qwen2")).to(device, torch.bfloat16))
    yield "large keys: has no prefix tree", not causal_lm.supports_packing, 0


def check_compiled_layer(device, dtype, *families):
    for family in families:
        reset_compiler()
        # Before transformers 5.27, experts compile in bfloat16 alone, unless they are batched.
        settings = {"experts_implementation": "batched_mm"} if "moe" in family else {}
        model = create_tiny_model(family, **FAMILIES[family], **settings).to(device)
        lora = create_random_lora(model, 0)
        expected = compute_flat_gradient(model, lora, SAMPLES, OBJECTIVE)[1]
        yield from check_causal_lm(f"{family} in float32", CausalLM(model), lora, expected, 1e-4)


def check_sharding(device, dtype):
    """FSDP on NCCL with a single learner, which is all that one GPU allows."""
    model = create_tiny_model().to(device)
    lora = create_random_lora(model, 0)
    reference = compute_reference(model, lora, dtype)
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
    _shard_layers(model.to("cpu", dtype).requires_grad_(False), device, DistributedContext())
    yield from check_causal_lm(
        "sharded", CausalLM(model.to(device), is_sharded=True), lora, *reference
    )
    torch.distributed.destroy_process_group()


def check_nf4(device, dtype):
    if find_spec("bitsandbytes") is None:
        print("bitsandbytes is not installed, so 4 bits were not checked.")
        return
    from bitsandbytes.functional import dequantize_4bit

    model = create_tiny_model()
    lora = create_random_lora(model, 0)
    with tempfile.TemporaryDirectory() as directory:
        model.save_pretrained(directory)
        quantized = load_base_model(ModelConfig(name=directory, quantization="nf4"), device, dtype)
    model.to(device)
    for name in lora.layers:
        weight = quantized.get_submodule(name).weight
        model.get_submodule(name).weight.data = dequantize_4bit(weight, weight.quant_state).float()
    yield from check_causal_lm(
        "nf4", CausalLM(quantized), lora, *compute_reference(model, lora, dtype)
    )
