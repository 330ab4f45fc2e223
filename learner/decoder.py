"""Runs a model's decoder layers over a prefix tree: eager or compiled, optionally recomputed.

All layers share one compiled graph. Its inputs are a layer's weights, the adapter's factors and the
tree's mask, so changing the adapter or the tree size causes no recompilation.
"""

import logging
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

from tiltyard.learner import tree_attention
from tiltyard.learner.dynamic_shapes import mark_dynamic
from tiltyard.learner.prefix_tree import PrefixTree, pack_sequences
from tiltyard.learner.tree_attention import BlockTreeAttention
from tiltyard.models.causal_lm import PROBE_TOLERANCE, CausalLM
from tiltyard.models.layers.attention import Attention
from tiltyard.models.layers.lora import Lora, LoraFactors

# Takes a layer's index, then the arguments of its forward method.
LayerFunction = Callable[..., Any]

# The compiler tunes its kernels for the first tree, which is the probe's.
PROBE_NODE_COUNT = {"cuda": 2048, "cpu": 256}

logger = logging.getLogger(__name__)


def compute_hidden_states(
    causal_lm: CausalLM, tree: PrefixTree, recomputed_layer_count: int = 0
) -> Tensor:
    """Return the last hidden states, [nodes or more, width], under the active adapter.

    The first `recomputed_layer_count` layers save only their input for the backward pass.
    """
    attention = None
    if causal_lm.supports_packing:
        tree, attention = tree_attention.prepare_tree(tree, causal_lm.device)
    call_layer = partial(_call_compiled if causal_lm.is_compiled else _call_eager, causal_lm)

    def run_layer(index: int, *args: Any, **kwargs: Any) -> Any:
        # transformers' gradient checkpointing requires training mode, which enables dropout.
        if index < recomputed_layer_count and torch.is_grad_enabled():
            call = partial(call_layer, index, **kwargs)
            return checkpoint(call, *args, use_reentrant=False, preserve_rng_state=False)
        return call_layer(index, *args, **kwargs)

    return _run_decoder(causal_lm, tree, attention, run_layer)


def compile_layers(causal_lm: CausalLM, loras: Iterable[Lora]) -> None:
    """Compile the layers for adapters shaped like `loras`, if the results match the eager layers'.

    Otherwise log the reason, and leave `causal_lm.is_compiled` false.
    """
    if not causal_lm.supports_packing or not causal_lm.layers:
        return
    try:
        for lora in loras:
            _probe_compiled_layers(causal_lm, lora)
    except Exception as error:  # The compiler's errors have no common base class.
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        logger.warning(
            f"{type(causal_lm.layers[0]).__name__} of {causal_lm.model.name_or_path} cannot be "
            f"compiled ({reason}). The learner runs it uncompiled, which is correct but slower. "
            "Set learner.compile = false to skip this attempt."
        )
    else:
        causal_lm.is_compiled = True


def _run_decoder(
    causal_lm: CausalLM, tree: PrefixTree, attention: Attention | None, run_layer: LayerFunction
) -> Tensor:
    token_ids, depths = (
        torch.as_tensor(x, device=causal_lm.device) for x in (tree.token_ids, tree.depths)
    )
    with _replace_forward(causal_lm.layers, run_layer):
        return causal_lm.compute_hidden_states(token_ids, depths, attention)


@contextmanager
def _replace_forward(layers: list[Any], run_layer: LayerFunction) -> Iterator[None]:
    for index, layer in enumerate(layers):
        layer.forward = partial(run_layer, index)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _call_forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


@cache
def _compile_forward() -> Callable[..., Any]:
    """Return the compiled `_call_forward`, which all layers share."""
    return torch.compile(_call_forward, fullgraph=True, dynamic=False)


def _call_eager(causal_lm: CausalLM, index: int, *args: Any, **kwargs: Any) -> Any:
    return _call_forward(causal_lm.layers[index], *args, **kwargs)


def _call_compiled(
    causal_lm: CausalLM, index: int, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Return the output of layer `index`, computed by the compiled graph.

    A pass without gradients runs the same graph, and frees its activations immediately. That halves
    the compilation time, and a reference that equals the policy gives a KL of exactly 0.
    """
    layer, needs_gradient = causal_lm.layers[index], torch.is_grad_enabled()
    for module in layer.modules():
        if factors := getattr(module, "lora_factors", None):
            module.lora_factors = _to_graph_inputs(factors)
    mask = kwargs["packed_attention"].get_mask(causal_lm.sliding_windows[index])
    kwargs |= {"packed_attention": mask, "packed_windows": None}
    inputs = (_require_grad(hidden_states), *args)
    for tensor in tree_leaves((inputs, kwargs)):
        if isinstance(tensor, Tensor):  # [1, nodes, ...], or [nodes]
            mark_dynamic(tensor, min(1, tensor.ndim - 1))
    with torch.enable_grad():
        output = _compile_forward()(layer, *inputs, **kwargs)
    return output if needs_gradient else tree_map_only(Tensor, Tensor.detach, output)


def _to_graph_inputs(factors: LoraFactors) -> LoraFactors:
    """Normalize `factors`: the graph specializes on floats and on `requires_grad`, which vary."""
    if isinstance(factors.scale, Tensor):
        return factors
    scale = _get_scalar(factors.scale, factors.a.device)
    return LoraFactors(_require_grad(factors.a), _require_grad(factors.b), scale)


@cache
def _get_scalar(value: float, device: torch.device) -> Tensor:
    return torch.tensor(value, device=device)


def _require_grad(tensor: Tensor) -> Tensor:
    return tensor if tensor.requires_grad else tensor.detach().requires_grad_()


def _probe_compiled_layers(causal_lm: CausalLM, lora: Lora) -> None:
    """Raise unless compiled layers give the outputs and gradients of eager layers."""
    device, segment_length = causal_lm.device, PROBE_NODE_COUNT[causal_lm.device.type] // 4
    generator = torch.Generator(device).manual_seed(0)

    def sample_like(tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor).normal_(generator=generator)

    # One prefix with three suffixes. B is random, since A has no gradient if B is 0.
    token_ids = torch.randint(
        causal_lm.vocabulary_size, (4, segment_length), generator=generator, device=device
    )
    prefix, *suffixes = map(tuple, token_ids.tolist())
    [unpadded_tree] = pack_sequences([prefix + suffix for suffix in suffixes], 4 * segment_length)
    tree, attention = tree_attention.prepare_tree(unpadded_tree, device)
    eager_attention = {"packed_attention": BlockTreeAttention(tree, device)}
    layers = {name: (a.detach(), 0.01 * sample_like(b)) for name, (a, b) in lora.layers.items()}
    random_lora = Lora(lora.alpha, layers)
    parameters = [matrix.requires_grad_() for matrix in random_lora.parameters()]
    errors = defaultdict(list)

    def compare_layer(index: int, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        output_gradient, results = sample_like(hidden_states), []
        for call, overrides in ((_call_compiled, {}), (_call_eager, eager_attention)):
            layer_input = hidden_states.detach().requires_grad_()
            output = call(causal_lm, index, layer_input, *args, **kwargs | overrides)
            output_states = tree_leaves(output)[0]
            input_gradient, *gradients = torch.autograd.grad(
                output_states, [layer_input, *parameters], output_gradient, allow_unused=True
            )
            flat_gradients = [gradient.flatten() for gradient in gradients if gradient is not None]
            results.append([output_states.detach(), input_gradient, *flat_gradients])
        actual, expected = results
        pairs = zip(actual, expected, strict=True)
        error = torch.stack([(a - e).float().norm() / e.float().norm() for a, e in pairs]).max()
        errors[causal_lm.sliding_windows[index]].append(error.nan_to_num(torch.inf).item())
        return tree_map_only(Tensor, Tensor.detach, output)

    with causal_lm.use_lora(random_lora):
        _run_decoder(causal_lm, tree, attention, compare_layer)
    # A faulty graph affects every layer that runs it, whereas rounding errors are large in few.
    error, tolerance = (
        max(map(statistics.median, errors.values())),
        PROBE_TOLERANCE[causal_lm.dtype],
    )
    if not error <= tolerance:
        raise ValueError(f"its results differ from the eager layer's by {error:.2g} > {tolerance}")
