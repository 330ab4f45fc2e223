from dataclasses import replace

import pytest
from scipy.stats import ttest_1samp, ttest_rel

from tiltyard.orchestrator.evaluation.report import build_suite_report
from tiltyard.records.episodes import Episode, Seat
from tiltyard.records.results import ExploitabilityResult


def make_episodes(*returns):
    return [
        Episode(
            *(str(index), "g", 0, "eval", "game", index),
            seats=(Seat("s", "solo", "base"),),
            returns={} if value is None else {"s": value},
            tags={"level": "hard" if index % 2 else "easy"},
            status="crash" if value is None else "ok",
        )
        for index, value in enumerate(returns)
    ]


def test_differences_are_paired_by_seed_and_leave_out_dropped_episodes():
    report = build_suite_report(
        make_episodes(3, 9, None, 4, 1, 7),
        {"base": make_episodes(2, 7, 5, None, 1, 4)},
        ExploitabilityResult(0.5),
    )
    low, high = ttest_rel([3, 9, 1, 7], [2, 7, 1, 4]).confidence_interval()
    results = report["results"]
    assert report["dropped"] == {"crash": 1, "base/crash": 1}
    assert results["vs_base/reward/solo"] == pytest.approx(
        {"mean": 1.5, "low": low, "high": high, "episodes": 4, "tasks": None}
    )
    assert results["base/reward/solo"]["mean"] == 3.8
    assert results["tag/level=easy/reward/solo"]["mean"] == 2
    assert results["tag/level=hard/vs_base/reward/solo"]["mean"] == 2.5


def test_a_rate_and_its_difference_stay_within_their_ranges():
    results = build_suite_report(
        make_episodes(*[1] * 7, 0), {"base": make_episodes(*[0] * 8)}, ExploitabilityResult(0.5)
    )["results"]
    assert 0 < results["reward/solo"]["low"] < 0.875 < results["reward/solo"]["high"] < 1
    assert 0.875 < results["vs_base/reward/solo"]["high"] < 1
    assert results["base/reward/solo"]["low"] == 0 < results["base/reward/solo"]["high"]


def test_a_reward_that_can_be_negative_is_not_treated_as_a_rate():
    returns = [1, 0, 0, 0]
    results = build_suite_report(
        make_episodes(*returns), {"base": make_episodes(0, 0, 0, -1)}, ExploitabilityResult(0.5)
    )["results"]
    expected = ttest_1samp(returns, 0).confidence_interval()
    assert results["reward/solo"]["low"] == pytest.approx(expected.low)


def test_a_tag_that_depends_on_play_gets_no_paired_difference():
    policy_episodes, base_episodes = (
        [
            replace(episode, tags={"won": str(episode.returns["s"])})
            for episode in make_episodes(*returns)
        ]
        for returns in [(1, 1, 0, 0), (1, 0, 1, 0)]
    )
    results = build_suite_report(
        policy_episodes, {"base": base_episodes}, ExploitabilityResult(0.5)
    )["results"]
    assert results["tag/won=1/base/reward/solo"]["mean"] == 1
    assert "tag/won=1/vs_base/reward/solo" not in results
