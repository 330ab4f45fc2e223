"""Games that hold the thread on which they are played."""

import threading
import time

from tiltyard import Game, Outcome, Table

SIDES = ("heads", "tails")
# Each run imports this file again, so one episode per run interrupts it.
INTERRUPTED = threading.Event()


class Blocking(Game):
    roles = ("solo",)
    seconds: float

    async def play(self, table: Table) -> Outcome:
        await table.ask("solo", "Name a side.", choices=SIDES)
        if not INTERRUPTED.is_set():
            INTERRUPTED.set()
            time.sleep(self.seconds)
        return Outcome({"solo": 0.0})


class Debugged(Game):
    roles = ("solo",)

    async def play(self, table: Table) -> Outcome:
        reply = await table.ask("solo", "Name a side.", choices=SIDES)
        if not INTERRUPTED.is_set():
            INTERRUPTED.set()
            breakpoint()
        return Outcome({"solo": float(reply.text == "tails")})
