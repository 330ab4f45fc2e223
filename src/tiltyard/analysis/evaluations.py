"""A suite's evaluations as charts, and as a table that compares the first and the last."""

import re
from collections import defaultdict
from collections.abc import Sequence

from tiltyard.analysis.charts import (
    StepRange,
    build_chart,
    build_evaluation_line,
    describe_point,
    get_displayed_keys,
    get_label,
    merge_equal_lines,
)
from tiltyard.analysis.log_reader import Row
from tiltyard.analysis.metric_docs import explain_metric
from tiltyard.console.evaluation_text import FAILURE_TEXT, describe_sample
from tiltyard.records.metric_keys import ESTIMATE_FIELDS

CHARTED_FAMILIES = (
    "exploitability",
    "policy_win_rate",
    "policy_reward",
    "side_win_rate",
    "side_reward",
    "win_rate",
    "reward",
)
BASELINES = ("base", "blind")
TAG_PATTERN = re.compile(r"tag/(.+?)/(?:(?:vs_)?(?:base|blind)/)?reward/", re.DOTALL)


def group_by_suite(rows: Sequence[Row]) -> dict[str, list[Row]]:
    suites = defaultdict(list)
    for row in rows:
        suites[row.get("suite", "")].append(row)
    return dict(suites)


def get_mean_keys(row: Row, families: Sequence[str] = (*CHARTED_FAMILIES, "game")) -> list[str]:
    """Return the keys of the policy's means in `row`, without their bounds and counts."""
    mean_keys = [
        key
        for key in row
        for parent_key, _, name in [key.rpartition("/")]
        if not (name in ESTIMATE_FIELDS and parent_key in row)
    ]
    return [key for family in families for key in get_displayed_keys(mean_keys, family)]


def describe_failures(rows: Sequence[Row]) -> str:
    """Return a sentence that names the steps of the failed evaluations in `rows`, or ""."""
    steps = ", ".join(str(row["step"]) for row in rows if row.get("failed"))
    return steps and f"Failed at step {steps}: {FAILURE_TEXT}."


def summarize_evaluations(
    rows: Sequence[Row], step_range: StepRange, suite: str | None, tag: str | None
) -> Row | None:
    """Return the charts and table of `suite` (default: the first), or None without `rows`."""
    if not (suites := group_by_suite(rows)):
        return None
    suite = suite if suite is not None and suite in suites else next(iter(suites))
    rows = suites[suite]
    tags = list(dict.fromkeys(match[1] for key in rows[-1] if (match := TAG_PATTERN.match(key))))
    charts = []
    for family in CHARTED_FAMILIES:
        lines = (
            build_evaluation_line(get_label(key), key, rows, step_range)
            for key in get_mean_keys(rows[-1], [family])
        )
        charts.append(build_chart(family, merge_equal_lines(lines), is_evaluation=True))
    return {
        "suites": list(suites),
        "suite": suite,
        "tags": tags,
        "episodes": rows[-1].get("episodes"),
        "sample": describe_sample(rows[-1]),
        "failures": describe_failures(rows),
        "charts": [chart for chart in charts if chart.lines],
        **_build_comparison(rows[0], rows[-1], f"tag/{tag}/" if tag in tags else ""),
    }


def _build_comparison(first_row: Row, last_row: Row, tag_prefix: str) -> Row:
    keys = [key for key in get_mean_keys(last_row) if tag_prefix + key in last_row]
    sources = [
        (row, "", f"Step {row['step']}") for row in (first_row, last_row)[first_row is last_row :]
    ]
    sources += [(last_row, f"vs_{name}/", f"Against {name}") for name in BASELINES]
    columns = [
        {
            "title": title,
            "help": explain_metric(f"{baseline_prefix}key") if baseline_prefix else "",
            "difference": bool(baseline_prefix),
            "cells": [_get_estimate(row, tag_prefix + baseline_prefix + key) for key in keys],
        }
        for row, baseline_prefix, title in sources
        if any(tag_prefix + baseline_prefix + key in row for key in keys)
    ]
    return {"rows": [{"key": key, "help": explain_metric(key)} for key in keys], "columns": columns}


def _get_estimate(row: Row, key: str) -> Row | None:
    if key not in row:
        return None
    bounds = {name: row.get(f"{key}/{name}") for name in ("low", "high")}
    return {"mean": row[key], **bounds, "note": describe_point(row, key)}
