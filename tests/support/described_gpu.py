"""Runs vLLM's CUDA wheel with no GPU, by replacing NVML and the native extension modules.

All other code, from the platform's defaults to the LoRA manager, is vLLM's own.
"""

import sys
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace

import torch

# These modules link against the driver's libcuda.so.1.
NATIVE_MODULES = (
    "vllm._C_stable_libtorch",
    "vllm._moe_C_stable_libtorch",
    "vllm.vllm_flash_attn._vllm_fa2_C",
    "vllm.vllm_flash_attn._vllm_fa3_C",
)
# Operators of those modules that vLLM calls at import. They concern FP8 and FP4 models only.
KERNEL_QUERIES = (
    "cutlass_group_gemm_supported",
    "cutlass_scaled_mm_supports_block_fp8",
    "cutlass_scaled_mm_supports_fp4",
    "cutlass_scaled_mm_supports_fp8",
)


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_mib: int
    capability: tuple[int, int]


H100 = Gpu("NVIDIA H100 80GB HBM3", 81_559, (9, 0))
A100_80GB = Gpu("NVIDIA A100-SXM4-80GB", 81_920, (8, 0))
A100_40GB = Gpu("NVIDIA A100-SXM4-40GB", 40_960, (8, 0))
RTX_4090 = Gpu("NVIDIA GeForce RTX 4090", 24_564, (8, 9))


@dataclass
class Machine:
    gpu: Gpu = H100
    gpu_count: int = 2


def import_vllm(machine, monkeypatch):
    """Import vLLM with its CUDA platform. Its NVML queries read `machine` on every call."""
    assert "vllm" not in sys.modules, "vLLM detects its platform once, so it must not be imported."
    from vllm.third_party import pynvml as nvml

    nvml.nvmlInit = nvml.nvmlShutdown = lambda: None
    nvml.nvmlDeviceGetCount = lambda: machine.gpu_count
    nvml.nvmlDeviceGetHandleByIndex = lambda index: index
    nvml.nvmlDeviceGetName = lambda _: machine.gpu.name
    nvml.nvmlDeviceGetCudaComputeCapability = lambda _: machine.gpu.capability
    nvml.nvmlDeviceGetMemoryInfo = lambda _: SimpleNamespace(total=machine.gpu.memory_mib << 20)
    for name in NATIVE_MODULES:
        sys.modules[name] = ModuleType(name)
    for name in KERNEL_QUERIES:
        monkeypatch.setattr(torch.ops._C, name, lambda _: False, raising=False)

    from vllm.model_executor.models import registry
    from vllm.platforms import cuda, current_platform

    assert current_platform.is_cuda()
    monkeypatch.setattr(cuda, "_cuda_device_count_stateless", lambda _: machine.gpu_count)
    # A subprocess would import vLLM again for each architecture, without these replacements.
    monkeypatch.setattr(registry, "_run_in_subprocess", lambda function: function())
