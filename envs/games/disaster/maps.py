"""Map generation and shortest routes."""

import random
from collections import defaultdict
from collections.abc import Iterable

# A road's two sites, in alphabetical order. A list, so that a JSON round trip preserves it.
Road = list[str]

CAMP = "Camp"
LANDMARKS = ("School", "Market", "Church", "Farm", "Bank", "Park")
# The probability that a grid keeps a road that is not needed for connectivity.
EXTRA_ROAD_PROBABILITY = 0.3


def make_road(first_site: str, second_site: str) -> Road:
    return sorted((first_site, second_site))


def build_star_map() -> list[Road]:
    return [make_road(CAMP, site) for site in LANDMARKS]


def sample_grid_map(size: int, rng: random.Random) -> list[Road]:
    """Return a connected `size` by `size` grid of sites A1, A2, ..., with a central camp."""
    names = {(x, y): f"{chr(ord('A') + x)}{y + 1}" for x in range(size) for y in range(size)}
    names[size // 2, size // 2] = CAMP
    candidate_roads = [
        make_road(name, names[neighbor])
        for (x, y), name in names.items()
        for neighbor in ((x + 1, y), (x, y + 1))
        if neighbor in names
    ]
    rng.shuffle(candidate_roads)
    component_by_site = {name: name for name in names.values()}
    roads = []
    for first_site, second_site in candidate_roads:
        first_component, second_component = (
            component_by_site[first_site],
            component_by_site[second_site],
        )
        if first_component != second_component or rng.random() < EXTRA_ROAD_PROBABILITY:
            roads.append([first_site, second_site])
            component_by_site = {
                name: first_component if component == second_component else component
                for name, component in component_by_site.items()
            }
    return sorted(roads)


def list_sites(roads: Iterable[Road]) -> list[str]:
    return sorted({site for road in roads for site in road})


def find_routes(
    start: str, roads: Iterable[Road], blocked_roads: Iterable[Road] = ()
) -> dict[str, list[str]]:
    """Map each reachable site to a shortest route from `start`, which excludes `start` itself.

    Ties between routes are broken alphabetically.
    """
    neighbors = defaultdict(list)
    for first_site, second_site in set(map(tuple, roads)) - set(map(tuple, blocked_roads)):
        neighbors[first_site].append(second_site)
        neighbors[second_site].append(first_site)
    route_by_site: dict[str, list[str]] = {start: []}
    queue = [start]
    for site in queue:
        for neighbor in sorted(neighbors[site]):
            if neighbor not in route_by_site:
                route_by_site[neighbor] = [*route_by_site[site], neighbor]
                queue.append(neighbor)
    return route_by_site
