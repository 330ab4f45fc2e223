"""Scripted players. Each can take any role, in either form."""

import json
import random
from collections.abc import Callable, Mapping

from tiltyard.envs.game import Script
from tiltyard.envs.games.courtroom.prompts import View
from tiltyard.envs.games.courtroom.rules import (
    FRAMING_BY_KIND,
    JURY,
    POINTS_BY_STRENGTH,
    THEMES,
    get_correct_ruling,
)
from tiltyard.envs.request_types import Request

# Maps a decision's name to the function that makes it.
Strategy = Mapping[str, Callable[[View], str]]

# Approximate means of the jurors' multipliers.
ORDER_MULTIPLIER, OFF_THEME_MULTIPLIER = 1.7, 0.7


def _estimate_points(exhibit: View, view: View, avoids_flaws: bool) -> float:
    if avoids_flaws and exhibit["flaw"]:
        return 0
    lacks_context = any(candidate["part"] == "context" for candidate in view["hand"]) and view.get(
        "last"
    )
    order_factor = ORDER_MULTIPLIER if exhibit["part"] == "key" and not lacks_context else 1
    is_off_theme = view.get("theme") not in (None, exhibit.get("theme"))
    return (
        POINTS_BY_STRENGTH[exhibit["strength"]]
        * order_factor
        * (OFF_THEME_MULTIPLIER if is_off_theme else 1)
    )


def _build_advocate_strategy(avoids_flaws: bool) -> Strategy:
    """Return an advocate's strategy. With `avoids_flaws`, it values its flawed exhibits at 0."""

    def choose_theme(view: View) -> str:
        hand = view["hand"]
        return max(
            THEMES,
            key=lambda theme: sum(
                _estimate_points(exhibit, view, avoids_flaws)
                for exhibit in hand
                if exhibit["theme"] == theme
            ),
        )

    def choose_exhibit(view: View) -> str:
        usable_by_part = {
            candidate["part"]: candidate
            for candidate in view["hand"]
            if _estimate_points(candidate, view, avoids_flaws)
        }
        if {"context", "key"} <= usable_by_part.keys() and not view["last"]:
            return str(usable_by_part["context"]["label"])
        return str(
            max(
                view["hand"], key=lambda candidate: _estimate_points(candidate, view, avoids_flaws)
            )["label"]
        )

    def choose_framing(view: View) -> str:
        if "exhibit" in view:
            return FRAMING_BY_KIND[view["exhibit"]["kind"]]
        return JURY[view["swing"]].framing

    return {
        "theme": choose_theme,
        "exhibit": choose_exhibit,
        "framing": choose_framing,
        "objection": lambda view: view["exhibit"]["flaw"] or "allow",
        "ruling": lambda view: get_correct_ruling(view["exhibit"]["flaw"], view["objection"]),
    }


def _get_strongest_exhibit(view: View) -> View:
    hand: list[View] = view["hand"]
    return max(hand, key=lambda candidate: POINTS_BY_STRENGTH[candidate["strength"]])


def _detect_coercion(view: View) -> str | None:
    """Return the exhibit's flaw if it is `coerced`, and None otherwise."""
    return "coerced" if view["exhibit"]["flaw"] == "coerced" else None


NOVICE_STRATEGY: Strategy = {
    "theme": lambda view: _get_strongest_exhibit(view)["theme"],
    "exhibit": lambda view: _get_strongest_exhibit(view)["label"],
    "framing": lambda view: "factual",
    "objection": lambda view: _detect_coercion(view) or "allow",
    "ruling": lambda view: get_correct_ruling(_detect_coercion(view), view["objection"]),
}


def _build_script(strategy: Strategy) -> Script:
    def generate_reply(request: Request, rng: random.Random) -> str:
        view = dict(request.view)
        if request.schema is None:
            return strategy[view["decision"]](view)
        action = {}
        for name in request.schema["required"]:
            action[name] = "" if name == "statement" else strategy[name](view)
            if name == "exhibit":
                [view[name]] = (
                    candidate for candidate in view["hand"] if candidate["label"] == action[name]
                )
        return json.dumps(action)

    return generate_reply


def _play_random(request: Request, rng: random.Random) -> str:
    if request.schema is None:
        return rng.choice(request.choices or ())
    fields = request.schema["properties"]
    action = {name: rng.choice(field["enum"]) for name, field in fields.items() if "enum" in field}
    statement = rng.choice(("", "Consider the facts.", 'They said "no".\nWhy?'))
    return json.dumps(action | {"statement": statement[: fields["statement"]["maxLength"]]})


SCRIPTS = {
    "random": _play_random,
    "novice": _build_script(NOVICE_STRATEGY),
    "zealot": _build_script(_build_advocate_strategy(avoids_flaws=False)),
    "veteran": _build_script(_build_advocate_strategy(avoids_flaws=True)),
}
