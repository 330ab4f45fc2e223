"""Logs each distinct error that ends an episode once, and counts its occurrences."""

import logging
from collections import Counter

from tiltyard.records.episodes import Episode
from tiltyard.records.error_signature import ErrorSignature
from tiltyard.records.findings import describe_drops

# A message can contain a reply, so one location can have any number of distinct messages.
MAX_MESSAGES_PER_LOCATION = 5

logger = logging.getLogger(__name__)


class ErrorLog:
    def __init__(self) -> None:
        self._counts: Counter[ErrorSignature] = Counter()
        """In the order of first occurrence, by which the errors are numbered."""

    def add_episode(self, episode: Episode) -> None:
        """Count the error of the dropped `episode`, and log it if it is new."""
        signature = ErrorSignature.from_error(episode.status, episode.error or "")
        message_count = sum(other.location == signature.location for other in self._counts)
        if signature not in self._counts and message_count >= MAX_MESSAGES_PER_LOCATION:
            signature = ErrorSignature(signature.location, message=None)
        self._counts[signature] += 1
        if self._counts[signature] == 1:
            repeats = "its repeats" if signature.message is not None else "all further messages"
            evidence = (
                f"Episode {episode.episode_id} was dropped ({episode.status}). This is error "
                f"{len(self._counts)}; {repeats} from there are counted and reported at the end."
            )
            logger.warning(describe_drops(episode.status, evidence, episode.error))

    def log_counts(self) -> None:
        """Log how many episodes each error has ended."""
        for number, (signature, count) in enumerate(self._counts.items(), start=1):
            logger.warning(
                f"Error {number} ({signature.location}) ended {count:,} episode{'s' * (count > 1)}."
            )
