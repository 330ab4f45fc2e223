"""A cached summary of each episodes file, so that a request reads only the files it needs."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tiltyard.analysis.run_reader import RecordFile, RunReader

MAX_FILES_PER_QUERY = 32
# A tag with more values than this in one file is an identifier.
MAX_TAG_VALUES = 32

# SQL conditions on an episode and one of its seats, `s`.
OUTCOMES = {
    "won": "scores[s.seat] = 1",
    "drew": "scores[s.seat] = 0.5",
    "lost": "scores[s.seat] = 0",
    "gained": "returns[s.seat] > 0",
    "paid": "returns[s.seat] < 0",
    "truncated": "truncated AND status = 'ok'",
    "dropped": "status NOT IN ('ok', 'trunk')",
    "branched": "parent_episode_id IS NOT NULL",
}
# The competing seats. A judge has no score, and is excluded.
COMPETING_SEATS_SQL = (
    "list_filter(seats, lambda s: cardinality(scores) = 0 OR map_contains(scores, s.seat))"
)
# A branch that stopped at its horizon has no result.
TWO_PLAYERS_SQL = f"""
    status = 'ok' AND NOT (truncated AND parent_episode_id IS NOT NULL AND cardinality(scores) = 0)
    AND list_unique(list_transform({COMPETING_SEATS_SQL}, lambda s: s.player)) = 2
"""

# An episode that crashed before seating has no seats, and is indexed with one NULL seat.
SEAT_KINDS_SQL = f"""
    SELECT file_index, split, game, s.role, s.player,
        {", ".join(f"bool_or({condition}) AS {name}" for name, condition in OUTCOMES.items())},
        list(DISTINCT step) FILTER (split = 'eval') AS evaluated_steps
    FROM (SELECT *, unnest(list_resize(seats, greatest(len(seats), 1))) AS s FROM episodes)
    GROUP BY ALL
"""
TAGS_SQL = f"""
    SELECT file_index, tag.key, list(DISTINCT tag.value)[:{MAX_TAG_VALUES + 1}] AS values
    FROM (SELECT file_index, unnest(map_entries(tags)) AS tag FROM episodes) GROUP BY ALL
"""
MATCHUPS_SQL = f"""
    WITH two_player_episodes AS (
        SELECT file_index, step, game, group_id, scores, returns, truncated,
            {COMPETING_SEATS_SQL} AS competitors,
            len(seats) = 2 AND map_values(scores) = [0.5, 0.5]
                AND list_max(list_transform(map_values(returns), lambda r: abs(r))) <= 1e-9
                AS is_default_draw
        FROM episodes WHERE {TWO_PLAYERS_SQL}
    ), players AS (
        SELECT *, unnest(list_distinct(list_transform(competitors, lambda s: s.player))) AS player
        FROM two_player_episodes
    ), sides AS (
        SELECT *, list_filter(competitors, lambda s: s.player = player) AS policy_seats,
            list_filter(competitors, lambda s: s.player != player) AS opponent_seats,
            list_avg(list_transform(policy_seats, lambda s: scores[s.seat])) AS score,
            list_avg(list_transform(opponent_seats, lambda s: scores[s.seat])) AS opponent_score
        FROM players WHERE starts_with(player, 'policy:')
    )
    SELECT file_index, step, game, player, opponent_seats[1].player AS opponent,
        CASE WHEN starts_with(opponent, 'league:') THEN opponent_seats[1].version END
            AS opponent_version,
        list_min(list_transform(policy_seats, lambda s: s.role))
            < list_min(list_transform(opponent_seats, lambda s: s.role)) AS is_first_side,
        count(*) AS game_count,
        count(*) FILTER (abs(score + opponent_score - 1) < 1e-9) AS scored_count,
        coalesce(sum(score) FILTER (abs(score + opponent_score - 1) < 1e-9), 0) AS score_sum,
        sum(list_avg(list_transform(policy_seats, lambda s: returns[s.seat]))) AS return_sum,
        count(*) FILTER (truncated AND cardinality(scores) = 0) AS truncated_count,
        count(*) FILTER (cardinality(scores) > 0 AND NOT is_default_draw) AS decisive_count,
        count(DISTINCT group_id) FILTER (cardinality(scores) > 0) AS scored_group_count
    FROM sides GROUP BY ALL
"""


class SeatKind(NamedTuple):
    """A kind of seat that occurs in a file."""

    split: str
    game: str
    role: str | None
    player: str | None
    outcomes: frozenset[str]


class Matchup(NamedTuple):
    """The totals of a policy's games against one other player in one step."""

    step: int
    game: str
    player: str
    opponent: str
    opponent_version: int | None
    """The opponent's version, if it is a league member."""
    is_first_side: bool
    """Whether the policy's role sorts before the opponent's."""
    game_count: int
    scored_count: int
    score_sum: float
    return_sum: float
    truncated_count: int
    """The games that have no scores because they were truncated."""
    decisive_count: int
    """The games with scores, as `ScoreEvidence.has_decisive_episode` defines them."""
    scored_group_count: int


@dataclass(eq=False)
class FileIndex:
    seat_kinds: set[SeatKind] = field(default_factory=set)
    tags: dict[str, set[str]] = field(default_factory=dict)
    evaluated_steps: set[int] = field(default_factory=set)
    matchups: list[Matchup] = field(default_factory=list)

    def may_have_tag(self, name: str, value: str) -> bool:
        values = self.tags.get(name, ())
        return value in values or len(values) > MAX_TAG_VALUES


_cached_indexes: WeakKeyDictionary[RecordFile, FileIndex] = WeakKeyDictionary()
_locks: WeakKeyDictionary[RunReader, threading.Lock] = WeakKeyDictionary()


def index_files(run: RunReader) -> dict[RecordFile, FileIndex]:
    """Return the index of each file of `run`, in the order in which they were written."""
    record_files = run.record_files
    with _locks.setdefault(run, threading.Lock()):
        unindexed_files = [
            record_file for record_file in record_files if record_file not in _cached_indexes
        ]
        for start in range(0, len(unindexed_files), MAX_FILES_PER_QUERY):
            batch = unindexed_files[start : start + MAX_FILES_PER_QUERY]
            _cached_indexes.update(zip(batch, _build_indexes(run, batch), strict=True))
    return {record_file: _cached_indexes[record_file] for record_file in record_files}


def _build_indexes(run: RunReader, record_files: Sequence[RecordFile]) -> list[FileIndex]:
    indexes: dict[int, FileIndex] = defaultdict(FileIndex)
    for row in run.query(SEAT_KINDS_SQL, record_files=record_files):
        outcomes = frozenset(name for name in OUTCOMES if row[name])
        file_index = indexes[row["file_index"]]
        file_index.seat_kinds.add(
            SeatKind(row["split"], row["game"], row["role"], row["player"], outcomes)
        )
        file_index.evaluated_steps.update(row["evaluated_steps"] or ())
    for row in run.query(TAGS_SQL, record_files=record_files):
        indexes[row["file_index"]].tags[row["key"]] = set(row["values"])
    for row in run.query(MATCHUPS_SQL, record_files=record_files):
        indexes[row.pop("file_index")].matchups.append(Matchup(**row))
    return [indexes[position] for position in range(len(record_files))]
