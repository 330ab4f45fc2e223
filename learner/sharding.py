"""Loads a learner's base model, either replicated or with its layers sharded by FSDP."""

from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tiltyard.configs.errors import InputError
from tiltyard.configs.schema import Config
from tiltyard.learner.distributed import SINGLE_PROCESS, DistributedContext
from tiltyard.models.causal_lm import CausalLM, get_decoder_layers
from tiltyard.models.device import resolve_dtype
from tiltyard.models.loader import load_base_model


def load_causal_lm(
    config: Config, device: torch.device, distributed_context: DistributedContext = SINGLE_PROCESS
) -> CausalLM:
    """Load `config.model`. All ranks of `distributed_context` must call this concurrently."""
    if not config.learner.shard or distributed_context.world_size == 1:
        return CausalLM.load(config.model, device)
    if config.model.quantization != "none":
        raise InputError(
            "learner.shard cannot split a 4-bit base. Set learner.shard = false or "
            'model.quantization = "none".'
        )
    # The unsharded model is only ever in host memory: it is moved to the GPU one layer at a time.
    model = load_base_model(
        config.model, torch.device("cpu"), resolve_dtype(config.model.dtype, device)
    )
    _shard_layers(model.requires_grad_(False), device, distributed_context)
    return CausalLM(model.to(device), is_sharded=True)


def _shard_layers(model: Any, device: torch.device, context: DistributedContext) -> None:
    decoder, mesh = model.get_decoder(), init_device_mesh(device.type, (context.world_size,))
    layers = get_decoder_layers(model)
    if not layers:
        raise InputError(f"{model.name_or_path} has no layers to split. Set learner.shard = false.")
    # Embeddings are replicated. The head may be tied to them, and is read outside a forward pass.
    replicated = set(decoder.parameters()) - {p for layer in layers for p in layer.parameters()}
    for layer in layers:
        fully_shard(layer, mesh=mesh)
    fully_shard(decoder, mesh=mesh, ignored_params=replicated)
