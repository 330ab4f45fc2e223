import math

import pytest

from support.dashboards import RunBuilder, make_episode
from tiltyard.analysis.run_reader import RunReader
from tiltyard.dashboard.league import build_league_page
from tiltyard.dashboard.search import Filters, search_episodes
from tiltyard.records.episodes import Seat


def make_games(step, win_count, loss_count, players, first_index=0, **fields):
    scores = [1.0] * win_count + [0.0] * loss_count
    return [
        make_episode(step, first_index + index, score, players, **fields)
        for index, score in enumerate(scores)
    ]


def build_page(path, episodes):
    RunBuilder(path).write_episodes(episodes)
    return build_league_page(RunReader(path), None)


def odds_to_elo(odds):
    return 400 * math.log10(odds)


def test_ratings_are_the_log_odds_against_a_common_opponent(tmp_path):
    players = ("policy:main", "script:s")
    page = build_page(tmp_path, make_games(1, 100, 300, players) + make_games(2, 300, 100, players))
    [line] = page["ratings"].lines
    assert line.steps == [1, 2]
    assert line.values == pytest.approx([0, odds_to_elo(9)], abs=1)
    assert page["opponents"][0]["rating"].elo == pytest.approx(odds_to_elo(3), abs=1)
    assert [cell["win_rate"] for cell in page["cells"][0]] == [0.25, 0.75]
    assert [cell["reward"] for cell in page["cells"][0]] == [-0.5, 0.5]


def test_a_side_advantage_is_not_attributed_to_player_strength(tmp_path):
    """The first side wins 75% for either player, and the policy plays it more often."""
    episodes = make_games(1, 600, 200, ("policy:main", "base"))
    episodes += make_games(1, 150, 50, ("base", "policy:main"), first_index=800)
    assert build_page(tmp_path, episodes)["opponents"][0]["rating"].elo == pytest.approx(0, abs=1)


def test_policies_that_only_meet_each_other_have_a_table_and_no_ratings(tmp_path):
    page = build_page(tmp_path, make_games(1, 30, 10, ("policy:a", "policy:b")))
    rates = [[cell and cell["win_rate"] for cell in row] for row in page["cells"]]
    assert rates == [[None, 0.25], [0.75, None]]
    assert page["ratings"] is None


def test_periods_that_no_games_link_to_the_first_have_no_rating(tmp_path):
    episodes = make_games(1, 10, 30, ("policy:main", "base")) + make_games(
        3, 30, 10, ("policy:main", "base")
    )
    episodes += make_games(2, 30, 10, ("policy:main", "script:s"))
    page = build_page(tmp_path, episodes)
    [line] = page["ratings"].lines
    assert (line.steps, line.values) == ([1, 3], pytest.approx([0, odds_to_elo(9)], abs=5))
    assert [bool(entry["rating"]) for entry in page["periods"]] == [True, False, True]
    assert [bool(entry["rating"]) for entry in page["opponents"]] == [True, False]


def test_ratings_begin_at_the_first_period_with_a_fixed_opponent(tmp_path):
    episodes = [
        game for step in (1, 2) for game in make_games(step, 5, 5, ("policy:a", "policy:b"))
    ]
    page = build_page(
        tmp_path, episodes + make_games(2, 5, 5, ("policy:a", "base"), first_index=10)
    )
    assert [line.steps for line in page["ratings"].lines] == [[2], [2]]


def test_a_game_between_two_policies_is_rated_once(tmp_path):
    anchor_games = make_games(1, 5, 5, ("policy:a", "script:s"), first_index=40)
    two_policies = build_page(
        tmp_path / "both", make_games(1, 30, 10, ("policy:a", "policy:b")) + anchor_games
    )
    one_policy = build_page(
        tmp_path / "one", make_games(1, 30, 10, ("policy:a", "base")) + anchor_games
    )
    assert vars(two_policies["periods"][1]["rating"]) == pytest.approx(
        vars(one_policy["opponents"][0]["rating"])
    )


def test_self_play_unfinished_games_and_judges_are_excluded(tmp_path):
    judged = make_episode(1, 0)
    judged = make_episode(1, 0, seats=(*judged.seats, Seat("judge", "judge", "script:judge")))
    self_play, dropped = (
        make_episode(1, 1, players=["policy:main"] * 2),
        make_episode(1, 2, status="crash"),
    )
    truncated = make_episode(
        1, 3, scores={}, truncated=True, parent_episode_id="trunk", branch_turn=1
    )
    page = build_page(tmp_path, [judged, self_play, dropped, truncated])
    assert [opponent["player"] for opponent in page["opponents"]] == ["base"]
    assert page["cells"] == [[{"games": 1, "scored": 1, "win_rate": 1, "reward": 1}]]


def test_games_without_scores_have_returns_and_no_ratings(tmp_path):
    page = build_page(tmp_path, [make_episode(1, 0, scores={}), make_episode(1, 1)])
    assert page["cells"] == [[{"games": 2, "scored": 0, "win_rate": None, "reward": 1}]]
    assert page["ratings"] is None


def test_a_truncated_game_is_left_out_and_the_others_are_rated(tmp_path):
    truncated = make_episode(1, 40, scores={}, truncated=True)
    page = build_page(tmp_path, [*make_games(1, 30, 10, ("policy:main", "base")), truncated])
    [[cell]] = page["cells"]
    assert (cell["win_rate"], cell["scored"], cell["games"]) == (0.75, 40, 41)
    assert page["opponents"][0]["rating"].elo == pytest.approx(-odds_to_elo(3), abs=2)


def test_games_whose_returns_are_all_zero_have_no_win_rate(tmp_path):
    page = build_page(tmp_path, [make_episode(1, index, 0.5) for index in range(4)])
    assert (page["cells"][0][0]["win_rate"], page["ratings"]) == (None, None)


def test_the_games_of_a_group_count_as_one_in_a_rating(tmp_path):
    games = make_games(1, 6, 4, ("policy:main", "base"))
    single, repeated = (
        vars(build_page(tmp_path / str(size), games * size)["opponents"][0]["rating"])
        for size in (1, 8)
    )
    assert repeated == pytest.approx(single)


def test_each_cell_of_a_long_run_lists_exactly_its_games(tmp_path):
    builder = RunBuilder(tmp_path)
    run = RunReader(tmp_path)
    for steps in (range(0, 13), range(13, 26), range(26, 28)):
        builder.write_episodes(
            make_episode(step, version, players=("league:main", "policy:main"), version=version)
            for step in steps
            for version in {0, step // 2, step}
        )
        run.refresh()
        page = build_league_page(run, None)
    assert [period["span"] for period in page["periods"]][:2] == [(0, 5), (6, 10)]
    assert [opponent["span"] for opponent in page["opponents"]][:3] == [(0, 0), (1, 5), (6, 10)]
    for opponent, cells in zip(page["opponents"], page["cells"], strict=True):
        for period, cell in zip(page["periods"], cells, strict=True):
            (first, last), versions = period["span"], "{}-{}".format(*opponent["span"])
            player_filters = {
                "player": period["player"],
                "opponent": opponent["player"],
                "members": versions,
            }
            episodes = search_episodes(run, Filters(first=first, last=last, **player_filters))[
                "episodes"
            ]
            assert len(episodes) == (cell["games"] if cell else 0)
