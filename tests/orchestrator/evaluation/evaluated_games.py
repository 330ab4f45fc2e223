"""Games for the tests of evaluation."""

from tiltyard import Game, Outcome

SIDES = ["heads", "tails"]


class Quiz(Game):
    """Task `n` pays `n`. It crashes from `first_crash` on."""

    roles = ("a",)
    train_range: tuple[int, int] = (100, 104)
    eval_range: tuple[int, int] = (0, 10)
    first_crash: int = 1000

    def tasks(self, split):
        bounds = self.train_range if split == "train" else self.eval_range
        return [{"id": f"{split}-{number}", "number": number} for number in range(*bounds)]

    async def play(self, table):
        reply, number = await table.ask("a", "Pick.", choices=SIDES), table.task["number"]
        if table.task["id"].startswith("eval") and number >= self.first_crash:
            raise RuntimeError("a bug")
        return Outcome({"a": float(reply.text == "tails")}, metrics={"number": number})


class Levels(Quiz):
    tasks_are_levels = True


class AlwaysZero:
    def next(self, rng):
        return {"id": "generated", "number": 0}

    def observe(self, group):
        pass


class Generated(Quiz):
    def curriculum(self):
        return AlwaysZero()


class Race(Game):
    """A seat wins if it alone says tails."""

    roles = ("a", "b")

    async def play(self, table):
        a, b = [(await table.ask(seat, "Pick.", choices=SIDES)).text == "tails" for seat in "ab"]
        return Outcome({"a": a - b, "b": b - a})


class Ramble(Game):
    roles = ("a",)

    async def play(self, table):
        prompt = "Say a thing. " * table.chance("length", range(1, 8))
        return Outcome({"a": len((await table.ask("a", prompt, max_tokens=12)).text)})


def count_characters(completions, **_):
    return [len(completion) for completion in completions]
