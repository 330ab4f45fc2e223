"""Finds the first difference between two runs of an episode."""

import json
from collections import defaultdict
from typing import Any

from tiltyard.checker.json_values import to_json_value
from tiltyard.checker.random_host import CheckedEpisode, format_turn
from tiltyard.envs.episode_state import ScoredOutcome

# Maps the description of each field of an episode to its value as JSON.
EpisodeFields = dict[str, str]


def serialize_episode(episode: CheckedEpisode) -> EpisodeFields:
    """Return the fields of `episode` that must be equal in every replay.

    They omit the interleaving of seats and of keys, which concurrent chains of requests may change.
    """
    state = episode.state
    fields: dict[str, Any] = {}
    for request in state.requests:
        turn = (request.seat, request.seat_turn)
        turn_fields = {**to_json_value(request), "reply": to_json_value(state.replies.get(turn))}
        fields |= {
            f"the {name} of {format_turn(*turn)}": value for name, value in turn_fields.items()
        }
    chance_outcomes: dict[str, list[int]] = defaultdict(list)
    for key, index, _ in state.chance_outcomes:
        chance_outcomes[f"the outcomes of chance({key!r})"].append(index)
    fields |= chance_outcomes
    fields["the seats"] = state.seats
    if isinstance(episode.result, ScoredOutcome):
        for seat in sorted(state.seats):
            rewards = [
                _to_canonical_json(to_json_value(entry))
                for entry in state.reward_entries
                if entry.seat == seat
            ]
            fields[f"the rewards of seat {seat!r}"] = [json.loads(text) for text in sorted(rewards)]
        fields |= {f"the {name}": value for name, value in to_json_value(episode.result).items()}
    fields["the log"] = sorted(
        ([text, seats and sorted(seats)] for _, text, seats in state.events), key=str
    )
    return {name: _to_canonical_json(value) for name, value in fields.items()}


def describe_difference(expected: EpisodeFields, actual: EpisodeFields) -> str | None:
    """Return excerpts around the first difference, or None if the episodes are equal."""
    for name in expected | actual:
        expected_text, actual_text = expected.get(name, "nothing"), actual.get(name, "nothing")
        if expected_text != actual_text:
            prefix_length = next(
                (
                    index
                    for index, character in enumerate(expected_text)
                    if character != actual_text[index : index + 1]
                ),
                len(expected_text),
            )
            start = max(0, prefix_length - 60)
            ellipsis = "..." if start else ""
            expected_text, actual_text = (
                ellipsis + text[start : start + 160] for text in (expected_text, actual_text)
            )
            return f"The first difference is in {name}:\n  {expected_text}\n  {actual_text}"
    return None


def _to_canonical_json(data: Any) -> str:
    # Rounded, because the last digits of a floating-point sum depend on the order of its terms.
    rounded = json.loads(json.dumps(data), parse_float=lambda text: round(float(text), 9) + 0.0)
    return json.dumps(rounded, ensure_ascii=False, sort_keys=True)
