"""Converts the state of a finished episode into records."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace

from tiltyard.envs.episode_state import EpisodeState, ScoredOutcome
from tiltyard.envs.request_types import Message, Request, to_json
from tiltyard.records.episodes import (
    CachedCall,
    ChanceOutcome,
    ChatMessage,
    Episode,
    Event,
    Group,
    Reward,
    Seat,
    Turn,
)
from tiltyard.rollout.branching import BranchSpec
from tiltyard.rollout.players.model_player import SampledReply
from tiltyard.specs.group_spec import GroupSpec


@dataclass(frozen=True)
class DroppedEpisode:
    cause: str
    error: str
    is_penalized: bool = False
    """Whether a reply can have caused the failure."""


def build_episode_records(
    group_spec: GroupSpec,
    index: int,
    branch_spec: BranchSpec,
    state: EpisodeState,
    replies: Mapping[tuple[str, int], SampledReply],
    outcome: ScoredOutcome | DroppedEpisode,
) -> Group:
    """Return a group that holds only this episode. A branch has only the turns that it played.

    `replies` is keyed by seat and seat turn.
    """
    episode_id = group_spec.get_episode_id(index)
    seats = {
        name: Seat(name, role, group_spec.lineup[role].use, group_spec.versions.get(role))
        for name, role in state.seats.items()
    }
    rewards: dict[tuple[str, int] | None, list[Reward]] = defaultdict(list)
    for entry in state.reward_entries:
        details = None if entry.details is None else to_json(entry.details)
        turn_key = None if entry.seat_turn is None else (entry.seat, entry.seat_turn)
        rewards[turn_key].append(
            Reward(entry.seat, entry.value, entry.reason, entry.illegal, details)
        )

    turns = tuple(
        build_turn(episode_id, turn_index, seats[request.seat], request, sampled, rewards[key])
        for turn_index, request in enumerate(state.requests)
        for key in [(request.seat, request.seat_turn)]
        if (sampled := replies.get(key))
    )
    episode = Episode(
        episode_id=episode_id,
        group_id=group_spec.group_id,
        step=group_spec.eval_version or group_spec.step,
        split=group_spec.split,
        game=group_spec.label,
        seed=group_spec.seed,
        task=None if group_spec.task is None else to_json(group_spec.task),
        seats=tuple(seats.values()),
        parent_episode_id=branch_spec.trunk_id,
        branch_turn=branch_spec.branch_turn if branch_spec.trunk_id else None,
        rewards=tuple(rewards[None]),
        events=tuple(Event(*event) for event in state.events),
        calls=tuple(CachedCall(key, result) for _, key, _, result in state.calls),
        draws=tuple(ChanceOutcome(*chance_outcome) for chance_outcome in state.chance_outcomes),
    )
    if isinstance(outcome, DroppedEpisode):
        error = outcome.error.encode(errors="backslashreplace").decode()
        # Every seat that replied, not only the last, since an earlier reply can plant the cause.
        replied_seats = {seat for seat, _ in (*state.replies, *replies)}
        penalized_seats = tuple(
            seat.seat
            for seat in seats.values()
            if outcome.is_penalized and group_spec.is_training
            if seat.seat in replied_seats and group_spec.lineup[seat.role].kind == "policy"
        )
        episode = replace(episode, status=outcome.cause, penalized_seats=penalized_seats)
        return Group((replace(episode, error=error),), turns)
    return Group((replace(episode, **vars(outcome)),), turns)


def build_turn(
    episode_id: str,
    turn_index: int,
    seat: Seat,
    request: Request,
    sampled: SampledReply,
    rewards: list[Reward],
) -> Turn:
    reply, block = sampled.reply, sampled.reasoning_block
    return Turn(
        episode_id=episode_id,
        turn=turn_index,
        seat=request.seat,
        seat_turn=request.seat_turn,
        role=request.role,
        player=seat.player,
        version=seat.version,
        messages=tuple(map(_convert_message, request.messages)),
        choices=request.choices,
        pattern=request.pattern,
        schema=None if request.schema is None else to_json(request.schema),
        tools=None if request.tools is None else to_json(request.tools),
        think=request.think,
        rewards=tuple(rewards),
        reply=reply.text,
        reasoning=reply.reasoning,
        tool_calls=to_json(list(map(asdict, reply.tool_calls))) if reply.tool_calls else None,
        cut_off=reply.cut_off,
        reply_ids=reply.token_ids,
        temperature=sampled.temperature,
        prompt_ids=sampled.prompt_ids,
        choice_ids=sampled.choice_ids,
        logprobs=sampled.logprobs,
        grammar=sampled.grammar,
        reasoning_end=len(block.token_ids) - block.forced_token_count,
        answer_start=len(block.token_ids),
        reasoning_stop_id=block.stop_id,
        reasoning_overrun=block.is_overrun,
    )


def _convert_message(message: Message) -> ChatMessage:
    extra = {key: value for key, value in message.items() if key not in ("role", "content")}
    return ChatMessage(message["role"], message["content"], to_json(extra) if extra else None)
