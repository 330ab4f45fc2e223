"""Plays one episode, and decides whether a reply can have caused its failure."""

import asyncio
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tiltyard.configs.schema import RolloutConfig
from tiltyard.envs.episode_context import episode_timer
from tiltyard.envs.episode_state import EpisodeState
from tiltyard.envs.failures import UnscoredError, is_raised_through, is_unscored_error
from tiltyard.envs.game import Game, Outcome
from tiltyard.envs.host import EpisodeHost, format_await_stack
from tiltyard.envs.request_types import PromptTooLong, Reply, Request
from tiltyard.envs.seeds import derive_seed
from tiltyard.records.episodes import Group
from tiltyard.rollout.branching import BranchSpec
from tiltyard.rollout.engines.base import EngineError
from tiltyard.rollout.players.model_player import SampledReply
from tiltyard.rollout.players.router import PlayerRouter
from tiltyard.rollout.record_builder import DroppedEpisode, build_episode_records
from tiltyard.rollout.watchdog import parse_reply_count, reply_counter
from tiltyard.specs.group_spec import GroupSpec

ENGINES_PACKAGE = EngineError.__module__.rpartition(".")[0]


class _EpisodeTimer:
    """Calls `on_timeout` after `timeout_seconds`, not counting the time in which it is paused."""

    def __init__(self, timeout_seconds: float, on_timeout: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_timeout = on_timeout
        self._handle = self._loop.call_later(timeout_seconds, on_timeout)
        self._remaining_seconds = timeout_seconds
        self._pause_count = 0

    def pause(self) -> None:
        if not self._pause_count:
            self._remaining_seconds = self._handle.when() - self._loop.time()
            self._handle.cancel()
        self._pause_count += 1

    def resume(self) -> None:
        self._pause_count -= 1
        if not self._pause_count:
            self._handle = self._loop.call_later(self._remaining_seconds, self._on_timeout)


class EpisodeRunner(EpisodeHost[DroppedEpisode | EngineError]):
    """Hosts one episode with live players, under the limits of `rollout_config`."""

    def __init__(
        self,
        rollout_config: RolloutConfig,
        router: PlayerRouter,
        group_spec: GroupSpec,
        episode_index: int,
        branch_spec: BranchSpec,
    ) -> None:
        super().__init__(
            branch_spec.trunk_state.create_branch(branch_spec.branch_turn)
            if branch_spec.trunk_state
            else EpisodeState(tuple(group_spec.lineup)),
            group_spec.seed,
        )
        self._config = rollout_config
        self._router = router
        self._group_spec = group_spec
        self._episode_index = episode_index
        self._branch_spec = branch_spec
        trunk_prefix = (
            branch_spec.trunk_state.requests[: branch_spec.branch_turn]
            if branch_spec.trunk_state
            else []
        )
        self._trunk_requests = {
            (request.seat, request.seat_turn): request for request in trunk_prefix
        }
        self._sampled_replies: dict[tuple[str, int], SampledReply] = {}
        self._request_count = 0
        self._request_tasks: set[asyncio.Task[Any] | None] = set()
        self._timer = _EpisodeTimer(rollout_config.timeout_seconds, self._on_timeout)
        self._game_task: asyncio.Task[None] | None = None
        self._stall_message: str | None = None

    async def play_episode(
        self, game_class: type[Game], resources: Any, stall_message: str | None = None
    ) -> Group:
        """Return a group with this one episode and its turns. Raise only `EngineError`.

        With `stall_message`, the episode has blocked another worker, whose replies are lost. They
        are sampled again, and the episode is dropped before the game gets the last one.
        """
        self._stall_message = stall_message
        reply_counter.set(self._sampled_replies.__len__)
        self._game_task = asyncio.create_task(self._run_game(game_class, resources))
        try:
            result = await self._result
        finally:
            self._timer.pause()
            self.state.exit_stack.close()
            for task in filter(None, (self._game_task, *self._request_tasks)):
                task.cancel()
        if isinstance(result, EngineError):
            raise result
        # The trunk got past its branch turn with the same replies, so they are not the cause.
        is_replaying = len(self.state.requests) <= self._branch_spec.branch_turn
        # An agent whose client timed out on a slow engine may then fail in any way.
        faults = self.state.faults.values()
        has_only_unscored_faults = bool(faults) and all(map(is_unscored_error, faults))
        if isinstance(result, DroppedEpisode) and (is_replaying or has_only_unscored_faults):
            result = replace(result, is_penalized=False)
        return build_episode_records(
            self._group_spec,
            self._episode_index,
            self._branch_spec,
            self.state,
            self._sampled_replies,
            result,
        )

    async def _run_game(self, game_class: type[Game], resources: Any) -> None:
        episode_timer.set(self._timer)
        try:
            self._stop_before_stall()
            if (
                not game_class.replayable
                and len(self.state.requests) < self._branch_spec.branch_turn
            ):
                raise ValueError(
                    "The game is not replayable, so it can branch only where it has just called "
                    "table.mark(). Mark its state before each ask, or turn branching off."
                )
            await self._play_game(
                game_class, self._group_spec.options, self._group_spec.task, resources
            )
        except BaseException as error:  # A game's sys.exit() or stray cancellation is a crash too.
            self._end_episode(_describe_crash(error))

    async def get_reply(self, request: Request) -> Reply:
        self._request_count += 1
        if self._request_count > (max_asks := self._config.max_asks):
            message = f"The episode asked more than rollout.max_asks ({max_asks}) times."
            self._end_episode(DroppedEpisode("too_many_asks", message, is_penalized=True))
        turn = (request.seat, request.seat_turn)
        if turn not in self._trunk_requests and self._is_past_branch_limit(request):
            await self._truncate_episode()
        self._request_tasks.add(task := asyncio.current_task())
        self._timer.pause()
        try:
            # Scripts reply without awaiting, so a scripted game would otherwise never yield.
            await asyncio.sleep(0)
            if self._result.done():
                raise asyncio.CancelledError
            if turn in self._trunk_requests and (reply := self._get_trunk_reply(request)):
                return reply
            seed = derive_seed(self._group_spec.sampling_seed, self._episode_index, *turn)
            sampled = self._sampled_replies[turn] = await self._router.generate_reply(request, seed)
            self._stop_before_stall()
            return replace(sampled.reply, prompt_tokens=len(sampled.prompt_ids))
        except PromptTooLong:
            raise
        except Exception as error:
            self._end_episode(error if isinstance(error, EngineError) else _describe_crash(error))
            raise asyncio.CancelledError from None
        finally:
            self._timer.resume()
            self._request_tasks.discard(task)

    def _stop_before_stall(self) -> None:
        """Drop the episode if it has as many replies as when it blocked a worker."""
        if message := self._stall_message:
            reply_count = parse_reply_count(message) if self._group_spec.is_training else 0
            if len(self._sampled_replies) >= reply_count:
                self._end_episode(DroppedEpisode("blocked", message, is_penalized=reply_count > 0))
                raise asyncio.CancelledError

    def _get_trunk_reply(self, request: Request) -> Reply | None:
        """Return the trunk's reply to `request`, or None if it got none, as on `PromptTooLong`."""
        turn = (request.seat, request.seat_turn)
        trunk_request = self._trunk_requests[turn]
        if (request.messages, request.choices) != (trunk_request.messages, trunk_request.choices):
            raise UnscoredError(
                f"On a replay, {request.seat}'s request {request.seat_turn} differs from the "
                "trunk's, so the game cannot branch. Run `tiltyard check` on it."
            )
        return (
            self._branch_spec.trunk_state.replies.get(turn)
            if self._branch_spec.trunk_state
            else None
        )

    def _is_past_branch_limit(self, request: Request) -> bool:
        """Return whether `request` exceeds the branch's `max_request_count` or `horizon`."""
        branch_spec = self._branch_spec
        if branch_spec.max_request_count is not None:
            return not any(
                request is allowed
                for allowed in self.state.requests[: branch_spec.max_request_count]
            )
        if branch_spec.horizon is None or self._group_spec.lineup[request.role].kind != "policy":
            return False
        trunk_turn_count = sum(seat == request.seat for seat, _ in self._trunk_requests)
        return request.seat_turn - trunk_turn_count >= branch_spec.horizon

    async def _truncate_episode(self) -> None:
        """End the episode with the rewards so far, once pending requests and calls complete."""
        await asyncio.sleep(0)
        while self._request_tasks or self.state.pending_call_count:
            await asyncio.sleep(0.001)
        try:
            self._end_episode(self.state.apply_outcome(Outcome(scores={}, truncated=True)))
        except (ValueError, UnscoredError) as error:
            self._end_episode(_describe_crash(error))
        raise asyncio.CancelledError

    def _on_timeout(self) -> None:
        stack = format_await_stack(self._game_task) if self._game_task else ""
        timeout_seconds = self._config.timeout_seconds
        message = (
            f"The episode ran past rollout.timeout_seconds ({timeout_seconds:g}), waiting at:\n"
            f"{stack}"
        )
        self._end_episode(DroppedEpisode("timeout", message, is_penalized=True))


def _describe_crash(error: BaseException) -> DroppedEpisode:
    message = "".join(traceback.format_exception(error))
    if isinstance(error, FileNotFoundError):
        message += "Workers get only the game's code. List its data files in game.files.\n"
    is_from_engine = is_raised_through(error, [ENGINES_PACKAGE])
    return DroppedEpisode("crash", message, not (is_from_engine or is_unscored_error(error)))
