"""Games whose seats reason."""

from tiltyard import Game, Outcome, Table


class Ramble(Game):
    """Reasoning rarely fits the budget, and three of the ten chance outcomes crash."""

    roles = ("speaker",)

    async def play(self, table: Table) -> Outcome:
        fault = table.chance("fault", range(10))
        if fault < 2:
            raise KeyError(f"card {fault}")
        if fault == 2:
            raise ValueError("No judge.")
        reply = await table.ask("speaker", "Speak.", think=1, max_tokens=2)
        return Outcome({"speaker": reply.token_ids[0] % 2})


class CountedPennies(Game):
    roles = ("even", "odd")
    play_count = 0

    async def play(self, table: Table) -> Outcome:
        type(self).play_count += 1
        even, odd = [await table.ask(s, "Pick.", choices=["x", "y"], think=2) for s in self.roles]
        payoff = 1 if even.text == odd.text else -1
        return Outcome({"even": payoff, "odd": -payoff})
