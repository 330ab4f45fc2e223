from dataclasses import replace

import pytest

from tiltyard.orchestrator.metrics import compute_step_metrics
from tiltyard.records.episodes import Episode, Group, Reward, Seat, Turn
from tiltyard.records.results import GroupSummary

WOLVES = (Seat("Ann", "wolf", "base"), Seat("Bob", "wolf", "base"))


def make_episode(**fields):
    return Episode("e", "g", 1, "train", "game", 0, seats=WOLVES, **fields)


def test_a_dropped_episode_is_counted_and_never_averaged():
    episodes = (
        make_episode(
            returns={"Ann": 1, "Bob": 3}, scores={"Ann": 1, "Bob": 1}, metrics={"days": 2}
        ),
        make_episode(returns={"Ann": 0, "Bob": 0}, scores={"Ann": 0, "Bob": 0}),
        make_episode(status="timeout"),
    )
    turns = (
        Turn("e", 0, "Ann", 0, "wolf", "base", reply_ids=(1, 2, 3), cut_off=True),
        Turn("e", 1, "Bob", 0, "wolf", "base", rewards=(Reward("Bob", -1, "", illegal=True),)),
    )
    assert compute_step_metrics([GroupSummary.from_group(Group(episodes, turns))]) == {
        "episodes": 3,
        "dropped/timeout": 1,
        "reward/wolf": 1,
        "win_rate/wolf": 0.5,
        "scored/wolf": 2,
        "game/days": 2,
        "turns/wolf": 2,
        "illegal/wolf": 0.5,
        "cut_off/wolf": 0.5,
        "reply_tokens/wolf": 1.5,
        "sampled_tokens": 3,
    }


def make_duel(first_player, second_player, returns=(1, -1), scores=(1, 0), **fields):
    seats = (Seat("a", "a", first_player), Seat("b", "b", second_player))
    returns, scores = (dict(zip("ab", values, strict=False)) for values in (returns, scores))
    return Episode("e", "g", 1, "train", "game", 0, None, seats, returns, scores=scores, **fields)


def compute_metrics(episodes, *arguments):
    return compute_step_metrics([GroupSummary.from_group(Group(episodes, ()))], *arguments)


def test_a_policys_results_exclude_the_seats_of_its_opponents():
    row = compute_metrics(
        [
            make_duel("policy:main", "league:main"),
            make_duel("league:main", "policy:main", (-1, 1), (0, 1)),
            make_duel("script:s", "policy:main", (5, -5)),
        ]
    )
    assert {key: value for key, value in row.items() if key.startswith("policy_")} == {
        "policy_reward/main": -1,
        "policy_reward/main/vs=league:main": 1,
        "policy_reward/main/vs=script:s": -5,
        "policy_win_rate/main": pytest.approx(2 / 3),
        "policy_win_rate/main/vs=league:main": 1,
        "policy_win_rate/main/vs=script:s": 0,
    }
    assert row["reward/a"] == pytest.approx(5 / 3)


def test_a_team_mate_or_a_judge_is_not_an_opponent():
    episode = make_duel("policy:main", "base")
    episode = replace(
        episode,
        seats=(*episode.seats, Seat("c", "c", "random"), Seat("judge", "judge", "model:j")),
        returns=episode.returns | {"c": 1, "judge": 0},
        scores=episode.scores | {"c": 1},
    )
    row = compute_metrics([episode], True, {"game": {"team": ("a", "c"), "b": ("b",)}})
    assert [key for key in row if key.startswith("policy_reward/")] == [
        "policy_reward/game/main",
        "policy_reward/game/main/vs=base",
    ]


WIN, DRAW = make_duel("base", "base"), make_duel("base", "base", (0, 0), (0.5, 0.5))


@pytest.mark.parametrize(
    ("episodes", "expected"),
    [
        ([WIN, DRAW, make_duel("base", "base", (0, 0), (), truncated=True)], (0.75, 2)),
        ([WIN, make_duel("base", "base", (3, 3), ())], (None, None)),
        ([DRAW, DRAW], (None, None)),
        ([make_duel("base", "base", (2, 2), (0.5, 0.5))], (0.5, 1)),
    ],
    ids=["truncated", "general-sum", "all returns 0", "declared draw"],
)
def test_a_win_rate_has_only_the_scores_that_count_and_their_number(episodes, expected):
    row = compute_metrics(episodes)
    assert (row.get("win_rate/a"), row.get("scored/a")) == expected
