"""The fenced blocks of a reply: their formatting, patterns and parsing."""

import json
import re
import textwrap

from tiltyard.envs.games.code_duel.inputs import is_allowed
from tiltyard.envs.games.code_duel.problems import FUNCTION_NAME

MAX_INPUT_COUNT = 8
MAX_INPUT_LENGTH = 1000
MAX_STATEMENT_LENGTH = 1000
BLOCK_PATTERN = re.compile(r"``` *+(\w*+) *+\n(.*?)```", re.DOTALL)
# Only the end of a longer reply is parsed.
MAX_REPLY_LENGTH = 100_000


def format_block(language: str, content: str) -> str:
    return f"```{language}\n{content.rstrip()}\n```"


def build_solver_pattern(argument: str) -> str:
    """Return a regex for one function. It bars `#` and `"`, so that a model writes no comments."""
    return rf"```python\ndef {FUNCTION_NAME}\({argument}\):\n(    [ !$-_a-~]+\n)+```"


def build_setter_pattern(argument: str, setter_writes: bool) -> str:
    integer_pattern = "(0|-?[1-9][0-9]{0,3})"
    input_pattern = (
        '"[a-z]{0,24}"'
        if argument == "s"
        else rf"\[({integer_pattern}(, {integer_pattern}){{0,11}})?\]"
    )
    statement_pattern = r"```text\n[ -_a-~]{1,300}\n```\n" if setter_writes else ""
    return (
        rf"{statement_pattern}{build_solver_pattern(argument)}\n"
        rf"```json\n\[{input_pattern}(, {input_pattern}){{0,2}}\]\n```"
    )


def parse_code(reply: str) -> str | None:
    """Return the last block that defines the function. A `reply` without fences is one block."""
    blocks = (
        [code for _, code in _parse_blocks(reply)]
        if "```" in reply
        else [reply[-MAX_REPLY_LENGTH:]]
    )
    return next((code for code in reversed(blocks) if f"def {FUNCTION_NAME}(" in code), None)


def parse_inputs(reply: str, argument: str) -> list[str]:
    """Return the source text of each input in the `json` block, or [] if any is invalid."""
    try:
        values = json.loads(dict(_parse_blocks(reply)).get("json", ""))
    except (ValueError, RecursionError):
        return []
    if not isinstance(values, list) or len(values) > MAX_INPUT_COUNT:
        return []
    is_valid = all(
        is_allowed(argument, value) and len(value) <= MAX_INPUT_LENGTH for value in values
    )
    return [*map(repr, values)] if is_valid else []


def parse_statement(reply: str) -> str | None:
    """Return the `text` block as one line, so that it cannot imitate other lines of the prompt."""
    statement = " ".join(dict(_parse_blocks(reply)).get("text", "").split())
    return statement if 0 < len(statement) <= MAX_STATEMENT_LENGTH else None


def _parse_blocks(reply: str) -> list[tuple[str, str]]:
    """Return the language and the content of each fenced block."""
    matches = BLOCK_PATTERN.findall(reply[-MAX_REPLY_LENGTH:].replace("\r\n", "\n"))
    return [(language.lower(), textwrap.dedent(content)) for language, content in matches]
