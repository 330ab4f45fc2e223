"""Starts the engine as a worker does, pushes an adapter, and samples turns for the learner."""

import asyncio
import time
from collections.abc import Coroutine
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tiltyard.cluster.placement import ActorSpec
from tiltyard.configs.schema import BASE_MODEL
from tiltyard.doctor.memory import format_bytes, measure_resident_bytes
from tiltyard.doctor.results import Finding
from tiltyard.doctor.workloads import CHOICES, build_prompts, build_turn
from tiltyard.learner.sample import TrainingSample
from tiltyard.models.layers.lora import Lora
from tiltyard.models.metadata import load_chat_template
from tiltyard.records.adapter import Adapter
from tiltyard.rollout.engines.base import Engine, SamplingRequest
from tiltyard.rollout.engines.factory import resolve_engine, start_engines
from tiltyard.specs.run_spec import RunSpec

# Not 1, so that log-probs that ignore the temperature are detected.
TEMPERATURE = 0.7
MAX_PROMPT_TOKENS = 160
REPLIES_PER_PROMPT = 4
REPLY_TOKENS = 24
# The standard deviation of the adapter's change to the logits: far above rounding errors, and
# small enough that the adapted model does not amplify them.
MIN_LOGIT_SHIFT = 0.5
MAX_PUSH_COUNT = 8


@dataclass
class EngineOutputs:
    """The inputs of the learner's checks, which run after the engine has been closed."""

    base_samples: list[TrainingSample] = field(default_factory=list)
    adapter: Adapter | None = None
    adapter_samples: list[TrainingSample] = field(default_factory=list)


class EngineChecks:
    def __init__(self, run_spec: RunSpec, actor_spec: ActorSpec, lora: Lora) -> None:
        """`lora` is scaled up until it changes the logits by `MIN_LOGIT_SHIFT`."""
        self.outputs = EngineOutputs()
        self._run_spec, self._actor_spec, self._lora = run_spec, actor_spec, lora
        self._max_reply_tokens = (run_spec.config.model.context or 0) // 2
        self._chat_template = load_chat_template(run_spec)
        self._prompts = build_prompts(
            self._chat_template, min(MAX_PROMPT_TOKENS, self._max_reply_tokens)
        )
        self._runner = asyncio.Runner()
        self._engines: dict[str, Engine] = {}
        self._adapter_name: str | None = None

    def start_engine(self) -> Finding:
        config, resources = self._run_spec.config, self._actor_spec.resources
        hardware = resolve_engine(config.engine, config.model, resources.gpu_count)
        self._engines.update(
            self._runner.run(
                start_engines(
                    self._run_spec,
                    resources.gpu_memory_fraction,
                    self._actor_spec.model_names,
                    resources.gpu_count,
                )
            )
        )
        return Finding("{engine}, {dtype}, on {device}".format(**hardware), hardware)

    def sample_base_model(self) -> Finding:
        samples = self.outputs.base_samples = self._run_with_timeout(self._generate_samples(None))
        token_count = sum(len(sample.turn.reply_ids) for sample in samples)
        return Finding(f"{len(samples)} replies, {token_count} tokens, in free text and choices")

    def push_adapter(self) -> Finding:
        base_logits, scale = self._run_with_timeout(self._compute_logits(None)), 1.0
        for push_index in range(MAX_PUSH_COUNT):
            name = f"doctor-{push_index}"
            layers = {layer: (a, b * scale) for layer, (a, b) in self._lora.layers.items()}
            adapter = Lora(self._lora.alpha, layers).to_adapter(self._run_spec.config.model.name)
            start_time = time.perf_counter()
            self._run_with_timeout(self._engine.load_adapter(name, adapter))
            seconds = time.perf_counter() - start_time
            shift = float(
                (self._run_with_timeout(self._compute_logits(name)) - base_logits)
                .std(axis=1)
                .mean()
            )
            if shift >= MIN_LOGIT_SHIFT:
                break
            self._run_with_timeout(self._engine.unload_adapter(name))
            scale *= 1.3 * MIN_LOGIT_SHIFT / max(shift, MIN_LOGIT_SHIFT / 3)
        else:
            summary = f"no adapter changed the logits by {MIN_LOGIT_SHIFT}; the last by {shift:.2g}"
            return Finding(summary, {"logit_shift": shift}, has_passed=False)
        self.outputs.adapter_samples = self._run_with_timeout(self._generate_samples(name))
        self.outputs.adapter, self._adapter_name = adapter, name
        return Finding(
            f"rank {adapter.rank}, loaded in {seconds:.2f} s, changes the logits by {shift:.2f}",
            {"load_seconds": seconds, "logit_shift": shift},
        )

    def measure_throughput(self) -> Finding:
        is_on_gpu = self._actor_spec.resources.gpus > 0
        request_count = min(self._run_spec.config.rollout.max_in_flight, 256 if is_on_gpu else 16)
        max_tokens = min(self._max_reply_tokens, 128 if is_on_gpu else 32)

        async def count_sampled_tokens(first_seed: int) -> int:
            requests = [
                SamplingRequest(prompt_ids, self._adapter_name) for prompt_ids in self._prompts
            ]
            outputs = await asyncio.gather(
                *(
                    self._engine.generate(requests[seed % len(requests)], max_tokens, (), seed)
                    for seed in range(first_seed, first_seed + request_count)
                )
            )
            return sum(len(output.token_ids) for output in outputs)

        if is_on_gpu:
            self._run_with_timeout(
                count_sampled_tokens(request_count)
            )  # Captures graphs for this batch size.
        start_time = time.perf_counter()
        rate = self._run_with_timeout(count_sampled_tokens(0)) / (time.perf_counter() - start_time)
        memory_bytes = self._engine.get_stats().gpu_bytes if is_on_gpu else measure_resident_bytes()
        return Finding(
            f"{rate:,.0f} sampled tokens a second over {request_count} requests, "
            f"{format_bytes(memory_bytes)} of {'GPU memory in use' if is_on_gpu else 'RAM'}",
            {"tokens_per_second": rate, "memory_bytes": memory_bytes},
        )

    def close(self) -> None:
        with self._runner:
            while self._engines:
                self._runner.run(self._engines.popitem()[1].close())

    @property
    def _engine(self) -> Engine:
        return self._engines[BASE_MODEL]

    def _run_with_timeout[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        timeout_seconds = self._run_spec.config.engine.stall_seconds
        try:
            return self._runner.run(asyncio.wait_for(coroutine, timeout_seconds))
        except TimeoutError:
            message = (
                f"The engine did not finish within engine.stall_seconds ({timeout_seconds:g})."
            )
            raise TimeoutError(message) from None

    async def _generate_samples(self, adapter_name: str | None) -> list[TrainingSample]:
        chat_template, max_tokens = self._chat_template, min(REPLY_TOKENS, self._max_reply_tokens)

        async def generate_sample(
            seed: int, prompt_ids: tuple[int, ...], has_choices: bool
        ) -> TrainingSample:
            request = SamplingRequest(prompt_ids, adapter_name, TEMPERATURE)
            choice_ids = chat_template.encode_choices(CHOICES) if has_choices else None
            if choice_ids:
                output = await self._engine.sample_choice(request, choice_ids, seed)
            else:
                output = await self._engine.generate(
                    request, max_tokens, chat_template.end_ids, seed
                )
            turn = build_turn(prompt_ids, output.token_ids)
            return TrainingSample(
                replace(
                    turn, temperature=TEMPERATURE, logprobs=output.logprobs, choice_ids=choice_ids
                )
            )

        cases = [(prompt_ids, False) for prompt_ids in self._prompts * REPLIES_PER_PROMPT]
        cases += [(prompt_ids, True) for prompt_ids in self._prompts]
        return await asyncio.gather(
            *(generate_sample(seed, *case) for seed, case in enumerate(cases))
        )

    async def _compute_logits(self, adapter_name: str | None) -> np.ndarray:
        """Return [prompts, tokens]: the next logits of up to 16 of the prompts' own tokens."""
        token_ids = tuple(sorted(set(self._prompts[0]))[-16:])
        rows = (
            self._engine.compute_next_logits(ids, adapter_name, token_ids) for ids in self._prompts
        )
        return np.array(await asyncio.gather(*rows))
