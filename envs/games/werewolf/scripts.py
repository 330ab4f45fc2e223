"""Scripted players. Each plays any role in either form, from its view and its legal choices."""

import random
from collections.abc import Callable, Sequence

from tiltyard.envs.game import Script
from tiltyard.envs.games.werewolf.knowledge import NOBODY, YES, YOU, View, format_claim
from tiltyard.envs.games.werewolf.rules import NAMES
from tiltyard.envs.request_types import Request

# Returns preferred choices, best first. If none is legal, the script names a random seat.
Strategy = Callable[[View], Sequence[str]]

NO_CLAIM_STATEMENT = "I have nothing to report."


def rank_naive_choices(view: View) -> Sequence[str]:
    """Never lie, and believe the latest accusation."""
    if view.role == "wolf":
        return [NOBODY, view.victim or ""]
    accused = [*view.wolves, *(claim.accused for claim in reversed(view.claims))]
    return {
        "check": [],
        "heal": [YES],
        "poison": [*accused, NOBODY],
        "speak": [*view.wolves, NOBODY],
        "vote": accused,
    }[view.decision]


def rank_cynic_choices(view: View) -> Sequence[str]:
    """As a wolf, always claim to be the seer. Otherwise, treat every claim as a lie."""
    if view.role == "wolf":
        pack_accused = [
            claim.accused for claim in view.claims if claim.speaker in (YOU, *view.wolves)
        ]
        return [view.victim or "", *pack_accused]
    suspects = [*view.wolves, *(claim.speaker for claim in reversed(view.claims))]
    return {
        "check": [],
        "heal": [YES],
        "poison": [*suspects, NOBODY],
        "speak": [NOBODY],
        "vote": suspects,
    }[view.decision]


def rank_shrewd_choices(view: View) -> Sequence[str]:
    return (
        _rank_shrewd_wolf_choices(view)
        if view.role == "wolf"
        else _rank_shrewd_village_choices(view)
    )


def _rank_shrewd_wolf_choices(view: View) -> Sequence[str]:
    """Attack the seer, answer a claim with a counterclaim, and vote with the pack."""
    pack = (YOU, *view.wolves)
    seers = [claim.speaker for claim in view.claims if claim.speaker not in pack]
    pack_accused = [claim.accused for claim in reversed(view.claims) if claim.speaker in pack]
    if view.decision == "attack":
        return [view.victim or "", *seers]
    if view.decision == "speak":
        return [NOBODY] if pack_accused else [*seers, NOBODY]
    return [*pack_accused, *seers, *(name for name in NAMES if name not in pack)]


def _rank_shrewd_village_choices(view: View) -> Sequence[str]:
    """Infer which claims are false, and avoid targeting trusted seats."""
    is_seer_dead = any(claim.killed for claim in view.claims)
    liars = [
        claim.speaker
        for claim in view.claims
        if claim.speaker != YOU
        and claim.speaker not in view.innocents
        and (
            view.role == "seer"
            or claim.accused in (YOU, *view.innocents)
            or (is_seer_dead and not claim.killed)
            or (view.pack_size == 1 and claim.accused_dead)
        )
    ]
    # The first claim is believed, because a wolf gains little by claiming before the seer.
    believed_claims = [claim for claim in view.claims if claim.speaker not in liars][:1]
    rival_claimants = [claim.speaker for claim in view.claims if claim not in believed_claims]
    wolves = [*view.wolves, *liars, *(claim.accused for claim in believed_claims), *rival_claimants]
    trusted = (*view.innocents, *(claim.speaker for claim in believed_claims))
    unknown = [name for name in NAMES if name not in (*wolves, *trusted)]
    # Several wolves could decide a split vote, so the village coordinates on seating order.
    # A single wolf cannot, and a tie gives the seer another night.
    guesses = unknown if view.pack_size > 1 else []
    return {
        "check": unknown,
        "heal": [YES],
        "poison": [*wolves, NOBODY],
        "speak": [*wolves, NOBODY],
        "vote": [*wolves, *guesses],
    }[view.decision]


def build_script(strategy: Strategy) -> Script:
    def generate_reply(request: Request, rng: random.Random) -> str:
        view: View = request.view
        if request.choices:
            return _select_choice(strategy(view), request.choices, view, rng)
        if view.decision == "plot" or view.role not in ("seer", "wolf"):
            return NO_CLAIM_STATEMENT
        accused = _select_choice(strategy(view), [*view.others, NOBODY], view, rng)
        return NO_CLAIM_STATEMENT if accused == NOBODY else format_claim(accused)

    return generate_reply


def _select_choice(
    ranked_choices: Sequence[str], legal_choices: Sequence[str], view: View, rng: random.Random
) -> str:
    best_choice = next((choice for choice in ranked_choices if choice in legal_choices), None)
    return best_choice or rng.choice(
        [choice for choice in legal_choices if choice not in (NOBODY, *view.wolves)]
    )


def play_random(request: Request, rng: random.Random) -> str:
    """Choose uniformly. A statement is a seer claim with probability 1/2."""
    if request.choices:
        return rng.choice(request.choices)
    return rng.choice([NO_CLAIM_STATEMENT, format_claim(rng.choice(request.view.others))])


SCRIPTS = {
    "random": play_random,
    "naive": build_script(rank_naive_choices),
    "cynic": build_script(rank_cynic_choices),
    "shrewd": build_script(rank_shrewd_choices),
}
