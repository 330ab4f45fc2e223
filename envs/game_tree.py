"""Enumerates the trajectories of a small two-seat zero-sum game, by replaying it."""

import asyncio
import random
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NoReturn

from tiltyard.envs.episode_state import EpisodeState, is_zero_sum
from tiltyard.envs.game import Game
from tiltyard.envs.host import EpisodeHost
from tiltyard.envs.request_types import Reply, Request

MAX_TRAJECTORIES = 20_000
MAX_DECISIONS = 200
# A game that awaits only its asks makes a decision every few iterations of the event loop.
MAX_IDLE_ITERATIONS = 100

# ("ask", seat, seat turn) or ("chance", key, index of the call under that key).
DecisionPoint = tuple[str, str, int]


class NotEnumerableError(Exception):
    """The game has no exact analysis. The message completes "... because"."""


@dataclass(frozen=True)
class Trajectory:
    """One possible episode."""

    chance_probability: float
    """The joint probability of the task and the chance outcomes."""
    moves: tuple[tuple[Request, str], ...]
    returns: dict[str, float]


class _RejectingCallCache(dict[tuple[str, int], str]):
    """`Table.once` looks up its result here first, so raising here prevents the call."""

    def __init__(self, record_error: Callable[[str], NotEnumerableError]) -> None:
        self._record_error = record_error

    def get(self, call_id: tuple[str, int], default: object = None, /) -> NoReturn:
        raise self._record_error(f"each trajectory would repeat its call once({call_id[0]!r})")


class _ReplayHost(EpisodeHost[NotEnumerableError]):
    """Follows `decisions`. At any other point, takes the first option and records the others."""

    def __init__(
        self, decisions: dict[DecisionPoint, int], check_request: Callable[[Request], None]
    ) -> None:
        super().__init__(EpisodeState((), cached_calls=_RejectingCallCache(self._record_error)))
        self._check_request = check_request
        self._idle_iteration_count = 0
        self.decisions = decisions
        self.alternatives: list[tuple[int, DecisionPoint, int]] = []
        """(Number of earlier decisions, point, option that was not taken)."""
        self.chance_probability = 1.0

    async def compute_returns(
        self,
        game_class: type[Game],
        options: Mapping[str, Any],
        task: Mapping[str, Any] | None,
        resources: Any,
    ) -> dict[str, float]:
        """Play the trajectory, and return each seat's return, or raise `NotEnumerableError`."""

        async def play_game() -> None:
            try:
                await self._play_game(game_class, options, task, resources)
            except (Exception, SystemExit) as error:
                self._record_error(f"one trajectory raised {error!r}").__cause__ = error

        game_task = asyncio.create_task(play_game())
        try:
            while not self._result.done() and self._idle_iteration_count < MAX_IDLE_ITERATIONS:
                self._idle_iteration_count += 1
                await asyncio.sleep(0)
        finally:
            game_task.cancel()
        if not self._result.done():
            self._record_error("each trajectory would repeat its wait for a thread, a timer or I/O")
        if isinstance(result := self._result.result(), NotEnumerableError):
            raise result
        return result.returns

    def _record_error(self, reason: str) -> NotEnumerableError:
        """End the episode with an error for `reason`, and return that error."""
        self._end_episode(error := NotEnumerableError(reason))
        return error

    def _select_option(self, point: DecisionPoint, options: Sequence[int]) -> int:
        self._idle_iteration_count = 0
        if point not in self.decisions:
            if len(self.decisions) >= MAX_DECISIONS:
                raise self._record_error(
                    f"it is too large: an episode has over {MAX_DECISIONS} moves"
                )
            self.alternatives += [(len(self.decisions), point, option) for option in options[1:]]
            self.decisions[point] = options[0]
        return self.decisions[point]

    async def get_reply(self, request: Request) -> Reply:
        await asyncio.sleep(0)
        if request.choices is None:
            raise self._record_error(f"it asks {request.seat} for free text, without choices")
        if len(self.state.seats) > 2:
            raise self._record_error(f"it has more than two seats: {sorted(self.state.seats)}")
        try:
            self._check_request(request)
        except NotEnumerableError as error:
            raise self._record_error(str(error)) from None
        point = ("ask", request.seat, request.seat_turn)
        return Reply(request.choices[self._select_option(point, range(len(request.choices)))])

    def sample_index(self, key: str, call_index: int, weights: Sequence[float]) -> int:
        index = self._select_option(
            ("chance", key, call_index),
            [option for option, weight in enumerate(weights) if weight > 0],
        )
        self.chance_probability *= weights[index] / sum(weights)
        return index

    def create_rng(self, key: str) -> random.Random:
        raise self._record_error(f"it samples from rng({key!r}); only chance() can be enumerated")


async def enumerate_trajectories(
    game_class: type[Game],
    options: Mapping[str, Any],
    tasks: Sequence[Mapping[str, Any] | None] = (None,),
    resources: Any = None,
    check_request: Callable[[Request], None] = lambda request: None,
) -> list[Trajectory]:
    """Return every trajectory, with `tasks` equally likely.

    Raise `NotEnumerableError` in the first trajectory that rules out exact exploitability.
    `check_request` is called with each request, and may raise it too.
    """
    if not game_class.replayable:
        raise NotEnumerableError("it is not replayable")
    trajectories: list[Trajectory] = []
    # Breadth first: early decisions have large subtrees, so an oversized game is detected soon.
    pending: deque[tuple[Mapping[str, Any] | None, Iterable[tuple[DecisionPoint, int]]]]
    pending = deque((task, ()) for task in tasks)
    while pending:
        task, decision_prefix = pending.popleft()
        host = _ReplayHost(dict(decision_prefix), check_request)
        returns = await host.compute_returns(game_class, options, task, resources)
        seats = {*returns, *(trajectories[0].returns if trajectories else ())}
        if len(returns) != 2 or len(seats) != 2:
            raise NotEnumerableError(f"it does not always have the same two seats: {sorted(seats)}")
        if not is_zero_sum(*returns.values()):
            raise NotEnumerableError(f"it is not zero-sum: one trajectory returns {returns}")
        moves = tuple(
            (request, reply.text)
            for request in host.state.requests
            if (reply := host.state.replies.get((request.seat, request.seat_turn)))
        )
        trajectories.append(Trajectory(host.chance_probability / len(tasks), moves, returns))
        if len(trajectories) + len(pending) + len(host.alternatives) > MAX_TRAJECTORIES:
            raise NotEnumerableError(
                f"it is too large: it has over {MAX_TRAJECTORIES:,} trajectories"
            )
        decision_path = list(host.decisions.items())
        pending += [
            (task, chain(islice(decision_path, depth), [(point, option)]))
            for depth, point, option in host.alternatives
        ]
    return trajectories
