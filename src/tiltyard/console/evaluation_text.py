"""The words for what an evaluation rests on, shared by the terminal, report and dashboard."""

from collections.abc import Mapping
from typing import Any

FAILURE_TEXT = "over rollout.max_dropped of the episodes were dropped"


def describe_sample(suite: Mapping[str, Any]) -> str:
    """Describe the episodes of `suite`: a suite's or tournament's report, or its row in a log."""
    task_count, excluded_count = suite.get("tasks", 0), suite.get("excluded_tasks")
    match suite.get("task_kind"):
        case "held_out":
            source = _pluralize(task_count, "held-out task")
            if excluded_count:
                source += f" ({_pluralize(excluded_count, 'trained task')} left out)"
        case "levels":
            source = f"held-out seeds of {_pluralize(task_count, 'level')}"
        case "trained":
            source = f"{_pluralize(task_count, 'training task')} (not held out)"
        case _:
            source = "held-out seeds"
    return f"{_pluralize(suite.get('episodes', 0), 'episode')} on {source}"


def format_count(count: int, total_count: int) -> str:
    """Return " (40 of 200)" for a mean of `count` episodes, or "" if it covers all."""
    return f" ({count:,} of {total_count:,})" if count < total_count else ""


def _pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
