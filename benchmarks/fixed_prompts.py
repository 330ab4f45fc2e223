"""The game and the reward of `against_trl.py`."""

from collections.abc import Sequence

from tiltyard import Game, Outcome, Table


def compute_reward(reply_ids: Sequence[int]) -> float:
    """Return a reward that varies within every group, so that no trainer can skip a reply."""
    return sum(reply_ids) % 1_000_003 / 1_000_003


class FixedPrompts(Game):
    roles = ("writer",)
    prompts: list[str]

    def tasks(self, split: str) -> list[dict[str, int]]:
        return [{"id": index} for index in range(len(self.prompts))]

    async def play(self, table: Table) -> Outcome:
        reply = await table.ask("writer", self.prompts[table.task["id"]])
        return Outcome({"writer": compute_reward(reply.token_ids)})
