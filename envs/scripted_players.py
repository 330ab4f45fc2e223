"""Players that need no model: a game's scripts, and `random`."""

import math
import random
from collections.abc import Mapping

from tiltyard.envs.game import Game, Script
from tiltyard.envs.request_types import Reply, Request, to_json
from tiltyard.envs.restrictions import CALL_OPEN, parse_tool_calls, validate_reply


def create_random_script(game: Game) -> Script:
    """Return a script that is uniform over `choices`, and else calls `game.scripts["random"]`."""

    def play_randomly(request: Request, rng: random.Random) -> str | Mapping[str, float]:
        if request.choices is not None:
            return dict.fromkeys(request.choices, 1 / len(request.choices))
        if "random" not in game.scripts:
            raise ValueError(
                "The random player was asked for free text, a pattern, a schema or tools. Pass "
                "choices to table.ask, or add a script named 'random' to the game."
            )
        return game.scripts["random"](request, rng)

    return play_randomly


def compute_script_probabilities(
    script: Script, request: Request, rng: random.Random
) -> dict[str, float]:
    """Run `script`, and return its validated replies that have a nonzero probability.

    If `script` returns a single reply, that reply has probability 1.
    """
    output = script(request, rng)
    if not isinstance(output, str | Mapping):
        raise TypeError(f"A script must return a string or a mapping, not {output!r:.80}.")
    probabilities = {output: 1.0} if isinstance(output, str) else dict(output)
    if (
        not math.isclose(sum(probabilities.values()), 1, abs_tol=1e-6)
        or min(probabilities.values()) < 0
    ):
        raise ValueError(
            f"A script's probabilities must be 0 or more and sum to 1: {probabilities!r:.200}"
        )
    probabilities = {
        text: float(probability) for text, probability in probabilities.items() if probability > 0
    }
    for text in probabilities:
        if not isinstance(text, str):
            raise TypeError(f"A script's reply must be a string, not {text!r:.80}.")
        parse_script_reply(request, text)
    to_json(probabilities)
    return probabilities


def sample_reply(request: Request, probabilities: Mapping[str, float], rng: random.Random) -> Reply:
    return parse_script_reply(
        request, rng.choices(list(probabilities), list(probabilities.values()))[0]
    )


def parse_script_reply(request: Request, text: str) -> Reply:
    """Convert a script's `text` to a `Reply`. Raise `ValueError` unless `request` allows it."""
    if request.choices is not None and text not in request.choices:
        raise ValueError(f"A script replied {text!r}, which is not in {request.choices!r:.200}.")
    reply = Reply(text)
    try:
        if request.tools is not None and CALL_OPEN in text:
            call_start = text.index(CALL_OPEN)
            reply = Reply(
                text[:call_start].rstrip(), tool_calls=parse_tool_calls(request, text[call_start:])
            )
        validate_reply(request, reply)
    except ValueError as error:
        raise ValueError(
            f"A script replied {text!r:.200}, which the request does not allow: {error}."
        ) from None
    return reply
