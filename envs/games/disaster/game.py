"""The Disaster game: options, the episode loop and the requests of both forms."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from tiltyard.envs.game import Game, Outcome, ThinkTokens, UnitInterval
from tiltyard.envs.games.disaster.maps import LANDMARKS, build_star_map, list_sites, sample_grid_map
from tiltyard.envs.games.disaster.orders import (
    INVALID_REWARD,
    UNPARSABLE_REWARD,
    build_order_schema,
    filter_valid_directives,
    parse_json_object,
)
from tiltyard.envs.games.disaster.prompts import build_full_prompt, build_short_prompt
from tiltyard.envs.games.disaster.rules import REWARDS, Incident, IncidentConfig
from tiltyard.envs.games.disaster.scripts import play_nearest, play_random, play_triage
from tiltyard.envs.games.disaster.views import build_full_view, build_short_view
from tiltyard.envs.request_types import PromptTooLong
from tiltyard.envs.table import Table

SEAT = "commander"
PENALTIES = {
    "unparsable": UNPARSABLE_REWARD,
    "invalid": INVALID_REWARD,
    "prompt_too_long": UNPARSABLE_REWARD,
}
DEFAULT_CONFIGS = {
    "full": IncidentConfig(
        units=("engineering", "rescue_1", "rescue_2", "medical_1", "medical_2"),
        turns=12,
        victims=20,
        known_share=0.4,
        trapped_share=0.5,
        blocked_share=0.3,
        lifetimes=(2, 3, 4, 5, 6, 7),
    ),
    "short": IncidentConfig(
        units=("engineering", "rescue", "medical"),
        turns=3,
        victims=6,
        known_share=0.67,
        trapped_share=0.5,
        blocked_share=0.33,
        lifetimes=(1, 2, 3, 4),
    ),
}


class Disaster(Game):
    """A commander sends rescue, medical and engineering units to victims who worsen."""

    roles = (SEAT,)
    scripts = {"triage": play_triage, "nearest": play_nearest, "random": play_random}

    form: Literal["full", "short"] = "full"
    # None selects the form's value in `DEFAULT_CONFIGS`.
    turns: Annotated[int, Field(ge=1, le=100)] | None = None
    victims: Annotated[int, Field(ge=1, le=99)] | None = None
    known_share: UnitInterval | None = None
    trapped_share: UnitInterval | None = None
    blocked_share: UnitInterval | None = None
    # These options apply only to the full form.
    map_size: Annotated[int, Field(ge=2, le=9)] = 4
    reply_format: Literal["text", "schema"] = "text"
    think_tokens: ThinkTokens = 0

    async def play(self, table: Table) -> Outcome:
        incident = (
            Incident.from_snapshot(table.restored)
            if table.restored
            else self._sample_incident(table)
        )
        request_targets = (
            self._request_next_target if self.form == "short" else self._request_all_targets
        )
        while not incident.is_over:
            for victim in incident.known_victims:
                table.secret(victim.name, known_to=SEAT)
            for target in await request_targets(table, incident):
                if target:
                    table.log(f"Turn {incident.turn}: {incident.next_unit} is sent to {target}.")
                for kind, subject in incident.step_unit(target):
                    table.reward(SEAT, REWARDS[kind], kind, details=subject)
                    table.log(f"{subject} {kind}.")
        return Outcome(
            metrics={name: incident.counts.get(name, 0) for name in (*REWARDS, *PENALTIES)}
        )

    def _sample_incident(self, table: Table) -> Incident:
        config = DEFAULT_CONFIGS[self.form]
        overrides = {k: v for k, v in vars(self).items() if k in vars(config) and v is not None}
        rng = table.rng("incident")
        roads = build_star_map() if self.form == "short" else sample_grid_map(self.map_size, rng)
        incident = Incident.sample(replace(config, **overrides), roads, rng)
        for victim in incident.victims:
            table.secret(victim.name)
        return incident

    async def _request_next_target(self, table: Table, incident: Incident) -> list[str | None]:
        view = build_short_view(incident)
        if not view["calls"]:
            return [None]
        table.mark(incident.to_snapshot())
        try:
            reply = await table.ask(SEAT, build_short_prompt(view), choices=LANDMARKS, view=view)
        except PromptTooLong:
            _apply_penalty(table, incident, "prompt_too_long")
            return [None]
        return [reply.text]

    async def _request_all_targets(self, table: Table, incident: Incident) -> list[str | None]:
        view, units, sites = build_full_view(incident), incident.units, list_sites(incident.roads)
        schema = build_order_schema(units, sites) if self.reply_format == "schema" else None
        table.mark(incident.to_snapshot())
        try:
            reply = await table.ask(
                SEAT, build_full_prompt(view), schema=schema, think=self.think_tokens, view=view
            )
        except PromptTooLong:
            _apply_penalty(table, incident, "prompt_too_long")
            return [None] * len(units)
        if reply.cut_off or (order := parse_json_object(reply.text)) is None:
            _apply_penalty(table, incident, "unparsable")
            return [None] * len(units)
        directives = filter_valid_directives(order, units, sites)
        if len(directives) < len(order):
            _apply_penalty(table, incident, "invalid")
        return [directives.get(unit) for unit in units]


def _apply_penalty(table: Table, incident: Incident, reason: str) -> None:
    incident.increment_count(reason)
    # Prompts contain no reply text, so an overlong prompt is not an illegal move.
    table.reward(SEAT, PENALTIES[reason], reason, illegal=reason != "prompt_too_long")
