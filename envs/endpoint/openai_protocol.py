"""OpenAI's Chat Completions format: parses requests, and formats replies as responses."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from tiltyard.envs.request_types import Message, PromptTooLong, Reply, Schema, to_json

MAX_BODY_BYTES = 16 << 20
# These change what a reply means, so they cannot be ignored as the sampling settings are.
UNSUPPORTED_KEYS = (
    *("audio", "function_call", "functions", "logit_bias", "logprobs", "web_search_options"),
    *("guided_choice", "guided_grammar", "guided_json", "guided_regex", "structured_outputs"),
)


def _join_content_parts(content: Any) -> Any:
    """Join a list of text parts into one string. Return "" for None, and other `content` as is."""
    if not isinstance(content, list):
        return "" if content is None else content
    texts = [part.get("text") if isinstance(part, dict) else None for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("a seat reads only text. Leave out images, audio and files")
    return "\n".join(map(str, texts))


class FunctionCall(BaseModel):
    name: str
    arguments: str | dict[str, Any]


class ChatToolCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_join_content_parts)] = ""
    name: str | None = None
    tool_calls: list[ChatToolCall] | None = None
    tool_call_id: str | None = None

    @property
    def prompt_message(self) -> Message:
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role}


class _ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] = {}


class _FunctionName(BaseModel):
    name: str


class _NamedToolChoice(BaseModel):
    function: _FunctionName


class ChatRequest(BaseModel, extra="allow"):
    """Other keys are ignored. The config determines how a seat samples, so it stays on-policy."""

    messages: list[ChatMessage]
    model: str = ""
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n: Annotated[int, Field(ge=1, le=128)] | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    response_format: _ResponseFormat | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | _NamedToolChoice | None = None
    parallel_tool_calls: bool | None = None

    @property
    def response_schema(self) -> Schema | None:
        if self.response_format is None or self.response_format.type == "text":
            return None
        schema: Schema = self.response_format.json_schema.get("schema", {"type": "object"})
        return schema

    @property
    def tool_arguments(self) -> dict[str, Any]:
        """The tool-related keyword arguments of `Table.ask`. Empty if no tool may be called."""
        choice, tools = self.tool_choice or "auto", self.tools
        if choice == "none" or (choice == "auto" and not tools):
            return {}
        if isinstance(choice, _NamedToolChoice):
            name = choice.function.name
            tools = [tool for tool in tools or () if tool.get("function", tool).get("name") == name]
            if not tools:
                raise ValueError(f"tool_choice names {name!r:.80}, which is not among the tools.")
        return {"tools": tools, "tool_choice": "auto" if choice == "auto" else "required"}


@dataclass(frozen=True)
class Response:
    status: int
    text: str
    content_type: str = "application/json"


def parse_request(body: bytes) -> ChatRequest:
    try:
        request = ChatRequest.model_validate_json(body)
    except ValidationError as error:
        detail = error.errors()[0]
        location = ".".join(map(str, detail["loc"])) or "The body"
        raise ValueError(f"{location}: {detail['msg']}.") from None
    if unsupported_keys := [key for key in UNSUPPORTED_KEYS if getattr(request, key, None)]:
        raise ValueError(
            f"An endpoint does not support {' or '.join(unsupported_keys)}. Leave that out."
        )
    return request


def build_completion_response(
    request: ChatRequest, replies: Sequence[Reply], completion_index: int
) -> Response:
    """Format `replies` as a response. It has no timestamp, so that it is identical in a replay."""
    common_fields = {"id": f"chatcmpl-{completion_index}", "created": 0, "model": request.model}
    choices = [
        _build_choice(index, _truncate_reply(request, reply)) for index, reply in enumerate(replies)
    ]
    prompt_token_count, completion_token_count = (
        replies[0].prompt_tokens,
        sum(len(reply.token_ids) for reply in replies),
    )
    usage = {
        "prompt_tokens": prompt_token_count,
        "completion_tokens": completion_token_count,
        "total_tokens": prompt_token_count + completion_token_count,
    }
    if not request.stream:
        body_fields = {"object": "chat.completion", "choices": choices, "usage": usage}
        return Response(200, to_json(common_fields | body_fields))
    chunks: list[dict[str, Any]] = [
        {"choices": [delta]} for choice in choices for delta in _iter_choice_deltas(choice)
    ]
    if (request.stream_options or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": usage})
    # In ASCII, since some clients also end a line at Unicode's separators.
    events = [
        json.dumps(common_fields | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks
    ]
    text = "".join(f"data: {event}\n\n" for event in (*events, "[DONE]"))
    return Response(200, text, "text/event-stream")


def build_error_response(status: int, message: str, code: str | None = None) -> Response:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return Response(status, json.dumps({"error": error}))


def build_context_error_response(error: PromptTooLong) -> Response:
    # Agent frameworks recognize this error by the message's prefix.
    message = (
        f"This model's maximum context length is {error.limit} tokens beside the reply, and the "
        f"messages have {error.tokens} tokens. Shorten them, or lower max_tokens."
    )
    return build_error_response(400, message, "context_length_exceeded")


def _truncate_reply(request: ChatRequest, reply: Reply) -> Reply:
    """Apply `stop` and `parallel_tool_calls` to the agent's copy of `reply`.

    The learner still trains on every sampled token.
    """
    stops = [request.stop] if isinstance(request.stop, str) else request.stop or []
    if stop_indices := [reply.text.index(stop) for stop in stops if stop and stop in reply.text]:
        return Reply(reply.text[: min(stop_indices)], reasoning=reply.reasoning)
    if request.parallel_tool_calls is False:
        return replace(reply, tool_calls=reply.tool_calls[:1])
    return reply


def _build_choice(index: int, reply: Reply) -> dict[str, Any]:
    message, finish_reason = reply.message, "length" if reply.cut_off else "stop"
    if reply.tool_calls:
        message["content"], finish_reason = reply.text or None, "tool_calls"
    if reply.reasoning is not None:
        message["reasoning_content"] = reply.reasoning
    return {"index": index, "message": message, "finish_reason": finish_reason}


def _iter_choice_deltas(choice: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield `choice` in streaming form: the message, each tool call, then the finish reason."""
    message = dict(choice["message"])
    calls = message.pop("tool_calls", ())
    for delta in (
        message,
        *({"tool_calls": [{"index": index} | call]} for index, call in enumerate(calls)),
    ):
        yield {"index": choice["index"], "delta": delta, "finish_reason": None}
    yield {"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}
