"""Generates a model's reply to a request: builds the prompt and restriction, and decodes tokens."""

import asyncio
from dataclasses import dataclass, field, replace

from tiltyard.envs.game_tree import NotEnumerableError
from tiltyard.envs.request_types import PromptTooLong, Reply, Request
from tiltyard.envs.restrictions import parse_tool_calls, validate_reply
from tiltyard.envs.seeds import derive_seed
from tiltyard.models.tokenization.chat_template import ChatTemplate
from tiltyard.models.tokenization.choice_trie import ChoiceIds
from tiltyard.models.tokenization.grammar import Grammar, build_grammar
from tiltyard.rollout.engines.base import Sampler, SamplingRequest
from tiltyard.rollout.players.reasoning import (
    ReasoningBlock,
    get_max_closing_length,
    has_closing_delimiter,
    sample_reasoning,
    split_reasoning,
)


@dataclass(frozen=True)
class SampledReply:
    """A reply, with what the learner needs to recompute its log-probs."""

    reply: Reply
    temperature: float | None = None
    prompt_ids: tuple[int, ...] = ()
    choice_ids: ChoiceIds | None = None
    logprobs: tuple[float, ...] = ()
    grammar: str | None = None
    reasoning_block: ReasoningBlock = field(default_factory=ReasoningBlock)


@dataclass(frozen=True)
class ModelPlayer:
    """One model under one adapter, at one temperature."""

    engine: Sampler
    chat_template: ChatTemplate
    context: int
    max_tokens: int
    """For requests that set no limit."""
    adapter: str | None
    temperature: float

    async def generate_reply(self, request: Request, seed: int) -> SampledReply:
        template, think, grammar = self.chat_template, self._resolve_think(request), None
        if (request.pattern, request.schema, request.tools) != (None, None, None):
            grammar = await asyncio.to_thread(build_grammar, request, template)
        choice_ids = None if request.choices is None else template.encode_choices(request.choices)
        limit = max(map(len, choice_ids)) if choice_ids else request.max_tokens or self.max_tokens
        prompt_request = self._build_sampling_request(
            request, think, limit + (think + get_max_closing_length(template) if think else 0)
        )

        block = ReasoningBlock()
        if think:
            block = await sample_reasoning(
                self.engine, template, prompt_request, think, derive_seed(seed, "reasoning")
            )
        reply_request = replace(
            prompt_request, prompt_ids=prompt_request.prompt_ids + block.token_ids, grammar=grammar
        )
        if choice_ids:
            output = await self.engine.sample_choice(reply_request, choice_ids, seed)
        else:
            output = await self.engine.generate(reply_request, limit, template.end_ids, seed)

        ids = output.token_ids
        cut_off = ids[-1] not in template.end_ids
        if request.choices and choice_ids:
            reply = Reply(request.choices[choice_ids.index(ids)])
        elif grammar:
            reply = _decode_restricted_reply(request, grammar, ids, cut_off)
            if block.is_overrun:
                reply = _withhold_reasoning(reply, template)
        else:
            reply = self._decode_free_text(request, block, ids, cut_off)
        reasoning_texts = [text for text in (block.text, reply.reasoning) if text is not None]
        reply_ids = block.token_ids + ids
        return SampledReply(
            replace(
                reply,
                token_ids=reply_ids,
                reasoning="\n".join(reasoning_texts) if reasoning_texts else None,
                decoded=template.decode_reply(reply_ids),
            ),
            self.temperature,
            prompt_request.prompt_ids,
            choice_ids,
            block.logprobs + output.logprobs,
            grammar.source if grammar else None,
            block,
        )

    async def compute_probabilities(self, request: Request) -> dict[str, float]:
        """Return the probability that `generate_reply` gives each of the request's choices."""
        assert request.choices is not None
        self.check_enumerable(request)
        choice_ids = self.chat_template.encode_choices(request.choices)
        think, max_reply_tokens = self._resolve_think(request), max(map(len, choice_ids))
        probabilities = await self.engine.compute_choice_probabilities(
            self._build_sampling_request(request, think, max_reply_tokens), choice_ids
        )
        return dict(zip(request.choices, probabilities, strict=True))

    def check_enumerable(self, request: Request) -> None:
        """Raise `NotEnumerableError` if the replies to `request` have no exact probabilities."""
        if request.think:
            raise NotEnumerableError(
                f"{request.seat} reasons before it chooses, so its probabilities are a sum over "
                "every possible reasoning"
            )

    def _resolve_think(self, request: Request) -> int | None:
        """Return `request.think`, or 0 if a restricted answer would start inside a think block."""
        restrictions = (request.choices, request.pattern, request.schema, request.tools)
        is_restricted = any(restriction is not None for restriction in restrictions)
        if request.think is None and is_restricted and self._opens_think_block(request):
            return 0
        return request.think

    def _opens_think_block(self, request: Request) -> bool:
        return self.chat_template.opens_think_block(request.messages, request.tools or ())

    def _decode_free_text(
        self, request: Request, block: ReasoningBlock, ids: tuple[int, ...], cut_off: bool
    ) -> Reply:
        if request.think is None:
            starts_in_block = self._opens_think_block(request)
        elif has_closing_delimiter(self.chat_template, ids):
            # The block was closed for the model, which continued to reason and closed it again.
            starts_in_block = bool(request.think) or self._opens_think_block(request)
        else:
            # After an overrun, only a close tag or the end of the turn shows that reasoning ended.
            starts_in_block = block.is_overrun and cut_off
        reasoning, text = split_reasoning(self.chat_template, ids, starts_in_block)
        return Reply(text, cut_off, reasoning=reasoning)

    def _build_sampling_request(
        self, request: Request, think: int | None, max_reply_tokens: int
    ) -> SamplingRequest:
        prompt_ids = self.chat_template.encode_prompt(request.messages, request.tools or (), think)
        if not prompt_ids:
            raise ValueError("The prompt has no tokens. Give the seat something to read.")
        max_prompt_tokens = self.context - max_reply_tokens
        if len(prompt_ids) > max_prompt_tokens:
            raise PromptTooLong(len(prompt_ids), max(0, max_prompt_tokens))
        return SamplingRequest(prompt_ids, self.adapter, self.temperature)


def _withhold_reasoning(reply: Reply, chat_template: ChatTemplate) -> Reply:
    """Move the text of a restricted `reply` to its reasoning, unless it is a complete answer.

    After an overrun, the text may be continued reasoning, which a grammar gives no way to close.
    """
    has_close_tag = chat_template.think_block.close_tag in reply.text
    if not (reply.cut_off or reply.tool_calls or has_close_tag):
        return reply
    return replace(reply, text="", reasoning=reply.text or None, cut_off=not reply.tool_calls)


def _decode_restricted_reply(
    request: Request, grammar: Grammar, ids: tuple[int, ...], cut_off: bool
) -> Reply:
    text, calls_text = (
        grammar.decode_text_and_calls(ids) if request.tools else (grammar.decode_text(ids), "")
    )
    text = text.rstrip() if calls_text else text
    if cut_off:
        return Reply(text, cut_off=True)
    try:
        reply = Reply(text, tool_calls=parse_tool_calls(request, calls_text))
        validate_reply(request, reply)
    except (ValueError, RecursionError):
        # A matcher that reaches one of its limits ends the reply early, and Python limits the size
        # of numbers and the depth of nesting. A reply can trigger both, so the game scores it.
        return Reply(text, cut_off=True)
    return reply
