"""The state of an incident, and its transitions."""

import math
import random
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tiltyard.envs.games.disaster.maps import CAMP, Road, find_routes, list_sites, make_road

ENGINEERING, RESCUE, MEDICAL = "engineering", "rescue", "medical"
ROADS_PER_TURN = 2
REWARDS = {"cleared": 0.25, "freed": 0.5, "saved": 1.0, "died": -1.0}


def get_unit_type(unit: str) -> str:
    return unit.partition("_")[0]


@dataclass(frozen=True)
class IncidentConfig:
    """The parameters of `Incident.sample`. Game options override the fields of the same name."""

    units: tuple[str, ...]
    """The unit names, in acting order."""
    turns: int
    victims: int
    known_share: float
    trapped_share: float
    blocked_share: float
    lifetimes: tuple[int, ...]
    """The possible numbers of turns that a victim has left when reported."""


@dataclass
class Victim:
    name: str
    site: str
    report_turn: int
    last_turn: int
    """The victim dies at the end of this turn."""
    trapped: bool


class Event(NamedTuple):
    kind: Literal["cleared", "freed", "saved", "died"]
    subject: str


@dataclass
class Incident:
    """The mutable game state. The field names, and those of `Victim`, are the snapshot's keys."""

    turns: int
    roads: list[Road]
    blocked: list[Road]
    units: dict[str, str]
    """Maps each unit to its site, in acting order."""
    victims: list[Victim]
    """The victims who are neither saved nor dead."""
    turn: int = 1
    acted: int = 0
    """The number of units that have acted in the current turn."""
    searched: list[str] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)

    @classmethod
    def sample(cls, config: IncidentConfig, roads: list[Road], rng: random.Random) -> "Incident":
        sites = [site for site in list_sites(roads) if site != CAMP]
        victim_indices = range(config.victims)
        known_indices = rng.sample(victim_indices, round(config.known_share * config.victims))
        trapped_indices = rng.sample(victim_indices, round(config.trapped_share * config.victims))
        last_report_turn = max(2, math.ceil(config.turns * 3 / 4))
        victims = []
        for index in victim_indices:
            report_turn = 1 if index in known_indices else rng.randint(2, last_report_turn)
            last_turn = report_turn + rng.choice(config.lifetimes) - 1
            victims.append(
                Victim(
                    f"V{index + 1:02d}",
                    rng.choice(sites),
                    report_turn,
                    last_turn,
                    index in trapped_indices,
                )
            )
        blocked = sorted(rng.sample(roads, round(config.blocked_share * len(roads))))
        return cls(config.turns, roads, blocked, dict.fromkeys(config.units, CAMP), victims)

    @classmethod
    def from_snapshot(cls, snapshot: dict[str, Any]) -> "Incident":
        incident = cls(**snapshot)
        incident.victims = [Victim(**fields) for fields in snapshot["victims"]]
        return incident

    def to_snapshot(self) -> dict[str, Any]:
        return vars(self) | {"victims": [vars(victim) for victim in self.victims]}

    @property
    def is_over(self) -> bool:
        return self.turn > self.turns or not self.victims

    @property
    def next_unit(self) -> str:
        return list(self.units)[self.acted]

    @property
    def known_victims(self) -> list[Victim]:
        return [
            victim
            for victim in self.victims
            if victim.report_turn <= self.turn or victim.site in self.searched
        ]

    def get_turns_left(self, victim: Victim) -> int:
        """Return the number of turns until `victim` dies, including the current turn."""
        return victim.last_turn - self.turn + 1

    def increment_count(self, name: str) -> None:
        self.counts[name] = self.counts.get(name, 0) + 1

    def step_unit(self, target: str | None) -> list[Event]:
        """Send the next unit to `target` (None: no order), and return the resulting events.

        After the last unit, the turn ends.
        """
        events = [] if target is None else self._send_unit(self.next_unit, target)
        self.acted += 1
        if self.acted == len(self.units):
            events += [
                Event("died", victim.name)
                for victim in self.victims
                if victim.last_turn == self.turn
            ]
            self.victims = [victim for victim in self.victims if victim.last_turn > self.turn]
            self.turn, self.acted = self.turn + 1, 0
        for event in events:
            self.increment_count(event.kind)
        return events

    def _send_unit(self, unit: str, target: str) -> list[Event]:
        unit_type = get_unit_type(unit)
        blocked_roads = [] if unit_type == ENGINEERING else self.blocked
        routes = find_routes(self.units[unit], self.roads, blocked_roads)
        for site in routes.get(target, [])[:ROADS_PER_TURN]:
            if (next_road := make_road(self.units[unit], site)) in self.blocked:
                self.blocked.remove(next_road)
                return [Event("cleared", "-".join(next_road))]
            self.units[unit] = site
        if unit_type == ENGINEERING or self.units[unit] != target:
            return []
        if unit_type == RESCUE and target not in self.searched:
            self.searched.append(target)
        candidates = [
            victim
            for victim in self.known_victims
            if victim.site == target and victim.trapped == (unit_type == RESCUE)
        ]
        if not candidates:
            return []
        victim = min(candidates, key=self.get_turns_left)
        if unit_type == RESCUE:
            victim.trapped = False
            return [Event("freed", victim.name)]
        self.victims.remove(victim)
        return [Event("saved", victim.name)]
