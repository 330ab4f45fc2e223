"""Converts a `Request` to an OpenAI chat request body, and the response to a `Reply`."""

import json
import re
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from tiltyard.envs.endpoint.openai_protocol import ChatMessage
from tiltyard.envs.request_types import PromptTooLong, Reply, Request, Schema, ToolCall, to_json
from tiltyard.envs.restrictions import validate_reply
from tiltyard.models.tokenization.tool_messages import convert_call_arguments

THINK_OPEN_TAG, THINK_CLOSE_TAG = "<think>", "</think>"
CONTEXT_ERROR_PATTERN = re.compile(r"context[ _](length|size|window)", re.IGNORECASE)
TOKEN_COUNT_PATTERN = re.compile(r"(\d{1,9}) (?:input )?tokens")
# Servers define their own finish reasons for failures, so any other reason counts as a failure.
STOP_REASONS = ("stop", "stop_sequence", "eos", "eos_token", "end_turn", "tool_calls", "tool_use")
LENGTH_REASONS = ("length", "max_tokens", "model_length")
# Unlike a content filter's, these failures do not depend on the prompt.
SERVER_FAILURE_REASONS = ("", "abort", "error", "insufficient_system_resource")


class ServerFailureError(ValueError):
    """The response is invalid because of the server, whatever the prompt was."""


class _Message(ChatMessage):
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None


class _Completion(BaseModel):
    choices: Annotated[list[_Choice], Field(min_length=1)]


def build_request_body(request: Request, default_max_tokens: int) -> dict[str, Any]:
    """Return the JSON body for `request`, without the model, temperature and seed.

    The prompt also states any restriction, because some servers do not enforce it.
    """
    messages = convert_call_arguments(request.messages, "string")
    if instruction := _describe_restriction(request):
        if (last_message := messages[-1])["role"] == "user":
            messages[-1] = last_message | {"content": f"{last_message['content']}\n\n{instruction}"}
        else:
            messages.append({"role": "user", "content": instruction})
    token_limit = request.max_tokens or default_max_tokens
    if request.choices:  # A choice is never cut off.
        token_limit = default_max_tokens + max(
            len(json.dumps({"choice": choice})) for choice in request.choices
        )
    body = {"messages": messages, "max_completion_tokens": token_limit + (request.think or 0)}
    if request.tools:
        body |= {"tools": request.tools, "tool_choice": request.tool_choice}
    schema = _build_choice_schema(request.choices) if request.choices else request.schema
    # OpenAI accepts only object schemas. Strict mode supports a subset, such as the choice schema.
    if schema and schema.get("type") == "object":
        json_schema = {"name": "answer", "schema": schema, "strict": bool(request.choices)}
        body["response_format"] = {"type": "json_schema", "json_schema": json_schema}
    return body


def parse_response(request: Request, body: bytes) -> Reply:
    """Return the valid or cut-off reply in `body`, or raise `ValueError`."""
    try:
        choice = _Completion.model_validate_json(body).choices[0]
    except ValidationError as error:
        raise ServerFailureError(str(error)) from None
    if (finish_reason := (choice.finish_reason or "").lower()) not in STOP_REASONS + LENGTH_REASONS:
        error_type = ServerFailureError if finish_reason in SERVER_FAILURE_REASONS else ValueError
        raise error_type(f"it ended with the reason {choice.finish_reason!r:.200}")
    if refusal := choice.message.refusal:
        raise ValueError(f"it refused with {refusal!r:.200}")
    reply = _extract_reasoning(choice.message)
    if not (reply.text.strip() or choice.message.tool_calls or finish_reason in LENGTH_REASONS):
        raise ValueError("it is empty")
    if request.choices:
        return replace(reply, text=_parse_choice(reply.text, request.choices))
    if finish_reason in LENGTH_REASONS:
        if request.think and reply.reasoning is None:
            # A server's template can open the block, and then unfinished reasoning has no tags.
            return Reply("", cut_off=True, reasoning=reply.text)
        return replace(reply, cut_off=True)
    calls = []
    for index, call in enumerate(choice.message.tool_calls or ()):
        raw_arguments = call.function.arguments or "{}"
        arguments = json.loads(raw_arguments) if isinstance(raw_arguments, str) else raw_arguments
        calls.append(ToolCall(f"call_{request.seat_turn}_{index}", call.function.name, arguments))
    reply = replace(reply, tool_calls=tuple(calls))
    validate_reply(request, reply)
    return reply


def parse_context_error(request: Request, error_text: str) -> PromptTooLong | None:
    """Return a `PromptTooLong` if `error_text` reports a context overflow, else None."""
    if not CONTEXT_ERROR_PATTERN.search(error_text):
        return None
    token_counts = sorted({int(count) for count in TOKEN_COUNT_PATTERN.findall(error_text)})
    if len(token_counts) > 1:
        return PromptTooLong(token_counts[-1], token_counts[-2])
    # A game may trim its prompt by the ratio of `tokens` to `limit`, so estimate both.
    estimated_token_count = len(to_json(request.messages)) // 4
    return PromptTooLong(estimated_token_count, estimated_token_count * 3 // 4)


def _describe_restriction(request: Request) -> str | None:
    """Return the prompt text that states the restriction of `request`, if it has one."""
    if request.choices:
        return f'Answer with the JSON {{"choice": X}}, where X is in {to_json(request.choices)}.'
    if request.schema is not None:
        return f"Answer with nothing but JSON that fits this schema: {to_json(request.schema)}"
    if request.pattern is not None:
        return f"Your whole answer must match this regular expression: {request.pattern}"
    return None


def _build_choice_schema(choices: tuple[str, ...]) -> Schema:
    return {
        "type": "object",
        "properties": {"choice": {"type": "string", "enum": list(choices)}},
        "required": ["choice"],
        "additionalProperties": False,
    }


def _parse_choice(text: str, choices: tuple[str, ...]) -> str:
    if text.strip() in choices:
        return text.strip()
    match json.loads(text) if text.lstrip().startswith("{") else None:
        case {"choice": str(choice)} if choice in choices:
            return choice
    raise ValueError(f"{text!r:.200} is none of the choices")


def _extract_reasoning(message: _Message) -> Reply:
    """Return `message` as a reply whose text excludes the think block.

    A server with no reasoning parser leaves the block in the text, which other seats may read.
    """
    text, separate_reasoning = message.content, message.reasoning_content or message.reasoning
    if separate_reasoning or not (
        THINK_CLOSE_TAG in text or text.lstrip().startswith(THINK_OPEN_TAG)
    ):
        return Reply(text, reasoning=separate_reasoning)
    split_text = text.rpartition if THINK_CLOSE_TAG in text else text.partition
    reasoning, _, reply_text = split_text(THINK_CLOSE_TAG)
    return Reply(
        reply_text.lstrip(), reasoning=reasoning.lstrip().removeprefix(THINK_OPEN_TAG).strip()
    )
