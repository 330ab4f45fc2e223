"""The commander's observations. Prompts are built only from these, and scripts receive them."""

from typing import TypedDict

from tiltyard.envs.games.disaster.maps import CAMP, LANDMARKS, Road, make_road
from tiltyard.envs.games.disaster.rules import ENGINEERING, MEDICAL, RESCUE, Incident

# The condition of a victim with 1, 2, and 3 or more turns left.
CONDITIONS = ("critical", "serious", "stable")


class VictimReport(TypedDict):
    name: str
    site: str
    turns_left: int
    trapped: bool


class FullView(TypedDict):
    turn: int
    turns: int
    roads: list[Road]
    blocked: list[Road]
    searched: list[str]
    units: dict[str, str]
    victims: list[VictimReport]


class ShortView(TypedDict):
    """The sites with known victims, from the perspective of one unit."""

    unit: str
    others: list[str]
    """The sites where `unit` cannot currently help any victim."""
    calls: dict[str, str]
    """Maps each site where `unit` can help to the worst condition among the victims it helps."""


def build_full_view(incident: Incident) -> FullView:
    return FullView(
        turn=incident.turn,
        turns=incident.turns,
        roads=incident.roads,
        blocked=incident.blocked,
        searched=incident.searched,
        units=incident.units,
        victims=[
            VictimReport(
                name=victim.name,
                site=victim.site,
                turns_left=incident.get_turns_left(victim),
                trapped=victim.trapped,
            )
            for victim in incident.known_victims
        ],
    )


def build_short_view(incident: Incident) -> ShortView:
    view = ShortView(unit=incident.next_unit, others=[], calls={})
    for site in LANDMARKS:
        site_victims = [victim for victim in incident.known_victims if victim.site == site]
        is_blocked = make_road(CAMP, site) in incident.blocked
        remaining_turns = [
            incident.get_turns_left(victim)
            for victim in site_victims
            if view["unit"]
            == (ENGINEERING if is_blocked else RESCUE if victim.trapped else MEDICAL)
        ]
        if remaining_turns:
            view["calls"][site] = CONDITIONS[min(*remaining_turns, 3) - 1]
        elif site_victims:
            view["others"].append(site)
    return view
