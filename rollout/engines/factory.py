"""Chooses and starts engines, from the config and this machine's hardware."""

import importlib.util
import logging
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack

import torch

from tiltyard.configs.errors import InputError
from tiltyard.configs.schema import BASE_MODEL, Config, EngineConfig, ModelConfig, RolloutConfig
from tiltyard.models.causal_lm import CausalLM
from tiltyard.models.device import describe_device, get_default_device, resolve_dtype
from tiltyard.models.hub import fetch_model
from tiltyard.rollout.engines.base import Engine
from tiltyard.rollout.engines.local.engine import LocalEngine
from tiltyard.rollout.engines.local.onednn import prepack_weights
from tiltyard.rollout.engines.vllm.process_cleanup import preserve_environment
from tiltyard.specs.run_spec import RunSpec

LoadModel = Callable[[ModelConfig, torch.device], CausalLM]

# By engine kind, the module that a 4-bit base needs, and what installs it.
NF4_REQUIREMENTS = {
    "local": ("bitsandbytes", 'the extra "qlora"'),
    "vllm": ("vllm_bnb_plugin", "vllm-bnb-plugin beside vLLM"),
}
# vLLM reads these when it is imported, and its child processes inherit them.
VLLM_ENVIRONMENT_DEFAULTS = {"VLLM_LOGGING_LEVEL": "WARNING", "VLLM_NO_USAGE_STATS": "1"}

logger = logging.getLogger(__name__)


def choose_engine(kind: str, on_gpu: bool, dtype: str, vllm_installed: bool) -> str:
    """Return "local" or "vllm" for the config's `engine.kind`."""
    if kind == "local" or (kind == "auto" and not on_gpu):
        return "local"
    if not vllm_installed:
        reason = 'vLLM is not installed. Install the extra "vllm"'
    elif on_gpu and dtype == "float32":
        reason = 'vLLM has no float32 LoRA kernels for a GPU. Set model.dtype = "bfloat16"'
    else:
        return "vllm"
    if kind == "vllm":
        raise InputError(f'{reason}, or set engine.kind = "local".')
    logger.warning(f"{reason} for speed. The local engine is used instead.")
    return "local"


def resolve_engine(config: EngineConfig, model: ModelConfig, gpu_count: int = 1) -> dict[str, str]:
    """Return the `device`, `dtype` and `engine` for this machine, loading no model and no vLLM."""
    device = _select_device(gpu_count)
    hardware = describe_device(device, resolve_dtype(model.dtype, device))
    kind = choose_engine(config.kind, device.type == "cuda", hardware["dtype"], _has_module("vllm"))
    if kind == "local" and gpu_count > 1:
        raise InputError(
            f"The local engine runs on one device, so it cannot use {gpu_count} GPUs. "
            'Set engine.gpus = 1, or engine.kind = "vllm".'
        )
    module, package = NF4_REQUIREMENTS[kind]
    if model.quantization == "nf4" and not _has_module(module):
        raise InputError(
            f"The {kind} engine cannot hold {model.name} in 4 bits without {module}. "
            f'Install {package}, or set quantization = "none".'
        )
    if kind == "local" and config.args:
        names = ", ".join(config.args)
        logger.warning(f"The local engine ignores engine.args ({names}), which are for vLLM.")
    return {**hardware, "engine": kind}


def start_engine(
    config: EngineConfig,
    model: ModelConfig,
    *,
    max_rank: int = 1,
    max_adapters: int = 0,
    gpu_memory_fraction: float | None = None,
    gpu_count: int = 1,
    max_in_flight: int = RolloutConfig().max_in_flight,
    load_model: LoadModel = CausalLM.load,
) -> Engine:
    """Start the engine that `config` selects on this machine.

    It splits the model over `gpu_count` GPUs, all of which this process must hold; with 0 it runs
    on the CPU. `max_in_flight` is the number of episodes that use the engine at the same time.
    Only the local engine calls `load_model`.
    """
    hardware, context = resolve_engine(config, model, gpu_count), model.context or 0
    if hardware["engine"] == "local":
        # The loading thread's OpenMP threads end with it: see `LocalEngine`.
        with ThreadPoolExecutor(1) as loader:
            causal_lm = loader.submit(load_model, model, _select_device(gpu_count)).result()
            loader.submit(prepack_weights, causal_lm.model).result()
        return LocalEngine(causal_lm, max(config.cache_tokens, context))
    with preserve_environment():
        os.environ |= VLLM_ENVIRONMENT_DEFAULTS | dict(os.environ)
        from tiltyard.rollout.engines.vllm.config import build_vllm_config
        from tiltyard.rollout.engines.vllm.engine import VllmEngine

        vllm_config = build_vllm_config(
            # Given a name, vLLM's 4-bit loader asks the hub about its newest commit, even offline.
            fetch_model(model),
            dtype=hardware["dtype"],
            is_nf4=model.quantization == "nf4",
            context_length=context,
            max_rank=max_rank,
            max_adapters=max_adapters,
            max_in_flight=max_in_flight,
            gpu_memory_fraction=gpu_memory_fraction,
            gpu_count=gpu_count,
            extra_args=config.args,
        )
        return VllmEngine(vllm_config)


def count_episodes_in_flight(config: Config, model_name: str) -> int:
    """Return the maximum number of episodes that use one engine of `model_name` at once."""
    pool_size = 0 if model_name == BASE_MODEL else config.models[model_name].workers
    workers_per_engine = config.rollout.workers / pool_size if pool_size else 1
    return math.ceil(config.rollout.max_in_flight * workers_per_engine)


async def start_engines(
    run_spec: RunSpec,
    gpu_memory_fraction: float | None,
    model_names: Sequence[str] | None = None,
    gpu_count: int = 1,
    load_model: LoadModel = CausalLM.load,
) -> dict[str, Engine]:
    """Return an engine for each of `model_names` (default: all that play), with fixed adapters.

    The engines get equal parts of `gpu_memory_fraction`.
    """
    config = run_spec.config
    model_names = run_spec.served_model_names if model_names is None else model_names
    # The versions being played, a version being evaluated, and a step's opponents.
    version_count = config.rollout.max_staleness // config.train.push_every + 2
    version_count += config.league.opponents * any(p.kind == "league" for p in run_spec.players)
    adapter_count = len(config.policies) * version_count + len(run_spec.adapters)
    ranks = [policy.rank for policy in config.policies.values()]
    engines = {}
    async with AsyncExitStack() as close_on_error:
        for name in model_names:
            engines[name] = start_engine(
                config.get_engine_config(name),
                config.get_model_config(name),
                max_rank=max(
                    [1, *ranks, *(adapter.rank for adapter in run_spec.adapters.values())]
                ),
                max_adapters=adapter_count if name == BASE_MODEL else 0,
                gpu_memory_fraction=gpu_memory_fraction and gpu_memory_fraction / len(model_names),
                gpu_count=gpu_count,
                max_in_flight=count_episodes_in_flight(config, name),
                load_model=load_model,
            )
            close_on_error.push_async_callback(engines[name].close)
        for directory, adapter in run_spec.adapters.items() if BASE_MODEL in engines else ():
            await engines[BASE_MODEL].load_adapter(directory, adapter)
        close_on_error.pop_all()
    return engines


def _select_device(gpu_count: int) -> torch.device:
    return get_default_device() if gpu_count else torch.device("cpu")


def _has_module(name: str) -> bool:
    return importlib.util.find_spec(name) is not None
