"""Games in which a reply can make the episode fail, or a reward is an outlier."""

import asyncio
import errno
import json
from pathlib import Path

from tiltyard import Game, Outcome, Table

COLORS = ["red", "blue", "green"]


class Gamble(Game):
    """Red passes for 0. Blue bets 1, and wins 3 times in 4 on a dog, and once in 4 on a cat.

    The loser of a bet may crash the episode. If that were free, it would pay to bet on a cat too.
    """

    roles = ("player", "dealer")
    default_players = {"dealer": "random"}

    async def play(self, table: Table) -> Outcome:
        animal = table.chance("animal", ["dog", "cat"])
        has_bet = (await table.ask("player", animal, choices=COLORS[:2])).text == "blue"
        metrics = {f"bet_on_{animal}": has_bet}
        if not has_bet:
            return Outcome({"player": 0}, metrics=metrics)
        # Unlike `table.chance`, this differs within a group, so that losses stand beside wins.
        card = await table.ask("dealer", "Draw.", choices=["1", "2", "3", "4"])
        if int(card.text) <= (3 if animal == "dog" else 1):
            return Outcome({"player": 1}, metrics=metrics)
        if (await table.ask("player", "say", choices=["sun", "sky"])).text == "sky":
            raise ValueError("The player crashed its loss.")
        return Outcome({"player": -1}, metrics=metrics)


class Jackpot(Game):
    """Red earns 1. The episode that creates the file `marker` earns a million instead."""

    roles = ("player",)
    marker: Path

    async def play(self, table: Table) -> Outcome:
        reply = await table.ask("player", "say", choices=COLORS)
        is_first_episode = not self.marker.exists()
        self.marker.touch()
        return Outcome({"player": 1e6 if is_first_episode else float(reply.text == "red")})


class Escape(Game):
    """If `first` says red, it wins 1 from `second`. If it says blue, the episode fails."""

    roles = ("first", "second", "silent")
    cause: str = "json"
    order: str = "sequential"
    """Or `simultaneous`, or `immediate`, in which the failure precedes the ask of `second`."""
    scripts = {"fragile": lambda request, rng: ["red"][request.view == "blue"]}

    async def play(self, table: Table) -> Outcome:
        table.seat("first", role="first")
        table.seat("second", role="second")
        table.seat("silent", role="silent")
        first_request = table.ask("first", "Choose.", choices=COLORS[:2])
        if self.order == "simultaneous":
            second_request = table.ask("second", "Choose.", choices=COLORS[:2])
            first, _ = await asyncio.gather(first_request, second_request)
        else:
            first = await first_request
            if self.order == "sequential" or first.text == "red":
                await table.ask("second", first.text, choices=COLORS[:2], view=first.text)
        if first.text == "blue":
            await self.inject_failure(table)
        return Outcome({"first": 1, "second": -1})

    async def inject_failure(self, table: Table) -> None:
        match self.cause:
            case "json":
                json.loads('{"move": ')
            case "long prompt":
                await table.ask("silent", "word " * 1000)
            case "empty message":
                await table.ask("silent", [{"role": "assistant", "content": ""}], max_tokens=1)
            case "endless":
                while True:
                    await table.ask("first", "Again.", choices=COLORS)
            case "hang":
                await asyncio.Event().wait()
            case "network":
                raise RuntimeError("The judge failed.") from ConnectionRefusedError()
            case "disk":
                raise OSError(errno.ENOSPC, "No space left on device")
