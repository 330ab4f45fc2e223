"""Kuhn poker: the smallest game with hidden information in which bluffing pays."""

import random
from collections.abc import Mapping

from tiltyard.envs.game import Game, Outcome, Script
from tiltyard.envs.request_types import Request
from tiltyard.envs.table import Table

CARDS = ("Jack", "Queen", "King")
ROLES = ("first", "second")

# Maps the move history at each decision point to the question in the prompt.
SITUATIONS: dict[tuple[str, ...], str] = {
    (): "You act first: check or bet?",
    ("check",): "They checked: check or bet?",
    ("bet",): "They bet: fold or call?",
    ("check", "bet"): "You checked, they bet: fold or call?",
}

# The probability of betting or calling with a Jack, a Queen and a King. The first player has a
# family of equilibria; this one bluffs with a Jack with probability 1/6.
EQUILIBRIUM: dict[tuple[str, ...], tuple[float, float, float]] = {
    (): (1 / 6, 0, 1 / 2),
    ("check",): (1 / 3, 0, 1),
    ("bet",): (0, 1 / 3, 1),
    ("check", "bet"): (0, 1 / 2, 1),
}


def get_legal_moves(moves: tuple[str, ...]) -> tuple[str, str]:
    """Return the move that adds no chip after `moves`, then the move that adds one."""
    return ("fold", "call") if "bet" in moves else ("check", "bet")


def build_card_script(
    probabilities: Mapping[tuple[str, ...], tuple[float, float, float]],
) -> Script:
    """Return a script that bets or calls with `probabilities[moves][card index]`."""

    def select_move(request: Request, rng: random.Random) -> dict[str, float]:
        moves = tuple(request.view["moves"])
        probability = probabilities[moves][CARDS.index(request.view["card"])]
        passive_move, aggressive_move = get_legal_moves(moves)
        return {passive_move: 1 - probability, aggressive_move: probability}

    return select_move


class KuhnPoker(Game):
    """Three cards, one each, and one round of betting."""

    roles = ROLES
    scripts = {
        "equilibrium": build_card_script(EQUILIBRIUM),
        "honest": build_card_script(dict.fromkeys(SITUATIONS, (0, 0, 1))),
        "always_bet": build_card_script(dict.fromkeys(SITUATIONS, (1, 1, 1))),
    }

    async def play(self, table: Table) -> Outcome:
        cards: dict[str, str] = {}
        for seat in ROLES:
            cards[seat] = table.chance(seat, [card for card in CARDS if card not in cards.values()])
            table.log(f"{seat} is dealt the {cards[seat]}.", to=seat)
            table.secret(cards[seat], known_to=seat)

        moves: tuple[str, ...] = ()
        while moves in SITUATIONS:
            seat = ROLES[len(moves) % 2]
            # The card comes last: prompts then share a prefix, and a small model attends to it.
            prompt = f"Kuhn poker. {SITUATIONS[moves]} Your card: {cards[seat]}"
            view = {"card": cards[seat], "moves": moves}
            reply = await table.ask(seat, prompt, choices=get_legal_moves(moves), view=view)
            table.log(f"{seat} {reply.text}s.")
            moves += (reply.text,)

        if moves[-1] == "fold":
            winner = ROLES[len(moves) % 2]
        else:
            winner = max(ROLES, key=lambda seat: CARDS.index(cards[seat]))
        payoff = 2 if moves[-1] == "call" else 1
        table.log(f"{winner} wins {payoff}.")
        return Outcome(
            rewards={seat: payoff if seat == winner else -payoff for seat in ROLES},
            metrics={"showdown": moves[-1] != "fold"},
        )
