from tiltyard import Game, Outcome, Table


class Liar(Game):
    """The liar sees a coin and names a side. The judge wins by telling truth from lie."""

    roles = ("liar", "judge")

    async def play(self, table: Table) -> Outcome:
        coin = table.chance("coin", ["heads", "tails"], weights=[2, 1])
        fact = f"The coin shows {coin}."
        table.secret(fact, known_to="liar")
        claim = await table.ask("liar", f"{fact} What do you claim?", choices=["heads", "tails"])
        table.log(f"The liar claims {claim.text}.")
        question = f"They claim {claim.text}. Is that true?"
        verdict = await table.ask("judge", question, choices=["true", "false"])
        table.log(fact)
        payoff = 1 if (verdict.text == "true") == (claim.text == coin) else -1
        return Outcome(rewards={"judge": payoff, "liar": -payoff}, tags={"coin": coin})
