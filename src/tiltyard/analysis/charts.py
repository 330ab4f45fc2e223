"""Groups metrics into charts, and downsamples each line to at most `MAX_POINTS` points."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tiltyard.analysis.log_reader import Row, Series
from tiltyard.analysis.metric_docs import explain_metric
from tiltyard.console.evaluation_text import format_count
from tiltyard.records.metric_keys import POLICY_FAMILIES, select_policy_keys

MAX_POINTS = 240
MAX_CHARTS = 60
StepRange = tuple[int, int]

TITLES = {
    "policy_reward": "Reward by policy",
    "policy_win_rate": "Win rate by policy",
    "side_reward": "Reward of each side against the base",
    "side_win_rate": "Win rate of each side against the base",
    "scored": "Episodes with scores",
    "reward": "Reward",
    "win_rate": "Win rate",
    "exploitability": "Exploitability",
    "entropy": "Entropy at choices",
    "text_entropy": "Entropy in free text",
    "kl": "KL to the reference",
    "grad_norm": "Gradient norm",
    "signal": "Turns with signal",
    "penalized": "Penalized seats",
    "outlier_return": "Outlier returns",
    "illegal": "Illegal moves",
    "cut_off": "Replies cut off",
    "reasoning_overrun": "Reasoning over budget",
    "dropped": "Dropped episodes",
    "gap_mean": "Sampler to learner, mean gap",
    "gap_max": "Sampler to learner, largest gap",
    "reply_tokens": "Reply length in tokens",
    "clipped": "Tokens clipped",
    "capped": "Tokens capped",
    "kv_use": "Cache in use",
    "gpu_bytes": "GPU memory in bytes",
    "seconds": "Seconds per step",
}
# Smoothing these would show values that never occurred.
UNSMOOTHED_FAMILIES = {
    "workers",
    "restarts",
    "staleness",
    "dropped",
    "skipped",
    "learning_rate",
    "curriculum",
}
FRACTION_FAMILIES = {
    "win_rate",
    "policy_win_rate",
    "side_win_rate",
    "signal",
    "illegal",
    "cut_off",
    "reasoning_overrun",
    "clipped",
    "capped",
    "cache_hits",
    "kv_use",
}


@dataclass(frozen=True)
class Line:
    """One line of a chart. The field names are JSON keys."""

    label: str
    steps: list[int]
    values: list[float]
    low: list[float] | None = None
    high: list[float] | None = None
    """An evaluation's interval, or the range of the steps that were averaged into one point."""
    baseline: float | None = None
    help: str = ""
    notes: list[str] | None = None
    """For each point of an evaluation: its episode count if that is not all, and if it failed."""


@dataclass(frozen=True)
class Chart:
    """The field names are JSON keys. `share` shows percentages, and `noisy` allows smoothing."""

    title: str
    key: str
    help: str
    lines: list[Line] = field(default_factory=list)
    share: bool = False
    evaluation: bool = False
    noisy: bool = False


def build_chart(
    key: str, lines: Iterable[Line], title: str = "", is_evaluation: bool = False
) -> Chart:
    family = key.partition("/")[0]
    nonempty_lines = [line for line in lines if line.steps]
    help_texts = {line.help for line in nonempty_lines}
    return Chart(
        title or TITLES.get(family) or family.replace("_", " ").capitalize(),
        key,
        "\n".join(f"{line.label}: {line.help}" for line in nonempty_lines)
        if len(help_texts) > 1
        else "".join(help_texts),
        [replace(line, help="") for line in nonempty_lines],
        family in FRACTION_FAMILIES,
        is_evaluation,
        not is_evaluation and family not in UNSMOOTHED_FAMILIES,
    )


def build_step_line(label: str, key: str, series: Series, step_range: StepRange) -> Line:
    selection = slice(*np.searchsorted(series.steps, [step_range[0], step_range[1] + 1]))
    steps, values = series.steps[selection], series.values[selection]
    if len(steps) <= MAX_POINTS:
        return Line(label, steps.tolist(), values.tolist(), help=explain_metric(key))
    starts = np.arange(0, len(steps), -(-len(steps) // MAX_POINTS))
    ends = np.append(starts[1:], len(steps))
    means = np.add.reduceat(values, starts) / (ends - starts)
    low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    # The axis must end at the run's last step, so each point is at the last step that it averages.
    points = steps[ends - 1].tolist(), means.tolist(), low.tolist(), high.tolist()
    return Line(label, *points, help=explain_metric(key))


def build_evaluation_line(label: str, key: str, rows: Sequence[Row], step_range: StepRange) -> Line:
    rows = [row for row in rows if key in row and step_range[0] <= row["step"] <= step_range[1]]
    if len(rows) > MAX_POINTS:
        rows = [rows[index] for index in np.linspace(0, len(rows) - 1, MAX_POINTS, dtype=int)]
    return Line(
        label,
        [row["step"] for row in rows],
        [row[key] for row in rows],
        [row.get(f"{key}/low", row[key]) for row in rows],
        [row.get(f"{key}/high", row[key]) for row in rows],
        rows[-1].get(f"base/{key}") if rows else None,
        explain_metric(key),
        [describe_point(row, key) for row in rows],
    )


def describe_point(row: Row, key: str) -> str:
    """Return a note such as "(40 of 200), failed" for a mean of an evaluation, or ""."""
    if key == "exploitability":  # It is exact, and does not depend on the episodes.
        return ""
    total_count = row.get("episodes", 0)
    count = row.get(f"{key}/episodes")
    if count is None and not key.startswith(("tag/", "vs_")):  # Format 1 has only drop counts.
        drop_keys = (name for name in get_family_keys(row, "dropped") if name.count("/") == 1)
        count = total_count - sum(row[name] for name in drop_keys)
    note = "" if count is None else format_count(count, total_count).strip()
    return f"{note}, failed".removeprefix(", ") if row.get("failed") else note


def build_family_charts(
    metrics: Mapping[str, Series], families: Iterable[str], step_range: StepRange
) -> list[Chart]:
    """Return a chart per family (a key's first segment), with a line per role, policy or cause."""
    charts = []
    for family in families:
        keys = get_displayed_keys(metrics, family)
        lines = (
            build_step_line(get_label(key), key, _get_filled_series(metrics, key), step_range)
            for key in keys
        )
        charts.append(build_chart(family, merge_equal_lines(lines)))
    return [chart for chart in charts if chart.lines]


def build_game_charts(metrics: Mapping[str, Series], step_range: StepRange) -> list[Chart]:
    charts = []
    for title, names in group_related_names(
        [get_label(key) for key in get_family_keys(metrics, "game")]
    ).items():
        lines = (
            build_step_line(name, f"game/{name}", metrics[f"game/{name}"], step_range)
            for name in names
        )
        charts.append(build_chart("game", lines, title.replace("_", " ").capitalize()))
    return [chart for chart in charts if chart.lines][:MAX_CHARTS]


def build_curriculum_charts(metrics: Mapping[str, Series], step_range: StepRange) -> list[Chart]:
    """Return the curriculum's charts. Keys like `curriculum/rating/<role>/<player>` share one."""
    groups = defaultdict(list)
    for key in get_family_keys(metrics, "curriculum"):
        path = get_label(key).split("/")
        title, label = "/".join(path[:-2] or path), "/".join(path[-2:])
        groups[title].append(build_step_line(label, key, metrics[key], step_range))
    charts = (
        build_chart("curriculum", lines, f"Curriculum: {title}") for title, lines in groups.items()
    )
    return [chart for chart in charts if chart.lines][:MAX_CHARTS]


def group_related_names(names: Sequence[str]) -> dict[str, list[str]]:
    """Group `names` by a common first word, or else by a common last word."""
    prefix_counts = Counter(name.split("_")[0] for name in names)
    suffix_counts = Counter(
        name.split("_")[-1] for name in names if prefix_counts[name.split("_")[0]] == 1
    )
    groups = defaultdict(list)
    for name in names:
        prefix, suffix = name.split("_")[0], name.split("_")[-1]
        groups[
            prefix if prefix_counts[prefix] > 1 else suffix if suffix_counts[suffix] > 1 else name
        ].append(name)
    return dict(groups)


def get_family_keys(keys: Iterable[str], family: str) -> list[str]:
    """Return the sorted `keys` whose first segment is `family`."""
    return sorted(key for key in keys if key.partition("/")[0] == family)


def get_displayed_keys(keys: Iterable[str], family: str) -> list[str]:
    """Like `get_family_keys`, but without a policy's keys that are constant or redundant."""
    family_keys = get_family_keys(keys, family)
    return select_policy_keys(family_keys) if family in POLICY_FAMILIES else family_keys


def get_label(key: str) -> str:
    """Return `key` without its first segment, unless that is its only one."""
    return key.partition("/")[2] or key


def merge_equal_lines(lines: Iterable[Line]) -> list[Line]:
    """Merge lines that differ only in label. The roles of a team would hide each other."""
    merged_lines: list[Line] = []
    for line in lines:
        for index, other in enumerate(merged_lines):
            if replace(line, label=other.label) == other:
                merged_lines[index] = replace(other, label=f"{other.label}, {line.label}")
                break
        else:
            merged_lines.append(line)
    return merged_lines


def _get_filled_series(metrics: Mapping[str, Series], key: str) -> Series:
    """Return the series of `key`. A step without drops logs no `dropped/` key, and gets 0."""
    if not key.startswith("dropped/"):
        return metrics[key]
    steps = metrics["step"].steps
    values = np.zeros(len(steps))
    values[np.isin(steps, metrics[key].steps)] = metrics[key].values
    return Series(steps, values)
