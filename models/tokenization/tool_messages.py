"""Renders tools, calls and results in a prompt, whether or not the template supports tools."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

from tiltyard.envs.request_types import Message, Tool, to_json
from tiltyard.envs.restrictions import CALL_CLOSE, CALL_OPEN, call_text

ArgumentForm = Literal["mapping", "string"]

TOOL_INSTRUCTIONS = (
    "You can call these tools:\n{tools}\n\n"
    f"Write each call like this:\n{CALL_OPEN}\n"
    '{{"name": <the tool\'s name>, "arguments": <a JSON object>}}'
    f"\n{CALL_CLOSE}"
)


def detect_argument_form(
    render: Callable[[list[Message], Sequence[Tool]], str],
) -> ArgumentForm | None:
    """Return the form of arguments for which `render` writes a call in the syntax of replies.

    Return None if the template does so for neither form, or omits the tool or its result.
    """
    call = {"name": "look", "arguments": {"place": "north"}}
    schema = {"type": "object", "properties": {"place": {"type": "string", "description": "Where"}}}
    function = {"name": "look", "description": "Surveys a place.", "parameters": schema}
    exchange: list[Message] = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [{"id": "call_0_0", "function": call}]},
        {"role": "tool", "tool_call_id": "call_0_0", "content": "A windmill."},
    ]
    forms: tuple[ArgumentForm, ...] = ("mapping", "string")
    for form in forms:
        try:
            text = render(
                convert_call_arguments(exchange, form), [{"type": "function", "function": function}]
            )
            rendered_call = json.loads(re.split(f"{CALL_OPEN}|{CALL_CLOSE}", text)[-2])
        except Exception:  # A template is the user's code, and can raise anything.
            continue
        if rendered_call == call and "Surveys a place." in text and "A windmill." in text:
            return form
    return None


def convert_call_arguments(messages: Sequence[Message], form: ArgumentForm) -> list[Message]:
    """Return `messages` with the arguments of every tool call converted to `form`."""

    def convert_call(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        mapping = json.loads(arguments) if isinstance(arguments, str) else arguments
        converted = mapping if form == "mapping" else to_json(mapping)
        return {"type": "function", **call, "function": call["function"] | {"arguments": converted}}

    return [
        message | {"tool_calls": list(map(convert_call, message["tool_calls"]))}
        if message.get("tool_calls")
        else message
        for message in messages
    ]


def inline_tool_messages(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """Return `messages` for a template without tool support.

    `tools` become text in the system message, calls in the assistant's, and results in the user's.
    """
    inlined_messages: list[Message] = []
    follows_result = False
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            content = f"<tool_response>\n{content}\n</tool_response>"
            message = {"role": "user", "content": content}
        elif message.get("tool_calls"):
            functions = (call["function"] for call in message["tool_calls"])
            calls = [call_text(function["name"], function["arguments"]) for function in functions]
            message = {key: value for key, value in message.items() if key != "tool_calls"}
            message["content"] = "\n".join(filter(None, [content, *calls]))
        # Some templates require alternating roles.
        if follows_result and message["role"] == "user":
            inlined_messages[-1]["content"] += "\n" + content
        else:
            inlined_messages.append(dict(message))
        follows_result = role == "tool"
    if tools:
        instructions = TOOL_INSTRUCTIONS.format(
            tools="\n".join(to_json(tool["function"]) for tool in tools)
        )
        if inlined_messages[0]["role"] == "system":
            inlined_messages[0]["content"] += "\n\n" + instructions
        else:
            inlined_messages.insert(0, {"role": "system", "content": instructions})
    return inlined_messages
