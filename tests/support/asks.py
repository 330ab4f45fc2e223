"""Requests with every kind of restriction, and a reply validator independent of Tiltyard."""

import json
import re

import jsonschema

from tiltyard import Table
from tiltyard.envs.episode_state import EpisodeState

MOVE_SCHEMA = {
    "type": "object",
    "properties": {
        "move": {"enum": ["check", "bet", "földi"]},
        "stake": {"type": "integer", "minimum": 1, "maximum": 20},
        "say": {"type": "string", "maxLength": 4},
    },
    "required": ["move", "stake", "say"],
    "additionalProperties": False,
}
LOOK_SCHEMA = {
    "$defs": {"side": {"enum": ["heads", "tails"]}},
    "properties": {"side": {"$ref": "#/$defs/side"}},
    "required": ["side"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "play", "parameters": MOVE_SCHEMA}},
    {"type": "function", "function": {"name": "look", "parameters": LOOK_SCHEMA}},
    {"type": "function", "function": {"name": "pass", "description": "Does nothing."}},
]
RESTRICTIONS_BY_KIND = {
    "text": {},
    "choices": {"choices": ["Player 1", "Player 10", "heads"]},
    "pattern": {"pattern": r"(bet|call) \d{1,2}/\w[é骰]?"},
    "schema": {"schema": MOVE_SCHEMA},
    "tools": {"tools": TOOLS},
    "required tools": {"tools": TOOLS, "tool_choice": "required"},
}


def make_request(prompt="You act first.", **arguments):
    """Return the request that `Table.ask` builds from `prompt` and `arguments`."""
    state = EpisodeState(("a",))
    Table(None, state).ask("a", prompt, **arguments).close()
    return state.requests[0]


def assert_valid_reply(
    reply, choices=None, pattern=None, schema=None, tools=(), tool_choice=None, **_
):
    assert not choices or reply.text in choices
    assert not pattern or re.fullmatch(pattern, reply.text)
    if schema:
        jsonschema.validate(json.loads(reply.text), schema)
    assert reply.tool_calls or tool_choice != "required"
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    for call in reply.tool_calls:
        schema = functions[call.name].get("parameters", {"const": {}})
        jsonschema.validate(call.arguments, schema)
