"""Converts a model's Kuhn poker policy to an OpenSpiel policy."""

import math

import pyspiel
from open_spiel.python.algorithms.expected_game_score import policy_value
from open_spiel.python.policy import TabularPolicy

from support.flat import compute_reference_logprobs
from tiltyard.envs.games.kuhn_poker import CARDS, SITUATIONS, get_legal_moves

GAME = pyspiel.load_game("kuhn_poker")
ACTION_BY_MOVE = {"check": 0, "fold": 0, "bet": 1, "call": 1}
# By prompt: OpenSpiel's information state and the legal moves.
STATES_BY_PROMPT = {
    f"Kuhn poker. {text} Your card: {card}": (
        str(rank) + "".join("pb"[ACTION_BY_MOVE[move]] for move in moves),
        get_legal_moves(moves),
    )
    for moves, text in SITUATIONS.items()
    for rank, card in enumerate(CARDS)
}


def build_tabular_policy(model, chat_template, temperature=1.0):
    policy = TabularPolicy(GAME)
    for prompt, (state, moves) in STATES_BY_PROMPT.items():
        prompt_ids, choice_ids = (
            chat_template.encode_prompt([{"role": "user", "content": prompt}]),
            chat_template.encode_choices(moves),
        )
        probabilities = [
            math.exp(
                sum(
                    compute_reference_logprobs(
                        model, prompt_ids, reply_ids, temperature, choice_ids
                    )
                )
            )
            for reply_ids in choice_ids
        ]
        policy.policy_for_key(state)[:] = probabilities
    return policy


def compute_policy_values(first_policy, second_policy, state=None):
    return policy_value(state or GAME.new_initial_state(), [first_policy, second_policy])
