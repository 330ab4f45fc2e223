"""Small games for `tiltyard check`: conforming ones, then one for each contract violation."""

import asyncio
import contextlib
import json
import math
import os
import random
import sys
import threading
from types import SimpleNamespace

import numpy as np

from tiltyard import Game, Outcome

SEATS = ("a", "b")
MOVES = ("left", "right")


class TwoSeatGame(Game):
    roles = SEATS

    async def play(self, table):
        return await self.play_rules(table) or Outcome()


class Dialogue(TwoSeatGame):
    async def play_rules(self, table):
        transcript = []
        for turn, seat in enumerate(SEATS * 6):
            reply = await table.ask(seat, "\n".join([*transcript, f"Turn {turn}."]))
            transcript.append(f"{seat} said {reply.text!r}")


class ConcurrentChains(TwoSeatGame):
    """Each seat has an independent chain of requests, samples, secrets and rewards."""

    async def play_rules(self, table):
        rewards = []

        async def run_chain(seat):
            for turn in range(table.chance(f"{seat}'s turns", [2, 3, 4])):
                view = SimpleNamespace(
                    value=table.rng(seat).random(), items={1, 2}, sentinel=object()
                )
                reply = await table.ask(seat, f"Think, {turn}.", view=view)
                table.secret(reply.text, known_to=seat)
                table.log(f"{seat} thinks.")
                table.reward(seat, view.value)
                rewards.append(view.value)
                await table.ask(seat, f"You thought {reply.text}", choices=MOVES)

        await asyncio.gather(*map(run_chain, SEATS))
        return Outcome(metrics={"total_reward": sum(rewards)})


class RevealsSecret(TwoSeatGame):
    async def play_rules(self, table):
        table.secret("user", known_to="a")
        await table.ask("b", "Wait.", choices=MOVES)
        await table.ask("a", "The word is user.", choices=MOVES)
        table.secret("user", known_to=SEATS)
        await table.ask("b", "The word was user.", choices=MOVES)


class Quiz(TwoSeatGame):
    bad_task: str = ""
    scripts = {"random": lambda request, rng: json.dumps(rng.random())}

    def tasks(self, split):
        return [{"id": f"{split}-{n}"} for n in range(3)]

    async def play_rules(self, table):
        print("noise")
        assert table.task["id"] != self.bad_task
        return Outcome({"a": json.loads((await table.ask("a", "A number?")).text)})


class CountingCurriculum:
    episode_count = 0

    def next(self, rng):
        return {"id": f"after-{self.episode_count}"}

    def observe(self, group):
        self.episode_count += sum(episode.players["a"] == "random" for episode in group)


class CurriculumQuiz(Quiz):
    def curriculum(self):
        return CountingCurriculum()


class SharesTask(TwoSeatGame):
    """The first episode starts a task that later ones rely on, like a connection pool's reader."""

    def resources(self):
        return contextlib.nullcontext([])

    async def play_rules(self, table):
        if not table.resources:
            table.resources.append(asyncio.create_task(asyncio.Event().wait()))
        await table.ask("a", "Go.", choices=MOVES)
        assert not table.resources[0].done()


class LeaksSecret(TwoSeatGame):
    channel: str

    async def play_rules(self, table):
        table.secret("épée", known_to=SEATS)
        table.secret("épée", known_to="a")
        arguments_by_channel = {
            "messages": {"prompt": "They hold the épée."},
            "json": {"prompt": json.dumps({"item": "épée"})},
            "choices": {"prompt": "Guess.", "choices": ["épée", "foil"]},
            "view": {"prompt": "Guess.", "view": {"all": [SimpleNamespace(item="épée")]}},
        }
        await table.ask("b", "Wait.")
        await table.ask("b", **arguments_by_channel[self.channel])
        table.secret("épée", known_to=SEATS)


class UnseededGame(TwoSeatGame):
    source: str

    async def play_rules(self, table):
        sample = {"random": random, "numpy": np.random, "unseeded": random.Random()}[
            self.source
        ].random
        await asyncio.gather(table.ask("a", "Go."), table.ask("b", f"You drew {sample()}."))


class UnseededScript(TwoSeatGame):
    scripts = {"random": lambda request, rng: str(random.random())}

    async def play_rules(self, table):
        await table.ask("a", "Go.")


class SetOrder(TwoSeatGame):
    async def play_rules(self, table):
        await table.ask("a", " ".join(set("abcdefghij")))


class Race(TwoSeatGame):
    async def play_rules(self, table):
        arrival_order = []

        async def run_seat(seat):
            await table.ask(seat, "Go.", choices=MOVES)
            arrival_order.append(seat)

        await asyncio.gather(*map(run_seat, SEATS))
        return Outcome({arrival_order[0]: 1})


class SharedRng(TwoSeatGame):
    async def play_rules(self, table):
        async def run_seat(seat):
            await table.ask(seat, "Go.", choices=MOVES)
            await table.ask(seat, f"You drew {table.rng('deck').random()}.", choices=MOVES)

        await asyncio.gather(*map(run_seat, SEATS))


class Endless(TwoSeatGame):
    async def play_rules(self, table):
        while True:
            try:
                await table.ask("a", "Again.", choices=MOVES)
            except BaseException:
                continue


class Hangs(TwoSeatGame):
    async def play_rules(self, table):
        await table.ask("a", "Go.")
        await asyncio.to_thread(threading.Event().wait)


class Blocks(TwoSeatGame):
    is_native: bool = False

    async def play_rules(self, table):
        while True:
            sum(range(10**15 if self.is_native else 10))


class Crashes(TwoSeatGame):
    async def play_rules(self, table):
        int((await table.ask("b", "A number?")).text)


class RaisesControlCodes(TwoSeatGame):
    async def play_rules(self, table):
        raise ValueError("[bold]\x1b[2J")


class Exits(TwoSeatGame):
    skips_cleanup: bool = False

    async def play_rules(self, table):
        async def exit_process():
            (os._exit if self.skips_cleanup else sys.exit)(0)

        await asyncio.gather(exit_process())


class ReturnsNan(TwoSeatGame):
    async def play_rules(self, table):
        return Outcome({"a": math.nan})


class RewardsUnknownSeat(TwoSeatGame):
    async def play_rules(self, table):
        return Outcome({"c": 1})
