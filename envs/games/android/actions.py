"""Action codes: the codes that a screen allows, their action groups, and their rewards."""

from dataclasses import dataclass
from typing import Literal

from tiltyard.envs.games.android.screens import parse_tree

ActionGroup = Literal["tap", "type", "scroll", "wait", "system"]
GROUP_BY_ACTION_TYPE: dict[str, ActionGroup] = {
    "tap": "tap",
    "hold": "tap",
    "type": "type",
    "scroll": "scroll",
    "wait": "wait",
    "open": "system",
    "back": "system",
    "home": "system",
}
ALWAYS_LEGAL_CODES = (
    "scroll up",
    "scroll down",
    "scroll left",
    "scroll right",
    "wait",
    "open",
    "back",
    "home",
)
TEXT_ACTION_TYPES = ("type", "open")
PARTIAL_REWARD = 0.25


@dataclass(frozen=True)
class Grade:
    reward: float
    reason: str


def get_action_type(code: str) -> str:
    return code.partition(" ")[0]


def list_legal_codes(tree: str) -> list[str]:
    flags_by_label = parse_tree(tree)
    has_field = any(flag.endswith("field") for flags in flags_by_label.values() for flag in flags)
    return [
        *(f"tap {label}" for label in flags_by_label),
        *(f"hold {label}" for label, flags in flags_by_label.items() if "hold" in flags),
        *(["type"] if has_field else []),
        *ALWAYS_LEGAL_CODES,
    ]


def grade_action(code: str, text: str | None, expected_code: str, expected_text: str) -> Grade:
    """Compare an action with the expected one. `text` is None if its reply was cut off."""
    if get_action_type(code) != get_action_type(expected_code):
        return Grade(0, "wrong type")
    if code != expected_code:
        argument_name = "direction" if get_action_type(code) == "scroll" else "element"
        return Grade(PARTIAL_REWARD, f"right type, wrong {argument_name}")
    if text is None:
        return Grade(PARTIAL_REWARD, "right type, unfinished text")
    if text.casefold().split() != expected_text.casefold().split():
        return Grade(PARTIAL_REWARD, "right type, wrong text")
    return Grade(1, "exact")
