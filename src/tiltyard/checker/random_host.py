"""Plays one episode with the random player, and delivers its replies in a given order."""

import asyncio
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tiltyard.envs.episode_state import EpisodeState, ScoredOutcome
from tiltyard.envs.game import Game
from tiltyard.envs.host import EpisodeHost, format_await_stack
from tiltyard.envs.request_types import Reply, Request
from tiltyard.envs.scripted_players import (
    compute_script_probabilities,
    create_random_script,
    sample_reply,
)
from tiltyard.envs.seeds import create_rng

FIFO_ORDER, LIFO_ORDER = "as asked", "last first"
MAX_REQUEST_COUNT = 10_000
# Iterations of the event loop between two replies, in which the game can make its next requests.
LOOP_ITERATIONS_PER_REPLY = 8
WORDS = ("I", "vote", "for", "yes", "no", "7", "-1.5", "{", '"so"', "café", "好", "<b>", "\n", "?")


@dataclass(frozen=True)
class ContractViolation:
    cause: str
    """Completes "The game ..."."""
    evidence: str
    fix: str


@dataclass(frozen=True)
class EpisodeSpec:
    """Every input that an episode may depend on. `seed` also determines the replies."""

    game_class: type[Game]
    options: Mapping[str, Any]
    seed: int
    task: Mapping[str, Any] | None
    resources: Any = None
    cached_calls: dict[tuple[str, int], str] = field(default_factory=dict)
    """The results of `Table.once`, which the first run computes and replays reuse."""


@dataclass(frozen=True)
class CheckedEpisode:
    """One run of an `EpisodeSpec`."""

    state: EpisodeState
    result: ScoredOutcome | ContractViolation
    has_simultaneous_requests: bool


def format_turn(seat: str, seat_turn: int) -> str:
    return f"turn {seat_turn} of seat {seat!r}"


class RandomHost(EpisodeHost[ContractViolation]):
    """Hosts one episode. `order` is `FIFO_ORDER`, `LIFO_ORDER`, or else the seed of a shuffle."""

    def __init__(self, spec: EpisodeSpec, order: str) -> None:
        super().__init__(EpisodeState((), cached_calls=dict(spec.cached_calls)), spec.seed)
        self._spec = spec
        self._order = order
        self._pending_deliveries: list[asyncio.Event] = []
        self._request_event = asyncio.Event()
        self._has_simultaneous_requests = False

    async def play_episode(self, timeout_seconds: float) -> CheckedEpisode:
        existing_tasks = asyncio.all_tasks()
        game_task, delivery_task = (
            asyncio.create_task(self._run_game()),
            asyncio.create_task(self._deliver_replies()),
        )
        await asyncio.wait([self._result], timeout=timeout_seconds)
        if not self._result.done():
            self._end_episode(self._describe_timeout(game_task, timeout_seconds))
        # A task that the episode started may belong to the resources, like a connection's reader.
        has_resources = self._spec.resources is not None
        for task in (
            {game_task, delivery_task} if has_resources else asyncio.all_tasks() - existing_tasks
        ):
            task.cancel()
        self._spec.cached_calls.update(
            {(key, call_index): result for _, key, call_index, result in self.state.calls}
        )
        return CheckedEpisode(self.state, self._result.result(), self._has_simultaneous_requests)

    async def get_reply(self, request: Request) -> Reply:
        if len(self.state.requests) > MAX_REQUEST_COUNT:
            evidence = (
                f"It asked more than {MAX_REQUEST_COUNT:,} times. {self._describe_progress()}"
            )
            fix = "Cap the turns, and return Outcome(truncated=True) at the cap."
            self._end_episode(ContractViolation("never ends", evidence, fix))
        self._pending_deliveries.append(delivery := asyncio.Event())
        self._request_event.set()
        await delivery.wait()
        try:
            return self._sample_random_reply(request)
        except Exception as error:
            self._end_episode(
                self._describe_crash(error, "Correct, or add, the game's script named 'random'.")
            )
            raise asyncio.CancelledError from None

    async def _run_game(self) -> None:
        try:
            await self._play_game(
                self._spec.game_class, self._spec.options, self._spec.task, self._spec.resources
            )
        except BaseException as error:  # A game's sys.exit() or stray cancellation is a crash too.
            self._end_episode(self._describe_game_error(error))

    async def _deliver_replies(self) -> None:
        rng = create_rng(self._spec.seed, "latency", self._order)
        while not self._result.done():
            await self._request_event.wait()
            for _ in range(LOOP_ITERATIONS_PER_REPLY):
                await asyncio.sleep(0)
            pending_count = len(self._pending_deliveries)
            self._has_simultaneous_requests |= pending_count > 1
            index = {FIFO_ORDER: 0, LIFO_ORDER: -1}.get(self._order, rng.randrange(pending_count))
            self._pending_deliveries.pop(index).set()
            if not self._pending_deliveries:
                self._request_event.clear()

    def _sample_random_reply(self, request: Request) -> Reply:
        """Return the random player's reply, or random `WORDS` if the game has no script for it."""
        rng = create_rng(self._spec.seed, "reply", request.seat, request.seat_turn)
        try:
            probabilities = compute_script_probabilities(
                create_random_script(self._game), request, rng
            )
        except ValueError:
            if (
                request.choices
                or request.pattern
                or request.schema is not None
                or "random" in self._game.scripts
            ):
                raise
            # The tag prevents a reply that is declared secret from matching another by chance.
            words = [*rng.choices(WORDS, k=rng.randrange(12)), f"w{rng.getrandbits(40):010x}"]
            return Reply(" ".join(rng.sample(words, len(words))))
        return sample_reply(request, probabilities, rng)

    def _describe_progress(self) -> str:
        """Return a sentence that names the last request and its reply."""
        if not self.state.requests:
            return "No seat had been asked."
        request = self.state.requests[-1]
        reply = self.state.replies.get((request.seat, request.seat_turn))
        reply_clause = f", which replied {reply.text!r:.200}" if reply else ""
        return f"The last ask was {format_turn(request.seat, request.seat_turn)}{reply_clause}."

    def _describe_game_error(self, error: BaseException) -> ContractViolation:
        """Classify an `error` of `_play_game` as a crash, an agent's fault or a bad outcome."""
        if not self._has_game_returned:
            fix = "Correct that line. If a bad reply led to it, score the reply instead of raising."
            return self._describe_crash(error, fix)
        cause, fix = (
            ("crashes", "Correct the agent's request. In training, this drops the episode.")
            if self.state.faults
            else (
                "returns a bad outcome",
                "Return an Outcome with finite numbers, for seats that are at the table.",
            )
        )
        return ContractViolation(cause, f"{error} {self._describe_progress()}", fix)

    def _describe_crash(self, error: BaseException, fix: str) -> ContractViolation:
        """Return a violation with the traceback of `error`, without this host's leading frames."""
        game_traceback = error.__traceback__
        while game_traceback and game_traceback.tb_frame.f_locals.get("self") is self:
            game_traceback = game_traceback.tb_next
        trace = "".join(traceback.format_exception(type(error), error, game_traceback, limit=-8))
        return ContractViolation("crashes", f"{self._describe_progress()}\n{trace.rstrip()}", fix)

    def _describe_timeout(
        self, game_task: asyncio.Task[None], timeout_seconds: float
    ) -> ContractViolation:
        evidence = (
            f"{self._describe_progress()} After {timeout_seconds:g} s it was waiting at:\n"
            f"{format_await_stack(game_task)}"
        )
        fix = "Make every await and every loop end. If the game is only slow, raise --seconds."
        return ContractViolation("never ends", evidence, fix)
