"""A worker's client for one engine of another model's pool."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Concatenate

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError

from tiltyard.cluster.ray.actors import EngineActor
from tiltyard.cluster.ray.runtime import call_actor
from tiltyard.models.tokenization.choice_trie import ChoiceIds
from tiltyard.rollout.engines.base import Engine, EngineError, SamplingOutput, SamplingRequest


class PoolError(EngineError):
    """The pool's engine failed. The worker that called it is still healthy."""

    def __init__(self, model_name: str, reason: str) -> None:
        super().__init__(model_name, reason)
        self.model_name, self.reason = model_name, reason


@dataclass(frozen=True)
class EngineClient:
    """A turn is one remote call, however many choice points it has."""

    model_name: str
    handle: ActorHandle[EngineActor]

    async def generate(
        self, request: SamplingRequest, max_tokens: int, end_ids: Sequence[int], seed: int
    ) -> SamplingOutput:
        return await self._call_engine(Engine.generate, request, max_tokens, end_ids, seed)

    async def sample_choice(
        self, request: SamplingRequest, choice_ids: ChoiceIds, seed: int
    ) -> SamplingOutput:
        return await self._call_engine(Engine.sample_choice, request, choice_ids, seed)

    async def compute_choice_probabilities(
        self, request: SamplingRequest, choice_ids: ChoiceIds
    ) -> list[float]:
        return await self._call_engine(Engine.compute_choice_probabilities, request, choice_ids)

    async def _call_engine[**P, T](
        self,
        method: Callable[Concatenate[Engine, SamplingRequest, P], Awaitable[T]],
        request: SamplingRequest,
        *args: P.args,
        **_: P.kwargs,
    ) -> T:
        # A grammar holds its tokenizer, which the engine's actor already has.
        source = request.grammar.source if request.grammar else None
        call: Any = call_actor(
            self.handle,
            EngineActor.call_engine,
            method,
            replace(request, grammar=None),
            source,
            *args,
        )
        try:
            result: T = await call
        except RayError as error:
            raise PoolError(self.model_name, str(getattr(error, "cause", error))) from None
        except asyncio.CancelledError:
            ray.cancel(call)
            raise
        return result
