"""Counts the time that the learner's compiled decoder layers would take on an H100, with no GPU.

Inductor schedules one layer's forward and backward passes, with nothing recomputed, and no kernel
is built or run. A matrix product takes the longer of its FLOPs at `FLOPS_PER_SECOND` and its bytes
at `BYTES_PER_SECOND`, and a fused kernel takes its bytes. Attention is left out.
"""

import argparse
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from shapes import FIELDS, SHAPES, build_model
from torch import Tensor
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import Scheduler
from torch._inductor.virtualized import V

from tiltyard.learner import decoder
from tiltyard.models.causal_lm import CausalLM
from tiltyard.models.layers.attention import LayerSpec
from tiltyard.models.layers.lora import Lora, get_target_shapes

FLOPS_PER_SECOND, BYTES_PER_SECOND = 700e12, 3e12
TOKEN_COUNT, RANK = 16_384, 16
MATRIX_PRODUCTS = (torch.ops.aten.mm, torch.ops.aten.addmm)


@torch.library.custom_op("roofline::attend", mutates_args=())
def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Has FlexAttention's inputs, outputs and saved tensors, and like it prevents fusion."""
    raise NotImplementedError("roofline::attend can only be traced.")


@torch.library.custom_op("roofline::attend_backward", mutates_args=())
def attend_backward(gradient: Tensor, output: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    raise NotImplementedError("roofline::attend_backward can only be traced.")


def save_attention_tensors(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(output, *inputs)


def backpropagate_attention(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
    output, *inputs = context.saved_tensors
    return tuple(attend_backward(gradient, output, inputs))


attend.register_fake(lambda query, key, value: torch.empty_like(query))
attend_backward.register_fake(lambda gradient, output, inputs: list(map(torch.empty_like, inputs)))
attend.register_autograd(backpropagate_attention, setup_context=save_attention_tensors)


class OpaqueAttention:
    def get_mask(self, window: int | None) -> "OpaqueAttention":
        return self

    def __call__(self, layer: LayerSpec, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output: Tensor = attend(query, key, value)
        return output


def estimate_kernel(node: Any) -> tuple[str, float] | None:
    """Return the kind of a scheduled kernel and its seconds, or None if it is attention."""
    if not node.is_extern():
        return "elementwise", node.get_read_write_buffers_sizes() / BYTES_PER_SECOND
    kernel = node.node
    operator = kernel.op_overload
    if operator is None or operator.namespace == "roofline":  # None selects an operator's output.
        return None
    if operator.overloadpacket not in MATRIX_PRODUCTS:
        raise ValueError(f"The layer calls {operator}, whose cost this benchmark cannot count.")
    tensors = [*kernel.inputs, kernel]
    shapes = [V.graph.sizevars.optimization_hints(tensor.get_size()) for tensor in tensors]
    byte_count = sum(map(math.prod, shapes)) * kernel.get_dtype().itemsize
    sizes = (*shapes[-3], shapes[-1][1])  # [rows, inner], columns
    seconds = max(2 * math.prod(sizes) / FLOPS_PER_SECOND, byte_count / BYTES_PER_SECOND)
    return "LoRA products" if min(sizes) <= RANK else "base products", seconds


@contextmanager
def record_kernels() -> Iterator[list[tuple[str, float]]]:
    """Make compiled graphs return uninitialized tensors. Yields a list of their kernels' costs."""
    kernels: list[tuple[str, float]] = []

    def schedule_graph(graph: Any) -> Any:
        graph.init_wrapper_code()
        graph.scheduler = Scheduler(graph.operations)
        kernels.extend(filter(None, map(estimate_kernel, graph.scheduler.nodes)))
        [output_nodes] = graph.orig_gm.graph.output_node().args
        outputs = [node and _create_like(node.meta["val"]) for node in output_nodes]
        return SimpleNamespace(call=lambda _: outputs, __file__=__file__)

    # With Triton as the CPU's backend, inductor uses the scheduler that a GPU gets.
    settings = {"cpu_backend": "triton", "fx_graph_cache": False, "compile_threads": 1}
    with (
        torch._inductor.config.patch(settings),
        torch._functorch.config.patch(enable_autograd_cache=False),
        patch.object(GraphLowering, "compile_to_module", schedule_graph),
    ):
        yield kernels


def _create_like(value: Any) -> Any:
    """Return a real tensor or integer with the sizes that `value` was traced with."""
    if not isinstance(value, Tensor):
        return value.node.hint
    size, stride = (
        [x if isinstance(x, int) else x.node.hint for x in values]
        for values in (value.shape, value.stride())
    )
    return torch.empty_strided(size, stride, dtype=value.dtype)


def count_layer_kernels(shape: str) -> list[tuple[str, float]]:
    """Return the kind and the seconds of each kernel of one layer, for `TOKEN_COUNT` tokens."""
    cpu, dtype = torch.device("cpu"), torch.bfloat16
    # CausalLM's probe runs the model, which takes minutes on a CPU that emulates bfloat16.
    model = build_model(shape, cpu, torch.float32, num_hidden_layers=1, vocab_size=256)
    causal_lm = CausalLM(model)
    model.to(dtype)
    lora = Lora.initialize(get_target_shapes(model), RANK, 2 * RANK, seed=0)
    hidden_states = torch.empty(1, TOKEN_COUNT, model.config.hidden_size, dtype=dtype)
    cos = torch.empty(1, TOKEN_COUNT, model.config.head_dim, dtype=dtype)
    sin = torch.empty_like(cos)
    arguments = {"position_embeddings": (cos, sin), "packed_attention": OpaqueAttention()}
    with record_kernels() as kernels, causal_lm.use_lora(lora):
        output = decoder._call_compiled(causal_lm, 0, hidden_states, **arguments)
        output.backward(torch.empty_like(output))
    return kernels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", choices=SHAPES, default="qwen3-4b")
    shape = parser.parse_args().shape
    layer_count = SHAPES[shape][FIELDS.index("num_hidden_layers")]
    kernels = count_layer_kernels(shape)
    kernel_counts = Counter(kind for kind, _ in kernels)
    print(f"{shape}, rank {RANK}, {TOKEN_COUNT:,} tokens, torch {torch.__version__}\n")
    print("| kind | kernels a layer | µs a token |\n|---|---|---|")
    for label, kernel_count in [*sorted(kernel_counts.items()), ("total", len(kernels))]:
        total_seconds = sum(seconds for kind, seconds in kernels if label in (kind, "total"))
        microseconds = 1e6 * total_seconds * layer_count / TOKEN_COUNT
        print(f"| {label} | {kernel_count} | {microseconds:.1f} |")


if __name__ == "__main__":
    main()
