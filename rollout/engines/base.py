"""The engine interface, and the sampling of `choices` on top of any engine. Imports no torch."""

import asyncio
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from tiltyard.models.tokenization.choice_trie import ChoiceIds, TrieNode, build_choice_trie
from tiltyard.records.adapter import Adapter

if TYPE_CHECKING:
    from tiltyard.models.tokenization.grammar import Grammar


class EngineError(Exception):
    """The engine failed. That is never the game's fault, and never becomes a reward."""


@dataclass(frozen=True)
class SamplingRequest:
    prompt_ids: tuple[int, ...]
    adapter: str | None = None
    """A name that was passed to `load_adapter`, or None for no adapter."""
    temperature: float = 1.0
    grammar: "Grammar | None" = None
    """Masks the tokens that `generate` samples."""


@dataclass(frozen=True)
class SamplingOutput:
    token_ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    """Under the distribution that was sampled, temperature and mask included."""


@dataclass(frozen=True)
class EngineStats:
    requests: int = 0
    """Calls that are waiting or running, including those that load or unload an adapter."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    sampled_tokens: int = 0
    """The token counts are cumulative. A choice point counts as one sampled token."""
    kv_use: float = 0.0
    """The fraction of the cache that is in use."""
    gpu_bytes: int = 0
    """In use on the engine's GPUs, by any process."""


@dataclass
class EngineCounters:
    """Each counter has one writing thread, so any thread may read them."""

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    sampled_tokens: int = 0

    @contextmanager
    def track_request(self) -> Iterator[None]:
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1

    def add_tokens(self, *, prompt: int = 0, cached: int = 0, sampled: int = 0) -> None:
        self.prompt_tokens += prompt
        self.cached_tokens += cached
        self.sampled_tokens += sampled


class Sampler(Protocol):
    """The methods of `Engine` that a player calls. The engine may be on another node."""

    async def generate(
        self, request: SamplingRequest, max_tokens: int, end_ids: Sequence[int], seed: int, /
    ) -> SamplingOutput: ...

    async def sample_choice(
        self, request: SamplingRequest, choice_ids: ChoiceIds, seed: int, /
    ) -> SamplingOutput: ...

    async def compute_choice_probabilities(
        self, request: SamplingRequest, choice_ids: ChoiceIds, /
    ) -> list[float]: ...


class Engine(ABC):
    """Token ids go in and come out. Concurrent calls are batched."""

    @abstractmethod
    async def load_adapter(self, name: str, adapter: Adapter) -> None:
        """Serve `adapter` under `name`, which must not be in use."""

    @abstractmethod
    async def unload_adapter(self, name: str) -> None:
        """Free the adapter `name`. No request may still use it."""

    @abstractmethod
    async def generate(
        self, request: SamplingRequest, max_tokens: int, end_ids: Sequence[int], seed: int, /
    ) -> SamplingOutput:
        """Sample up to and including the first end token, under the request's grammar if any."""

    @abstractmethod
    async def compute_next_logits(
        self, token_ids: tuple[int, ...], adapter: str | None, allowed_token_ids: tuple[int, ...], /
    ) -> list[float]:
        """Return the logit of each of `allowed_token_ids` after `token_ids`, up to a constant."""

    @abstractmethod
    def get_stats(self) -> EngineStats:
        """Any thread may call this. The token counts rise as long as the engine computes.

        Like every method but `close`, it raises `EngineError` once the engine's process has died.
        """

    @abstractmethod
    async def close(self) -> None: ...

    async def sample_choice(
        self, request: SamplingRequest, choice_ids: ChoiceIds, seed: int, /
    ) -> SamplingOutput:
        """Sample one of `choice_ids`. A subclass only supplies the logits at each choice point."""
        rng, node = random.Random(seed), build_choice_trie(choice_ids)
        token_ids: list[int] = []
        logprobs: list[float] = []
        while node.children:
            options = await self._compute_choice_point_logprobs(request, tuple(token_ids), node)
            [(token_id, logprob)] = rng.choices(options, [math.exp(p) for _, p in options])
            token_ids.append(token_id)
            logprobs.append(logprob)
            node = node.children[token_id]
        return SamplingOutput(tuple(token_ids), tuple(logprobs))

    async def compute_choice_probabilities(
        self, request: SamplingRequest, choice_ids: ChoiceIds, /
    ) -> list[float]:
        """Return the probability that `sample_choice` returns each of `choice_ids`."""
        probabilities = [1.0] * len(choice_ids)

        async def visit_node(reply_ids: tuple[int, ...], node: TrieNode) -> None:
            while len(node.children) == 1:
                [(token_id, node)] = node.children.items()
                reply_ids += (token_id,)
            if node.children:
                for token_id, logprob in await self._compute_choice_point_logprobs(
                    request, reply_ids, node
                ):
                    for index in node.children[token_id].choice_indices:
                        probabilities[index] *= math.exp(logprob)
                await asyncio.gather(
                    *(visit_node((*reply_ids, t), child) for t, child in node.children.items())
                )

        await visit_node((), build_choice_trie(choice_ids))
        return probabilities

    async def _compute_choice_point_logprobs(
        self, request: SamplingRequest, reply_ids: tuple[int, ...], node: TrieNode
    ) -> list[tuple[int, float]]:
        """Return each token that `node` allows after `reply_ids`, with its log-prob."""
        allowed_ids = tuple(node.children)
        if len(allowed_ids) == 1:
            return [(allowed_ids[0], 0.0)]
        logits = await self.compute_next_logits(
            request.prompt_ids + reply_ids, request.adapter, allowed_ids
        )
        if not all(map(math.isfinite, logits)):
            raise EngineError("The model's logits are not finite. Lower train.learning_rate.")
        max_logit = max(logits)
        if request.temperature == 0:
            best_id = allowed_ids[logits.index(max_logit)]
            return [
                (token_id, 0.0 if token_id == best_id else -math.inf) for token_id in allowed_ids
            ]
        scaled_logits = [(logit - max_logit) / request.temperature for logit in logits]
        log_total = math.log(sum(map(math.exp, scaled_logits)))
        return [(t, logit - log_total) for t, logit in zip(allowed_ids, scaled_logits, strict=True)]
