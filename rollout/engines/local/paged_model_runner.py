"""The local engine's forward pass on a GPU: paged attention, and CUDA graphs for decoding."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from tiltyard.models.causal_lm import CausalLM
from tiltyard.models.kernels.paged_attention import attend_paged
from tiltyard.models.layers.attention import LayerSpec
from tiltyard.models.layers.lora import Lora
from tiltyard.rollout.engines.local.model_runner import ModelRunner, Span

# The size of one block of a prompt's queries.
QUERY_BLOCK_BYTES = 16_384
# A graph's token count is a power of two. Above the maximum, launch overhead is negligible.
MIN_GRAPH_TOKEN_COUNT, MAX_GRAPH_TOKEN_COUNT = 8, 1024
MIN_GRAPH_INPUT_COUNT = 1 << 20

logger = logging.getLogger(__name__)
# Each engine has its own thread, and a process can capture only one graph at a time.
_capture_lock = threading.Lock()


@dataclass
class _AdapterGraphs:
    """The graphs for all adapters of one shape. They read `lora`, a copy of `loaded_lora`."""

    lora: Lora | None
    loaded_lora: Lora | None
    by_token_count: dict[int, torch.cuda.CUDAGraph]


class PagedModelRunner(ModelRunner):
    def __init__(self, causal_lm: CausalLM, capacity: int) -> None:
        # The tokens that pad a graph's input all write to one extra slot.
        super().__init__(causal_lm, capacity + 1)
        self._padding_span = Span(np.array([capacity]), [0])
        self.uses_graphs = causal_lm.device.type == "cuda"
        self._graph_input = torch.empty(0, dtype=torch.int32, device=causal_lm.device)
        self._graphs: dict[object, _AdapterGraphs] = {}

    def run_spans(self, spans: Sequence[Span], lora: Lora | None) -> None:
        is_decoding = all(len(span.tokens) == 1 for span in spans)
        if is_decoding and self.uses_graphs and len(spans) <= MAX_GRAPH_TOKEN_COUNT:
            self._decode_with_graph(spans, lora)
        else:
            self._run_eagerly(spans, lora)

    def _run_eagerly(self, spans: Sequence[Span], lora: Lora | None) -> None:
        causal_lm, token_count = self._causal_lm, sum(len(span.tokens) for span in spans)
        tile_token_count = 1 if token_count == len(spans) else _get_tile_token_count(causal_lm)
        packed_inputs, tile_count = pack_inputs(spans, tile_token_count)
        inputs = torch.as_tensor(packed_inputs, device=causal_lm.device)
        self._forward_packed(inputs, token_count, tile_count, tile_token_count, lora)

    def _decode_with_graph(self, spans: Sequence[Span], lora: Lora | None) -> None:
        """Replay or capture a CUDA graph that computes one token per span.

        Launching a pass's kernels individually takes several times as long as running them.
        """
        token_count = max(MIN_GRAPH_TOKEN_COUNT, triton.next_power_of_2(len(spans)))
        packed_inputs, _ = pack_inputs(
            [*spans, *[self._padding_span] * (token_count - len(spans))], 1
        )
        if len(packed_inputs) > len(self._graph_input):
            self._graphs.clear()
            self._graph_input = self._graph_input.new_empty(
                MIN_GRAPH_INPUT_COUNT + 2 * len(packed_inputs)
            )
        self._graph_input[: len(packed_inputs)].copy_(torch.from_numpy(packed_inputs))
        graphs = self._load_adapter(lora)
        if token_count in graphs.by_token_count:
            graphs.by_token_count[token_count].replay()
            return
        arguments = (self._graph_input, token_count, token_count, 1, graphs.lora)
        self._forward_packed(*arguments)  # This also compiles the kernel, which a capture cannot.
        graph = torch.cuda.CUDAGraph()
        try:
            with (
                _capture_lock,
                # Restores the stream, which a failed capture leaves switched.
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(graph, capture_error_mode="thread_local"),
            ):
                self._forward_packed(*arguments)
        except RuntimeError as error:
            self.uses_graphs = False
            logger.warning(
                f"{self._causal_lm.model.name_or_path} cannot run in a CUDA graph "
                f"({str(error).splitlines()[0]}). Decoding will be slower."
            )
        else:
            graphs.by_token_count[token_count] = graph

    def _load_adapter(self, lora: Lora | None) -> _AdapterGraphs:
        """Return the graphs for adapters shaped like `lora`, with `lora` copied into them."""
        shape = lora and (lora.alpha, *((name, len(a)) for name, (a, _) in lora.layers.items()))
        if shape not in self._graphs:
            self._graphs[shape] = _AdapterGraphs(lora and lora.copy_detached(), lora, {})
        graphs = self._graphs[shape]
        if lora and graphs.lora and graphs.loaded_lora is not lora:
            torch._foreach_copy_(graphs.lora.parameters(), lora.parameters())
            graphs.loaded_lora = lora
        return graphs

    def _forward_packed(
        self,
        inputs: Tensor,
        token_count: int,
        tile_count: int,
        tile_token_count: int,
        lora: Lora | None,
    ) -> None:
        """Run a forward pass. `inputs` starts with the array from `pack_inputs`."""
        tile_start = 3 * token_count
        slot_start = tile_start + 4 * tile_count
        tokens, depth, new_slots = inputs[:tile_start].long().view(3, -1)
        tiles, slots = inputs[tile_start:slot_start].view(-1, 4), inputs[slot_start:]

        def attend(layer: LayerSpec, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            output = attend_paged(
                query[0].transpose(0, 1),
                keys,
                values,
                scale=layer.scale,
                window=layer.window,
                softcap=layer.softcap,
                slots=slots,
                tiles=tiles,
                tile_token_count=tile_token_count,
            )
            return output.transpose(0, 1)[None]

        self._run_forward_pass(tokens, depth, new_slots, attend, lora)


def pack_inputs(spans: Sequence[Span], tile_token_count: int) -> tuple[NDArray[np.int32], int]:
    """Return the inputs of a pass as one array, and the number of tiles.

    The array has the new tokens, their depths and their slots, then `attend_paged`'s tiles and
    slots.
    """
    tokens: list[int] = []
    depths: list[int] = []
    tiles: list[int] = []
    path_offset = 0
    for span in spans:
        token_count = len(span.tokens)
        first_depth = len(span.path) - token_count
        for start in range(0, token_count, tile_token_count):
            tile_size = min(tile_token_count, token_count - start)
            tiles += (len(tokens) + start, tile_size, path_offset, first_depth + start)
        tokens += span.tokens
        depths += range(first_depth, len(span.path))
        path_offset += len(span.path)
    new_slots = [span.path[-len(span.tokens) :] for span in spans]
    arrays: list[Any] = [tokens, depths, *new_slots, tiles, *(span.path for span in spans)]
    return np.concatenate(arrays, dtype=np.int32), len(tiles) // 4


def _get_tile_token_count(causal_lm: CausalLM) -> int:
    """Return the number of prompt tokens whose queries fit in `QUERY_BLOCK_BYTES`."""
    config = causal_lm.model.config.get_text_config()
    head_count = config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // head_count
    group_size = head_count // (getattr(config, "num_key_value_heads", None) or head_count)
    row_bytes = triton.next_power_of_2(width) * causal_lm.dtype.itemsize
    return max(1, min(64, QUERY_BLOCK_BYTES // row_bytes) // triton.next_power_of_2(group_size))
