"""The requests that a game sends to a seat, and the replies that it receives."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Message = dict[str, Any]
Prompt = str | Sequence[Mapping[str, Any]]
Schema = dict[str, Any]
Tool = dict[str, Any]
ToolChoice = Literal["auto", "required"]

MAX_CHOICES = 1024


class PromptTooLong(Exception):
    """The prompt and its longest reply do not fit the context. Catch it to trim or to score."""

    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(tokens, limit)
        self.tokens = tokens
        self.limit = limit

    def __str__(self) -> str:
        return (
            f"The prompt has {self.tokens} tokens, and {self.limit} fit beside its reply. "
            "Shorten it, lower max_tokens or raise model.context."
        )


@dataclass(frozen=True)
class Request:
    """One call of `Table.ask`, as a player receives it."""

    seat: str
    role: str
    seat_turn: int
    """The number of earlier requests to this seat."""
    messages: tuple[Message, ...]
    choices: tuple[str, ...] | None = None
    max_tokens: int | None = None
    view: Any = None
    pattern: str | None = None
    schema: Schema | None = None
    tools: tuple[Tool, ...] | None = None
    """In OpenAI's form: `{"type": "function", "function": {"name": ..., "parameters": ...}}`."""
    tool_choice: ToolChoice = "auto"
    think: int | None = None


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]

    @property
    def message_entry(self) -> dict[str, Any]:
        """This call as an entry of a chat message's `tool_calls`."""
        function = {"name": self.name, "arguments": to_json(self.arguments)}
        return {"id": self.id, "type": "function", "function": function}

    def result(self, content: str) -> Message:
        """Return the chat message that reports `content` as the result of this call."""
        return {"role": "tool", "tool_call_id": self.id, "name": self.name, "content": content}


@dataclass(frozen=True)
class Reply:
    text: str
    cut_off: bool = False
    """The reply reached its token limit. Only then can it violate the request's restriction."""
    token_ids: tuple[int, ...] = ()
    """The tokens that a model sampled, for scoring only. Empty for a script."""
    reasoning: str | None = None
    """The text of the think block, if there was one."""
    tool_calls: tuple[ToolCall, ...] = ()
    prompt_tokens: int = 0
    """The length of the model's prompt in tokens. 0 for a script."""
    decoded: str = field(default="", compare=False, repr=False)
    """All of `token_ids` as text, including the verbatim reasoning. For scoring only."""

    @property
    def message(self) -> Message:
        """The reply as a chat message, to add to the seat's next prompt. It has no reasoning."""
        message: Message = {"role": "assistant", "content": self.text}
        if self.tool_calls:
            message["tool_calls"] = [call.message_entry for call in self.tool_calls]
        return message


@dataclass(frozen=True)
class Endpoint:
    """The URL and the API key at which an OpenAI client plays one seat of one episode."""

    base_url: str
    api_key: str = field(repr=False)


def to_json(value: Any) -> str:
    """Serialize `value`, and raise for anything that the records cannot store.

    Callers also use this to validate a value, so that the error is attributed to the game.
    """
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()


def quote_statement(statement: str) -> str:
    """Return `statement` as a one-line JSON string, so that a player cannot impersonate another."""
    return json.dumps(" ".join(statement.split()), ensure_ascii=False)


def parse_prompt(prompt: Prompt) -> tuple[Message, ...]:
    """Return a validated copy of `prompt` as messages, so that the game may mutate `prompt`."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if not messages:
        raise ValueError("The prompt has no messages. Pass a string or at least one message.")
    return tuple(json.loads(to_json([_parse_message(message) for message in messages])))


def _parse_message(message: Mapping[str, Any]) -> Message:
    """Return a validated copy of `message`."""
    message_copy = dict(message) if isinstance(message, Mapping) else {}
    if message_copy.get("tool_calls") and message_copy.get("content") is None:
        message_copy["content"] = ""
    if not all(isinstance(message_copy.get(key), str) for key in ("role", "content")):
        raise TypeError(f"A message needs strings under 'role' and 'content': {message!r:.200}")
    for call in message_copy.get("tool_calls") or ():
        try:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (KeyError, TypeError, ValueError):
            name = arguments = None
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise TypeError(
                "A tool call needs a 'function' with a 'name' and with 'arguments', as a mapping "
                f"or as JSON text: {call!r:.200}"
            )
    return message_copy


def parse_choices(choices: Iterable[str]) -> tuple[str, ...]:
    """Return `choices` as a tuple. Raise unless they are ordered, distinct strings."""
    if isinstance(choices, str | set | frozenset):
        raise TypeError(f"choices must be a list in a fixed order, not a {type(choices).__name__}.")
    choice_tuple = tuple(choices)
    if not 0 < len(choice_tuple) <= MAX_CHOICES:
        raise ValueError(f"choices has {len(choice_tuple)} entries. Pass from 1 to {MAX_CHOICES}.")
    if not all(isinstance(choice, str) for choice in choice_tuple):
        raise TypeError(f"choices must all be strings; use str() on them: {choice_tuple!r:.200}")
    if duplicates := [choice for choice, count in Counter(choice_tuple).items() if count > 1]:
        raise ValueError(f"choices has duplicates: {duplicates!r:.200}. List each once.")
    to_json(choice_tuple)
    return choice_tuple
