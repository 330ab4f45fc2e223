"""The cross table and ratings of a run's recorded games between a policy and one other player."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tiltyard.analysis.charts import Chart, Line
from tiltyard.analysis.log_reader import Row
from tiltyard.analysis.run_reader import RunReader
from tiltyard.dashboard.file_index import FileIndex, index_files
from tiltyard.orchestrator.evaluation.ratings import PairwiseResult, Rating, fit_ratings
from tiltyard.records.scores import ScoreEvidence

MAX_PERIODS = 12
RATING_HELP = (
    "A Bradley-Terry fit to the games in the cross table, on the Elo scale. The first period with "
    "a fixed opponent is at 0, and one that no games link to it is left out. A lead of 100 means a "
    "score of 64%. The games of a group share their chance outcomes, so they count as one."
)


class Participant(NamedTuple):
    player: str
    period: int | None
    """The index of a range of a policy's steps, or of a league member's versions."""


class Pairing(NamedTuple):
    game: str
    policy: Participant
    opponent: Participant
    is_first_side: bool


class PairingStats(NamedTuple):
    game_count: int = 0
    scored_count: int = 0
    score_sum: float = 0.0
    return_sum: float = 0.0
    truncated_count: int = 0
    decisive_count: int = 0
    scored_group_count: int = 0

    def add(self, *values: float) -> "PairingStats":
        return PairingStats._make(a + b for a, b in zip(self, values, strict=True))


StatsByPairing = dict[Pairing, PairingStats]
# By run: the period width, the files that are already counted, and their totals.
_cached_totals: WeakKeyDictionary[RunReader, tuple[int, set[FileIndex], StatsByPairing]] = (
    WeakKeyDictionary()
)


def build_league_page(run: RunReader, game: str | None) -> Row:
    """Return the cross table and ratings of `game` (default: the first)."""
    indexes = index_files(run)
    last_step = max((record_file.last_step for record_file in indexes), default=0)
    width = compute_period_width(last_step)
    totals = _sum_pairings(run, {*indexes.values()}, width)
    games = sorted({pairing.game for pairing in totals})
    game = game if game in games else next(iter(games), None)
    totals = {pairing: stats for pairing, stats in totals.items() if pairing.game == game}
    periods = sorted({pairing.policy for pairing in totals})
    opponents = sorted(
        {_get_row_heading(pairing.opponent) for pairing in totals},
        key=lambda participant: (participant.player, participant.period or 0),
    )
    cells: dict[tuple[Participant, Participant], PairingStats] = defaultdict(PairingStats)
    for pairing, stats in totals.items():
        cell_key = pairing.policy, _get_row_heading(pairing.opponent)
        cells[cell_key] = cells[cell_key].add(*stats)
    has_scores = ScoreEvidence(
        any(
            stats.scored_count + stats.truncated_count < stats.game_count
            for stats in totals.values()
        ),
        any(stats.decisive_count for stats in totals.values()),
    ).scores_count
    scored_totals = {pairing: stats for pairing, stats in totals.items() if stats.scored_count}
    ratings_by_name = _fit_ratings(scored_totals) if has_scores else {}
    return {
        "games": games,
        "game": game,
        "periods": [
            _build_heading(policy, _get_step_range(policy, width, last_step), ratings_by_name)
            for policy in periods
        ],
        "opponents": [
            _build_heading(opponent, _get_version_range(opponent, width), ratings_by_name)
            for opponent in opponents
        ],
        "cells": [
            [_build_cell(cells.get((policy, opponent)), has_scores) for policy in periods]
            for opponent in opponents
        ],
        "ratings": _build_rating_chart(periods, width, last_step, ratings_by_name)
        if ratings_by_name
        else None,
    }


def compute_period_width(last_step: int) -> int:
    """Return the smallest of 1, 2, 5, 10, ... steps that gives at most `MAX_PERIODS` periods."""
    widths = (digit * int(10**power) for power in itertools.count() for digit in (1, 2, 5))
    return next(width for width in widths if width * MAX_PERIODS >= last_step)


def _sum_pairings(run: RunReader, indexes: set[FileIndex], width: int) -> StatsByPairing:
    """Return the totals by pairing, with steps grouped into periods of `width`.

    Only new files are added to the cached totals, unless `width` has changed or a resume has
    deleted files.
    """
    cached_width, counted, totals = _cached_totals.get(run, (0, set(), {}))
    counted, totals = (
        (counted, dict(totals)) if cached_width == width and counted <= indexes else (set(), {})
    )
    for matchup in (matchup for file_index in indexes - counted for matchup in file_index.matchups):
        period = max(0, matchup.step - 1) // width
        # Version 0 is the untrained model, and has a period to itself.
        version_period = (
            None if matchup.opponent_version is None else -(-matchup.opponent_version // width)
        )
        opponent = Participant(
            matchup.opponent, period if _is_policy(matchup.opponent) else version_period
        )
        pairing = Pairing(
            matchup.game, Participant(matchup.player, period), opponent, matchup.is_first_side
        )
        counts = (getattr(matchup, name) for name in PairingStats._fields)
        totals[pairing] = totals.get(pairing, PairingStats()).add(*counts)
    _cached_totals[run] = width, indexes, totals
    return totals


def _is_policy(player: str) -> bool:
    return player.startswith("policy:")


def _get_row_heading(participant: Participant) -> Participant:
    """Drop the period of an opposing policy, which always equals that of the column."""
    return Participant(participant.player, None) if _is_policy(participant.player) else participant


def _fit_ratings(totals: Mapping[Pairing, PairingStats]) -> dict[str, Rating]:
    """Return ratings by `repr(participant)`, or none if there is no anchor.

    The anchor is the first period with a fixed opponent. Games between policies alone do not
    connect one period to the next.
    """
    anchor = min(
        (pairing.policy for pairing in totals if not _is_policy(pairing.opponent.player)),
        default=None,
    )
    if anchor is None:
        return {}
    connected = _find_connected(anchor, totals)
    totals = {pairing: stats for pairing, stats in totals.items() if pairing.policy in connected}
    # With one side only, its advantage cannot be separated from the players' strength.
    sides = {(pairing.policy.player, pairing.is_first_side) for pairing in totals}
    has_both_sides = any((player, not is_first_side) in sides for player, is_first_side in sides)
    results = []
    for pairing, stats in totals.items():
        is_duplicate = (
            _is_policy(pairing.opponent.player) and pairing.opponent.player < pairing.policy.player
        )
        if not is_duplicate:
            names = [(repr(pairing.policy),), (repr(pairing.opponent),)]
            win_rate, group_count = stats.score_sum / stats.scored_count, stats.scored_group_count
            if not pairing.is_first_side:
                names, win_rate = names[::-1], 1 - win_rate
            results.append(
                PairwiseResult(
                    names[0], names[1], win_rate * group_count, group_count, "side" * has_both_sides
                )
            )
    return fit_ratings(results, repr(anchor))


def _find_connected(anchor: Participant, pairings: Iterable[Pairing]) -> set[Participant]:
    """Return the participants connected to `anchor` by games. Others have only the prior."""
    pairs, connected = [{pairing.policy, pairing.opponent} for pairing in pairings], {anchor}
    while (
        neighbors := {participant for pair in pairs if pair & connected for participant in pair}
        - connected
    ):
        connected |= neighbors
    return connected


def _get_step_range(policy: Participant, width: int, last_step: int) -> tuple[int, int]:
    """Return the first and the last step of the policy's period."""
    period = policy.period or 0
    return period and period * width + 1, min(last_step, (period + 1) * width)


def _get_version_range(opponent: Participant, width: int) -> tuple[int, int] | None:
    """Return the first and the last version of the opponent's period, or None if it has none."""
    if opponent.period is None:
        return None
    return max(0, (opponent.period - 1) * width + 1), opponent.period * width


def _build_heading(
    participant: Participant, span: tuple[int, int] | None, ratings_by_name: Mapping[str, Rating]
) -> Row:
    return {
        "player": participant.player,
        "span": span,
        "rating": ratings_by_name.get(repr(participant)),
    }


def _build_cell(stats: PairingStats | None, has_scores: bool) -> Row | None:
    if stats is None:
        return None
    scored_count = stats.scored_count if has_scores else 0
    return {
        "games": stats.game_count,
        "scored": scored_count,
        "win_rate": stats.score_sum / scored_count if scored_count else None,
        "reward": stats.return_sum / stats.game_count,
    }


def _build_rating_chart(
    periods: Iterable[Participant],
    width: int,
    last_step: int,
    ratings_by_name: Mapping[str, Rating],
) -> Chart:
    lines = []
    for player, player_periods in itertools.groupby(periods, lambda policy: policy.player):
        points = {
            _get_step_range(participant, width, last_step)[1]: ratings_by_name[repr(participant)]
            for participant in player_periods
            if repr(participant) in ratings_by_name
        }
        columns = (
            [getattr(rating, field_name) for rating in points.values()]
            for field_name in ("elo", "low", "high")
        )
        lines.append(Line(player, list(points), next(columns), next(columns), next(columns)))
    return Chart("Rating", "", RATING_HELP, [line for line in lines if line.steps], evaluation=True)
