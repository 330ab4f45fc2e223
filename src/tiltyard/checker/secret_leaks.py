"""Finds a declared secret in the request of a seat that may not know it."""

import json
from collections import deque

from tiltyard.checker.json_values import iter_strings, to_json_value
from tiltyard.checker.random_host import ContractViolation, format_turn
from tiltyard.envs.episode_state import EpisodeState
from tiltyard.envs.request_types import Request

LEAK_FIX = (
    "Remove it from that seat's request. If the seat may know it by then, call table.secret "
    "again before the ask, with the seat in known_to."
)


def find_leak(state: EpisodeState) -> ContractViolation | None:
    """Return the first leak. Each request is checked against a secret's latest declaration."""
    declarations = deque(state.secrets)
    secrets: dict[str, tuple[set[str], tuple[str, ...]]] = {}
    for request_index, request in enumerate(state.requests):
        while declarations and declarations[0][0] <= request_index:
            _, text, known_to = declarations.popleft()
            secrets[text] = (_get_encodings(text), known_to)
        visible_texts = _get_visible_texts(request) if secrets else {}
        for text, (encodings, known_to) in secrets.items():
            if request.seat in known_to:
                continue
            for field, content in visible_texts.items():
                if (offset := max(map(content.find, encodings))) >= 0:
                    excerpt = content[max(0, offset - 60) : offset + 140].replace("\0", " ")
                    evidence = (
                        f"{text!r:.200} is known to {', '.join(known_to) or 'no seat'}, but is in "
                        f"the {field} of {format_turn(request.seat, request.seat_turn)}: "
                        f"{excerpt!r}"
                    )
                    return ContractViolation("leaks a secret", evidence, LEAK_FIX)
    return None


def _get_encodings(text: str) -> set[str]:
    """Return `text` verbatim, and as `json.dumps` or `repr` would escape it in a prompt."""
    literals = (json.dumps(text), json.dumps(text, ensure_ascii=False), repr(text))
    return {text, *(literal[1:-1] for literal in literals)}


def _get_visible_texts(request: Request) -> dict[str, str]:
    """Return the text of each field of `request`, except for metadata such as roles and limits."""
    fields = to_json_value(request)
    fields["messages"] = [
        [value for key, value in message.items() if key != "role"] for message in fields["messages"]
    ]
    return {
        name: "\0".join(iter_strings(value))
        for name, value in fields.items()
        if name == "view" or not (name in ("seat", "role", "tool_choice") or isinstance(value, int))
    }
