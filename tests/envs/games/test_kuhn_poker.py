"""Kuhn poker and its exploitability, against OpenSpiel."""

import asyncio
import random

import pytest
from open_spiel.python.algorithms import exploitability as spiel
from open_spiel.python.policy import TabularPolicy

from support.spiel import ACTION_BY_MOVE, GAME
from tiltyard.envs.exploitability import GameTree
from tiltyard.envs.game_tree import enumerate_trajectories
from tiltyard.envs.games.kuhn_poker import CARDS, KuhnPoker
from tiltyard.envs.scripted_players import compute_script_probabilities, create_random_script

TRAJECTORIES = asyncio.run(enumerate_trajectories(KuhnPoker, {}))
TREE = GameTree(TRAJECTORIES)


def get_information_state(request):
    moves = "".join("pb"[ACTION_BY_MOVE[move]] for move in request.view["moves"])
    return f"{CARDS.index(request.view['card'])}{moves}"


def compute_exploitabilities(script):
    """Return the exploitability of `script` according to Tiltyard and to OpenSpiel."""
    strategy = [
        compute_script_probabilities(script, request, random.Random(0)) for request in TREE.requests
    ]
    policy = TabularPolicy(GAME)
    for request, probabilities in zip(TREE.requests, strategy, strict=True):
        policy.policy_for_key(get_information_state(request))[:] = [
            probabilities.get(choice, 0)
            for choice in sorted(request.choices, key=ACTION_BY_MOVE.get)
        ]
    return TREE.compute_exploitability([(1, strategy)]), spiel.exploitability(GAME, policy)


def enumerate_terminal_histories(state, chance_probability=1.0):
    """Map each terminal history below `state` to its chance probability and returns."""
    if state.is_terminal():
        return {tuple(state.history()): (pytest.approx(chance_probability), state.returns())}
    transitions = state.chance_outcomes() if state.is_chance_node() else [(0, 1), (1, 1)]
    return {
        history: outcome
        for action, probability in transitions
        for history, outcome in enumerate_terminal_histories(
            state.child(action), chance_probability * probability
        ).items()
    }


def test_history_probabilities_and_payoffs_match_open_spiel():
    actual = {}
    for trajectory in TRAJECTORIES:
        cards = [CARDS.index(request.view["card"]) for request, _ in trajectory.moves[:2]]
        history = (*cards, *(ACTION_BY_MOVE[reply] for _, reply in trajectory.moves))
        actual[history] = (
            trajectory.chance_probability,
            [trajectory.returns["first"], trajectory.returns["second"]],
        )
    assert len(TRAJECTORIES) == 30
    assert actual == enumerate_terminal_histories(GAME.new_initial_state())


def test_prompts_map_one_to_one_to_information_states():
    pairs = {
        (request.messages[0]["content"], get_information_state(request))
        for request in TREE.requests
    }
    assert len(pairs) == len(dict(pairs)) == len(TabularPolicy(GAME).state_lookup) == 12


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (create_random_script(KuhnPoker()), 11 / 24),
        (KuhnPoker.scripts["equilibrium"], 0),
        (KuhnPoker.scripts["always_bet"], 1 / 3),
        (KuhnPoker.scripts["honest"], 1 / 4),
    ],
    ids=["uniform", "equilibrium", "always_bet", "honest"],
)
def test_scripts_have_open_spiels_exploitability(script, expected):
    assert compute_exploitabilities(script) == pytest.approx((expected, expected), abs=1e-9)


@pytest.mark.parametrize("seed", range(25))
def test_random_policies_have_open_spiels_exploitability(seed):
    rng = random.Random(seed)

    def play_random_policy(request, _):
        probability = rng.choice([0, 1, rng.random(), rng.random()])
        return dict(zip(request.choices, (probability, 1 - probability), strict=True))

    actual, expected = compute_exploitabilities(play_random_policy)
    assert actual == pytest.approx(expected, abs=1e-9)
