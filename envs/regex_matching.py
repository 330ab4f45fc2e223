"""Matches a game's regular expressions against replies, without unbounded backtracking."""

from collections.abc import Callable
from functools import lru_cache

import regex
from llguidance import regex_to_lark
from pydantic_core import SchemaError, SchemaValidator, core_schema

BACKTRACKING_TIMEOUT_SECONDS = 1.0


def is_full_match(pattern: str, text: str) -> bool:
    r"""Return whether all of `text` matches a request's `pattern`. \d, \w and \s are ASCII."""
    if matcher := _compile_linear_matcher(rf"\A(?:{regex_to_lark(pattern, 'dws')})\z"):
        return matcher.isinstance_python(text)
    return _match_with_timeout(regex.fullmatch, pattern, text)


def contains_match(pattern: str, text: str) -> bool:
    r"""Return whether part of `text` matches a JSON schema's `pattern`. \d and \w are ASCII."""
    if matcher := _compile_linear_matcher(regex_to_lark(pattern, "dw")):
        return matcher.isinstance_python(text)
    return _match_with_timeout(regex.search, pattern, text)


@lru_cache(maxsize=1024)
def _compile_linear_matcher(pattern: str) -> SchemaValidator | None:
    """Compile `pattern` with Rust's regex crate, whose syntax llguidance uses too.

    Return None if `pattern` has no automaton, as with look-around, or if that is too large.
    """
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex"))
    except SchemaError:
        return None


def _match_with_timeout(match_function: Callable[..., object], pattern: str, text: str) -> bool:
    """Raise `ValueError` if `match_function` exceeds `BACKTRACKING_TIMEOUT_SECONDS`."""
    try:
        return bool(
            match_function(pattern, text, regex.ASCII, timeout=BACKTRACKING_TIMEOUT_SECONDS)
        )
    except TimeoutError:
        raise ValueError(
            f"matching {pattern!r:.200} took over {BACKTRACKING_TIMEOUT_SECONDS:g} s. Remove its "
            "look-around and back-references, and lower large repetition counts"
        ) from None
