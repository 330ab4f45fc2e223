from dataclasses import replace

import pytest
from scipy.stats import ttest_1samp

from support.runs import make_run_spec
from tiltyard import InputError
from tiltyard.configs.players import PlayerSpec
from tiltyard.orchestrator.evaluation.held_out import TaskSample
from tiltyard.orchestrator.evaluation.tournament import Tournament, subsample_versions
from tiltyard.records.episodes import Episode, Seat

BASE = PlayerSpec(use="base")


def make_tournament(model_dir, game="kuhn_poker", **players):
    return Tournament(
        make_run_spec(model_dir, game, players=players).suites["default"].game_spec, [BASE, 5], 2
    )


def test_versions_are_spread_evenly():
    assert subsample_versions(range(0, 101, 10), 3) == [0, 50, 100]
    assert (subsample_versions([0, 5], 6), subsample_versions([0, 5], 1)) == ([0, 5], [5])


def test_a_team_keeps_its_fixed_members(model_dir):
    [group_spec, _] = make_tournament(model_dir, "Hunt", seer="policy:v").build_group_specs(
        (5, BASE)
    )
    players = {role: player.use for role, player in group_spec.lineup.items()}
    assert players == {"seer": "policy:v", "witch": "random", "wolf": "base"}
    assert group_spec.versions == {"seer": 5}


def test_a_role_with_two_policies_is_refused(model_dir):
    with pytest.raises(InputError, match="policy:a and policy:b could each play first"):
        make_tournament(model_dir, first=["policy:a", "policy:b"])


def test_scores_that_only_some_episodes_have_give_no_ratings(model_dir):
    seats = (Seat("first", "first", "base"), Seat("second", "second", "base"))
    episodes = [
        Episode(
            "e", "g", 0, "eval", "k", 1, None, seats, {"first": reward, "second": -1}, scores=scores
        )
        for reward, scores in [(1, {"first": 1, "second": 0}), (-2, {})]
    ]
    report = make_tournament(model_dir).build_report({(BASE, 5): episodes, (5, BASE): episodes})
    assert (report["ratings"], list(report["table"]["v5"]["base"])) == ({}, ["reward"])


def make_hands(*scores):
    """`scores` are those of the first side."""
    seats = (Seat("first", "first", "base"), Seat("second", "second", "base"))
    return [
        Episode(
            *("e", "g", 0, "eval", "k", 1, None, seats),
            returns={"first": 2 * score - 1, "second": 1 - 2 * score},
            scores={"first": score, "second": 1 - score},
        )
        for score in scores
    ]


def test_a_truncated_episode_is_left_out_of_the_ratings_and_counted(model_dir):
    wins, losses = make_hands(1, 1, 1, 0), make_hands(0, 0, 0, 1)
    wins[0] = replace(wins[0], scores={}, truncated=True)
    report = make_tournament(model_dir).build_report({(BASE, 5): losses, (5, BASE): wins})
    win_rate = report["table"]["v5"]["base"]["win_rate"]
    assert (win_rate["mean"], win_rate["episodes"]) == (pytest.approx(2 / 3), 3)
    assert (report["scored_episodes"], report["total_episodes"]) == (7, 8)
    assert report["ratings"]["v5"]["elo"] == pytest.approx(153, abs=5)  # 200 log10(2 * 3), shrunk.


def test_a_pair_with_too_many_drops_fails_the_tournament(model_dir):
    hands, tournament = make_hands(1, 0, 1, 0), make_tournament(model_dir)
    crashes = [*hands[:2], *(replace(hand, status="crash") for hand in hands[2:])]
    episodes_by_pair = {(BASE, 5): hands, (5, BASE): crashes}
    assert tournament.build_report(episodes_by_pair, max_dropped=0.25)["failed"]
    assert not tournament.build_report(episodes_by_pair, max_dropped=0.5)["failed"]


def test_repeating_the_same_tasks_does_not_narrow_the_intervals(model_dir):
    task_scores = [1, 1, 1, 1, 1, 1, 0, 0, 0, 0]
    episodes_by_pair = {
        (5, BASE): make_hands(*task_scores * 20),
        (BASE, 5): make_hands(*[1 - score for score in task_scores] * 20),
    }
    tasks = TaskSample("held_out", [*range(10)] * 20)
    report = make_tournament(model_dir).build_report(episodes_by_pair, tasks)
    reward, rating = report["table"]["v5"]["base"]["reward"], report["ratings"]["v5"]
    expected = ttest_1samp([2 * score - 1 for score in task_scores], 0).confidence_interval()
    assert (reward["low"], reward["high"]) == pytest.approx(expected)
    assert rating["low"] < -100 < 0 < rating["elo"]  # Six tasks of ten show no difference.
