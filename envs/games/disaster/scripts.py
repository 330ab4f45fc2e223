"""Scripted commanders. They use only the view, which has the same information as the prompt."""

import json
import math
import random
from collections.abc import Mapping, Sequence

from tiltyard.envs.games.disaster.maps import find_routes, list_sites, make_road
from tiltyard.envs.games.disaster.rules import ENGINEERING, RESCUE, ROADS_PER_TURN, get_unit_type
from tiltyard.envs.games.disaster.views import CONDITIONS, FullView
from tiltyard.envs.request_types import Request


def play_random(request: Request, rng: random.Random) -> str | Mapping[str, float]:
    if request.choices:
        return _make_uniform_distribution(request.choices)
    sites = list_sites(request.view["roads"])
    return json.dumps({unit: rng.choice(sites) for unit in request.view["units"]})


def play_nearest(request: Request, rng: random.Random) -> str | Mapping[str, float]:
    """Send each unit to its nearest work site, ignoring urgency and the other units."""
    if request.choices:
        return _make_uniform_distribution(list(request.view["calls"]))
    view: FullView = request.view
    orders = {}
    for unit, start in view["units"].items():
        if get_unit_type(unit) == ENGINEERING:
            routes = find_routes(start, view["roads"])
            work_sites = [max(road, key=lambda site: len(routes[site])) for road in view["blocked"]]
        else:
            routes = find_routes(start, view["roads"], view["blocked"])
            is_rescue = get_unit_type(unit) == RESCUE
            work_sites = [
                victim["site"] for victim in view["victims"] if victim["trapped"] == is_rescue
            ]
        distances = [(len(routes[site]), site) for site in work_sites if site in routes]
        orders[unit] = min(distances)[1] if distances else None
    return json.dumps(orders)


def play_triage(request: Request, rng: random.Random) -> str | Mapping[str, float]:
    """Assign units greedily, by distance and urgency, to victims who are reachable in time."""
    if request.choices:
        calls = request.view["calls"]
        worst_condition = min(calls.values(), key=CONDITIONS.index)
        return _make_uniform_distribution(
            [site for site in calls if calls[site] == worst_condition]
        )
    view: FullView = request.view
    orders: dict[str, str | None] = dict.fromkeys(view["units"])
    turns_until_freed = {
        victim["name"]: math.inf if victim["trapped"] else 0 for victim in view["victims"]
    }
    for unit_type in dict.fromkeys(map(get_unit_type, view["units"])):
        routes_by_unit = {
            unit: find_routes(start, view["roads"], view["blocked"])
            for unit, start in view["units"].items()
            if get_unit_type(unit) == unit_type
        }
        if unit_type == ENGINEERING:
            orders |= {
                unit: _choose_engineering_target(view, view["units"][unit])
                for unit in routes_by_unit
            }
            continue
        assignments = []
        for unit, routes in routes_by_unit.items():
            for victim in view["victims"]:
                name, site = victim["name"], victim["site"]
                if site in routes and (victim["trapped"] or unit_type != RESCUE):
                    turns_needed = max(
                        1,
                        len(routes[site]) / ROADS_PER_TURN,
                        0 if unit_type == RESCUE else turns_until_freed[name],
                    )
                    if turns_needed <= victim["turns_left"]:
                        cost = math.ceil(turns_needed) + victim["turns_left"] / 4
                        assignments.append((cost, turns_needed, unit, name, site))
        assigned_victims = set()
        for _, turns_needed, unit, name, site in sorted(assignments):
            if orders[unit] is None and name not in assigned_victims:
                orders[unit], turns_until_freed[name] = site, turns_needed
                assigned_victims.add(name)
        for unit, routes in routes_by_unit.items():
            unsearched_sites = [
                site for site in routes if site not in (*view["searched"], *orders.values())
            ]
            if orders[unit] is None and unit_type == RESCUE and unsearched_sites:
                orders[unit] = unsearched_sites[0]
    return json.dumps(orders)


def _choose_engineering_target(view: FullView, start: str) -> str | None:
    """Return the far site of the blocked road that opens the most sites and victims per turn."""
    routes = find_routes(start, view["roads"])
    open_routes = find_routes(start, view["roads"], view["blocked"])
    value_by_site = {}
    for road in view["blocked"]:
        far_site = max(road, key=lambda site: len(routes[site]))
        if make_road(*[start, *routes[far_site]][-2:]) == road:
            still_blocked = [other for other in view["blocked"] if other != road]
            opened_sites = (
                find_routes(start, view["roads"], still_blocked).keys() - open_routes.keys()
            )
            victim_count = sum(victim["site"] in opened_sites for victim in view["victims"])
            value_by_site[far_site] = (0.1 + len(opened_sites) / 2 + victim_count) / math.ceil(
                len(routes[far_site]) / ROADS_PER_TURN
            )
    return max(value_by_site, key=value_by_site.__getitem__, default=None)


def _make_uniform_distribution(choices: Sequence[str]) -> dict[str, float]:
    return dict.fromkeys(choices, 1 / len(choices))
