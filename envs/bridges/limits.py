"""Turn and context limits for a library's game, whose prompts and length are unbounded."""

from collections.abc import Mapping, Sequence
from typing import Any

from tiltyard.envs.game import Outcome
from tiltyard.envs.request_types import PromptTooLong
from tiltyard.envs.table import Table

TRUNCATION_MARKER = "\n[... left out for length ...]\n"
# A margin for text that takes more tokens per character than the average.
SHRINK_FACTOR = 0.9


def make_seat_names(player_count: int) -> tuple[str, ...]:
    """Return `player_0`, `player_1` and so on: OpenSpiel and TextArena both count from 0."""
    return tuple(f"player_{player}" for player in range(player_count))


def truncate_middle(text: str, max_length: int) -> str:
    """Replace the middle of `text` with a marker, keeping at most `max_length` of its characters.

    A prompt starts with the rules and ends with the latest events, so both ends are preserved.
    """
    if len(text) <= max_length:
        return text
    return (
        text[: max_length // 2]
        + TRUNCATION_MARKER
        + text[len(text) - (max_length - max_length // 2) :]
    )


class EpisodeLimiter:
    """Makes one episode's requests, so that no seat can avoid a loss by getting it dropped."""

    def __init__(self, table: Table, max_turns: int, think_tokens: int) -> None:
        self._table = table
        self._think_tokens = think_tokens
        self._remaining_turns = max_turns
        self._max_lengths: dict[str, int] = {}
        """By seat, the maximum prompt length in characters, once a prompt has been too long."""
        self._is_first_request = True

    @property
    def is_at_max_turns(self) -> bool:
        return self._remaining_turns <= 0

    async def request_reply(
        self, seat: str, text: str, choices: Sequence[str] | None, view: Any
    ) -> str:
        """Return the reply of `seat` to `text`, which is truncated until it fits the context.

        The result excludes reasoning, because the library may show it to other seats.
        """
        is_first_request = self._is_first_request
        while True:
            self._remaining_turns -= 1
            max_length = min(len(text), self._max_lengths.get(seat, len(text)))
            prompt = truncate_middle(text, max_length)
            try:
                reply = await self._table.ask(
                    seat, prompt, choices=choices, think=self._think_tokens, view=view
                )
            except PromptTooLong as error:
                # The first prompt depends on no reply, so the config is at fault.
                if is_first_request or not max_length:
                    raise
                self._max_lengths[seat] = int(
                    max_length * SHRINK_FACTOR * max(0, error.limit) / error.tokens
                )
            else:
                self._is_first_request = False
                return reply.text

    def build_outcome(
        self, rewards: Mapping[str, float], is_terminal: bool, **metrics: float
    ) -> Outcome:
        """Unless `is_terminal`, the outcome is truncated and has no scores, not even a draw."""
        metrics["trimmed"] = bool(self._max_lengths)
        return Outcome(rewards, None if is_terminal else {}, metrics, truncated=not is_terminal)
