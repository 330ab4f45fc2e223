"""Checks one episode of a game against the game contract, by playing it several times."""

import pickle
import random
from collections.abc import Callable

import numpy as np

from tiltyard.checker.episode_diff import EpisodeFields, describe_difference, serialize_episode
from tiltyard.checker.random_host import FIFO_ORDER, LIFO_ORDER, CheckedEpisode, ContractViolation
from tiltyard.checker.secret_leaks import find_leak

ALTERNATIVE_ORDERS = (LIFO_ORDER, "shuffle 1", "shuffle 2")
# Unseeded randomness can pass one replay by chance, so a difference is attributed to the delivery
# order only after this many identical replays.
REPLAY_COUNT = 10

REPLAY_FIX = (
    "Take all randomness from table.chance or table.rng, and in a script from its rng. Read no "
    "clock, and keep no state on the class or in a module."
)
ORDER_FIX = (
    "Gather the replies, then use them in a fixed order. Concurrent chains of asks must "
    "not share a seat, a chance key, an rng or anything that they mutate."
)


def check_episode(
    play_episode: Callable[[str], CheckedEpisode],
) -> CheckedEpisode | ContractViolation:
    """Return the first violation that replays reveal, or else the episode in `FIFO_ORDER`.

    `play_episode` must play the same `EpisodeSpec` each time, in the given delivery order.
    """
    initial_rng_states = _get_global_rng_states()
    episode = play_episode(FIFO_ORDER)
    if violation := _find_violation(episode):
        return violation
    original_fields = serialize_episode(episode)

    def find_nondeterminism(
        order: str, expected: EpisodeFields, replay_count: int
    ) -> ContractViolation | None:
        for _ in range(replay_count):
            replay = play_episode(order)
            if evidence := _describe_divergence(expected, replay):
                used_rngs = [
                    name
                    for name, rng_state in _get_global_rng_states().items()
                    if rng_state != initial_rng_states[name]
                ]
                rng_note = f"It sampled from {' and '.join(used_rngs)}. " if used_rngs else ""
                cause = "differs when replayed with the same seed and replies"
                return ContractViolation(cause, rng_note + evidence, REPLAY_FIX)
        return None

    if violation := find_nondeterminism(FIFO_ORDER, original_fields, 1):
        return violation
    for order in ALTERNATIVE_ORDERS if episode.has_simultaneous_requests else ():
        reordered = play_episode(order)
        if evidence := _describe_divergence(original_fields, reordered):
            cause = "depends on the order in which simultaneous replies arrive"
            has_outcome = not isinstance(reordered.result, ContractViolation)
            return (
                find_nondeterminism(FIFO_ORDER, original_fields, REPLAY_COUNT)
                or find_nondeterminism(
                    order, serialize_episode(reordered), REPLAY_COUNT if has_outcome else 0
                )
                or ContractViolation(cause, evidence, ORDER_FIX)
            )
        if violation := find_leak(reordered.state):
            return violation
    return episode


def _find_violation(episode: CheckedEpisode) -> ContractViolation | None:
    return (
        episode.result
        if isinstance(episode.result, ContractViolation)
        else find_leak(episode.state)
    )


def _describe_divergence(expected: EpisodeFields, replay: CheckedEpisode) -> str | None:
    """Return how `replay` failed or differs from `expected`, or None if it is identical."""
    if isinstance(replay.result, ContractViolation):
        return f"It completed at first, but then it {replay.result.cause}. {replay.result.evidence}"
    return describe_difference(expected, serialize_episode(replay))


def _get_global_rng_states() -> dict[str, object]:
    return {
        "the global `random`": random.getstate(),
        "numpy's global generator": pickle.dumps(np.random.get_state()),
    }
