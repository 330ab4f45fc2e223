"""Bradley-Terry ratings on the Elo scale, for single players and for teams."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, sparse, special

from tiltyard.orchestrator.evaluation.intervals import (
    Z_95,
    compute_jackknife_variance,
    compute_t_quantile,
)

Array = NDArray[np.float64]

ELO_PER_LOGIT = 400 / math.log(10)
# The prior's standard deviation: of a player from the players' mean, and of an advantage from 0.
PRIOR_STD_ELO = 1000.0


@dataclass(frozen=True)
class PairwiseResult:
    """The total result of several games between the same two sides."""

    first_side: tuple[str, ...]
    """The side's player names, one per seat."""
    second_side: tuple[str, ...]
    total_score: float
    """The first side's total score, at 1, 0.5 or 0 per game."""
    game_count: int
    advantage_key: str = ""
    """Results with the same nonempty key share a fitted advantage for the first side."""

    def __post_init__(self) -> None:
        if not (self.first_side and self.second_side and 0 <= self.total_score <= self.game_count):
            raise ValueError(
                f"{self} needs a player on each side, and a total_score from 0 to game_count."
            )


@dataclass(frozen=True)
class Rating:
    """An Elo rating relative to the anchor, with its 95% interval."""

    elo: float
    low: float | None
    high: float | None
    """The bounds are None if all games share one task."""


def fit_ratings(results: Iterable[PairwiseResult], anchor: str) -> dict[str, Rating]:
    """Return each player's rating, with `anchor` at 0. A side's rating is its players' mean."""
    all_results = list(results)
    players = sorted(
        {name for result in all_results for name in (*result.first_side, *result.second_side)}
        - {anchor}
    )
    ratings = {anchor: Rating(0.0, 0.0, 0.0)}
    if not players:
        return ratings
    nonempty_results = [result for result in all_results if result.game_count]
    design = _build_design_matrix(nonempty_results, players)
    total_scores = np.array([result.total_score for result in nonempty_results], dtype=float)
    game_counts = np.array([result.game_count for result in nonempty_results], dtype=float)
    prior_precision = _build_prior_precision(len(players), design.shape[1])
    logits = _fit_logits(design, total_scores, game_counts, prior_precision)
    standard_errors = _compute_standard_errors(
        design, total_scores, game_counts, prior_precision, logits
    )
    for index, name in enumerate(players):
        elo, elo_error = (
            float(logits[index]) * ELO_PER_LOGIT,
            float(standard_errors[index]) * ELO_PER_LOGIT,
        )
        ratings[name] = Rating(elo, elo - Z_95 * elo_error, elo + Z_95 * elo_error)
    return ratings


def fit_clustered_ratings(
    clusters: Sequence[Sequence[PairwiseResult]], anchor: str
) -> dict[str, Rating]:
    """Like `fit_ratings`, for results that are independent only between `clusters`.

    Each interval is widened to that of a jackknife over `clusters`, if that is wider.
    """
    ratings = fit_ratings(_merge_results(chain(*clusters)), anchor)
    if len(clusters) < 2:
        return {name: Rating(rating.elo, None, None) for name, rating in ratings.items()}
    partial_ratings = [
        fit_ratings(_merge_results(chain(*clusters[:index], *clusters[index + 1 :])), anchor)
        for index in range(len(clusters))
    ]
    for name, rating in ratings.items():
        # A player without games in the remaining clusters has only the prior.
        elos = [partial[name].elo if name in partial else 0.0 for partial in partial_ratings]
        margin = compute_t_quantile(len(clusters)) * math.sqrt(compute_jackknife_variance(elos))
        if rating.high is not None and rating.elo + margin > rating.high:
            ratings[name] = Rating(rating.elo, rating.elo - margin, rating.elo + margin)
    return ratings


def _merge_results(results: Iterable[PairwiseResult]) -> list[PairwiseResult]:
    """Return one total for the results of each two sides and advantage key."""
    totals: dict[PairwiseResult, tuple[float, int]] = {}
    for result in results:
        key = replace(result, total_score=0, game_count=0)
        total_score, game_count = totals.get(key, (0.0, 0))
        totals[key] = total_score + result.total_score, game_count + result.game_count
    return [replace(key, total_score=s, game_count=n) for key, (s, n) in totals.items()]


def _build_design_matrix(
    results: Sequence[PairwiseResult], players: Sequence[str]
) -> sparse.csr_array:
    """Return shape [results, players + advantage keys]. The anchor has no column, so it is 0."""
    column_by_player = {name: column for column, name in enumerate(players)}
    advantage_keys = sorted({result.advantage_key for result in results} - {""})
    column_by_advantage_key = {
        name: column for column, name in enumerate(advantage_keys, start=len(players))
    }
    entries = []
    for row, result in enumerate(results):
        for side, sign in ((result.first_side, 1), (result.second_side, -1)):
            entries += [
                (row, column_by_player[name], sign / len(side))
                for name in side
                if name in column_by_player
            ]
        if result.advantage_key:
            entries.append((row, column_by_advantage_key[result.advantage_key], 1.0))
    rows, columns, values = np.array(entries).reshape(-1, 3).T
    shape = (len(results), len(players) + len(advantage_keys))
    return sparse.csr_array((values, (rows.astype(int), columns.astype(int))), shape=shape)


def _build_prior_precision(player_count: int, column_count: int) -> Array:
    """Return the precision matrix of a prior centered on the players' mean.

    A prior centered on the anchor would bias a large league toward the anchor.
    """
    precision = np.eye(column_count)
    precision[:player_count, :player_count] -= 1 / (player_count + 1)
    return precision * (ELO_PER_LOGIT / PRIOR_STD_ELO) ** 2


def _compute_gram_matrix(design: sparse.csr_array, weights: Array) -> Array:
    """Return `design.T @ diag(weights) @ design` as a dense array."""
    return np.asarray((design.T @ design.multiply(weights[:, None])).toarray())


def _fit_logits(
    design: sparse.csr_array, total_scores: Array, game_counts: Array, prior_precision: Array
) -> Array:
    """Return the maximum a posteriori estimate for each column of `design`."""

    def compute_loss_and_gradient(logits: Array) -> tuple[float, Array]:
        logit_differences, prior_gradient = design @ logits, prior_precision @ logits
        loss = (
            game_counts @ np.logaddexp(0, logit_differences)
            - total_scores @ logit_differences
            + logits @ prior_gradient / 2
        )
        return loss, design.T @ (
            game_counts * special.expit(logit_differences) - total_scores
        ) + prior_gradient

    def compute_hessian(logits: Array) -> Array:
        win_probabilities = special.expit(design @ logits)
        return (
            _compute_gram_matrix(design, game_counts * win_probabilities * (1 - win_probabilities))
            + prior_precision
        )

    initial_logits = np.zeros(len(prior_precision))
    solution = optimize.minimize(
        compute_loss_and_gradient,
        initial_logits,
        jac=True,
        hess=compute_hessian,
        method="trust-exact",
        tol=1e-6,
    )
    return np.asarray(solution.x)


def _compute_standard_errors(
    design: sparse.csr_array,
    total_scores: Array,
    game_counts: Array,
    prior_precision: Array,
    logits: Array,
) -> Array:
    win_probabilities = special.expit(design @ logits)
    variance = win_probabilities * (1 - win_probabilities)
    information = _compute_gram_matrix(design, game_counts * variance)
    covariance = np.linalg.inv(information + prior_precision)

    # Draws lower the score variance below that of wins and losses. Totals do not count draws, so
    # the variance ratio is estimated from the residuals, in units of one evenly matched game. One
    # such game is added to each sum.
    observed_residual_sum = 1 + 4 * np.sum(
        (total_scores - game_counts * win_probabilities) ** 2 / game_counts
    )
    fitted_variance = np.sum(covariance * _compute_gram_matrix(design, game_counts * variance**2))
    expected_residual_sum = 1 + 4 * (variance.sum() - fitted_variance)
    # Use the ratio's upper quartile, so that a few small residuals do not narrow the intervals.
    dispersion = min(1.0, observed_residual_sum / special.chdtri(expected_residual_sum, 0.75))
    return np.asarray(
        np.sqrt(np.diag(covariance @ (dispersion * information + prior_precision) @ covariance))
    )
