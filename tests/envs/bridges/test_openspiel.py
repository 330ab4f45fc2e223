"""The OpenSpiel bridge, against OpenSpiel played directly."""

import asyncio
import random
import re
import runpy
import subprocess
import sys
from functools import cache
from types import SimpleNamespace

import pyspiel
import pytest
from open_spiel.python.policy import TabularPolicy, python_policy_to_pyspiel_policy

from support.libraries import get_prompt, list_turns, play_episode
from support.runs import ROOT
from tiltyard import OpenSpielGame, PromptTooLong
from tiltyard.checker.runner import check_game
from tiltyard.checker.subprocess_main import CheckRequest
from tiltyard.configs.errors import InputError
from tiltyard.envs.bridges.limits import TRUNCATION_MARKER
from tiltyard.envs.bridges.openspiel import get_legal_moves
from tiltyard.envs.exploitability import GameTree
from tiltyard.envs.game_tree import NotEnumerableError, enumerate_trajectories

POKER_GAMES = ("kuhn_poker", "leduc_poker")


@cache
def build_tree(game_id):
    return GameTree(asyncio.run(enumerate_trajectories(OpenSpielGame, {"id": game_id})))


def compute_exploitability(game_id, policy):
    strategy = []
    for request in build_tree(game_id).requests:
        probabilities = policy.policy_for_key(request.view["state"])[request.view["actions"]]
        strategy.append(dict(zip(request.choices, probabilities, strict=True)))
    return build_tree(game_id).compute_exploitability([(1, strategy)])


def replay_episode(game_id, episode_state):
    """Replay in OpenSpiel. Return the final state, and each move's state, player and request."""
    state = pyspiel.load_game(game_id).new_initial_state()
    chance_outcomes, moves = iter(episode_state.chance_outcomes), iter(list_turns(episode_state))
    visited = []

    def get_next_action(player):
        request, reply = next(moves)
        assert (request.seat, request.view["actions"]) == (
            f"player_{player}",
            state.legal_actions(player),
        )
        visited.append((state.clone(), player, request))
        return request.view["actions"][request.choices.index(reply)]

    while not state.is_terminal():
        if state.is_chance_node():
            state.apply_action(state.chance_outcomes()[next(chance_outcomes)[1]][0])
        elif state.is_simultaneous_node():
            state.apply_actions([get_next_action(player) for player in range(state.num_players())])
        else:
            state.apply_action(get_next_action(state.current_player()))
    assert list(chance_outcomes) == list(moves) == []
    return state, visited


@pytest.mark.slow
@pytest.mark.parametrize("game_id", POKER_GAMES)
def test_poker_has_open_spiels_exploitability_for_uniform_skewed_and_solved_policies(game_id):
    game, rng = pyspiel.load_game(game_id), random.Random(0)
    policies = [TabularPolicy(game)]
    assert len(build_tree(game_id).requests) == len(policies[0].state_lookup)
    for power in (1, 8, 200):
        policies.append(policy := policies[0].__copy__())
        for probabilities in policy.action_probability_array:
            probabilities *= [rng.uniform(0.1, 1) ** power for _ in probabilities]
            probabilities /= probabilities.sum()
    solver = pyspiel.CFRPlusSolver(game)
    for _ in range(20):
        solver.evaluate_and_update_policy()
    policies.append(solved := policies[0].__copy__())
    for key, probabilities in solver.tabular_average_policy().policy_table().items():
        for action, probability in probabilities:
            solved.policy_for_key(key)[action] = probability

    expected = [
        pyspiel.exploitability(game, python_policy_to_pyspiel_policy(policy)) for policy in policies
    ]
    assert [compute_exploitability(game_id, policy) for policy in policies] == pytest.approx(
        expected, abs=1e-9
    )
    assert len(set(expected)) == 5
    assert expected[-1] < expected[0] / 10


def test_a_simultaneous_game_has_the_exploitability_of_its_matrix():
    tree = build_tree("matrix_brps")
    payoffs = pyspiel.load_matrix_game("matrix_brps").row_utilities()
    for probabilities in ([1 / 3] * 3, [0.7, 0.2, 0.1], [1 / 16, 10 / 16, 5 / 16]):
        strategy = [
            dict(zip(request.choices, probabilities, strict=True)) for request in tree.requests
        ]
        assert tree.compute_exploitability([(1, strategy)]) == pytest.approx(
            max(payoffs @ probabilities), abs=1e-9
        )


def test_the_example_describes_each_information_state_differently():
    game = runpy.run_path(ROOT / "examples/openspiel/kuhn.py")["Kuhn"]
    tree = GameTree(asyncio.run(enumerate_trajectories(game, {})))
    assert len({get_prompt(request) for request in tree.requests}) == 12
    assert (
        "The higher card wins. To pass after a bet is to fold.\nYou are player 0 in Kuhn Poker.\n"
        "Moves so far: pass, bet. Your card: King.\nChoose a move: Pass | Bet"
    ) in map(get_prompt, tree.requests)


def test_a_large_game_is_refused_long_before_its_trajectories_are_enumerated():
    class CountingGame(OpenSpielGame):
        play_count = 0

        async def play(self, table):
            CountingGame.play_count += 1
            return await super().play(table)

    with pytest.raises(NotEnumerableError, match="over 20,000 trajectories"):
        asyncio.run(enumerate_trajectories(CountingGame, {"id": "hex(board_size=7)"}))
    assert CountingGame.play_count < 200


@pytest.mark.parametrize(
    ("game_id", "options", "string_kind"),
    [
        ("tic_tac_toe", {}, "observation"),
        ("tic_tac_toe", {"shows": "information_state"}, "information_state"),
        ("phantom_ttt", {}, "information_state"),
        ("kuhn_poker(players=3)", {}, "information_state"),
        ("hanabi", {}, "observation"),
        ("2048", {}, "observation"),
        ("goofspiel(num_cards=4,imp_info=True)", {}, "information_state"),
        ("matching_pennies_3p", {}, "information_state"),
        ("python_iterated_prisoners_dilemma", {}, "observation"),
        ("python_hangman", {}, "observation"),
    ],
)
def test_an_episode_is_the_one_that_open_spiel_plays(game_id, options, string_kind):
    for seed in range(3):
        state, result = play_episode(OpenSpielGame(id=game_id, **options), seed)
        final_state, visited = replay_episode(game_id, state)
        assert list(result.returns.values()) == pytest.approx(final_state.returns())
        assert not result.truncated
        for spiel_state, player, request in visited:
            observation = getattr(spiel_state, f"{string_kind}_string")(player)
            assert request.view["state"] == observation
            assert observation.rstrip() in get_prompt(request)


def test_each_turn_is_credited_with_the_reward_of_its_move():
    walk = iter(["UP", "RIGHT", "DOWN"])
    state, result = play_episode(OpenSpielGame(id="cliff_walking"), reply_fn=lambda _: next(walk))
    rewards = [(entry.seat_turn, entry.value) for entry in state.reward_entries]
    assert rewards == [(0, -1), (1, -1), (2, -100), (None, 0)]
    assert result.returns == {"player_0": -102}


@pytest.mark.parametrize("game_id", ["negotiation", "tarok", "misere(game=negotiation())"])
def test_a_game_with_its_own_generator_follows_the_game_seed(game_id):
    def list_prompts(seed):
        return [
            get_prompt(request)
            for request in play_episode(OpenSpielGame(id=game_id), seed)[0].requests
        ]

    first, other, repeated = map(list_prompts, (0, 1, 0))
    assert first == repeated
    assert first[0] != other[0]


def test_the_log_shows_no_hidden_chance_outcome_or_move_to_another_seat():
    hidden, _ = play_episode(OpenSpielGame(id="kuhn_poker"))
    assert [to for _, _, to in hidden.events[:4]] == [(), (), ("player_0",), ("player_1",)]
    assert {to for _, _, to in play_episode(OpenSpielGame(id="pig(winscore=5)"))[0].events} == {
        None
    }


def test_moves_that_share_a_name_are_disambiguated():
    names = {3: "raise", 5: "raise ", 8: "fold"}
    state = SimpleNamespace(
        legal_actions=lambda _: names, action_to_string=lambda _, action: names[action]
    )
    assert get_legal_moves(state, 0) == {"raise #3": 3, "raise #5": 5, "fold": 8}


def test_a_move_among_thousands_is_chosen_by_its_range_first():
    game_id = "blotto(coins=50)"
    state = pyspiel.load_game(game_id).new_initial_state()
    names = [state.action_to_string(0, action) for action in state.legal_actions(0)]
    assert len(names) > 1024
    offered = []
    for index in range(36):
        episode_state, result = play_episode(
            OpenSpielGame(id=game_id),
            reply_fn=lambda request, i=index: request.choices[
                0 if request.seat_turn or request.seat == "player_1" else i
            ],
        )
        request, reply = next(
            turn
            for turn in list_turns(episode_state)
            if turn[0].seat == "player_0" and turn[0].seat_turn
        )
        offered += request.choices
        (final_state := state.clone()).apply_actions([names.index(reply), 0])
        assert list(result.returns.values()) == final_state.returns()
    assert offered == names


def test_a_game_stopped_at_max_turns_keeps_its_rewards_and_has_no_winner():
    _, walk = play_episode(OpenSpielGame(id="cliff_walking", max_turns=3), reply_fn=lambda _: "UP")
    assert (walk.returns, walk.truncated) == ({"player_0": -3}, True)
    state, chess = play_episode(OpenSpielGame(id="chess", max_turns=6))
    assert (len(state.requests), chess.scores, chess.truncated) == (6, {}, True)


def test_prompts_that_exceed_the_context_are_truncated_and_the_game_continues():
    game = OpenSpielGame(id="cliff_walking", shows="information_state", rules="Do not fall.")
    untruncated, expected = play_episode(game, reply_fn=lambda _: "UP")
    state, result = play_episode(game, reply_fn=lambda _: "UP", context_length=200)
    assert (expected.metrics, result.metrics) == ({"trimmed": 0}, {"trimmed": 1})
    assert result.returns == expected.returns
    start, end = get_prompt(state.requests[-1]).split(TRUNCATION_MARKER)
    assert start.startswith("Do not fall.")
    assert end.endswith("Choose a move: RIGHT | UP | LEFT | DOWN")
    # The length that fits is cached, and not searched for again on each turn.
    assert len(state.requests) <= len(untruncated.requests) + 3


def test_a_first_prompt_that_does_not_fit_is_an_error():
    with pytest.raises(PromptTooLong):
        play_episode(OpenSpielGame(id="kuhn_poker", rules="Long rules. " * 20), context_length=200)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "game.options.id: Field required"),
        ({"id": "kuhn_pokr"}, "no 'kuhn_pokr'. Similar ids: kuhn_poker"),
        ({"id": "kuhn_poker(seats=3)"}, "Unknown parameter 'seats'"),
        ({"id": "kuhn_poker(players=3"}, "cannot load 'kuhn_poker(players=3'"),
        ({"id": "misere"}, "Missing parameter game"),
        ({"id": "mfg_garnet"}, "is a mean-field game"),
        ({"id": "crossword"}, "does not list its legal moves"),
        ({"id": "pig", "shows": "information_state"}, "Write 'observation'"),
    ],
)
def test_a_game_that_cannot_be_played_is_refused_with_the_cause(options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        OpenSpielGame(**options)


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyspiel", None)
    with pytest.raises(InputError, match=r"tiltyard\[openspiel\]"):
        OpenSpielGame(id="havannah")


def test_simultaneous_moves_pass_the_check_in_any_order_of_arrival():
    summary = check_game(
        CheckRequest("openspiel", {"id": "goofspiel(num_cards=4,players=3)"}, 4, 120)
    )
    assert "The 4 with simultaneous asks were the same" in summary


@pytest.mark.slow
def test_the_survey_counts_the_check_results_by_reason():
    survey = [sys.executable, ROOT / "scripts/survey-bridges", "openspiel"]
    report = subprocess.check_output([*survey, "nim", "misere", "kuhn_poker"], text=True)
    assert report.endswith("2 of 3 pass.\n  1 needs parameters: misere\n")
