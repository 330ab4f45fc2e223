"""Computes a step's metrics, and the samples behind an evaluation, from finished groups."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from tiltyard.records.episodes import OK, TRUNK, Episode, Seat
from tiltyard.records.metric_keys import OPPONENT_SEPARATOR, POLICY_FAMILIES
from tiltyard.records.results import GroupSummary
from tiltyard.records.scores import find_scored_games
from tiltyard.specs.game_spec import Sides, are_opponents

# By metric key and episode index, the value in each episode that has one.
MetricSamples = dict[str, dict[int, float]]
# Returns the names under which a seat of an episode is averaged.
GetSeatNames = Callable[[Episode, Seat], Iterable[str]]


def get_episodes(summaries: Sequence[GroupSummary]) -> list[Episode]:
    return [episode for summary in summaries for episode in summary.episodes]


def compute_step_metrics(
    summaries: Sequence[GroupSummary],
    has_several_games: bool = False,
    sides_by_game: Mapping[str, Sides] = {},
) -> dict[str, float]:
    """With `has_several_games`, each game's label becomes the second part of its keys."""
    episodes = get_episodes(summaries)
    row: dict[str, float] = {
        "episodes": sum(episode.status != TRUNK for episode in episodes),
        "sampled_tokens": 0,
    }
    row |= {f"dropped/{cause}": count for cause, count in count_dropped_episodes(episodes).items()}
    for label in dict.fromkeys(episode.game for episode in episodes):
        game_summaries = [summary for summary in summaries if summary.episodes[0].game == label]
        game_episodes = dict(enumerate(get_episodes(game_summaries)))
        has_scores = bool(find_scored_games(game_episodes.values()))
        samples = collect_policy_samples(game_episodes, has_scores, sides_by_game.get(label, {}))
        samples |= collect_role_samples(game_episodes, has_scores)
        means = {key: statistics.fmean(values.values()) for key, values in samples.items()}
        means |= {
            f"scored/{key.partition('/')[2]}": len(values)
            for key, values in samples.items()
            if key.startswith("win_rate/")
        }
        counts: Counter[tuple[str, str]] = Counter()
        for summary in game_summaries:
            counts.update(summary.counts)
        for (name, role), count in counts.items():
            means[f"{name}/{role}"] = count if name == "turns" else count / counts["turns", role]
            row["sampled_tokens"] += count if name == "reply_tokens" else 0
        row |= {
            key.replace("/", f"/{label}/", 1) if has_several_games else key: mean
            for key, mean in means.items()
        }
    return row


def count_dropped_episodes(episodes: Iterable[Episode]) -> dict[str, int]:
    """Return the counts by cause."""
    return dict(Counter(episode.status for episode in episodes if episode.is_dropped))


def has_too_many_drops(episodes: Sequence[Episode], max_dropped: float) -> bool:
    """Return whether over the fraction `max_dropped` of `episodes`, or all, were dropped."""
    dropped_count = sum(episode.is_dropped for episode in episodes)
    return dropped_count == len(episodes) or dropped_count / len(episodes) > max_dropped


def collect_role_samples(episodes: Mapping[int, Episode], has_scores: bool) -> MetricSamples:
    """Return each role's results, and the game's own metrics."""
    samples = collect_seat_samples(
        episodes, has_scores, ("reward", "win_rate"), lambda _, seat: [seat.role]
    )
    for index, episode in episodes.items():
        for name, value in episode.metrics.items() if episode.status == OK else ():
            samples.setdefault(f"game/{name}", {})[index] = value
    return dict(sorted(samples.items()))


def collect_policy_samples(
    episodes: Mapping[int, Episode], has_scores: bool, sides: Sides
) -> MetricSamples:
    """Return each policy's results in its own seats, in total and by opposing player."""

    def iter_names(episode: Episode, seat: Seat) -> Iterator[str]:
        kind, _, policy = seat.player.partition(":")
        if kind == "policy":
            yield policy
            yield from {
                policy + OPPONENT_SEPARATOR + other.player
                for other in episode.seats
                # Where other seats have scores, one without is a judge.
                if other.seat in episode.scores or not episode.scores
                if are_opponents(sides, seat.role, other.role)
            }

    return collect_seat_samples(episodes, has_scores, POLICY_FAMILIES, iter_names)


def collect_seat_samples(
    episodes: Mapping[int, Episode],
    has_scores: bool,
    families: tuple[str, str],
    get_names: GetSeatNames,
) -> MetricSamples:
    """Return the seats' returns and, with `has_scores`, their scores, under `<family>/<name>`.

    The seats of an episode are not independent, so each episode contributes their mean.
    """
    samples: MetricSamples = defaultdict(dict)
    reward_family, win_rate_family = families
    for index, episode in episodes.items():
        values_by_key = defaultdict(list)
        for seat in episode.seats if episode.status == OK else ():
            for name in get_names(episode, seat):
                values_by_key[f"{reward_family}/{name}"].append(episode.returns[seat.seat])
                if has_scores and seat.seat in episode.scores:
                    values_by_key[f"{win_rate_family}/{name}"].append(episode.scores[seat.seat])
        for key, values in values_by_key.items():
            samples[key][index] = statistics.fmean(values)
    return dict(sorted(samples.items()))
