import itertools
import math

import numpy as np
import pyspiel
import pytest

from tiltyard.orchestrator.evaluation.ratings import PairwiseResult, Rating, fit_ratings

TRUE_RATINGS = {"base": 0, "a": -120, "b": 40, "c": 90, "d": 150, "e": 260}
ADVANTAGES = {"": 0, "wolves": 150, "defence": -80}
SINGLES = [((a,), (b,)) for a, b in itertools.permutations(TRUE_RATINGS, 2)]
TEAMS = [((a, b), (c, c, a)) for a, b, c in itertools.permutations(TRUE_RATINGS, 3)]


def simulate_results(
    rng, sides, game_count, advantage_keys=("",), draw_rate=0.0, true_ratings=TRUE_RATINGS
):
    """Yield results on Elo's curve. `draw_rate` is the fraction of draws between equals."""
    for (first, second), advantage_key in itertools.product(sides, advantage_keys):
        elo_difference = sum(map(true_ratings.get, first)) / len(first) - sum(
            map(true_ratings.get, second)
        ) / len(second)
        score = 1 / (1 + 10 ** (-(elo_difference + ADVANTAGES[advantage_key]) / 400))
        draw_probability = draw_rate * 2 * min(score, 1 - score)
        win_count, draw_count, _ = rng.multinomial(
            game_count,
            [score - draw_probability / 2, draw_probability, 1 - score - draw_probability / 2],
        )
        yield PairwiseResult(first, second, win_count + draw_count / 2, game_count, advantage_key)


def test_two_players_match_the_closed_form():
    ratings = fit_ratings([PairwiseResult(("a",), ("base",), 750, 1000)], "base")
    assert ratings["base"] == Rating(0, 0, 0)
    assert ratings["a"].elo == pytest.approx(400 * math.log10(3), abs=0.05)
    margin = 1.96 * 400 / math.log(10) * math.sqrt(1 / 750 + 1 / 250)
    assert ratings["a"].high - ratings["a"].elo == pytest.approx(margin, rel=1e-3)
    assert ratings["a"].elo - ratings["a"].low == pytest.approx(margin, rel=1e-3)


def test_a_round_robin_matches_openspiel():
    results = list(simulate_results(np.random.default_rng(0), SINGLES, 500))
    names, win_counts = (
        list(TRUE_RATINGS),
        np.zeros((len(TRUE_RATINGS), len(TRUE_RATINGS)), dtype=int),
    )
    for result in results:
        first, second = names.index(*result.first_side), names.index(*result.second_side)
        win_counts[first, second] += result.total_score
        win_counts[second, first] += result.game_count - result.total_score
    expected = np.array(pyspiel.elo.compute_ratings_from_matrices(win_counts.tolist()))
    ratings = fit_ratings(results, "base")
    assert [ratings[name].elo for name in names] == pytest.approx(expected - expected[0], abs=0.1)


@pytest.mark.parametrize("sides", [SINGLES, TEAMS], ids=["singles", "teams"])
@pytest.mark.parametrize("advantage_keys", [("",), ("wolves", "defence")], ids=["even", "uneven"])
@pytest.mark.parametrize("draw_rate", [0, 0.6])
def test_known_strengths_are_recovered(sides, advantage_keys, draw_rate):
    ratings = fit_ratings(
        simulate_results(np.random.default_rng(0), sides, 20_000, advantage_keys, draw_rate), "base"
    )
    assert {name: rating.elo for name, rating in ratings.items()} == pytest.approx(
        TRUE_RATINGS, abs=4
    )


def test_a_side_advantage_does_not_bias_the_ratings():
    results = [
        PairwiseResult(("a",), ("base",), 7200, 9000, "wolves"),
        PairwiseResult(("base",), ("a",), 800, 1000, "wolves"),
    ]
    assert fit_ratings(results, "base")["a"].elo == pytest.approx(0, abs=0.1)


@pytest.mark.parametrize(
    ("sides", "game_count", "advantage_keys", "draw_rate"),
    [
        (SINGLES, 30, ("",), 0),
        (SINGLES, 30, ("wolves",), 0.7),
        (SINGLES * 6, 1, ("",), 0.7),
        (TEAMS, 10, ("wolves",), 0.4),
    ],
    ids=["no draws", "draws", "single games", "teams"],
)
def test_intervals_cover_at_about_95_percent(sides, game_count, advantage_keys, draw_rate):
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        ratings = fit_ratings(
            simulate_results(rng, sides, game_count, advantage_keys, draw_rate), "base"
        )
        covered += [ratings[name].low < TRUE_RATINGS[name] < ratings[name].high for name in "abcde"]
    assert 0.925 < np.mean(covered) < 0.98


def test_unbeaten_and_unconnected_players_are_finite_with_wide_intervals():
    results = [
        PairwiseResult(("unbeaten",), ("base",), 20, 20),
        PairwiseResult(("x",), ("y",), 60, 100),
        PairwiseResult(("idle",), ("base",), 0, 0),
    ]
    ratings = fit_ratings(results, "base")
    assert 400 < ratings["unbeaten"].elo < 1500
    assert ratings["x"].elo - ratings["y"].elo == pytest.approx(400 * math.log10(1.5), abs=1)
    for name in ("unbeaten", "x", "y", "idle"):
        assert 1000 < ratings[name].high - ratings[name].low < 10_000


def test_another_anchor_only_shifts_the_ratings():
    results = list(simulate_results(np.random.default_rng(0), SINGLES, 2))
    by_base, by_e = fit_ratings(results, "base"), fit_ratings(results, "e")
    for name in TRUE_RATINGS:
        assert by_e[name].elo == pytest.approx(by_base[name].elo - by_base["e"].elo, abs=0.01)


def test_a_large_league_far_above_its_anchor_is_not_biased_toward_the_anchor():
    true_ratings = {"base": 0} | {f"v{index}": 500 + index for index in range(200)}
    sides = [((a,), (b,)) for a, b in itertools.combinations(true_ratings, 2)]
    ratings = fit_ratings(
        simulate_results(np.random.default_rng(0), sides, 20, true_ratings=true_ratings), "base"
    )
    assert abs(np.mean([ratings[name].elo - true_ratings[name] for name in true_ratings])) < 40


def test_no_games_leave_the_anchor_at_zero():
    assert fit_ratings([], "base") == {"base": Rating(0, 0, 0)}
    assert fit_ratings([PairwiseResult(("a",), ("b",), 0, 0)], "base")["a"].elo == 0


@pytest.mark.parametrize(("first", "total_score"), [((), 1), (("a",), 3), (("a",), math.nan)])
def test_an_impossible_result_is_rejected(first, total_score):
    with pytest.raises(ValueError, match="total_score from 0 to game_count"):
        PairwiseResult(first, ("b",), total_score, 2)
