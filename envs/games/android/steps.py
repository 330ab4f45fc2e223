"""Demonstrations, and their conversion to steps."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tiltyard.envs.games.android.actions import (
    GROUP_BY_ACTION_TYPE,
    TEXT_ACTION_TYPES,
    get_action_type,
    list_legal_codes,
)
from tiltyard.envs.games.android.screens import (
    Element,
    Node,
    extract_elements,
    find_element_at,
    format_tree,
)

SPLITS = ("train", "validation", "test")


@dataclass(frozen=True)
class Demonstration:
    episode_id: int
    goal: str
    screens: Sequence[Sequence[Node]]
    """The screen before each action, and the final screen."""
    actions: Sequence[Mapping[str, Any]]
    """In the data set's JSON format."""


@dataclass(frozen=True)
class Step:
    """A row of the Parquet file. The field names are its column names."""

    split: str
    shard: int
    episode_id: int
    step: int
    goal: str
    history: list[str]
    """All earlier actions, each with its text."""
    tree: str
    code: str
    text: str


def extract_steps(demonstration: Demonstration, split: str, shard: int) -> Iterator[Step]:
    goal, history = _normalize_whitespace(demonstration.goal), list[str]()
    for index, action in enumerate(demonstration.actions):
        elements = extract_elements(demonstration.screens[index])
        code, text = _convert_action(action, elements)
        tree = format_tree(elements)
        yield Step(split, shard, demonstration.episode_id, index, goal, history, tree, code, text)
        history = [*history, f"{code} {text}".strip()]


def find_unscoreable_reason(step: Step) -> str | None:
    """Return why no reply can match the action of `step` exactly, or None if one can."""
    if get_action_type(step.code) not in GROUP_BY_ACTION_TYPE:
        return "is of no known form"
    if step.code in ("tap", "hold"):
        return "touches no element"
    if step.code not in list_legal_codes(step.tree):
        return "is not allowed on its screen"
    if get_action_type(step.code) in TEXT_ACTION_TYPES and not step.text:
        return "has no text"
    if get_action_type(step.code) not in TEXT_ACTION_TYPES and step.text:
        return "has a text, and takes none"
    return None


def _convert_action(action: Mapping[str, Any], elements: Sequence[Element]) -> tuple[str, str]:
    """Return the code and text of `action`. A touch outside all `elements` has no label."""
    match action:
        case {
            "action_type": "click" | "long_press" as action_type,
            "x": int(x) | float(x),
            "y": int(y) | float(y),
        }:
            touch_type, target = (
                "tap" if action_type == "click" else "hold",
                find_element_at(elements, x, y),
            )
            return f"{touch_type} {target.label}" if target else touch_type, ""
        case {"action_type": "scroll", "direction": "up" | "down" | "left" | "right" as direction}:
            return f"scroll {direction}", ""
        case {"action_type": "input_text", "text": str(text)}:
            return "type", _normalize_whitespace(text)
        case {"action_type": "open_app", "app_name": str(text)}:
            return "open", _normalize_whitespace(text)
        case {"action_type": "navigate_back" | "navigate_home" | "wait" as action_type}:
            return action_type.removeprefix("navigate_"), ""
    return "unknown", ""


def _normalize_whitespace(text: str) -> str:
    return " ".join(text.split())
