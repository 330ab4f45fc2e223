"""Replies are validated as `re` and jsonschema validate them, but never in exponential time."""

import json
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.asks import make_request
from tiltyard.envs import regex_matching
from tiltyard.envs.restrictions import call_text
from tiltyard.envs.scripted_players import parse_script_reply
from tiltyard.rollout.players.openai_format import parse_response

pytestmark = pytest.mark.timeout(5, func_only=True)

PATTERN = r"^(\w+ ?)+\?$|^(\w+ ?)+\.$"
SENTENCE = "I think that the seer is lying about last night and we should vote " * 50
STRING_SCHEMA = {"type": "string", "pattern": PATTERN}
KEYS_SCHEMA = {"patternProperties": {PATTERN: {"type": "integer"}}, "additionalProperties": False}
RECURSIVE_SCHEMA = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "anyOf": [STRING_SCHEMA, {"type": "array", "items": {"$ref": "#"}}],
}
EXPRESSION_SCHEMA = {
    "anyOf": [
        {"type": "integer"},
        *(
            {"type": "object", "properties": {"value": {"$ref": "#"}, "name": {"const": name}}}
            for name in ("abs", "negate", "square")
        ),
    ]
}


def is_valid(text, **arguments):
    request = make_request(**arguments)
    try:
        parse_script_reply(request, text)
    except ValueError:
        return False
    return True


@pytest.mark.parametrize(
    ("arguments", "format_reply"),
    [
        ({"pattern": PATTERN}, str),
        ({"schema": STRING_SCHEMA}, json.dumps),
        ({"schema": KEYS_SCHEMA}, lambda text: json.dumps({text: 1})),
        ({"schema": {"propertyNames": STRING_SCHEMA}}, lambda text: json.dumps({text: 1})),
        ({"schema": RECURSIVE_SCHEMA}, lambda text: json.dumps([[text]])),
        (
            {"tools": [{"name": "say", "parameters": {"properties": {"text": STRING_SCHEMA}}}]},
            lambda text: call_text("say", {"text": text}),
        ),
    ],
)
def test_an_ambiguous_pattern_does_not_backtrack(arguments, format_reply):
    assert is_valid(format_reply(SENTENCE + "."), **arguments)
    assert not is_valid(format_reply(SENTENCE + "!"), **arguments)


def test_a_remote_reply_is_matched_without_backtracking():
    choice = {"message": {"role": "assistant", "content": SENTENCE + "."}, "finish_reason": "stop"}
    body = json.dumps({"choices": [choice]}).encode()
    assert parse_response(make_request(pattern=PATTERN), body).text == SENTENCE + "."


@pytest.mark.parametrize(("leaf", "expected"), [("1", True), ("null", False)])
def test_a_recursive_schema_validates_each_subtree_once(leaf, expected):
    text = '{"name": "square", "value": ' * 30 + leaf + "}" * 30
    assert is_valid(text, schema=EXPRESSION_SCHEMA) == expected


def test_a_pattern_that_needs_backtracking_has_a_timeout(monkeypatch):
    monkeypatch.setattr(regex_matching, "BACKTRACKING_TIMEOUT_SECONDS", 0.05)
    with pytest.raises(ValueError, match=r"took over 0\.05 s"):
        parse_script_reply(make_request(pattern=r"(?=a)(a|aa)+\1[bc]"), "a" * 200)


def test_a_schema_whose_patterns_would_backtrack_is_rejected():
    with pytest.raises(ValueError, match="Use additionalProperties"):
        make_request(schema={"allOf": [KEYS_SCHEMA], "unevaluatedProperties": False})


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.text("ab1é٣ /-\n", max_size=4))
def test_patterns_match_as_in_re(text):
    for pattern in [
        *(r"a|ab|", r"\w+", r"[\w-]*/?\d?", r"[^\W\d]+\s?", r"(?i)A.*", r"(?s).{2,3}", r"^\S+$"),
        *(r"(?!a)\w*", r"(.)\1.*", r"a*\Z", r"\w{,2}", "(?x) a+ # comment"),
    ]:
        assert is_valid(text, pattern=pattern) == bool(re.fullmatch(pattern, text, re.ASCII))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.recursive(
        st.sampled_from([1, None, "a", "ab", "b"]),
        lambda values: st.dictionaries(st.sampled_from(["a", "ab", "b", "c"]), values, max_size=2),
        max_leaves=4,
    )
)
def test_schemas_validate_as_in_jsonschema(value):
    for additional_properties in (False, {"type": "integer"}):
        schema = {
            "pattern": "b",
            "properties": {"c": {"not": {"$ref": "#"}}},
            "patternProperties": {"^a": {"$ref": "#"}, "ab": {"type": "string"}},
            "additionalProperties": additional_properties,
        }
        expected = jsonschema.Draft202012Validator(schema).is_valid(value)
        assert is_valid(json.dumps(value), schema=schema) == expected
