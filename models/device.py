"""Selects this machine's device and dtype, and measures and configures its memory."""

import ctypes
import math
import platform

import torch

# For glibc's `mallopt`: M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD, at the useful maximum.
MALLOC_SETTINGS = {-1: 2**31 - 1, -2: 2**26, -3: 2**25}


def get_default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def resolve_dtype(name: str, device: torch.device) -> torch.dtype:
    """Return the dtype `name`. "auto" is bfloat16 if `device` has it natively, else float32."""
    if name != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]
    # Without hardware support, bfloat16 is emulated, and on a CPU that is 100 times slower.
    if device.type == "cuda":
        has_native_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_native_bfloat16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if has_native_bfloat16 else torch.float32


def get_used_bytes(device: torch.device) -> int:
    """Return the GPU memory that all processes use, or 0 for a CPU.

    This creates a CUDA context, so call it only in a process that needs one anyway.
    """
    free_bytes, total_bytes = (
        torch.cuda.mem_get_info(device.index) if device.type == "cuda" else (0, 0)
    )
    return total_bytes - free_bytes


def get_free_bytes(device: torch.device) -> float:
    """Return how many more bytes this process may allocate on a GPU, or infinity for a CPU."""
    if device.type != "cuda":
        return math.inf
    free_bytes, total_bytes = torch.cuda.mem_get_info(device.index)
    allowed_bytes = total_bytes * torch.cuda.get_per_process_memory_fraction(device.index)
    available_bytes = free_bytes + torch.cuda.memory_reserved(device)
    return min(allowed_bytes, available_bytes) - torch.cuda.memory_allocated(device)


def get_capability(device: torch.device) -> tuple[int, int]:
    """Return a GPU's compute capability, or (0, 0) for a CPU."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


def configure_malloc() -> None:
    """Make glibc reuse freed memory, for the entire process.

    Otherwise each large CPU tensor maps new pages, and each page causes a fault.
    """
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in MALLOC_SETTINGS.items():
            ctypes.CDLL(None).mallopt(parameter, value)


def use_expandable_segments(device: torch.device) -> None:
    """Enable the CUDA allocator's expandable segments, for the entire process.

    Prefix trees differ in size, so fixed segments would fragment GPU memory.
    """
    if device.type == "cuda":
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def describe_device(device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    """Return the display names of `device` and `dtype`, under the keys "device" and "dtype"."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    return {"device": name, "dtype": str(dtype).removeprefix("torch.")}
