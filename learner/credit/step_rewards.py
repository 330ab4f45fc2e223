"""Builds the rewards that credit rules see, in which neither a crash nor a skipped step pays."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import filterfalse
from statistics import fmean

from tiltyard.envs.failures import SKIPPED_STEPS_KEY
from tiltyard.learner.credit.return_to_go import compute_returns_to_go
from tiltyard.learner.credit.role_history import RoleHistory
from tiltyard.records.episodes import OK, TRUNK, Episode, Group, Reward, Seat, Turn
from tiltyard.records.rewards import SeatRewards

# A game's label and a role.
RoleKey = tuple[str, str]
# An episode's id and a seat.
SeatKey = tuple[str | None, str]


@dataclass(frozen=True)
class Trajectory:
    """One seat's turns and rewards in one episode."""

    episode: Episode
    seat: Seat
    turns: list[Turn]
    rewards: SeatRewards
    episode_count: int
    """The number of scored episodes that contain `turns`. Only an opening has more than 1."""


def count_scored_episodes(episode: Episode, continuation_count: int) -> int:
    """Return how many episodes `episode` adds to the loss's divisor.

    A penalized opening counts for the `continuation_count` episodes that would have continued it.
    """
    if episode.penalized_seats:
        return 1 if episode.parent_episode_id else continuation_count
    return int(episode.status == OK)


class StepRewards:
    """The rewards of one player's seats in one step."""

    def __init__(
        self, groups: Sequence[Group], player: str, histories: defaultdict[RoleKey, RoleHistory]
    ) -> None:
        """Update the `lowest_step_reward` of `histories`, which the other methods depend on."""
        self._player, self._histories = player, histories
        self._episodes = sorted((e for g in groups for e in g.episodes), key=lambda e: e.episode_id)
        self._turns: dict[SeatKey, list[Turn]] = defaultdict(list)
        for turn in sorted((t for g in groups for t in g.turns), key=lambda t: t.seat_turn):
            self._turns[turn.episode_id, turn.seat].append(turn)
        self._step_rewards: dict[RoleKey, list[float]] = {}
        """The earlier `lowest_step_reward`, and the candidates for the new one."""
        for episode, seat in self._iter_seats():
            turns = self._turns[episode.episode_id, seat.seat]
            step_rewards = [math.fsum(r.value for r in t.rewards if not r.illegal) for t in turns]
            if step_rewards:
                step_rewards[-1] += min(0.0, _sum_outcome_rewards(episode, seat))
                history = histories[key := (episode.game, seat.role)]
                values = self._step_rewards.setdefault(key, [history.lowest_step_reward])
                values += step_rewards
                history.lowest_step_reward = min(history.lowest_step_reward, *step_rewards)

    def discard_outliers(self) -> None:
        """Recompute each `lowest_step_reward` without outliers. Call this last."""
        for key, values in self._step_rewards.items():
            history = self._histories[key]
            history.lowest_step_reward = min([0.0, *filterfalse(history.is_outlier, values)])

    def observe_returns(self, discount: float) -> dict[RoleKey, list[float]]:
        """Update each history's `lowest_return`, and return the player's finished returns.

        Those exclude skip costs, which would make an outlier's size the role's usual one.
        """
        returns: dict[RoleKey, list[float]] = defaultdict(list)
        for episode in (episode for episode in self._episodes if episode.status == OK):
            for seat in episode.seats:
                values = [self._compute_full_return(episode, seat)]
                if seat.player == self._player:
                    rewards = self._build_rewards(episode, seat)
                    returns[episode.game, seat.role].append(
                        self._compute_plain_return(episode, seat)
                    )
                    values += [rewards.total, *compute_returns_to_go(rewards, discount)]
                history = self._histories[episode.game, seat.role]
                history.lowest_return = min(history.lowest_return, *values)
        return returns

    def iter_trajectories(self, continuation_count: int) -> Iterator[Trajectory]:
        """Yield the player's scored seats, and those of the trunks that scored seats continue."""
        # A trunk trains only if its continuations are in its own group, on their mean return.
        continuations: dict[tuple[str, str | None], list[Episode]] = defaultdict(list)
        for episode in self._episodes:
            continuations[episode.group_id, episode.parent_episode_id].append(episode)

        for episode, seat in self._iter_seats():
            turns = self._turns[episode.episode_id, seat.seat]
            if _is_scored(episode, seat):
                count = count_scored_episodes(episode, continuation_count)
                yield Trajectory(episode, seat, turns, self._build_rewards(episode, seat), count)
            elif episode.status == TRUNK:
                returns = [
                    self._compute_full_return(leaf, seat)
                    for leaf in continuations[episode.group_id, episode.episode_id]
                    if _is_scored(leaf, seat)
                ]
                if returns:
                    rewards = SeatRewards(self._build_rewards(episode, seat).turns, fmean(returns))
                    yield Trajectory(episode, seat, turns, rewards, len(returns))

    def _iter_seats(self) -> Iterator[tuple[Episode, Seat]]:
        return (
            (e, seat) for e in self._episodes for seat in e.seats if seat.player == self._player
        )

    def _build_rewards(self, episode: Episode, seat: Seat) -> SeatRewards:
        """Return the rewards of `seat`. In a branch, they exclude those of the trunk's turns."""
        history = self._histories[episode.game, seat.role]
        turn_rewards = [
            math.fsum(reward.value + _compute_skip_cost(reward, history) for reward in turn.rewards)
            for turn in self._turns[episode.episode_id, seat.seat]
        ]
        if episode.status == OK and not episode.parent_episode_id:
            return SeatRewards(tuple(turn_rewards), self._compute_full_return(episode, seat))
        total = math.fsum([*turn_rewards, _sum_outcome_rewards(episode, seat)])
        if seat.seat not in episode.penalized_seats:
            return SeatRewards(tuple(turn_rewards), total)
        penalty = history.compute_penalty(total)
        if turn_rewards:  # So that a rule that reads only `turns` sees the penalty too.
            turn_rewards[-1] = penalty - math.fsum(turn_rewards[:-1])
        return SeatRewards(tuple(turn_rewards), penalty, is_penalized=True)

    def _compute_plain_return(self, episode: Episode, seat: Seat) -> float:
        """Return the `total` of `_build_rewards` for a finished episode, without skip costs."""
        if not episode.parent_episode_id:
            return episode.returns.get(seat.seat, 0.0)
        turns = self._turns[episode.episode_id, seat.seat]
        turn_total = math.fsum(reward.value for turn in turns for reward in turn.rewards)
        return turn_total + _sum_outcome_rewards(episode, seat)

    def _compute_full_return(self, episode: Episode, seat: Seat) -> float:
        """Return the return of `seat`, including the rewards of the trunk's turns."""
        history = self._histories[episode.game, seat.role]
        rewards = [
            reward
            for episode_id in (episode.parent_episode_id, episode.episode_id)
            for turn in self._turns[episode_id, seat.seat]
            for reward in turn.rewards
        ]
        skip_cost = math.fsum(_compute_skip_cost(reward, history) for reward in rewards)
        if seat.seat not in episode.penalized_seats:
            return episode.returns.get(seat.seat, 0.0) + skip_cost
        turn_total = math.fsum(reward.value for reward in rewards)
        return history.compute_penalty(turn_total + skip_cost + _sum_outcome_rewards(episode, seat))


def _is_scored(episode: Episode, seat: Seat) -> bool:
    return episode.status == OK or seat.seat in episode.penalized_seats


def _sum_outcome_rewards(episode: Episode, seat: Seat) -> float:
    return math.fsum(reward.value for reward in episode.rewards if reward.seat == seat.seat)


def _compute_skip_cost(reward: Reward, history: RoleHistory) -> float:
    """Return what `reward` must add, so that the steps that it replaces would have paid more."""
    match json.loads(reward.details) if reward.illegal and reward.details else None:
        case dict(details) if isinstance(step_count := details.get(SKIPPED_STEPS_KEY), int):
            cost = step_count * history.lowest_step_reward
            return cost if cost <= reward.value else 0.0
    return 0.0
