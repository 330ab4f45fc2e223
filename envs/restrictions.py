"""Parses a request's pattern, schema or tools, and validates replies against them."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from jsonschema import SchemaError

from tiltyard.envs.regex_matching import is_full_match
from tiltyard.envs.request_types import Reply, Request, Schema, Tool, ToolCall, to_json
from tiltyard.envs.schema_validation import build_validator, validate_json_value

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


def parse_pattern(pattern: str) -> str:
    """Return `pattern`. Raise unless it is a valid regular expression."""
    if not isinstance(pattern, str):
        raise TypeError(f"pattern must be a regular expression as a string, not {pattern!r:.80}.")
    to_json(pattern)
    try:
        re.compile(pattern, re.ASCII)
    except re.error as error:
        raise ValueError(f"pattern {pattern!r:.200} is not a valid regex: {error}.") from None
    return pattern


def parse_schema(schema: Mapping[str, Any], description: str = "schema") -> Schema:
    """Return a validated copy of `schema`. Error messages refer to it as `description`."""
    if not isinstance(schema, Mapping):
        raise TypeError(
            f"{description} must be a JSON schema as a mapping, not {schema!r:.80}. "
            "For a pydantic model, pass its model_json_schema()."
        )
    text = to_json(dict(schema))
    try:
        build_validator(text)
    except SchemaError as error:
        raise ValueError(
            f"{description} is not a valid JSON schema at {error.json_path}: {error.message:.200}"
        ) from None
    return dict(json.loads(text))


def parse_tools(tools: Iterable[Mapping[str, Any]]) -> tuple[Tool, ...]:
    """Return validated copies of `tools` in OpenAI's form. The `function` wrapper is optional."""
    if isinstance(tools, str | Mapping):
        raise TypeError(f"tools must be a list of tools, not a {type(tools).__name__}.")
    functions = [_parse_tool_function(tool) for tool in tools]
    if not functions:
        raise ValueError("tools is empty. Pass at least one, or pass None.")
    name_counts = Counter(function["name"] for function in functions)
    if duplicates := [name for name, count in name_counts.items() if count > 1]:
        raise ValueError(f"tools has duplicates: {duplicates!r:.200}. Use unique names.")
    return tuple({"type": "function", "function": function} for function in functions)


def _parse_tool_function(tool: Mapping[str, Any]) -> dict[str, Any]:
    """Return a validated copy of `tool`, without its `function` wrapper."""
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if function is None or not isinstance(name, str) or not name:
        raise TypeError(f"A tool must be a mapping with a string under 'name': {tool!r:.200}")
    if function.get("parameters") is not None:
        parameters = parse_schema(function["parameters"], f"The 'parameters' of {name}")
        if parameters.get("type", "object") != "object":
            raise ValueError(f"The 'parameters' of {name} must have the type 'object'.")
    return dict(json.loads(to_json(dict(function))))


def get_argument_schemas(tools: Iterable[Tool]) -> dict[str, Schema]:
    """Return the schema of each tool's arguments, keyed by the tool's name."""
    functions = (tool["function"] for tool in tools)
    return {
        function["name"]: {"type": "object"} | (function.get("parameters") or NO_PARAMETERS)
        for function in functions
    }


def call_text(name: str, arguments: Mapping[str, Any]) -> str:
    """Format a call of the tool `name`, as models write it and as a script returns it."""
    return f"{CALL_OPEN}\n{to_json({'name': name, 'arguments': dict(arguments)})}\n{CALL_CLOSE}"


def parse_tool_calls(request: Request, text: str) -> tuple[ToolCall, ...]:
    """Return the tool calls in `text`. Raise `ValueError` if it contains anything else."""
    calls: list[ToolCall] = []
    while text := text.strip():
        if not text.startswith(CALL_OPEN):
            raise ValueError("it has text after a call")
        text = text.removeprefix(CALL_OPEN).lstrip()
        call, end_index = json.JSONDecoder().raw_decode(text)
        text = text[end_index:].lstrip()
        if not (
            text.startswith(CALL_CLOSE)
            and isinstance(call, dict)
            and isinstance(call.get("name"), str)
            and "arguments" in call
        ):
            raise ValueError("a call is not written as call_text() writes it")
        text = text.removeprefix(CALL_CLOSE)
        call_id = f"call_{request.seat_turn}_{len(calls)}"
        calls.append(ToolCall(call_id, call["name"], call["arguments"]))
    return tuple(calls)


def validate_reply(request: Request, reply: Reply) -> None:
    """Raise `ValueError` unless `reply` satisfies the pattern, schema or tools of `request`."""
    if request.pattern is not None and not is_full_match(request.pattern, reply.text):
        raise ValueError(f"it does not match {request.pattern!r:.200}")
    if request.schema is not None:
        validate_json_value(json.loads(reply.text), request.schema)
    if request.tool_choice == "required" and not reply.tool_calls:
        raise ValueError("it calls no tool")
    schemas = get_argument_schemas(request.tools or ())
    for call in reply.tool_calls:
        if call.name not in schemas:
            raise ValueError(f"it calls {call.name!r:.80}, and the tools are {list(schemas)}")
        validate_json_value(call.arguments, schemas[call.name])
