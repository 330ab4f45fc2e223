"""The rule for which scores count in a win rate, a rating or a league's results."""

from collections.abc import Iterable
from dataclasses import dataclass

from tiltyard.records.episodes import OK, Episode


@dataclass(frozen=True)
class ScoreEvidence:
    """What the finished episodes of one game show about its scores.

    Default scores exist wherever two returns sum to 0, which also happens by chance in a game that
    has no winner. A truncated episode without scores is left out, and shows nothing.
    """

    has_unscored_episode: bool
    """An episode was played to its end and has no scores, so the others are a biased sample."""
    has_decisive_episode: bool
    """An episode has scores other than the default draw of two returns of 0."""

    @property
    def scores_count(self) -> bool:
        return self.has_decisive_episode and not self.has_unscored_episode


def find_scored_games(episodes: Iterable[Episode]) -> set[str]:
    """Return the labels of the games whose scores count, judging by `episodes`."""
    finished = [episode for episode in episodes if episode.status == OK]
    unscored_games = {e.game for e in finished if not (e.scores or e.truncated)}
    decisive_games = {e.game for e in finished if e.scores and not _is_default_draw(e)}
    return {
        game
        for game in {episode.game for episode in finished}
        if ScoreEvidence(game in unscored_games, game in decisive_games).scores_count
    }


def _is_default_draw(episode: Episode) -> bool:
    return (
        len(episode.seats) == 2
        and list(episode.scores.values()) == [0.5, 0.5]
        and all(abs(value) <= 1e-9 for value in episode.returns.values())
    )
