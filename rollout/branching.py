"""Episodes with a common prefix. A branch replays its trunk's replies up to a branch turn."""

import asyncio
from bisect import bisect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from tiltyard.configs.schema import BranchingConfig
from tiltyard.envs.episode_state import EpisodeState
from tiltyard.envs.seeds import create_rng, derive_seed
from tiltyard.records.episodes import TRUNK, Group
from tiltyard.specs.group_spec import GroupSpec


@dataclass(frozen=True)
class BranchSpec:
    """Where an episode starts and stops. The defaults mean a full game."""

    trunk_id: str | None = None
    trunk_state: EpisodeState | None = None
    branch_turn: int = 0
    """The number of leading requests whose replies are replayed from the trunk."""
    horizon: int | None = None
    """The episode stops when a policy's seat gets a request after this many new turns."""
    max_request_count: int | None = None


# Plays the episode with the given index in a group.
PlayEpisode = Callable[[GroupSpec, int, BranchSpec], Awaitable[tuple[Group, EpisodeState]]]


async def play_group(
    config: BranchingConfig, group_spec: GroupSpec, play_episode: PlayEpisode, is_replayable: bool
) -> Group:
    """Play and return all episodes of `group_spec`, including trunks and their branches."""
    if not group_spec.is_training or config.kind == "none":
        return await _play_siblings(group_spec, BranchSpec(), play_episode)
    if config.kind == "nested":
        return _concatenate_groups(
            await asyncio.gather(
                *(
                    _play_nested(config, group_spec, index, play_episode)
                    for index in range(group_spec.size)
                )
            )
        )

    trunk_spec = (
        group_spec.with_substitute(config.trunk.use, config.trunk.temperature)
        if config.trunk
        else group_spec
    )
    trunk_spec = replace(trunk_spec, group_id=f"{group_spec.group_id}-trunk", size=1)
    trunk, trunk_state = await play_episode(trunk_spec, 0, BranchSpec())
    candidate_turns = [
        turn.turn for turn in trunk.turns if group_spec.lineup[turn.role].kind == "policy"
    ]
    # Branch at the start of a round of concurrent requests, so that a horizon ends on a full round.
    candidate_turns = [
        trunk_state.round_start_indices[bisect(trunk_state.round_start_indices, turn) - 1]
        for turn in candidate_turns
    ]
    if not is_replayable:  # With no snapshot to branch from, the branches fail with the cause.
        candidate_turns = (
            sorted(
                {snapshot.request_count for snapshot in trunk_state.snapshots} & {*candidate_turns}
            )
            or candidate_turns[-1:]
        )
    if trunk.episodes[0].penalized_seats:
        # Only branches train, so without them no turn that leads to the failure would be penalized.
        trunk = replace(trunk, episodes=(replace(trunk.episodes[0], penalized_seats=()),))
    elif trunk.episodes[0].is_dropped:
        return trunk
    else:
        trunk = _mark_as_trunk(trunk)
    if not candidate_turns:
        return trunk
    branch_groups = []
    for index, branch_turn in enumerate(
        sample_branch_turns(candidate_turns, config.groups_per_trunk, group_spec.sampling_seed)
    ):
        branch_spec = BranchSpec(
            trunk_spec.get_episode_id(0), trunk_state, branch_turn, config.horizon
        )
        branch_groups.append(
            _play_siblings(
                _derive_group_spec(group_spec, f"f{index:02d}", group_spec.size),
                branch_spec,
                play_episode,
            )
        )
    return _concatenate_groups([trunk, *await asyncio.gather(*branch_groups)])


def sample_branch_turns(candidate_turns: list[int], count: int, seed: int) -> list[int]:
    """Return `count` evenly spaced turns from a random offset, so that all are equally likely."""
    offset = create_rng(seed, "forks").random()
    return [
        candidate_turns[int((index + offset) / count * len(candidate_turns))]
        for index in range(count)
    ]


async def _play_nested(
    config: BranchingConfig, group_spec: GroupSpec, index: int, play_episode: PlayEpisode
) -> Group:
    """Play one opening and its continuations.

    The continuations keep the group id of `group_spec`, so that the opening gets an advantage.
    """
    opening, opening_state = await play_episode(
        group_spec, index, BranchSpec(max_request_count=config.opening_asks)
    )
    if opening.episodes[0].is_dropped:
        return opening
    branch_spec = BranchSpec(group_spec.get_episode_id(index), opening_state, config.opening_asks)
    continuations = await _play_siblings(
        _derive_group_spec(group_spec, f"{index:03d}", config.continuations),
        branch_spec,
        play_episode,
    )
    episodes = tuple(
        replace(episode, group_id=group_spec.group_id) for episode in continuations.episodes
    )
    return _concatenate_groups([_mark_as_trunk(opening), Group(episodes, continuations.turns)])


async def _play_siblings(
    group_spec: GroupSpec, branch_spec: BranchSpec, play_episode: PlayEpisode
) -> Group:
    results = await asyncio.gather(
        *(play_episode(group_spec, index, branch_spec) for index in range(group_spec.size))
    )
    return _concatenate_groups([group for group, _ in results])


def _derive_group_spec(group_spec: GroupSpec, suffix: str, size: int) -> GroupSpec:
    """Return `group_spec` with `suffix` on its group id, and a sampling seed derived from it."""
    seed = derive_seed(group_spec.sampling_seed, suffix)
    return replace(
        group_spec, group_id=f"{group_spec.group_id}-{suffix}", size=size, sampling_seed=seed
    )


def _mark_as_trunk(group: Group) -> Group:
    return replace(group, episodes=(replace(group.episodes[0], status=TRUNK),))


def _concatenate_groups(groups: list[Group]) -> Group:
    return Group(
        tuple(episode for group in groups for episode in group.episodes),
        tuple(turn for group in groups for turn in group.turns),
    )
