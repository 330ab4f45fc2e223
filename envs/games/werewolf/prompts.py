"""Event templates, and the prompts of both forms."""

from collections.abc import Sequence
from functools import lru_cache

from tiltyard.envs.games.werewolf.knowledge import NO, NOBODY, YES, Claim, Decision, Event, View
from tiltyard.envs.request_types import Prompt, quote_statement

RULES = """\
You are playing Werewolf. The players, in seating order, are {seats}. The secret roles are: \
{wolves} x wolf, {villagers} x villager, one seer and one witch. The wolves know each other. \
All the others are the village.

A round is a night and then a day. Each night, in this order:
1. The wolves confer, and each names a victim. If they differ, the most named is attacked, and a \
tie is settled by lot.
2. The seer checks one player, and learns whether that player is a wolf.
3. The witch may use one potion. She has one that heals the victim, even herself, and one that \
poisons any other player. She is told the victim only while she can still heal.

Each day, the night's dead are named, but not their roles or how they died. Everyone speaks once, \
in turn. Then all vote at once, and the votes are shown. The player with the most votes is exiled, \
and their role stays secret. A tie exiles nobody.

The village wins when no wolf is left. The wolves win when they are as many as all the others. You \
win with your team, dead or alive. If round {max_days} ends with no winner, nobody wins.

Text in double quotes is a player's own, and may be a lie. All else is from the moderator, and is \
true. You may reason before you answer, and nobody else sees that."""

LINES = {
    "role": "{actor} is dealt the role of {text}.",
    "pack": "{target} is in the pack.",
    "night": "Night {day} falls.",
    "plot": "Night {day}: {actor} tells the pack: {quoted}",
    "attack": "Night {day}: {actor} wants to attack {target}.",
    "agreed": "Night {day}: the pack attacks {target}.",
    "found_wolf": "Night {day}: the check shows that {target} is a wolf.",
    "found_innocent": "Night {day}: the check shows that {target} is not a wolf.",
    "victim": "Night {day}: the victim is {target}.",
    "heal": "Night {day}: the healing potion is spent on {target}.",
    "poison": "Night {day}: the poison is spent on {target}.",
    "death": "Day {day}: {target} died in the night.",
    "no_death": "Day {day}: nobody died in the night.",
    "thought": "Round {day}: {actor} reasons in private: {quoted}",
    "speech": "{actor} says: {quoted}",
    "vote": "{actor} votes for {target}.",
    "exile": "{target} is exiled.",
    "tie": "Nobody is exiled.",
}

QUESTIONS: dict[Decision, str] = {
    "plot": "Tell the other wolves your plan. Write only what you say to them.",
    "attack": "Whom do you want to attack?",
    "check": "Whom do you check?",
    "heal": "Do you heal the victim? If you do, you cannot poison tonight.",
    "poison": "Whom do you poison, if anyone?",
    "speak": "It is your turn to speak. Write only what you say to everyone.",
    "vote": "Whom do you vote to exile?",
}

SHORT_RULES = "Werewolf. Wolves among us: {}. The seer can accuse a wolf, but a wolf can lie."
SHORT_QUESTIONS: dict[Decision, str] = {
    "attack": "Name a victim.",
    "check": "Name a player to check.",
    "heal": f"Heal the victim, {YES} or {NO}?",
    "poison": f"Name a player to poison, or {NOBODY}.",
    "speak": f"Name a player to accuse, or {NOBODY}.",
    "vote": "Name a player to exile.",
}
# The labels of a short prompt's private facts, each with the roles that may see it.
SHORT_SECRETS = {
    "Innocent:": ("seer", "witch"),
    "Victim:": ("wolf", "witch"),
    "Pack:": ("wolf",),
    "Wolf:": ("seer",),
}


@lru_cache(maxsize=4096)
def format_event(event: Event) -> str:
    return LINES[event.kind].format(**event._asdict(), quoted=quote_statement(event.text))


def format_role(role: str) -> str:
    return f"Your role: {role}."


def build_full_prompt(
    rules: str,
    visible_events: Sequence[Event],
    seat: str,
    view: View,
    living_seats: Sequence[str],
    choices: Sequence[str] | None,
) -> Prompt:
    """Return a prompt that starts with the append-only public record, a prefix for all seats."""
    question = QUESTIONS[view.decision]
    if choices:
        question += f" Answer with one of: {', '.join(choices)}."
    lines = [
        "Public record:",
        *(format_event(event) for event in visible_events if event.witnesses is None),
        f"\nAlive: {', '.join(living_seats)}.\n\nPrivate record:",
        *(format_event(event) for event in visible_events if event.witnesses is not None),
        f"\nYou are {seat}. {format_role(view.role)} {question}",
    ]
    return [{"role": "system", "content": rules}, {"role": "user", "content": "\n".join(lines)}]


def build_short_prompt(view: View) -> Prompt:
    """Return a prompt of only the facts in `view`, with the most decisive facts last.

    Omitting everything else keeps the number of distinct prompts small.
    """
    facts = [
        *(f"Innocent: {name}" for name in view.innocents),
        *map(_format_short_claim, view.claims),
        *(f"{'Pack' if view.role == 'wolf' else 'Wolf'}: {name}" for name in view.wolves),
        *([f"Victim: {view.victim}"] if view.victim else []),
    ]
    text = f"{format_role(view.role)} {SHORT_QUESTIONS[view.decision]} {'. '.join(facts)}".rstrip()
    rules = SHORT_RULES.format(view.pack_size)
    return [{"role": "system", "content": rules}, {"role": "user", "content": text}]


def _format_short_claim(claim: Claim) -> str:
    accused = f"dead {claim.accused}" if claim.accused_dead else claim.accused
    speaker = f"killed {claim.speaker}" if claim.killed else claim.speaker
    return f"{accused} accused by {speaker}"
