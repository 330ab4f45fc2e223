"""Runs one episode of a game, for training, for the checker and for enumeration."""

import asyncio
import random
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from tiltyard.envs.episode_state import EpisodeState, ScoredOutcome
from tiltyard.envs.game import Game
from tiltyard.envs.seeds import create_rng
from tiltyard.envs.table import Host, Table


class SeededHost:
    """Derives all of an episode's randomness from `game_seed`."""

    def __init__(self, game_seed: int) -> None:
        self._game_seed = game_seed

    def sample_index(self, key: str, call_index: int, weights: Sequence[float]) -> int:
        return create_rng(self._game_seed, "chance", key, call_index).choices(
            range(len(weights)), weights
        )[0]

    def create_rng(self, key: str) -> random.Random:
        return create_rng(self._game_seed, "rng", key)


class EpisodeHost[Failure](SeededHost, Host):
    """Plays one episode into `state`. A subclass implements `get_reply` and handles errors.

    The episode's result is the first `ScoredOutcome` or `Failure` passed to `_end_episode`. A
    failure is stored outside the game's task, so a game that catches an error cannot hide it.
    """

    def __init__(self, state: EpisodeState, game_seed: int = 0) -> None:
        super().__init__(game_seed)
        self.state = state
        self._has_game_returned = False
        self._result: asyncio.Future[ScoredOutcome | Failure] = asyncio.Future()

    async def _play_game(
        self,
        game_class: type[Game],
        options: Mapping[str, Any],
        task: Mapping[str, Any] | None,
        resources: Any,
    ) -> None:
        """Construct and play the game, and end the episode with its scored outcome.

        If `state.roles` is empty, the game's roles are used. Errors of the game propagate. So do
        those of `EpisodeState.apply_outcome`, which are raised after `_has_game_returned` is set.
        """
        self._game = game_class(**options)
        self.state.roles = self.state.roles or self._game.roles
        with self.state.exit_stack:
            outcome = await self._game.play(Table(self, self.state, task, resources))
        self._has_game_returned = True
        self._end_episode(self.state.apply_outcome(outcome))

    def _end_episode(self, result: ScoredOutcome | Failure) -> None:
        if not self._result.done():
            self._result.set_result(result)


def format_await_stack(task: asyncio.Task[Any]) -> str:
    """Format the game's chain of awaits in `task`, as in a traceback.

    The first two frames, the coroutine of `task` and `EpisodeHost._play_game`, are omitted.
    """
    frames = []
    coroutine: Any = task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        coroutine = coroutine.cr_await
    return "".join(traceback.StackSummary.extract(iter(frames[2:])).format()).rstrip()
