"""The data of the pages that are drawn from the logs: Overview, Health, System and Compare."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tiltyard.analysis import charts
from tiltyard.analysis.catalog import describe_run
from tiltyard.analysis.charts import Chart, StepRange, build_family_charts, get_family_keys
from tiltyard.analysis.evaluations import get_mean_keys, group_by_suite, summarize_evaluations
from tiltyard.analysis.log_reader import Row
from tiltyard.analysis.metric_docs import explain_metric
from tiltyard.analysis.run_reader import RunReader

RECENT_STEPS = 20
RESULT_FAMILIES = ("policy_win_rate", "policy_reward", "win_rate", "reward")
LEARNING_FAMILIES = (
    "entropy",
    "text_entropy",
    "kl",
    "grad_norm",
    "reply_tokens",
    "learning_rate",
    "loss",
)
HEALTH_FAMILIES = (
    "signal",
    "penalized",
    "outlier_return",
    "illegal",
    "cut_off",
    "reasoning_overrun",
    "dropped",
    "scored",
    "gap_mean",
    "gap_max",
    "clipped",
    "capped",
)
SYSTEM_FAMILIES = ("seconds", "tokens_per_second", "staleness", "workers", "restarts", "cache_hits")
ASSIGNED_FAMILIES = {
    "step",
    "game",
    "curriculum",
    *RESULT_FAMILIES,
    *LEARNING_FAMILIES,
    *HEALTH_FAMILIES,
    *SYSTEM_FAMILIES,
}


def get_status(run: RunReader) -> Row:
    description, step_seconds = (
        describe_run(run.info, run.config),
        _compute_recent_mean(run, "seconds/step"),
    )
    can_estimate = description["state"] == "running" and step_seconds and description["steps"]
    return description | {
        "step": run.step,
        "error": run.info.get("error"),
        "revision": [run.modified_time, run.revision],
        "seconds_left": max(0, description["steps"] - run.step) * step_seconds
        if can_estimate
        else None,
    }


def build_overview_page(
    run: RunReader, step_range: StepRange, suite: str | None, tag: str | None
) -> Row:
    return {
        "episodes": _compute_total(run, "episodes"),
        "dropped": sum(_compute_total(run, key) for key in get_family_keys(run.metrics, "dropped")),
        "tokens": _compute_total(run, "sampled_tokens"),
        "seconds": _compute_total(run, "seconds/step"),
        "results": build_family_charts(run.metrics, RESULT_FAMILIES, step_range),
        "evaluation": summarize_evaluations(run.evaluations, step_range, suite, tag),
        "game": charts.build_game_charts(run.metrics, step_range)
        + charts.build_curriculum_charts(run.metrics, step_range),
        "learning": build_family_charts(run.metrics, LEARNING_FAMILIES, step_range),
    }


def build_health_charts(run: RunReader, step_range: StepRange) -> list[Chart]:
    return build_family_charts(run.metrics, HEALTH_FAMILIES, step_range)


def build_system_page(run: RunReader, step_range: StepRange) -> Row:
    other_families = sorted({key.partition("/")[0] for key in run.metrics} - ASSIGNED_FAMILIES)
    latest = {
        key: run.metrics[key].values[-1] for key in ("workers", "restarts") if key in run.metrics
    }
    keys = ("tokens_per_second", "staleness", *get_family_keys(run.metrics, "seconds"))
    figures = latest | {key: _compute_recent_mean(run, key) for key in keys if key in run.metrics}
    return {
        "figures": {
            key: {"value": float(value), "help": explain_metric(key)}
            for key, value in figures.items()
        },
        "recent_steps": min(run.step, RECENT_STEPS),
        "charts": build_family_charts(run.metrics, SYSTEM_FAMILIES, step_range),
        "more": build_family_charts(run.metrics, other_families, step_range),
        "hardware": run.info.get("hardware", {}),
        "attempts": run.info.get("attempts", []),
    }


def build_compare_page(
    runs: Mapping[str, RunReader], step_range: StepRange, selected_keys: Sequence[str]
) -> Row:
    metric_keys = sorted({key for run in runs.values() for key in run.metrics} - {"step"})
    evaluation_keys = sorted(
        {key for run in runs.values() for key in _get_evaluation_keys(run.evaluations)}
    )
    default_keys = [
        *(key for key in evaluation_keys if key.endswith("/exploitability")),
        *(
            key
            for family in (*RESULT_FAMILIES, *LEARNING_FAMILIES[:4])
            for key in charts.get_displayed_keys(metric_keys, family)
        ),
    ]
    keys = [
        key
        for key in dict.fromkeys([*selected_keys, *default_keys])
        if key in metric_keys or key in evaluation_keys
    ]
    comparison_charts = [
        _build_comparison_chart(runs, key, step_range) for key in keys[: charts.MAX_CHARTS]
    ]
    comparison_charts.sort(
        key=lambda chart: (chart.title not in selected_keys, len(chart.lines) < len(runs))
    )
    return {
        "keys": metric_keys + evaluation_keys,
        "charts": comparison_charts,
        "differences": diff_configs([run.config for run in runs.values()]),
    }


def diff_configs(configs: Sequence[Row]) -> list[Row]:
    """Return the settings that differ among `configs`, with None where a config lacks one."""
    flat_configs = [_flatten_config(config) for config in configs]
    values_by_key = {
        key: [config.get(key) for config in flat_configs]
        for key in sorted(set().union(*flat_configs))
    }
    return [
        {"key": key, "values": [*map(_format_value, values)]}
        for key, values in values_by_key.items()
        if any(value != values[0] for value in values)
    ]


def _format_value(value: Any) -> str | None:
    """Return `value` as JSON text, since a browser would round a large seed."""
    return None if value is None else json.dumps(value, ensure_ascii=False, default=str)


def _flatten_config(config_section: Row, prefix: str = "") -> dict[str, Any]:
    flat_config: dict[str, Any] = {}
    for key, value in config_section.items():
        is_section = isinstance(value, dict)
        flat_config |= (
            _flatten_config(value, f"{prefix}{key}.") if is_section else {prefix + key: value}
        )
    return flat_config


def _build_comparison_chart(
    runs: Mapping[str, RunReader], key: str, step_range: StepRange
) -> Chart:
    if any(key in run.metrics for run in runs.values()):
        series_by_run = {name: run.metrics[key] for name, run in runs.items() if key in run.metrics}
        return charts.build_chart(
            key,
            (
                charts.build_step_line(name, key, series, step_range)
                for name, series in series_by_run.items()
            ),
            key,
        )
    lines, row_key = [], ""
    for name, run in runs.items():
        if suite_and_key := _get_evaluation_keys(run.evaluations).get(key):
            suite, row_key = suite_and_key
            lines.append(
                charts.build_evaluation_line(
                    name, row_key, group_by_suite(run.evaluations)[suite], step_range
                )
            )
    return charts.build_chart(row_key, lines, key, is_evaluation=True)


def _get_evaluation_keys(rows: Sequence[Row]) -> dict[str, tuple[str, str]]:
    """Map each `eval/<suite>/<key>` to its suite and key."""
    return {
        f"eval/{suite}/{key}": (suite, key)
        for suite, suite_rows in group_by_suite(rows).items()
        for key in get_mean_keys(suite_rows[-1])
    }


def _compute_total(run: RunReader, key: str) -> float:
    return float(run.metrics[key].values.sum()) if key in run.metrics else 0.0


def _compute_recent_mean(run: RunReader, key: str) -> float:
    return float(run.metrics[key].values[-RECENT_STEPS:].mean()) if key in run.metrics else 0.0
