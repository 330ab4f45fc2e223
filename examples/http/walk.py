from typing import Any

from tiltyard import HttpGame, Outcome, Reply


class Walk(HttpGame):
    """Walk to the goal in few steps."""

    tasks_are_levels = True
    global_state: bool = False

    def tasks(self, split: str) -> list[dict]:
        return [{"id": f"{split}-{distance}", "distance": distance} for distance in (1, 2)]

    def prompt(self, observations: list, replies: list) -> str:
        walk = observations[-1]
        return f"The goal is on your {'left' if walk['goal'] < walk['at'] else 'right'}. Which way?"

    def restriction(self, observation: dict) -> dict:
        return {"choices": ["left", "right"]}

    def action(self, reply: Reply, observation: dict) -> dict:
        return {"move": -1 if reply.text == "left" else 1}

    def outcome(self, state: dict) -> Outcome:
        scores = {"player": float(state["at"] == state["goal"])}
        tags = {"distance": str(self.task["distance"])}
        return Outcome(scores, scores=scores, metrics={"steps": state["steps"]}, tags=tags)

    async def snapshot(self, server: Any) -> dict:
        return await self.state(server)

    async def restore(self, server: Any, snapshot: dict) -> None:
        await server.post("/load", {"episode_id": server.episode_id, "walk": snapshot})
