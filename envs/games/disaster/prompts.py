"""The prompts of both forms. The least variable text comes first, to lengthen shared prefixes."""

import json
from collections.abc import Iterable

from tiltyard.envs.games.disaster.orders import INVALID_REWARD, UNPARSABLE_REWARD
from tiltyard.envs.games.disaster.rules import REWARDS, ROADS_PER_TURN
from tiltyard.envs.games.disaster.views import FullView, ShortView, VictimReport

RULES = f"""\
You are the incident commander after an earthquake. Each turn you send each unit to a site.

The units act one after another, in the order listed. Each travels up to {ROADS_PER_TURN} roads \
by the shortest route (of several, the first in alphabetical order), and works only if it reaches \
its site. To work where it stands, send it there.
- Engineering takes the shortest route, blocked or not. It stops before the first blocked road \
that it meets, and clears it ({REWARDS["cleared"]:+g}).
- Rescue searches its site, which reveals everyone there, and frees the most urgent trapped \
victim ({REWARDS["freed"]:+g}).
- Medical saves the most urgent known victim at its site who is not trapped ({REWARDS["saved"]:+g}).
Rescue and medical units use open roads only, and stay put if there is no open route.

A victim with 1 turn left dies when this turn ends ({REWARDS["died"]:+g}). Some victims have not \
been reported yet, and are getting worse too.

Reply with one JSON object that maps units to sites. A unit that is left out or null does \
nothing. A reply that is no JSON object costs {-UNPARSABLE_REWARD:g}, and an unknown unit or site \
costs {-INVALID_REWARD:g}."""

SHORT_RULES = (
    "Disaster. Send each unit to its most urgent call: critical, then serious, then stable."
)


def build_full_prompt(view: FullView) -> list[dict[str, str]]:
    example = json.dumps(dict.fromkeys(view["units"], "<site>"))
    lines = [
        f"Roads, both ways: {_format_list(map('-'.join, view['roads']))}",
        f"Turn {view['turn']} of {view['turns']}.",
        f"Blocked: {_format_list(map('-'.join, view['blocked']))}",
        f"Searched: {_format_list(view['searched'])}",
        f"Units: {_format_list(f'{unit} at {site}' for unit, site in view['units'].items())}",
        "Known victims:" if view["victims"] else "Known victims: none",
        *map(_format_victim, view["victims"]),
        "Your orders?",
    ]
    return [
        {"role": "system", "content": f"{RULES} The form is:\n{example}"},
        {"role": "user", "content": "\n".join(lines)},
    ]


def build_short_prompt(view: ShortView) -> list[dict[str, str]]:
    # The calls come last, each site after its cue, where a small model can learn to copy it.
    calls = _format_list(f"{condition} {site}" for site, condition in view["calls"].items())
    text = f"Unit: {view['unit']}. No work: {_format_list(view['others'])}. Calls: {calls}"
    return [{"role": "system", "content": SHORT_RULES}, {"role": "user", "content": text}]


def _format_victim(victim: VictimReport) -> str:
    state = "trapped" if victim["trapped"] else "not trapped"
    return f"- {victim['name']} at {victim['site']}, {state}, turns left: {victim['turns_left']}"


def _format_list(items: Iterable[str]) -> str:
    return ", ".join(items) or "none"
