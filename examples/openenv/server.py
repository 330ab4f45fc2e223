"""A room to bring to 20 degrees, as an OpenEnv environment. It does not depend on Tiltyard."""

import random
from typing import Literal

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Switch(Action):
    mode: Literal["heat", "cool"]


class Reading(Observation):
    room: str


class Room(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    degrees = 20

    def reset(self, seed: int | None = None) -> Reading:
        self.degrees = random.Random(seed).choice([18, 19, 21, 22])
        return self.make_reading(None)

    def step(self, action: Switch) -> Reading:
        old_distance = abs(self.degrees - 20)
        self.degrees += 1 if action.mode == "heat" else -1
        return self.make_reading(old_distance - abs(self.degrees - 20))

    def make_reading(self, reward: int | None) -> Reading:
        room = "too cold" if self.degrees < 20 else "too hot" if self.degrees > 20 else "fine"
        return Reading(room=room, reward=reward, done=room == "fine")

    @property
    def state(self) -> State:
        return State(degrees=self.degrees)


app = create_fastapi_app(Room, Switch, Reading, max_concurrent_envs=16)

if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=8000, log_level="warning")
