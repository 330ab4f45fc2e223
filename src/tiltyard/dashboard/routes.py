"""Maps each API route to the function that computes its data."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field

from tiltyard.analysis.catalog import MAX_OPEN_RUNS, Catalog
from tiltyard.analysis.charts import StepRange
from tiltyard.analysis.health import diagnose_run
from tiltyard.dashboard import metric_pages, replay
from tiltyard.dashboard.league import build_league_page
from tiltyard.dashboard.search import Filters, Step, search_episodes

# These query parameters may be repeated.
LIST_PARAMETERS = ("runs", "keys")


class QueryParams(Filters, frozen=True):
    run: str = ""
    runs: Annotated[tuple[str, ...], Field(max_length=MAX_OPEN_RUNS)] = ()
    keys: tuple[str, ...] = ()
    suite: str | None = None
    step: Step = 0
    id: str = ""
    seat: str | None = None
    seat_turn: Step = 0

    @property
    def step_range(self) -> StepRange:
        return self.first, self.last


ROUTES: dict[str, Callable[[Catalog, QueryParams], Any]] = {
    "runs": lambda catalog, query: catalog.list_runs(),
    "status": lambda catalog, query: metric_pages.get_status(catalog.get_run(query.run)),
    "overview": lambda catalog, query: metric_pages.build_overview_page(
        catalog.get_run(query.run), query.step_range, query.suite, query.tag
    ),
    "findings": lambda catalog, query: diagnose_run(catalog.get_run(query.run)),
    "health": lambda catalog, query: metric_pages.build_health_charts(
        catalog.get_run(query.run), query.step_range
    ),
    "system": lambda catalog, query: metric_pages.build_system_page(
        catalog.get_run(query.run), query.step_range
    ),
    "compare": lambda catalog, query: metric_pages.build_compare_page(
        {name: catalog.get_run(name) for name in query.runs}, query.step_range, query.keys
    ),
    "league": lambda catalog, query: build_league_page(catalog.get_run(query.run), query.game),
    "replays": lambda catalog, query: search_episodes(catalog.get_run(query.run), query),
    "episode": lambda catalog, query: replay.load_episode(
        catalog.get_run(query.run), query.step, query.id, query.seat
    ),
    "turn": lambda catalog, query: replay.load_turn(
        catalog.get_run(query.run), query.step, query.id, query.seat or "", query.seat_turn
    ),
    "group": lambda catalog, query: replay.load_group(
        catalog.get_run(query.run), query.step, query.id
    ),
    "tree": lambda catalog, query: replay.load_branch_tree(
        catalog.get_run(query.run), query.step, query.id
    ),
    "twins": lambda catalog, query: replay.list_evaluation_repeats(
        catalog.get_run(query.run), query.id
    ),
}
