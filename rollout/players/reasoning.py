"""Samples a think block within a token limit, and separates it from the reply's text."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from tiltyard.models.tokenization.chat_template import ChatTemplate
from tiltyard.rollout.engines.base import Sampler, SamplingRequest


@dataclass(frozen=True)
class ReasoningBlock:
    """The tokens between the prompt and the answer."""

    text: str | None = None
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()
    forced_token_count: int = 0
    """The number of trailing `token_ids` that were inserted to close the block."""
    stop_id: int | None = None
    """The sampled end token that the first forced token replaced, if any."""
    is_overrun: bool = False
    """Whether the model was still reasoning when it reached the block's token limit."""


def get_max_closing_length(chat_template: ChatTemplate) -> int:
    """Return the maximum number of tokens that `sample_reasoning` inserts to close a block."""
    return max(map(len, _encode_closings(chat_template)))


async def sample_reasoning(
    engine: Sampler,
    chat_template: ChatTemplate,
    sampling_request: SamplingRequest,
    max_tokens: int,
    seed: int,
) -> ReasoningBlock:
    """Sample until the model closes the block, ends its turn or reaches `max_tokens`."""
    think_block = chat_template.think_block
    stop_ids = (
        chat_template.end_ids
        if think_block.tag_ids is None
        else (*chat_template.end_ids, think_block.tag_ids[1])
    )
    output = await engine.generate(sampling_request, max_tokens, stop_ids, seed)
    block_length = _find_block_length(chat_template, output.token_ids)
    sampled_ids, logprobs = output.token_ids[:block_length], output.logprobs[:block_length]
    closing_ids, separator_ids = _encode_closings(chat_template)
    forced_ids, stop_id = closing_ids if block_length is None else separator_ids, None
    if sampled_ids[-1] in chat_template.end_ids:
        # An answer after an end-of-turn token would be out of distribution.
        sampled_ids, stop_id = sampled_ids[:-1], sampled_ids[-1]
    token_ids = sampled_ids + forced_ids
    logprobs += (0.0,) * (len(token_ids) - len(logprobs))
    return ReasoningBlock(
        split_reasoning(chat_template, sampled_ids, is_in_block=True)[0],
        token_ids,
        logprobs,
        len(forced_ids),
        stop_id,
        is_overrun=block_length is None and stop_id is None,
    )


def split_reasoning(
    chat_template: ChatTemplate, token_ids: Sequence[int], is_in_block: bool
) -> tuple[str | None, str]:
    """Return the reasoning, if any, and the remaining text of unrestricted `token_ids`.

    `is_in_block` is whether `token_ids` start inside a think block. A model may reason on after a
    block was closed, so text before a close tag that has no open tag is reasoning too.
    """
    think_block = chat_template.think_block
    if not is_in_block and set(think_block.tag_ids or ()).isdisjoint(token_ids):
        return None, chat_template.decode_reply(token_ids)
    if think_block.tag_ids is None:
        *reasoning_parts, text = chat_template.decode_reply(token_ids).split(think_block.close_tag)
        if not reasoning_parts:
            return text.strip(), ""
        return "".join(reasoning_parts).strip(), text.lstrip()
    open_id, close_id = think_block.tag_ids
    reasoning_ids: list[int] = []
    text_ids: list[int] = []
    for token_id in token_ids:
        if token_id == close_id and not is_in_block:
            reasoning_ids, text_ids = reasoning_ids + text_ids, []
        elif token_id in think_block.tag_ids:
            is_in_block = token_id == open_id
        else:
            (reasoning_ids if is_in_block else text_ids).append(token_id)
    return chat_template.decode_reply(reasoning_ids).strip(), chat_template.decode_reply(
        text_ids
    ).lstrip()


def has_closing_delimiter(chat_template: ChatTemplate, token_ids: Sequence[int]) -> bool:
    think_block = chat_template.think_block
    return (
        think_block.tag_ids[1] in token_ids
        if think_block.tag_ids
        else think_block.close_tag in chat_template.decode_reply(token_ids)
    )


def _encode_closings(chat_template: ChatTemplate) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the ids that close an open block, and those that follow a sampled close tag."""
    return (
        chat_template.encode_markup(chat_template.think_block.closing_text),
        chat_template.encode_markup(chat_template.think_block.separator),
    )


def _find_block_length(chat_template: ChatTemplate, token_ids: tuple[int, ...]) -> int | None:
    """Return the length of the shortest prefix that closes the block, or None if none does."""
    # Engines stop on token ids, not on text, so tokens after a multi-token delimiter are dropped.
    lengths = range(len(token_ids) + 1)
    length = bisect_left(
        lengths, True, key=lambda length: has_closing_delimiter(chat_template, token_ids[:length])
    )
    return length if length in lengths else None
