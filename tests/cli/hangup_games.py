"""A game that prints in every episode."""

import sys

from tiltyard import Game, Outcome


class Printing(Game):
    roles = ("player",)

    async def play(self, table):
        print("to stdout", flush=True)
        print("to stderr", file=sys.stderr)
        reply = await table.ask("player", "Choose.", choices=["a", "b"])
        return Outcome({"player": float(reply.text == "a")})
