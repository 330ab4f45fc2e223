"""The built-in engine: continuous batching in plain torch, over a prefix cache."""

import asyncio
import itertools
import random
from array import array
from collections import defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher
from torch import Tensor

from tiltyard.models.causal_lm import CausalLM
from tiltyard.models.device import get_used_bytes
from tiltyard.models.layers.lora import Lora
from tiltyard.models.tokenization.grammar import pack_masks, unpack_disallowed_mask
from tiltyard.records.adapter import Adapter
from tiltyard.rollout.engines.base import (
    Engine,
    EngineCounters,
    EngineError,
    EngineStats,
    SamplingOutput,
    SamplingRequest,
)
from tiltyard.rollout.engines.local.model_runner import ModelRunner, Span
from tiltyard.rollout.engines.local.onednn import prepack_lora
from tiltyard.rollout.engines.local.prefix_cache import PrefixCache

# A pass admits no more requests once it has this many tokens to compute.
MAX_TOKENS_PER_PASS = {"cpu": 2048, "cuda": 8192}
LOGIT_CHUNK_ROW_COUNT = {"cpu": 128, "cuda": 256}


class _LoadedAdapter:
    """An adapter, or the base model, with the id of its root in the prefix cache."""

    def __init__(self, root: int, device_lora: Lora | None, dtype: torch.dtype) -> None:
        self.root = root
        self._device_lora, self._dtype = device_lora, dtype

    @cached_property
    def lora(self) -> Lora | None:
        """The prepacked adapter. It is lazy so that the compute thread does the prepacking."""
        device_lora, self._device_lora = self._device_lora, None
        return device_lora and prepack_lora(device_lora, self._dtype)


@dataclass(eq=False)
class _EngineRequest:
    """A request for the logits of `allowed_token_ids` or, if that is empty, for sampled tokens."""

    adapter: _LoadedAdapter
    tokens: list[int]
    allowed_token_ids: tuple[int, ...] = ()
    remaining_token_count: int = 0
    temperature: float = 1.0
    end_ids: Sequence[int] = ()
    rng: random.Random | None = None
    matcher: LLMatcher | None = None
    path: "array[int]" = field(default_factory=lambda: array("q"))
    logprobs: list[float] = field(default_factory=list)
    result: Any = None
    future: asyncio.Future[Any] = field(default_factory=asyncio.Future)


def _create_model_runner(causal_lm: CausalLM, capacity: int) -> ModelRunner:
    if causal_lm.device.type != "cuda":
        return ModelRunner(causal_lm, capacity)
    from tiltyard.rollout.engines.local.paged_model_runner import (
        PagedModelRunner,  # Only CUDA builds have Triton.
    )

    return PagedModelRunner(causal_lm, capacity)


class LocalEngine(Engine):
    """Computes on one dedicated thread, so that games continue in the meantime.

    Each thread that computes gets its own OpenMP threads. If those outnumber the cores, OpenMP
    suspends them between operations, and a pass over few tokens takes twice as long.
    """

    def __init__(self, causal_lm: CausalLM, cache_tokens: int) -> None:
        self.cache = PrefixCache(cache_tokens)
        self._counters = EngineCounters()
        self._causal_lm = causal_lm
        self._runner = _create_model_runner(causal_lm, cache_tokens)
        self._root_ids = itertools.count(-2, -1)
        self._adapters: dict[str | None, _LoadedAdapter] = {
            None: _LoadedAdapter(-1, None, causal_lm.dtype)
        }
        self._waiting: deque[_EngineRequest] = deque()
        self._running: list[_EngineRequest] = []
        self.executor = ThreadPoolExecutor(1, thread_name_prefix="engine")
        """The compute thread. Other work may share it, between passes, until `close`."""
        # Unlike the event loop's default executor, this one can be shut down by `close`.
        self._setup_executor = ThreadPoolExecutor(thread_name_prefix="engine-setup")
        self._loop_task: asyncio.Task[None] | None = None
        self._error: EngineError | None = None

    async def load_adapter(self, name: str, adapter: Adapter) -> None:
        with self._counters.track_request():
            device_lora = await asyncio.wrap_future(
                self._setup_executor.submit(self._causal_lm.load_adapter, adapter)
            )
        self._adapters[name] = _LoadedAdapter(
            next(self._root_ids), device_lora, self._causal_lm.dtype
        )

    async def unload_adapter(self, name: str) -> None:
        root = self._adapters.pop(name).root
        with self._counters.track_request():
            await asyncio.wrap_future(self.executor.submit(self.cache.evict_root, root))

    async def generate(
        self, request: SamplingRequest, max_tokens: int, end_ids: Sequence[int], seed: int
    ) -> SamplingOutput:
        engine_request = _EngineRequest(
            self._adapters[request.adapter],
            list(request.prompt_ids),
            remaining_token_count=max_tokens,
            temperature=request.temperature,
            end_ids=end_ids,
            rng=random.Random(seed),
            matcher=await asyncio.wrap_future(
                self._setup_executor.submit(request.grammar.create_matcher)
            )
            if request.grammar
            else None,
        )
        output: SamplingOutput = await self._submit_request(engine_request)
        return output

    async def compute_next_logits(
        self, token_ids: tuple[int, ...], adapter: str | None, allowed_token_ids: tuple[int, ...]
    ) -> list[float]:
        return list(
            await self._submit_request(
                _EngineRequest(self._adapters[adapter], list(token_ids), allowed_token_ids)
            )
        )

    def get_stats(self) -> EngineStats:
        gpu_bytes = get_used_bytes(self._causal_lm.device)
        return EngineStats(
            **asdict(self._counters), kv_use=self.cache.pinned_fraction, gpu_bytes=gpu_bytes
        )

    async def close(self) -> None:
        if self._loop_task:
            self._loop_task.cancel()
        self.executor.shutdown()
        self._setup_executor.shutdown()

    async def _submit_request(self, request: _EngineRequest) -> Any:
        """Queue `request`, and return its `result` once it has finished."""
        if self._error:
            raise self._error
        self._waiting.append(request)
        if self._loop_task is None or self._loop_task.done():
            self._loop_task = asyncio.create_task(self._run_passes())
        with self._counters.track_request():
            return await request.future

    async def _run_passes(self) -> None:
        while self._waiting or self._running:
            # Lets the games that just received a reply submit their next requests for this pass.
            await asyncio.sleep(0.001)
            try:
                finished = await asyncio.wrap_future(self.executor.submit(self._run_pass))
            except Exception as error:
                # The cache may now list slots that were never computed, so the error is permanent.
                self._error = EngineError(f"The local engine failed: {error}")
                self._error.__cause__ = error
                for request in (*self._running, *self._waiting):
                    if not request.future.done():
                        request.future.set_exception(self._error)
                return
            for request in finished:
                if not request.future.done():
                    request.future.set_result(request.result)

    @torch.inference_mode()
    def _run_pass(self) -> list[_EngineRequest]:
        """Advance each running request by one token, and return the finished requests."""
        spans = self._schedule_requests()
        hidden_states = self._compute_hidden_states(spans) if self._running else torch.empty(0)
        sampling_rows = [
            row for row, request in enumerate(self._running) if not request.allowed_token_ids
        ]
        row_count = LOGIT_CHUNK_ROW_COUNT[self._causal_lm.device.type]
        for start in range(0, len(sampling_rows), row_count):
            rows = sampling_rows[start : start + row_count]
            self._sample_tokens(
                [self._running[row] for row in rows],
                self._causal_lm.compute_logits(hidden_states[rows]),
            )
        rows_by_allowed_ids = defaultdict(list)
        for row, request in enumerate(self._running):
            if request.allowed_token_ids:
                rows_by_allowed_ids[request.allowed_token_ids].append(row)
        for allowed_token_ids, rows in rows_by_allowed_ids.items():
            logits = self._causal_lm.compute_logits(
                hidden_states[rows], torch.tensor(allowed_token_ids, device=hidden_states.device)
            )
            for row, row_logits in zip(rows, logits.tolist(), strict=True):
                self._running[row].result = row_logits
        self._counters.add_tokens(sampled=len(self._running))

        finished = [
            request for request in self._running if request.result or request.future.cancelled()
        ]
        for request in finished:
            self.cache.release(request.path)
        finished_set = set(finished)
        self._running = [request for request in self._running if request not in finished_set]
        return finished

    def _schedule_requests(self) -> dict[_LoadedAdapter, list[Span]]:
        """Admit waiting requests, and return the spans to compute in this pass, by adapter.

        Requests are admitted in order, while the cache has slots for all their remaining tokens.
        """
        spans: dict[_LoadedAdapter, list[Span]] = defaultdict(list)

        def allocate_slots(request: _EngineRequest) -> int:
            """Extend `request.path` over its tokens, and return the number of uncached tokens."""
            new_count = self.cache.extend(
                request.adapter.root, request.path, request.tokens[len(request.path) :]
            )
            if new_count:
                spans[request.adapter].append(
                    Span(np.array(request.path), request.tokens[-new_count:])
                )
            return new_count

        token_count = sum(map(allocate_slots, self._running))
        reserved_count = sum(request.remaining_token_count for request in self._running)
        while self._waiting and token_count < MAX_TOKENS_PER_PASS[self._causal_lm.device.type]:
            request = self._waiting[0]
            if self.cache.count_required_slots(
                request.adapter.root, request.tokens
            ) + request.remaining_token_count > (self.cache.unpinned_count - reserved_count):
                if not self._running:
                    raise ValueError("a request is larger than engine.cache_tokens")
                break
            self._running.append(self._waiting.popleft())
            new_count = allocate_slots(request)
            token_count, reserved_count = (
                token_count + new_count,
                reserved_count + request.remaining_token_count,
            )
            cached_count = (
                len(request.tokens) - new_count if self._causal_lm.supports_packing else 0
            )
            self._counters.add_tokens(prompt=len(request.tokens), cached=cached_count)
        return spans

    def _compute_hidden_states(self, spans: dict[_LoadedAdapter, list[Span]]) -> Tensor:
        """Return the last hidden state of each running request, [requests, width]."""
        causal_lm = self._causal_lm
        if not causal_lm.supports_packing:
            rows = []
            for request in self._running:
                with causal_lm.use_lora(request.adapter.lora):
                    rows.append(
                        causal_lm.compute_hidden_states(
                            torch.tensor(request.tokens, device=causal_lm.device)
                        )[-1]
                    )
            return torch.stack(rows)
        for adapter, adapter_spans in spans.items():
            self._runner.run_spans(adapter_spans, adapter.lora)
        return self._runner.get_hidden_states([request.path[-1] for request in self._running])

    def _sample_tokens(self, requests: list[_EngineRequest], logits: Tensor) -> None:
        """Append one sampled token to each request, and set `result` on those that finish."""
        if any(request.matcher for request in requests):
            masks = [
                request.matcher.compute_bitmask() if request.matcher else None
                for request in requests
            ]
            packed = pack_masks(masks, logits.shape[1]).to(logits.device)
            logits = logits.masked_fill(unpack_disallowed_mask(packed, logits.shape[1]), -torch.inf)
        temperature = logits.new_tensor(
            [[request.temperature] for request in requests]
        )  # [requests, 1]
        is_greedy = temperature == 0
        logprobs = (logits / temperature.masked_fill(is_greedy, 1)).log_softmax(-1)
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
        if not cumulative[:, -1].isfinite().all():
            raise ValueError("the model's logits are not finite. Lower train.learning_rate.")
        uniform_samples = cumulative.new_tensor(
            [[request.rng.random()] for request in requests if request.rng]
        )
        tokens = torch.searchsorted(cumulative, uniform_samples * cumulative[:, -1:], right=True)
        if is_greedy.any():
            tokens = torch.where(is_greedy, logits.argmax(-1, keepdim=True), tokens)
        token_logprobs = logprobs.gather(-1, tokens)
        for request, [token], [logprob] in zip(
            requests, tokens.tolist(), token_logprobs.tolist(), strict=True
        ):
            request.tokens.append(token)
            request.logprobs.append(logprob)
            request.remaining_token_count -= 1
            if request.matcher:
                request.matcher.consume_token(token)
            if token in request.end_ids or not request.remaining_token_count:
                request.result = SamplingOutput(
                    tuple(request.tokens[-len(request.logprobs) :]), tuple(request.logprobs)
                )
