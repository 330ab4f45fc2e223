"""Scripted players. Their heuristics target the synthetic apps and use only the view."""

import random
import re
from typing import Any

from tiltyard.envs.game import Script
from tiltyard.envs.games.android.screens import parse_tree
from tiltyard.envs.games.android.synthetic import AD_TITLES, BUTTON_VERBS, FOOTERS
from tiltyard.envs.request_types import Request


def _play_random(request: Request, rng: random.Random) -> str:
    return rng.choice(request.choices or ("Settings", "hello"))


def _play_novice(request: Request, rng: random.Random) -> str:
    """Tap a label that occurs in the goal, or scroll down if there is none."""
    goal_words = _extract_words(request.view["goal"])
    goal_labels = [
        label for label in parse_tree(request.view["tree"]) if label.casefold() in goal_words
    ]
    return f"tap {rng.choice(goal_labels)}" if goal_labels else "scroll down"


def _play_veteran(request: Request, rng: random.Random) -> str:
    if request.choices is None:
        return _extract_text_argument(request.view)
    return next(code for code in _rank_codes(request.view) if code in request.choices)


def _rank_codes(view: dict[str, Any]) -> list[str]:
    """Return candidate action codes, best first. The last candidate is always legal."""
    tree, goal_words = parse_tree(view["tree"]), _extract_words(view["goal"])
    title, *labels = list(tree) or [""]
    screen_flags = {flag for flags in tree.values() for flag in flags}
    if "progress" in screen_flags:
        return ["wait"]
    if "focused field" in screen_flags:
        return ["type"]
    if title in AD_TITLES:
        return ["back"]
    if not labels:
        return ["home"]
    goal_labels = [
        label for label in labels if goal_words & {label.casefold(), *BUTTON_VERBS.get(label, ())}
    ]
    touch_types = ("hold", "tap") if "select" in goal_words else ("tap",)
    return [
        "tap OK",
        *(f"{touch_type} {label}" for label in goal_labels for touch_type in touch_types),
        *(["open"] if title == "Home screen" else []),
        *(
            f"scroll {direction}"
            for direction, footer in FOOTERS.items()
            if set(footer) & set(labels)
        ),
        "scroll down",
    ]


def _extract_text_argument(view: dict[str, Any]) -> str:
    """Return the app to open or the text to type, as the goal names it."""
    prefix_pattern = r"\b(?:[Ii]n|Search)" if view["code"] == "open" else r"\b(?:for|to)"
    regex_match = re.search(prefix_pattern + r" (\w+)", view["goal"])
    return regex_match[1] if regex_match else ""


def _extract_words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))


SCRIPTS: dict[str, Script] = {
    "random": _play_random,
    "novice": _play_novice,
    "veteran": _play_veteran,
}
