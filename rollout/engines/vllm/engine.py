"""The engine for GPUs: vLLM, with several LoRA versions at once and prefix caching."""

import asyncio
import itertools
import shutil
import tempfile
from collections.abc import Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.v1.engine.async_llm import AsyncLLM

from tiltyard.configs.errors import InputError
from tiltyard.models.tokenization.choice_trie import ChoiceIds
from tiltyard.records.adapter import Adapter
from tiltyard.rollout.engines.base import (
    Engine,
    EngineCounters,
    EngineError,
    EngineStats,
    SamplingOutput,
    SamplingRequest,
)
from tiltyard.rollout.engines.vllm.adapter_check import find_ignored_layers
from tiltyard.rollout.engines.vllm.choice_grammar import build_choice_grammar
from tiltyard.rollout.engines.vllm.process_cleanup import ProcessReaper
from tiltyard.rollout.engines.vllm.stats import StatLogger, get_used_gpu_bytes

# The prompt, the adapter's name and the allowed token ids.
LogitsKey = tuple[tuple[int, ...], str | None, tuple[int, ...]]


class VllmEngine(Engine):
    def __init__(self, config: Any) -> None:
        self._counters = EngineCounters()
        self._stat_logger = stat_logger = StatLogger(self._counters)
        self._gpu_count = config.parallel_config.tensor_parallel_size
        self._vocabulary_size = config.model_config.get_vocab_size()
        # vLLM reads an adapter again from its path after evicting it.
        self._adapter_directory = tempfile.mkdtemp(prefix="tiltyard-adapters-")
        self._reaper = ProcessReaper(self._adapter_directory)
        try:
            with self._reaper.track_children():
                self._llm = AsyncLLM.from_vllm_config(
                    config, stat_loggers=[lambda *_: stat_logger], disable_log_stats=True
                )
        except Exception as error:
            self._reaper.close()
            raise EngineError(
                f"vLLM failed to start: {error!r}. If its log reports too little memory, change "
                "engine.memory, lower model.context or raise engine.gpus."
            ) from error
        # vLLM keys an adapter's weights by its id, and the prefix cache by its name.
        self._lora_ids = itertools.count(1)
        self._adapters: dict[str | None, Any] = {None: None}
        self._verified_layer_sets: set[frozenset[str]] = set()
        self._logits_tasks: dict[LogitsKey, asyncio.Task[list[float]]] = {}
        self._request_ids = itertools.count()
        # Unlike the event loop's default executor, this one can be shut down by `close`.
        self._file_executor = ThreadPoolExecutor(thread_name_prefix="engine-files")

    async def load_adapter(self, name: str, adapter: Adapter) -> None:
        with self._counters.track_request():
            if frozenset(adapter.layers) not in self._verified_layer_sets:
                await self._verify_adapter(adapter)
                self._verified_layer_sets.add(frozenset(adapter.layers))
            self._adapters[name] = await self._add_lora(adapter)

    async def unload_adapter(self, name: str) -> None:
        with self._counters.track_request():
            await self._remove_lora(self._adapters.pop(name))

    async def generate(
        self, request: SamplingRequest, max_tokens: int, end_ids: Sequence[int], seed: int
    ) -> SamplingOutput:
        grammar = request.grammar.source if request.grammar else None
        return await self._sample_tokens(request, grammar, max_tokens, end_ids, seed)

    async def sample_choice(
        self, request: SamplingRequest, choice_ids: ChoiceIds, seed: int
    ) -> SamplingOutput:
        """Return one of the choices. With several choice points, one request samples them all."""
        if not (request.temperature and (grammar := build_choice_grammar(choice_ids))):
            return await super().sample_choice(request, choice_ids, seed)
        prefixed_request = replace(request, prompt_ids=request.prompt_ids + grammar.prefix_ids)
        end_ids = sorted({token_ids[-1] for token_ids in choice_ids})
        output = await self._sample_tokens(
            prefixed_request, grammar.source, grammar.token_count, end_ids, seed
        )
        sampled_ids = grammar.prefix_ids + output.token_ids
        matching_choices = [
            token_ids for token_ids in choice_ids if token_ids[: len(sampled_ids)] == sampled_ids
        ]
        if len(matching_choices) != 1:
            raise EngineError(
                "vLLM sampled tokens that match no single choice. Its log has the cause."
            )
        prefix_length, suffix_length = (
            len(grammar.prefix_ids),
            len(matching_choices[0]) - len(sampled_ids),
        )
        return SamplingOutput(
            matching_choices[0], (0.0,) * prefix_length + output.logprobs + (0.0,) * suffix_length
        )

    async def compute_next_logits(
        self, token_ids: tuple[int, ...], adapter: str | None, allowed_token_ids: tuple[int, ...]
    ) -> list[float]:
        # The episodes of a group often reach a choice point together, and can share a request.
        key = (token_ids, adapter, allowed_token_ids)
        if not (is_shared := key in self._logits_tasks):
            task = asyncio.create_task(
                self._request_logits(token_ids, self._adapters[adapter], allowed_token_ids)
            )
            task.add_done_callback(lambda _: self._logits_tasks.pop(key))
            self._logits_tasks[key] = task
        with self._counters.track_request():
            logits = await asyncio.shield(self._logits_tasks[key])
        if is_shared:
            self._counters.add_tokens(prompt=len(token_ids), cached=len(token_ids), sampled=1)
        return logits

    def get_stats(self) -> EngineStats:
        self._check_alive()
        gpu_bytes = get_used_gpu_bytes(self._gpu_count)
        return EngineStats(
            **asdict(self._counters), kv_use=self._stat_logger.kv_cache_usage, gpu_bytes=gpu_bytes
        )

    async def close(self) -> None:
        self._file_executor.shutdown()
        self._llm.shutdown()
        # `AsyncLLM.__del__` calls it again, which prints a traceback at interpreter exit.
        self._llm.shutdown = lambda *_, **__: None
        self._reaper.close()

    def _check_alive(self) -> None:
        if self._llm.errored:
            raise EngineError("vLLM's core process has died. Its log has the cause.")

    async def _call_core(self, action: str, call: Coroutine[Any, Any, Any]) -> None:
        """Await `call`, and raise `EngineError` if it fails or the core process dies.

        When its core dies, vLLM fails generation requests, but other calls would wait forever.
        """
        task = asyncio.create_task(call)
        try:
            while not (await asyncio.wait([task], timeout=0.5))[0]:
                self._check_alive()
        finally:
            task.cancel()
        if error := task.exception():
            raise EngineError(f"vLLM failed to {action}: {error!r}") from error

    async def _sample_tokens(
        self,
        request: SamplingRequest,
        grammar: str | None,
        max_tokens: int,
        end_ids: Sequence[int],
        seed: int,
    ) -> SamplingOutput:
        with self._counters.track_request():
            output = await self._complete(
                request.prompt_ids,
                self._adapters[request.adapter],
                temperature=request.temperature,
                max_tokens=max_tokens,
                stop_token_ids=list(end_ids),
                seed=seed,
                logprobs=0,
                structured_outputs=StructuredOutputsParams(grammar=grammar) if grammar else None,
            )
        pairs = zip(output.token_ids, output.logprobs, strict=True)
        return SamplingOutput(
            tuple(output.token_ids),
            tuple(logprob_by_token[token].logprob for token, logprob_by_token in pairs),
        )

    async def _request_logits(
        self, token_ids: tuple[int, ...], lora_request: Any, allowed_token_ids: tuple[int, ...]
    ) -> list[float]:
        output = await self._complete(
            token_ids,
            lora_request,
            max_tokens=1,
            allowed_token_ids=list(allowed_token_ids),
            logprobs=len(allowed_token_ids),
        )
        return [output.logprobs[0][token].logprob for token in allowed_token_ids]

    async def _complete(
        self, token_ids: tuple[int, ...], lora_request: Any, **sampling: Any
    ) -> Any:
        """Run one request with the `SamplingParams` in `sampling`. Return its completion."""
        params = SamplingParams(
            **sampling, ignore_eos=True, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY
        )
        prompt, request_id = {"prompt_token_ids": list(token_ids)}, str(next(self._request_ids))
        try:
            stream = self._llm.generate(prompt, params, request_id, lora_request=lora_request)
            output = [result async for result in stream][-1].outputs[0]
        except Exception as error:
            raise EngineError(f"vLLM failed: {error!r}") from error
        if output.finish_reason not in ("stop", "length"):
            raise EngineError(f"vLLM ended a request early: {output.finish_reason}")
        return output

    async def _add_lora(self, adapter: Adapter) -> Any:
        """Save `adapter`, load it into vLLM, and return its `LoRARequest`."""
        lora_id = next(self._lora_ids)
        path = Path(self._adapter_directory) / str(lora_id)
        await asyncio.wrap_future(self._file_executor.submit(adapter.save, path))
        lora_request = LoRARequest(f"adapter-{lora_id}", lora_id, str(path))
        await self._call_core("load an adapter", self._llm.add_lora(lora_request))
        return lora_request

    async def _remove_lora(self, lora_request: Any) -> None:
        # A shared logits task outlives its canceled callers, and still needs the adapter's files.
        orphaned_tasks = [
            task for (_, name, _), task in self._logits_tasks.items() if name not in self._adapters
        ]
        await asyncio.gather(*orphaned_tasks, return_exceptions=True)
        await self._call_core("unload an adapter", self._llm.remove_lora(lora_request.lora_int_id))
        await asyncio.wrap_future(
            self._file_executor.submit(lambda: shutil.rmtree(lora_request.lora_path))
        )

    async def _verify_adapter(self, adapter: Adapter) -> None:
        """Raise `InputError` if vLLM ignores some layers of `adapter`."""

        async def compute_logits(
            probe: Adapter, prompts: Sequence[tuple[int, ...]], token_ids: tuple[int, ...]
        ) -> list[list[float]]:
            lora_request = await self._add_lora(probe)
            try:
                return [
                    await self._request_logits(prompt, lora_request, token_ids)
                    for prompt in prompts
                ]
            finally:
                await self._remove_lora(lora_request)

        if ignored_patterns := await find_ignored_layers(
            adapter, self._vocabulary_size, compute_logits
        ):
            raise InputError(
                f"vLLM ignores the adapter's weights for {', '.join(ignored_patterns)}, so it "
                "would sample from another policy. Remove them from `targets`, or set "
                'engine.kind = "local".'
            )
