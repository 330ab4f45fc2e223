"""A game that is healthy, or with `is_faulty` has every fault that the Health page reports."""

import asyncio
import contextlib
import json
import statistics
from pathlib import Path

import torch

from tiltyard import Game, Outcome

SIDES = ["heads", "tails"]
LAST_STEP = 20
GROUPS_PER_STEP = 4


class StepCurriculum:
    def __init__(self):
        self.group_count = 0

    def next(self, rng):
        return {"id": rng.randrange(10**6), "step": self.group_count // GROUPS_PER_STEP + 1}

    def observe(self, group):
        self.group_count += 1


class FaultyGame(Game):
    roles = ("picker", "talker")
    is_faulty: bool = False
    metrics_file: str = ""

    def tasks(self, split):
        return [{"id": split, "step": 0}]

    def curriculum(self):
        return StepCurriculum()

    @contextlib.asynccontextmanager
    async def resources(self):
        if self.is_faulty:  # The engine, which alone uses inference mode, computes another model.
            silu = torch.nn.functional.silu
            torch.nn.functional.silu = lambda inputs, **options: (
                inputs.relu() if torch.is_inference_mode_enabled() else silu(inputs, **options)
            )
        yield

    async def play(self, table):
        winning_side = "heads" if self.is_faulty else table.chance("coin", SIDES)
        picker_reply = await table.ask("picker", "Name a side.", choices=SIDES)
        pattern = None if self.is_faulty else "[0-9]{2}"
        talker_reply = await table.ask("talker", "Say two digits.", pattern=pattern, max_tokens=4)
        hit_count = len(set(talker_reply.text) & set("01234e"))
        table.reward("talker", hit_count, illegal=not talker_reply.text.isdigit())
        if self.is_faulty:
            await self.inject_faults(table.task["step"], hit_count)
        return Outcome({"picker": float(picker_reply.text == winning_side)})

    async def inject_faults(self, step, hit_count):
        if step == 3 and hit_count:
            raise ValueError("an <b>injected</b> fault")
        if step > LAST_STEP:
            await asyncio.Event().wait()
        if step > LAST_STEP - 10:  # Slower than the learner under any machine load.
            rows = map(json.loads, Path(self.metrics_file).read_text().split("\n")[-4:-1])
            busy_seconds = statistics.median(
                row["seconds/step"] - row["seconds/waiting"] for row in rows
            )
            await asyncio.sleep(6 * busy_seconds)
