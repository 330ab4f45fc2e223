import asyncio

from tiltyard import Game, Outcome, Table


class Pennies(Game):
    """Two seats name a side at once; `even` wins on a match."""

    roles = ("even", "odd")
    stake: float = 1.0

    async def play(self, table: Table) -> Outcome:
        sides = ["heads", "tails"]
        even, odd = await asyncio.gather(
            table.ask("even", "Name a side. You win on a match.", choices=sides),
            table.ask("odd", "Name a side. You win on a mismatch.", choices=sides),
        )
        payoff = self.stake if even.text == odd.text else -self.stake
        return Outcome(rewards={"even": payoff, "odd": -payoff})
