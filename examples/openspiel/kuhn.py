from typing import Any

from tiltyard import OpenSpielGame

CARDS = {"0": "Jack", "1": "Queen", "2": "King"}
MOVES = {"p": "pass", "b": "bet"}


class Kuhn(OpenSpielGame):
    """OpenSpiel's Kuhn poker, with states such as "2pb" put into words."""

    id: str = "kuhn_poker"
    rules: str = "The higher card wins. To pass after a bet is to fold."

    def describe(self, state: Any, player: int) -> str:
        card, *moves = state.information_state_string(player)
        history = ", ".join(MOVES[move] for move in moves) or "none"
        return f"Moves so far: {history}. Your card: {CARDS[card]}."
