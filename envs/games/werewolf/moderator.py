"""Records events, and builds each seat's requests from the events that are visible to it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tiltyard.envs.games.werewolf import prompts
from tiltyard.envs.games.werewolf.knowledge import (
    Decision,
    Event,
    build_view,
    filter_visible_events,
)
from tiltyard.envs.games.werewolf.rules import Village
from tiltyard.envs.request_types import PromptTooLong, Reply
from tiltyard.envs.table import Table


@dataclass(frozen=True)
class FullFormConfig:
    rules: str
    think_tokens: int
    statement_tokens: int


class Moderator:
    """The game's interface to the `Table`. If `full_form` is None, it uses the short form."""

    def __init__(self, table: Table, village: Village, full_form: FullFormConfig | None) -> None:
        self.table = table
        self.village = village
        self.day = 0
        self.events: list[Event] = []
        self.overflow_count = 0
        self._full_form = full_form

    def add_seats(self) -> None:
        roles = self.village.roles
        for seat, role in roles.items():
            self.table.seat(seat, role=role)
        for seat, role in roles.items():
            self.record_event("role", witnesses=[seat], actor=seat, text=role)
        pack = self.village.get_living_seats("wolf")
        for wolf in pack:
            self.record_event("pack", witnesses=pack, target=wolf)
        role_secrets = {prompts.format_role(role): (role,) for role in sorted({*roles.values()})}
        for text, allowed_roles in (role_secrets | prompts.SHORT_SECRETS).items():
            self.table.secret(
                text, known_to=[seat for seat in roles if roles[seat] in allowed_roles]
            )

    def record_event(
        self, kind: str, witnesses: Iterable[str] | None = None, **fields: str
    ) -> None:
        """Record and log an event, and declare it secret if `witnesses` is given.

        Events reach prompts only through this method, so prompts, replay and secrets agree.
        """
        event = Event(kind, self.day, None if witnesses is None else tuple(witnesses), **fields)
        self.events.append(event)
        self.table.log(prompts.format_event(event), to=event.witnesses)
        if event.witnesses is not None:
            self.table.secret(prompts.format_event(event), known_to=event.witnesses)

    async def request_choice(
        self, seat: str, decision: Decision, choices: Sequence[str]
    ) -> str | None:
        """Return the choice of `seat`, or None if its prompt does not fit the context."""
        reply = await self._request_reply(seat, decision, choices)
        if reply and reply.reasoning:
            thought = Event("thought", self.day, (seat,), seat, text=reply.reasoning)
            self.table.log(prompts.format_event(thought), to=seat)
        return reply.text if reply else None

    async def request_statement(self, seat: str, decision: Decision) -> str:
        """Return the statement of `seat`, even if cut off, and record its reasoning privately."""
        reply = await self._request_reply(seat, decision, None)
        if reply and reply.reasoning:
            self.record_event("thought", witnesses=[seat], actor=seat, text=reply.reasoning)
        return reply.text if reply else ""

    async def _request_reply(
        self, seat: str, decision: Decision, choices: Sequence[str] | None
    ) -> Reply | None:
        """Drop the oldest day's free text until the prompt fits. Return None if it never does."""
        full_form, village = self._full_form, self.village
        for first_text_day in range(1, self.day + 2):
            visible_events = filter_visible_events(self.events, seat, first_text_day)
            view = build_view(visible_events, seat, decision, village)
            try:
                if full_form is None:
                    prompt = prompts.build_short_prompt(view)
                    return await self.table.ask(seat, prompt, choices=choices, view=view)
                return await self.table.ask(
                    seat,
                    prompts.build_full_prompt(
                        full_form.rules, visible_events, seat, view, village.living_seats, choices
                    ),
                    choices=choices,
                    think=full_form.think_tokens,
                    max_tokens=None if choices else full_form.statement_tokens,
                    view=view._replace(others=tuple(village.get_other_seats(seat))),
                )
            except PromptTooLong:
                self.overflow_count += 1
        return None
