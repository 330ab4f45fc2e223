"""Times the local engine against transformers and vLLM, and a worker on vLLM against bare vLLM.

scripts/loopback-only .venv-vllm/bin/python benchmarks/engines.py
"""

import asyncio
import itertools
import os
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from harness import RunnerProcess, Timing, create_parser, print_ratios, run_rounds
from real_games import ModelArguments, StandaloneWorker, create_random_adapter
from workloads import Tokens, Turns

from tiltyard.cluster.process_backend import start_standalone_engines
from tiltyard.configs.schema import BASE_MODEL, ModelConfig
from tiltyard.models.device import get_default_device, resolve_dtype
from tiltyard.rollout.engines.base import Engine, SamplingRequest
from tiltyard.rollout.watchdog import task_label

# With its engine core and model in one process, vLLM computes on all cores and none busy-waits.
VLLM_SETTINGS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_KVCACHE_SPACE": "1"}
# Eight choices, each with three choice points and an end token.
CHOICE_IDS = tuple((*path, 2) for path in itertools.product((300, 301), repeat=3))


@dataclass(frozen=True)
class RecordedRequest:
    episode: str | None
    predecessor_count: int
    """The number of its episode's requests that had completed when it was submitted."""
    prompt: Tokens
    sampling_params: dict[str, Any]
    token_count: int


class EngineRunner(StandaloneWorker):
    def time_replies(self, turns: Turns) -> Timing:
        """Generate a reply of the recorded length for all `turns` concurrently."""
        adapter_name = self.load_next_version()
        return self._time_concurrently(
            self.engine.generate(SamplingRequest(prompt, adapter_name), len(reply), (), seed)
            for seed, (prompt, reply) in enumerate(turns)
        )

    def _time_concurrently(self, requests: Iterable[Awaitable[Any]]) -> Timing:
        async def time_requests() -> Timing:
            start_time = time.perf_counter()
            outputs = await asyncio.gather(*requests)
            return Timing(time.perf_counter() - start_time, sum(len(o.token_ids) for o in outputs))

        return self.run_coroutine(time_requests())


class VllmRunner(EngineRunner):
    """Uses no adapter, as if it were merged: vLLM's LoRA is several times slower on a CPU."""

    kind = "vllm"
    engine: Any

    async def _start_engine(self) -> Engine:
        os.environ.update(VLLM_SETTINGS)
        # With no policies, vLLM starts with LoRA disabled.
        config = self.run_spec.config.model_copy(update={"policies": {}})
        engines = await start_standalone_engines(replace(self.run_spec, config=config))
        engine: Any = engines[BASE_MODEL]

        async def load_adapter(name: str, adapter: object) -> None:
            engine._adapters[name] = None

        async def unload_adapter(name: str) -> None:
            await engine._llm.reset_prefix_cache()

        engine.load_adapter, engine.unload_adapter = load_adapter, unload_adapter
        return engine

    def time_games(self) -> Timing:
        """Play the games, and record the requests that reach vLLM."""
        self.load_next_version()
        self._requests: list[RecordedRequest] = []
        completed_counts, complete = Counter[str | None](), self.engine._complete

        async def complete_and_record(prompt: Tokens, lora: Any, **params: Any) -> Any:
            predecessor_count = completed_counts[episode := task_label.get()]
            output = await complete(prompt, lora, **params)
            completed_counts[episode] += 1
            self._requests.append(
                RecordedRequest(episode, predecessor_count, prompt, params, len(output.token_ids))
            )
            return output

        with patch.object(self.engine, "_complete", complete_and_record):
            start_time = time.perf_counter()
            self.play_games()
            seconds = time.perf_counter() - start_time
        return Timing(seconds, sum(request.token_count for request in self._requests))

    def get_requests(self) -> list[RecordedRequest]:
        return self._requests

    def time_replay(self, requests: list[RecordedRequest]) -> Timing:
        """Send each of `requests` directly to `AsyncLLM`, once its predecessors have completed."""
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        adapter_name = self.load_next_version()
        llm = self.engine._llm
        completed_counts = Counter[str | None]()
        completions: dict[tuple[str | None, int], asyncio.Event] = defaultdict(asyncio.Event)
        overrides: dict[str, Any] = {"ignore_eos": True, "detokenize": False, "stop_token_ids": []}
        overrides["output_kind"] = RequestOutputKind.FINAL_ONLY

        async def send_request(index: int, request: RecordedRequest) -> Any:
            if request.predecessor_count:
                await completions[request.episode, request.predecessor_count].wait()
            params = request.sampling_params | overrides | {"max_tokens": request.token_count}
            prompt = {"prompt_token_ids": list(request.prompt)}
            stream = llm.generate(prompt, SamplingParams(**params), f"{adapter_name}-{index}")
            [result] = [result async for result in stream]
            completed_counts[request.episode] += 1
            completions[request.episode, completed_counts[request.episode]].set()
            return result.outputs[0]

        return self._time_concurrently(itertools.starmap(send_request, enumerate(requests)))

    def time_choices(self, prompts: list[Tokens]) -> Timing:
        return self._time_sequentially(
            prompts, lambda request, seed: self.engine.sample_choice(request, CHOICE_IDS, seed)
        )

    def time_free_text(self, prompts: list[Tokens]) -> Timing:
        return self._time_sequentially(
            prompts, lambda request, seed: self.engine.generate(request, 4, (), seed)
        )

    def _time_sequentially(
        self, prompts: list[Tokens], sample_reply: Callable[[SamplingRequest, int], Any]
    ) -> Timing:
        adapter_name = self.load_next_version()
        timings = [
            self._time_concurrently([sample_reply(SamplingRequest(prompt, adapter_name), seed)])
            for seed, prompt in enumerate(prompts)
        ]
        return Timing(sum(t.seconds for t in timings), sum(t.unit_count for t in timings))


class TransformersRunner:
    """Merges the adapter, and batches turns of similar length."""

    def __init__(self, model: ModelArguments, batch_size: int, device: torch.device) -> None:
        from peft import PeftModel
        from transformers import AutoModelForCausalLM

        dtype = resolve_dtype(model.dtype, device)
        base = AutoModelForCausalLM.from_pretrained(model.name, dtype=dtype)
        with tempfile.TemporaryDirectory() as directory:
            create_random_adapter(ModelConfig(name=model.name)).save(Path(directory))
            self._model = PeftModel.from_pretrained(base, directory).merge_and_unload().to(device)
        self._batch_size = batch_size

    def time_replies(self, turns: Turns) -> Timing:
        start_time = time.perf_counter()
        turns = sorted(turns, key=lambda turn: (len(turn[1]), len(turn[0])))
        for start in range(0, len(turns), self._batch_size):
            prompts, replies = zip(*turns[start : start + self._batch_size], strict=True)
            width, reply_length = max(map(len, prompts)), max(map(len, replies))
            ids = torch.tensor([(-1,) * (width - len(prompt)) + prompt for prompt in prompts])
            ids = ids.to(self._model.device)
            self._model.generate(
                input_ids=ids.clamp(min=0),
                attention_mask=ids >= 0,
                do_sample=True,
                top_k=0,
                min_new_tokens=reply_length,
                max_new_tokens=reply_length,
            ).cpu()  # The copy waits for the GPU, so the timing includes all of its work.
        return Timing(time.perf_counter() - start_time, sum(len(reply) for _, reply in turns))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--batch", type=int, default=8, help="for transformers.generate")
    # Up to three processes hold a model on the first GPU at the same time.
    parser.add_argument("--memory", type=float, default=0.3, help="engine.memory of each engine")
    parser.add_argument("--gpus", type=int, help="engine.gpus; above 1, for vLLM only")
    arguments = parser.parse_args()
    vllm_config = {"memory": arguments.memory, "gpus": arguments.gpus}
    local_config = vllm_config | {"gpus": arguments.gpus and 1}
    device = torch.device("cpu") if arguments.gpus == 0 else get_default_device()
    model = ModelArguments(arguments.model, arguments.dtype)
    with RunnerProcess(EngineRunner, model, local_config) as worker:
        turns = worker.call_method("play_games")
    print(f"{len(turns)} turns, with {sum(len(p) for p, _ in turns):,} tokens of prompts.")
    start_vllm = partial(RunnerProcess, VllmRunner, model, vllm_config, is_baseline=True)
    with (
        start_vllm() as vllm,
        RunnerProcess(EngineRunner, model, local_config) as local,
        RunnerProcess(TransformersRunner, model, arguments.batch, device, is_baseline=True) as hf,
    ):
        for runner in (local, hf, vllm):
            runner.call_method("time_replies", turns[:2])
        local_timings, hf_timings, vllm_timings = run_rounds(
            arguments.rounds,
            *(partial(r.measure_method, "time_replies", turns) for r in (local, hf, vllm)),
        )
    print_ratios("transformers.generate / the local engine", hf_timings, local_timings)
    print_ratios("vLLM / the local engine", vllm_timings, local_timings)

    with start_vllm() as worker, start_vllm() as vllm:
        for runner in (worker, vllm):  # A process's first games are its slowest.
            runner.call_method("time_games")
        worker_timings, vllm_timings = run_rounds(
            arguments.rounds,
            partial(worker.measure_method, "time_games"),
            lambda: vllm.measure_method("time_replay", worker.call_method("get_requests")),
        )
        print_ratios("Bare vLLM / a worker on vLLM", vllm_timings, worker_timings)
        prompts = [prompt for prompt, _ in turns[:16]]
        timings = run_rounds(
            arguments.rounds,
            partial(worker.measure_method, "time_choices", prompts),
            partial(vllm.measure_method, "time_free_text", prompts),
        )
        print_ratios("Three choice points on vLLM / free text of that length", *timings)


if __name__ == "__main__":
    main()
