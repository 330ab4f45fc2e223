import random
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest

from tiltyard import RunError
from tiltyard.configs.schema import LeagueConfig
from tiltyard.records.checkpoints import LeagueState
from tiltyard.records.episodes import Episode, Seat
from tiltyard.specs.league import MATCHMAKERS, sample_opponents, update_league


def make_episode(version, score):
    seats = (
        Seat("policy", "policy", "policy:main", 99),
        Seat("opponent", "opponent", "league:main", version),
    )
    scores = {"policy": score, "opponent": 1 - score}
    return Episode("e", "g", 1, "train", "game", 0, seats=seats, scores=scores)


def measure_frequencies(league, name):
    counts = Counter(sample_opponents(league, "main", MATCHMAKERS[name], 10_000, random.Random(0)))
    return [counts[version] / 10_000 for version in league.members]


def test_each_built_in_matchmaker_samples_by_its_weights():
    results = [make_episode(0, 1)] * 9 + [make_episode(10, 0)] * 9
    league = update_league(LeagueState(members=(0, 10)), LeagueConfig(every=20), 20, results)
    assert league.results == {"main": {0: (9, 9), 10: (0, 9)}}
    assert measure_frequencies(league, "latest") == [0, 0, 1]
    assert measure_frequencies(league, "uniform") == pytest.approx([1 / 3] * 3, abs=0.02)
    weights = [0.05**2, 0.95**2, 0.5**2]
    assert measure_frequencies(league, "prioritised") == pytest.approx(
        [weight / sum(weights) for weight in weights], abs=0.02
    )


def test_scores_that_only_some_episodes_have_are_not_counted():
    results = [make_episode(0, 1), replace(make_episode(0, 0), scores={})]
    assert update_league(LeagueState(), LeagueConfig(), 1, results).results == {}


def test_a_members_team_mates_are_not_counted_as_its_opponents():
    episode = make_episode(0, 1)
    episode = replace(
        episode,
        seats=(*episode.seats, Seat("mate", "mate", "policy:main", 99)),
        scores=episode.scores | {"mate": 0},
    )

    def get_results(**sides):
        return update_league(LeagueState(), LeagueConfig(), 1, [episode], {"game": sides}).results

    assert get_results(team=("opponent", "mate")) == {"main": {0: (1, 1)}}
    assert get_results(team=("opponent", "mate", "policy")) == {}


def test_a_penalized_episode_is_a_loss_and_another_dropped_one_is_left_out():
    crash = replace(make_episode(0, 1), status="crash", scores={})
    episodes = [make_episode(0, 1), crash, replace(crash, penalized_seats=("policy",))]
    assert update_league(LeagueState(), LeagueConfig(), 1, episodes).results["main"] == {0: (1, 2)}


def test_old_results_decay():
    league = LeagueState()
    for step, score in enumerate([1] * 50 + [0] * 50, start=1):
        league = update_league(league, LeagueConfig(every=1000), step, [make_episode(0, score)])
    total_score, game_count = league.results["main"][0]
    assert total_score / game_count < 0.1


def test_a_full_league_is_thinned_evenly_and_keeps_its_first_and_last():
    league = LeagueState()
    for step in range(1, 1001):
        league = update_league(
            league, LeagueConfig(every=1, size=10), step, [make_episode(step - 1, 1)]
        )
    assert (len(league.members), league.members[0], league.members[-1]) == (10, 0, 1000)
    assert max(b - a for a, b in pairwise(league.members)) < 250
    assert set(league.results["main"]) <= set(league.members)


@pytest.mark.parametrize("weights", [None, [], [0], [-1], [float("nan")]])
def test_a_matchmaker_with_invalid_weights_is_named(weights):
    with pytest.raises(RunError, match=r"league\.draw (raised|returned)"):
        sample_opponents(LeagueState(), "main", lambda _: weights, 1, random.Random(0))
