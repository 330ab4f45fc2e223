"""Searches episodes file by file, from either end of the run, until a page is full."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, field_validator

from tiltyard.analysis.charts import get_family_keys
from tiltyard.analysis.log_reader import Row
from tiltyard.analysis.run_reader import RecordFile, RunReader
from tiltyard.dashboard.file_index import (
    COMPETING_SEATS_SQL,
    MAX_FILES_PER_QUERY,
    MAX_TAG_VALUES,
    OUTCOMES,
    TWO_PLAYERS_SQL,
    FileIndex,
    index_files,
)

PAGE_SIZE = 30
MAX_STEP = 2**53
SNIPPET_MARGIN = 90
Step = Annotated[int, Field(ge=0, le=MAX_STEP)]

# These are known only from an episode's turns. Each is also a family of metrics.
FAULTS = {
    "illegal": "list_bool_or(list_transform(rewards, lambda r: r.illegal))",
    "cut_off": "cut_off",
}
# Outcomes of one seat. Without a role or player filter, they apply to the policies' seats.
SEAT_OUTCOMES = ("won", "drew", "lost", "gained", "paid")
TURN_MATCHES_SQL = """
    SELECT episode_id, arg_min(text, turn) AS matched_text FROM (
        SELECT episode_id, turn, concat_ws(' ', reasoning, reply, tool_calls) AS text FROM turns
    ) WHERE contains(lower(text), lower($text)) GROUP BY episode_id
"""
MATCHED_TEXT_SQL = """coalesce(matched_text, list_filter(
    list_append(list_transform(events, lambda e: e.text), error),
    lambda line: contains(lower(line), lower($text))
)[1])"""
RESULT_COLUMNS = """
    file_index, file_row_number, episode_id, step, split, game, seats, returns, scores, metrics,
    tags, truncated, status, branch_turn,
    [e.text[:200] FOR e IN events IF e."to" IS NULL][-3:] AS ending
"""


class Filters(BaseModel, frozen=True):
    """The query parameters of a search. `role`, `player` and `outcome` apply to the same seat."""

    first: Step = 0
    last: Step = MAX_STEP
    split: str | None = None
    game: str | None = None
    role: str | None = None
    player: str | None = None
    outcome: str | None = None
    tag: Annotated[str | None, Field(pattern="=")] = None
    text: str | None = None
    opponent: str | None = None
    members: Annotated[str | None, Field(pattern=r"^[0-9]{1,15}-[0-9]{1,15}$")] = None
    """The first and last version of a league opponent."""
    order: Literal["newest", "oldest"] = "newest"
    after: Annotated[str | None, Field(pattern=r"^[0-9]{1,15}-[0-9]{1,15}$")] = None
    """The cursor: the file index and row number of the previous page's last episode."""

    @field_validator("outcome")
    @classmethod
    def _validate_outcome(cls, outcome: str) -> str:
        if outcome not in OUTCOMES | FAULTS:
            raise ValueError(f"expected one of {', '.join(OUTCOMES | FAULTS)}")
        return outcome


def search_episodes(run: RunReader, filters: Filters) -> Row:
    """Return one page of matching episodes, the next page's cursor, and the filter options."""
    indexes = index_files(run)
    record_files = [
        record_file
        for record_file, file_index in indexes.items()
        if _may_match(record_file, file_index, filters)
    ]
    if filters.outcome in FAULTS:
        fault_free_steps = _find_steps_without(run, filters.outcome)
        record_files = [
            record_file
            for record_file in record_files
            if indexes[record_file].evaluated_steps
            or not fault_free_steps >= {*range(record_file.first_step, record_file.last_step + 1)}
        ]
    sign = -1 if filters.order == "newest" else 1
    cursor_file, cursor_row = _parse_pair(filters.after) if filters.after else (None, 0)
    record_files = [
        record_file
        for record_file in record_files[::sign]
        if cursor_file is None or sign * (record_file.index - cursor_file) >= 0
    ]
    episodes: list[Row] = []
    for batch in _split_batches(record_files):
        source, conditions, parameters = _build_conditions(filters)
        if batch[0].index == cursor_file:
            conditions.append(f"(file_index > 0 OR {sign} * (file_row_number - {cursor_row}) > 0)")
        sql = f"""
            SELECT {RESULT_COLUMNS}, {MATCHED_TEXT_SQL if filters.text else "NULL"} AS snippet
            FROM {source} WHERE {" AND ".join(conditions)}
            ORDER BY file_index, {sign} * file_row_number LIMIT {PAGE_SIZE + 1 - len(episodes)}
        """
        for episode in run.query(sql, parameters, record_files=batch):
            cursor = f"{batch[episode.pop('file_index')].index}-{episode.pop('file_row_number')}"
            snippet = _extract_snippet(episode["snippet"], filters.text)
            episodes.append(episode | {"place": cursor, "snippet": snippet})
        if len(episodes) > PAGE_SIZE:
            break
    return {
        "episodes": episodes[:PAGE_SIZE],
        "next": episodes[PAGE_SIZE - 1]["place"] if episodes[PAGE_SIZE:] else None,
        "recorded": bool(indexes),
        "options": _list_filter_options(indexes.values()),
    }


def _build_conditions(filters: Filters) -> tuple[str, list[str], dict[str, Any]]:
    """Return the FROM clause, the conditions and their parameters. User text is always bound."""
    source, conditions = "episodes", ["step BETWEEN $first AND $last"]
    parameter_names = {"first", "last", "split", "game", "role", "player", "text", "opponent"}
    parameters = filters.model_dump(include=parameter_names, exclude_none=True)
    conditions += [f"{name} = ${name}" for name in ("split", "game") if name in parameters]
    identity_conditions = [f"{name} = ${name}" for name in ("role", "player") if name in parameters]
    seat_conditions = [f"s.{condition}" for condition in identity_conditions]
    if filters.outcome in FAULTS:
        fault_condition = " AND ".join([FAULTS[filters.outcome], *identity_conditions])
        conditions.append(f"episode_id IN (SELECT episode_id FROM turns WHERE {fault_condition})")
    elif filters.outcome in SEAT_OUTCOMES:
        seat_conditions = [
            *(seat_conditions or ["starts_with(s.player, 'policy:')"]),
            OUTCOMES[filters.outcome],
        ]
    elif filters.outcome:
        conditions.append(OUTCOMES[filters.outcome])
    if seat_conditions:
        conditions.append(
            _build_any_seat_sql(
                COMPETING_SEATS_SQL if filters.opponent else "seats", seat_conditions
            )
        )
    if filters.opponent:
        version_condition = "s.version BETWEEN {} AND {}".format(
            *_parse_pair(filters.members or "0-0")
        )
        opponent_conditions = [
            "s.player = $opponent",
            *([version_condition] if filters.members else []),
        ]
        conditions += [
            TWO_PLAYERS_SQL,
            _build_any_seat_sql(COMPETING_SEATS_SQL, opponent_conditions),
        ]
    if filters.tag:
        parameters["name"], _, parameters["value"] = filters.tag.partition("=")
        conditions.append("tags[$name] = $value")
    if filters.text:
        source += f" LEFT JOIN ({TURN_MATCHES_SQL}) USING (episode_id)"
        conditions.append("snippet IS NOT NULL")
    return source, conditions, parameters


def _build_any_seat_sql(seats: str, conditions: Sequence[str]) -> str:
    return f"list_bool_or(list_transform({seats}, lambda s: {' AND '.join(conditions)}))"


def _may_match(record_file: RecordFile, file_index: FileIndex, filters: Filters) -> bool:
    if record_file.last_step < filters.first or filters.last < record_file.first_step:
        return False
    if filters.tag and not file_index.may_have_tag(*filters.tag.split("=", 1)):
        return False
    if filters.opponent:
        first_version, last_version = (
            _parse_pair(filters.members) if filters.members else (0, MAX_STEP)
        )
        matchups = (
            matchup for matchup in file_index.matchups if matchup.opponent == filters.opponent
        )
        if not any(
            first_version <= (matchup.opponent_version or 0) <= last_version for matchup in matchups
        ):
            return False
    return any(
        filters.split in (None, seat_kind.split)
        and filters.game in (None, seat_kind.game)
        and filters.role in (None, seat_kind.role)
        and filters.player in (None, seat_kind.player)
        and (filters.outcome not in OUTCOMES or filters.outcome in seat_kind.outcomes)
        for seat_kind in file_index.seat_kinds
    )


def _find_steps_without(run: RunReader, fault: str) -> set[int]:
    """Return the steps whose metrics show that no training turn had `fault`."""
    logged_steps, faulty_steps = set(), set()
    for series in (run.metrics[key] for key in get_family_keys(run.metrics, fault)):
        logged_steps.update(series.steps.tolist())
        faulty_steps.update(series.steps[series.values > 0].tolist())
    return logged_steps - faulty_steps


def _split_batches(record_files: Sequence[RecordFile]) -> Iterator[Sequence[RecordFile]]:
    """Yield batches of doubling size, so that a page near the start reads few files."""
    start, size = 0, 1
    while start < len(record_files):
        yield record_files[start : start + size]
        start, size = start + size, min(2 * size, MAX_FILES_PER_QUERY)


def _list_filter_options(indexes: Iterable[FileIndex]) -> Row:
    seat_kinds, evaluated_steps = set(), set()
    tags: dict[str, set[str]] = defaultdict(set)
    for file_index in indexes:
        seat_kinds |= file_index.seat_kinds
        evaluated_steps |= file_index.evaluated_steps
        for name, values in file_index.tags.items():
            tags[name] |= values
    outcomes = {outcome for seat_kind in seat_kinds for outcome in seat_kind.outcomes}
    return {
        **{
            name: sorted({getattr(seat_kind, name) for seat_kind in seat_kinds} - {None})
            for name in ("split", "game", "role", "player")
        },
        "outcome": [*(name for name in OUTCOMES if name in outcomes), *FAULTS],
        "tag": sorted(
            f"{name}={value}"
            for name, values in tags.items()
            if len(values) <= MAX_TAG_VALUES
            for value in values
        ),
        "evaluations": len(evaluated_steps),
    }


def _extract_snippet(line: str | None, text: str | None) -> list[str] | None:
    """Return the part of `line` before the match of `text`, the match, and the part after it."""
    if not (line and text):
        return None
    regex_match = re.search(re.escape(text), line, re.IGNORECASE)
    start, end = regex_match.span() if regex_match else (0, 0)
    before = "…" * (start > SNIPPET_MARGIN) + line[max(0, start - SNIPPET_MARGIN) : start]
    return [
        before,
        line[start:end],
        line[end : end + SNIPPET_MARGIN] + "…" * (len(line) > end + SNIPPET_MARGIN),
    ]


def _parse_pair(text: str) -> tuple[int, int]:
    first, second = text.split("-")
    return int(first), int(second)
