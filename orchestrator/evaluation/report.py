"""Builds evaluation reports: estimates by role and by tag, and paired with baselines."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from types import MappingProxyType
from typing import Any

from tiltyard.orchestrator.evaluation.held_out import NO_TASKS, TaskSample
from tiltyard.orchestrator.evaluation.intervals import (
    estimate_fraction,
    estimate_fraction_difference,
    estimate_mean,
)
from tiltyard.orchestrator.metrics import (
    MetricSamples,
    collect_policy_samples,
    collect_role_samples,
    collect_seat_samples,
    count_dropped_episodes,
    has_too_many_drops,
)
from tiltyard.records.episodes import OK, Episode
from tiltyard.records.metric_keys import ESTIMATE_FIELDS, OPPONENT_SEPARATOR, SIDE_FAMILIES
from tiltyard.records.results import ExploitabilityResult
from tiltyard.records.scores import find_scored_games
from tiltyard.specs.game_spec import Sides

# A tag with more values is an identifier, and has too few episodes per value for an estimate.
MAX_TAG_VALUES = 32


def build_suite_report(
    episodes: Sequence[Episode],
    baselines: Mapping[str, Sequence[Episode]],
    exploitability: ExploitabilityResult,
    *,
    sides: Sides = MappingProxyType({}),
    side_episodes: Mapping[int, Episode] = {},
    tasks: TaskSample = NO_TASKS,
    max_dropped: float = 1.0,
) -> dict[str, Any]:
    """Return one suite's estimates and drop counts.

    Each of `baselines` must have played the group specs of `episodes`, in the same order.
    `side_episodes` are those of `build_side_specs`, by the index in `episodes`.
    """
    all_episodes = [*episodes, *side_episodes.values(), *chain(*baselines.values())]
    has_scores = bool(find_scored_games(all_episodes))
    is_fraction = cache(partial(_is_fraction, all_episodes))
    indexed_episodes = dict(enumerate(episodes))
    role_samples = collect_role_samples(indexed_episodes, has_scores)
    own_samples = _collect_own_samples(indexed_episodes, side_episodes, has_scores, sides)
    samples = own_samples | role_samples
    results: dict[str, Any] = {}
    for key, values in samples.items():
        tag_samples = _split_by_tag(key, values, episodes) if key in role_samples else {}
        results |= _estimate_means({key: values} | tag_samples, tasks, is_fraction(key))
    drop_counts = count_dropped_episodes(episodes)
    for name, baseline_episodes in baselines.items():
        baseline_samples = _collect_own_samples(
            _copy_players(indexed_episodes, baseline_episodes),
            _copy_players(side_episodes if name == "base" else {}, baseline_episodes),
            has_scores,
            sides,
        )
        own_keys = set(baseline_samples)
        baseline_samples |= collect_role_samples(dict(enumerate(baseline_episodes)), has_scores)
        # Selecting pairs by a tag that depends on play would bias the paired difference.
        play_dependent_tags = {
            tag
            for episode, baseline_episode in zip(episodes, baseline_episodes, strict=True)
            if not (episode.is_dropped or baseline_episode.is_dropped)
            for tag, _ in episode.tags.items() ^ baseline_episode.tags.items()
        }
        for key, baseline_values in baseline_samples.items():
            mean_key, difference_key, values = (
                f"{name}/{key}",
                f"vs_{name}/{key}",
                samples.get(key, {}),
            )
            means, minuends = {mean_key: baseline_values}, {difference_key: values}
            if key not in own_keys:
                means |= _split_by_tag(mean_key, baseline_values, baseline_episodes)
                minuends |= _split_by_tag(difference_key, values, episodes, play_dependent_tags)
            results |= _estimate_means(means, tasks, is_fraction(key))
            results |= _estimate_differences(minuends, baseline_values, tasks, is_fraction(key))
    for name, other_episodes in {**baselines, "side": list(side_episodes.values())}.items():
        for cause, count in count_dropped_episodes(other_episodes).items():
            drop_counts[f"{name}/{cause}"] = count
    return {
        "episodes": len(episodes),
        **tasks.describe(),
        "dropped": drop_counts,
        "failed": has_too_many_drops(episodes, max_dropped),
        "exploitability": exploitability.value,
        "exploitability_note": exploitability.note,
        "results": dict(sorted(results.items(), key=lambda item: _get_section(item[0]))),
    }


def build_evaluation_report(step: int, suites: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """Return the output of `tiltyard eval --json`, with the first suite's exploitability on top."""
    first_suite = next(iter(suites.values()))
    exploitability_fields = {
        key: first_suite[key] for key in ("exploitability", "exploitability_note")
    }
    return {"step": step, **exploitability_fields, "suites": dict(suites)}


def build_evaluation_rows(report: dict[str, Any]) -> list[dict[str, Any]]:
    """Return one row of `evals.jsonl` per suite of `report`."""
    rows = []
    for name, suite in report["suites"].items():
        row = {"step": report["step"], "suite": name}
        row |= {key: suite[key] for key in ("episodes", "task_kind", "tasks", "exploitability")}
        row |= {key: int(suite[key]) for key in ("excluded_tasks", "failed") if suite[key]}
        row |= {f"dropped/{cause}": count for cause, count in suite["dropped"].items()}
        for key, result in suite["results"].items():
            row[key] = result["mean"]
            row |= {f"{key}/{name}": result[name] for name in ESTIMATE_FIELDS}
        rows.append({key: value for key, value in row.items() if value is not None})
    return rows


def _get_section(key: str) -> tuple[str, ...]:
    """Return a sort key: the policies' means, then each baseline's, and then the same by tag."""
    family, *parts = key.split("/", 2)
    if family == "tag":
        return "tag", parts[0]
    return ("baseline", family) if family.removeprefix("vs_") in ("base", "blind") else ()


def _collect_own_samples(
    episodes: Mapping[int, Episode],
    side_episodes: Mapping[int, Episode],
    has_scores: bool,
    sides: Sides,
) -> MetricSamples:
    """Return the samples of the policies' own seats, with those of each side against the base."""
    samples = collect_policy_samples(episodes, has_scores, sides)
    for key, values in collect_policy_samples(side_episodes, has_scores, sides).items():
        if key.endswith(f"{OPPONENT_SEPARATOR}base"):
            samples[key] = values | samples.get(key, {})
    return dict(sorted(samples.items())) | collect_seat_samples(
        side_episodes,
        has_scores,
        SIDE_FAMILIES,
        lambda _, seat: [seat.role] if seat.player.startswith("policy:") else [],
    )


def _copy_players(
    episodes: Mapping[int, Episode], baseline_episodes: Sequence[Episode]
) -> dict[int, Episode]:
    """Return the baseline's episodes with the players of `episodes`, so that their keys match."""
    copies = {}
    for index, episode in episodes.items():
        players = {seat.role: seat.player for seat in episode.seats}
        seats = baseline_episodes[index].seats
        copies[index] = replace(
            baseline_episodes[index],
            seats=tuple(
                replace(seat, player=players.get(seat.role, seat.player)) for seat in seats
            ),
        )
    return copies


def _is_fraction(episodes: Sequence[Episode], key: str) -> bool:
    """Return whether the metric `key` is within 0 and 1 in all of `episodes`.

    The returns of all seats decide for a reward, since one seat may just not have lost yet.
    """
    family, _, name = key.partition("/")
    if family == "game":
        return all(0 <= episode.metrics.get(name, 0) <= 1 for episode in episodes)
    returns = (value for e in episodes if e.status == OK for value in e.returns.values())
    return family.endswith("win_rate") or all(0 <= value <= 1 for value in returns)


def _estimate_means(samples: MetricSamples, tasks: TaskSample, is_fraction: bool) -> dict[str, Any]:
    estimator = estimate_fraction if is_fraction else estimate_mean
    return {key: tasks.estimate(values, estimator) for key, values in samples.items() if values}


def _estimate_differences(
    samples: MetricSamples,
    baseline_values: Mapping[int, float],
    tasks: TaskSample,
    is_fraction: bool,
) -> dict[str, Any]:
    """Return the estimate of each of `samples` minus `baseline_values`, paired by episode index."""
    estimator = estimate_fraction_difference if is_fraction else estimate_mean
    return {
        key: tasks.estimate(differences, estimator)
        for key, values in samples.items()
        if (
            differences := {
                index: value - baseline_values[index]
                for index, value in values.items()
                if index in baseline_values
            }
        )
    }


def _split_by_tag(
    key: str,
    values: Mapping[int, float],
    episodes: Sequence[Episode],
    excluded_tags: Collection[str] = (),
) -> MetricSamples:
    """Return `values` restricted to each tag value, under `tag/<tag>=<value>/<key>`."""
    indices_by_tag: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for index, episode in enumerate(episodes):
        for tag, value in episode.tags.items():
            indices_by_tag[tag][value].add(index)
    return {
        f"tag/{tag}={value}/{key}": {
            index: sample for index, sample in values.items() if index in indices
        }
        for tag, indices_by_value in sorted(indices_by_tag.items())
        if len(indices_by_value) <= MAX_TAG_VALUES and tag not in excluded_tags
        for value, indices in sorted(indices_by_value.items())
    }
