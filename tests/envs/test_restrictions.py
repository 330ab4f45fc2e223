import asyncio
import json
import random
import re
from pathlib import Path

import pytest

from support.asks import MOVE_SCHEMA, TOOLS, make_request
from tiltyard import Table
from tiltyard.envs.episode_state import EpisodeState
from tiltyard.envs.restrictions import call_text
from tiltyard.envs.scripted_players import compute_script_probabilities, parse_script_reply

LOOK_CALL = call_text("look", {"side": "heads"})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"choices": ["a"], "schema": MOVE_SCHEMA}, "one restriction, but has choices and schema"),
        ({"pattern": "a", "tools": TOOLS}, "pattern and tools"),
        ({"pattern": "(a"}, "not a valid regex"),
        ({"pattern": 1}, "as a string"),
        ({"schema": "{}"}, "as a mapping"),
        ({"schema": {"type": "text"}}, r"not a valid JSON schema at \$.type"),
        ({"schema": {"const": object()}}, "JSON"),
        ({"tools": []}, "at least one"),
        ({"tools": TOOLS[0]}, "list of tools"),
        ({"tools": [print]}, "a string under 'name'"),
        ({"tools": TOOLS * 2}, "duplicates"),
        ({"tools": [{"name": "f", "parameters": {"type": "string"}}]}, "of f must have the type"),
        ({"tools": TOOLS, "tool_choice": "any"}, "'auto' or 'required'"),
        ({"tool_choice": "required"}, "no tools"),
        ({"think": True}, "integer token count"),
        ({"think": -1}, "0 or more"),
        ({"prompt": [{"role": "assistant", "tool_calls": [{"name": "f"}]}]}, "needs a 'function'"),
    ],
)
def test_invalid_ask_arguments_raise_with_the_cause(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_request(**arguments)


def test_a_request_copies_its_tools_into_openai_format():
    function = {"name": "f", "parameters": {"required": ["x"]}}
    request = make_request(tools=[function])
    function["parameters"]["required"].clear()
    [tool] = request.tools
    assert tool == {"type": "function", "function": function | {"parameters": {"required": ["x"]}}}


@pytest.mark.parametrize(
    ("arguments", "valid_text", "invalid_text", "reason"),
    [
        ({"pattern": r"\d+"}, "12", "12 ", "does not match"),
        ({"schema": {"maximum": 3}}, "3", "4", "greater than the maximum"),
        ({"schema": {}}, "null", "none", "Expecting value"),
        ({"schema": {}}, "1e9", "1e999", "Out of range"),
        ({"tools": TOOLS}, "No call.", call_text("fly", {}), "the tools are"),
        ({"tools": TOOLS}, LOOK_CALL, call_text("look", {"side": "edge"}), r"at \$.side"),
        ({"tools": TOOLS}, call_text("pass", {}), call_text("pass", {"x": 1}), "'x'"),
        ({"tools": TOOLS}, LOOK_CALL, LOOK_CALL + " Done.", "text after a call"),
        ({"tools": TOOLS}, LOOK_CALL, "<tool_call>[]</tool_call>", "call_text"),
        ({"tools": TOOLS, "tool_choice": "required"}, LOOK_CALL, "No.", "calls no tool"),
    ],
)
def test_a_script_reply_is_validated_against_the_restriction(
    arguments, valid_text, invalid_text, reason
):
    request, rng = make_request(**arguments, think=8), random.Random(0)
    assert compute_script_probabilities(lambda *_: valid_text, request, rng) == {valid_text: 1.0}
    with pytest.raises(ValueError, match=f"(?s)A script replied .*{reason}"):
        compute_script_probabilities(lambda *_: {valid_text: 0.5, invalid_text: 0.5}, request, rng)


def test_the_game_in_the_guide_plays():
    class BiddingHost:
        async def get_reply(self, request):
            return parse_script_reply(request, '{"bid": 5}')

        def sample_index(self, key, call_index, weights):
            return 2

    page, namespace = (
        (Path(__file__).parents[2] / "docs/replies.md").read_text(),
        {"__name__": __name__},
    )
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], namespace)
    outcome = asyncio.run(
        namespace["Auction"]().play(Table(BiddingHost(), EpisodeState(("buyer",))))
    )
    assert outcome.rewards == {"buyer": 4}


def test_tool_calls_of_a_script_become_an_openai_message():
    move = {"move": "bet", "stake": 2, "say": "}"}
    text = f"I look.\n{LOOK_CALL}\n{call_text('play', move)}"
    reply = parse_script_reply(make_request(tools=TOOLS), text)
    look_call, play_call = reply.tool_calls
    assert (reply.text, look_call.name, play_call.arguments) == ("I look.", "look", move)
    assert reply.message["tool_calls"][1] == {
        "id": play_call.id,
        "type": "function",
        "function": {"name": "play", "arguments": json.dumps(move)},
    }
    assert look_call.result("A coin.")["tool_call_id"] == look_call.id != play_call.id
