"""Events, their visibility, and the view that a seat derives from its visible events."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from tiltyard.envs.games.werewolf.rules import Village

Decision = Literal["plot", "attack", "check", "heal", "poison", "speak", "vote"]

YOU, NOBODY, YES, NO = "you", "Nobody", "Yes", "No"
# The event kinds that contain player-written text, whose length is unbounded.
FREE_TEXT_KINDS = ("speech", "plot", "thought")

SEER_CLAIM_PATTERN = re.compile(r"\bI(?: am|['\u2019]m) the seer\b", re.IGNORECASE)
ACCUSATION_PATTERN = re.compile(r"\b(\w+) is a (?:were)?wolf\b", re.IGNORECASE)


class Event(NamedTuple):
    kind: str
    day: int
    """Each night has the number of the day that follows it."""
    witnesses: tuple[str, ...] | None
    """The seats that see the event, or None if it is public."""
    actor: str = ""
    target: str = ""
    text: str = ""


class Claim(NamedTuple):
    """A statement by `speaker` that they are the seer and that `accused` is a wolf."""

    speaker: str
    accused: str
    killed: bool
    """Whether `speaker` has since died at night."""
    accused_dead: bool


class View(NamedTuple):
    """What a script receives: all facts of a short prompt, or a summary of a full prompt.

    The observing seat appears as `YOU`.
    """

    role: str
    decision: Decision
    pack_size: int
    """The initial number of wolves."""
    wolves: tuple[str, ...]
    innocents: tuple[str, ...]
    """`wolves` and `innocents` are the other living seats whose team is known for certain."""
    claims: tuple[Claim, ...]
    """Each speaker's latest claim, oldest first."""
    victim: str | None
    """Tonight's victim, as named by the previous wolf or as reported to the witch."""
    others: tuple[str, ...] = ()
    """The other living seats, which only a full prompt lists."""

    def __deepcopy__(self, memo: object) -> "View":
        return self  # `Table.ask` copies each view, and this one is immutable.


def format_claim(accused: str) -> str:
    return f"I am the seer. {accused} is a wolf."


def parse_accused(statement: str, seats: Sequence[str]) -> str | None:
    """Return the last of `seats` that `statement` calls a wolf, or None without a seer claim."""
    accused_names = (
        ACCUSATION_PATTERN.findall(statement) if SEER_CLAIM_PATTERN.search(statement) else []
    )
    return next((name for name in reversed(accused_names) if name in seats), None)


def filter_visible_events(events: Sequence[Event], seat: str, first_text_day: int) -> list[Event]:
    """Return the `events` that `seat` sees, omitting free text from before `first_text_day`."""
    return [
        event
        for event in events
        if (event.witnesses is None or seat in event.witnesses)
        and (event.kind not in FREE_TEXT_KINDS or event.day >= first_text_day)
    ]


def build_view(
    visible_events: Sequence[Event], seat: str, decision: Decision, village: Village
) -> View:
    """Return the view of `seat`. Of `village`, only its role and public state are read."""

    def get_display_name(other: str) -> str:
        return YOU if other == seat else other

    def filter_living(seats: Sequence[str]) -> tuple[str, ...]:
        return tuple(other for other in village.get_other_seats(seat) if other in seats)

    targets: dict[str, list[str]] = defaultdict(list)
    accused_by_speaker: dict[str, str] = {}
    for event in visible_events:
        targets[event.kind].append(event.target)
        if event.kind == "speech" and event.target:
            accused_by_speaker.pop(event.actor, None)
            accused_by_speaker[event.actor] = event.target
    killed_seats = targets["death"]
    claims = tuple(
        Claim(
            get_display_name(speaker),
            get_display_name(accused),
            speaker in killed_seats,
            accused not in village.living_seats,
        )
        for speaker, accused in accused_by_speaker.items()
    )

    has_current_victim = (visible_events[-1].kind, decision) in (
        ("attack", "attack"),
        ("victim", "heal"),
    )
    victim = get_display_name(visible_events[-1].target) if has_current_victim else None
    wolves = filter_living(targets["pack"] + targets["found_wolf"])
    innocents = filter_living(targets["found_innocent"] + targets["heal"])
    return View(village.roles[seat], decision, village.pack_size, wolves, innocents, claims, victim)
