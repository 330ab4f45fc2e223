"""Adapters in the CUDA wheel's own model and LoRA manager, on CPU tensors. No kernel runs."""

from types import SimpleNamespace

import pytest
import torch

from support.models import create_byte_tokenizer, create_tiny_model, save_model
from tiltyard.configs.schema import EngineConfig, ModelConfig
from tiltyard.models.layers.lora import Lora, get_target_shapes
from tiltyard.rollout.engines.factory import start_engine

CPU = torch.device("cpu")
SLOT_COUNT = 2
# vLLM fuses these layers, and keeps one pair of LoRA matrices for each slice of the output.
FUSED_SLICES = {
    "q_proj": ("qkv_proj", 0),
    "k_proj": ("qkv_proj", 1),
    "v_proj": ("qkv_proj", 2),
    "gate_proj": ("gate_up_proj", 0),
    "up_proj": ("gate_up_proj", 1),
}


@pytest.fixture
def create_lora_manager(vllm_configs, monkeypatch, tmp_path):
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.lora import lora_model, lora_weights, model_manager
    from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils import torch_utils

    group = SimpleNamespace(world_size=1, rank_in_group=0, is_first_rank=True, is_last_rank=True)
    for name in ("_TP", "_PP", "_DP", "_DCP", "_PCP"):
        monkeypatch.setattr(parallel_state, name, group)
    for module in (lora_model, lora_weights, model_manager, torch_utils):
        monkeypatch.setattr(module, "PIN_MEMORY", False)
    monkeypatch.setattr(torch.ops._C, "silu_and_mul", None, raising=False)

    def create(model, quantization):
        directory = save_model(tmp_path / "model", model, create_byte_tokenizer())
        model_config = ModelConfig(name=str(directory), quantization=quantization, context=256)
        # Its compiler passes need the native operators.
        engine_config = EngineConfig(args={"enforce_eager": True})
        start_engine(
            engine_config,
            model_config,
            max_rank=12,
            max_adapters=SLOT_COUNT,
            gpu_memory_fraction=0.9,
        )
        [config] = vllm_configs
        config.device_config.device = CPU
        with set_current_vllm_config(config), torch_utils.set_default_torch_dtype(torch.bfloat16):
            vllm_model = initialize_model(vllm_config=config)
            manager = LRUCacheWorkerLoRAManager(config, CPU, vllm_model.embedding_modules)
            manager.create_lora_manager(vllm_model, config)
        return manager

    return create


def read_slot(vllm_model, layer_name, slot):
    """Return the weight update [out, in] that vLLM's kernels would apply from `slot`."""
    parent, _, suffix = layer_name.rpartition(".")
    fused_name, index = FUSED_SLICES.get(suffix, (suffix, 0))
    layer = vllm_model.get_submodule(f"{parent}.{fused_name}")
    return (
        layer.lora_b_stacked[index][slot, 0].float() @ layer.lora_a_stacked[index][slot, 0].float()
    )


@pytest.mark.parametrize(
    ("family", "quantization"),
    [("qwen2", "none"), ("qwen2", "nf4"), ("qwen3", "none"), ("llama", "none")],
)
def test_each_token_gets_the_slot_that_holds_its_adapter(
    create_lora_manager, tmp_path, family, quantization
):
    from vllm.lora.layers import LoRAMapping
    from vllm.lora.request import LoRARequest

    model = create_tiny_model(family)
    manager = create_lora_manager(model, quantization)
    loras = {
        1: Lora.initialize(get_target_shapes(model), rank=12, alpha=32, seed=1, b_std=1),
        2: Lora.initialize(get_target_shapes(model), rank=4, alpha=2, seed=2, b_std=1),
        3: Lora.initialize(
            get_target_shapes(model, ["q_proj", "v_proj", "up_proj"]), 8, 8, 3, b_std=1
        ),
    }
    requests = {}
    for lora_id, lora in loras.items():
        lora.to_adapter("tiny").save(directory := tmp_path / str(lora_id))
        requests[lora_id] = LoRARequest(f"adapter-{lora_id}", lora_id, str(directory))
        assert manager.add_adapter(requests[lora_id])

    # With three adapters in two slots, each batch reloads one adapter over another.
    for lora_ids in [(3, 1), (2, 3), (1, 2)]:
        mapping = LoRAMapping(index_mapping=(*lora_ids, 0), prompt_mapping=(*lora_ids, 0))
        manager.set_active_adapters({requests[lora_id] for lora_id in lora_ids}, mapping)
        [kernel_inputs] = manager._adapter_manager.punica_wrapper_mapping.values()
        *slots, base_slot = kernel_inputs.token_lora_indices.tolist()
        assert (sorted(slots), base_slot) == ([0, 1], -1)
        for lora_id, slot in zip(lora_ids, slots, strict=True):
            lora = loras[lora_id]
            for name, (input_size, output_size) in get_target_shapes(model).items():
                expected = torch.zeros(output_size, input_size)
                if name in lora.layers:
                    a, b = lora.layers[name]
                    expected = lora.alpha / len(a) * b @ a
                actual = read_slot(manager._adapter_manager.model, name, slot)
                # bfloat16 rounds each matrix by up to 0.4%. An unadapted layer must be exactly 0.
                assert (actual - expected).norm() <= 0.01 * expected.norm(), name
