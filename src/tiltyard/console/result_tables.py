"""Prints evaluation and tournament reports as tables."""

from typing import Any

from rich.console import Console
from rich.table import Table

from tiltyard.console.evaluation_text import FAILURE_TEXT, describe_sample, format_count
from tiltyard.console.output import print_message, sanitize_text
from tiltyard.records.metric_keys import POLICY_FAMILIES, select_policy_keys


def create_grid(*headers: str) -> Table:
    """Return an empty table without borders."""
    return Table(*headers, box=None, pad_edge=False)


def print_evaluation(console: Console, report: dict[str, Any]) -> None:
    for name, suite in report["suites"].items():
        dropped = "".join(
            f", {count} dropped ({cause})" for cause, count in suite["dropped"].items()
        )
        print_message(
            console, f"Step {report['step']}, suite {name}: {describe_sample(suite)}{dropped}"
        )
        if suite["failed"]:
            print_message(console, f"This evaluation failed: {FAILURE_TEXT}.", "red")
        grid = create_grid(
            "", "mean", "95% interval", "episodes", *["tasks"] * bool(suite["tasks"])
        )
        grid.columns[0].overflow = "fold"
        for key, result in _select_displayed_results(suite["results"]).items():
            grid.add_row(
                sanitize_text(key),
                f"{result['mean']:.3f}",
                _format_interval(result, 3),
                f"{result['episodes']:,} of {suite['episodes']:,}",
                *([f"{result['tasks']:,}"] if suite["tasks"] else []),
            )
        console.print(grid)
        note = suite["exploitability_note"]
        print_message(console, note or f"Exploitability: {suite['exploitability']:.4f} (exact)")


def print_tournament(console: Console, report: dict[str, Any]) -> None:
    names = list(report["table"])
    print_message(console, f"Each pair played each side for {describe_sample(report)}.")
    if report["failed"]:
        print_message(console, f"This tournament failed: for a pair, {FAILURE_TEXT}.", "red")
    for key, title in [("reward", "Mean return"), ("win_rate", "Win rate")]:
        if not any(key in cell for row in report["table"].values() for cell in row.values()):
            continue
        print_message(
            console, f"{title} of the row against the column, over both sides, with 95% intervals"
        )
        grid = create_grid("")
        for name in names:
            grid.add_column(sanitize_text(name), justify="right")
        for name, row in report["table"].items():
            grid.add_row(
                sanitize_text(name),
                *(
                    _format_cell(row.get(opponent, {}).get(key), report["episodes"])
                    for opponent in names
                ),
            )
        console.print(grid, "")
    grid = create_grid("", "Elo", "95% interval")
    for name, rating in report["ratings"].items():
        grid.add_row(sanitize_text(name), f"{rating['elo']:.0f}", _format_interval(rating, 0))
    if report["ratings"]:
        counts = f"{report['scored_episodes']:,} of {report['total_episodes']:,}"
        print_message(console, f"Ratings, from the scores of {counts} episodes")
        console.print(grid)
    else:
        print_message(console, "There are no ratings: the episodes have no scores that count.")
    for cause, count in report["dropped"].items():
        print_message(console, f"{count} episodes were dropped ({cause}).")


def _select_displayed_results(results: dict[str, Any]) -> dict[str, Any]:
    """Omit the policy keys that `select_policy_keys` omits, with their baselines' keys."""
    omitted_keys = {key for key in results if key.partition("/")[0] in POLICY_FAMILIES}
    omitted_keys -= {*select_policy_keys(results)}
    return {
        key: result
        for key, result in results.items()
        if omitted_keys.isdisjoint([key, key.partition("/")[2]])
    }


def _format_interval(result: dict[str, Any], digits: int) -> str:
    low, high = result["low"], result["high"]
    return "" if low is None else f"{low:.{digits}f} to {high:.{digits}f}"


def _format_cell(result: dict[str, Any] | None, episode_count: int) -> str:
    if result is None:
        return "-"
    count = format_count(result["episodes"], episode_count)
    return f"{result['mean']:.2f}{count}\n{_format_interval(result, 2)}".strip()
