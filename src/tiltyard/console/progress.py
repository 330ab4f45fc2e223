"""The progress output of `train`: a bar on a terminal, and otherwise one line per step."""

import logging
import shlex
import time
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column

from tiltyard.console.evaluation_text import FAILURE_TEXT, describe_sample, format_count
from tiltyard.console.output import print_message, sanitize_text
from tiltyard.records.metric_keys import select_policy_keys
from tiltyard.records.run_directory import RunDirectory

RATE_WINDOW_STEPS = 20
MAX_DISPLAYED_REWARDS = 4


class ProgressDisplay(logging.Handler):
    """The training loop's observer. It also prints Tiltyard's warnings, above the bar."""

    def __init__(self, run: RunDirectory, total_steps: int, console: Console) -> None:
        super().__init__(logging.WARNING)
        self._run, self._total_steps, self._console = run, total_steps, console
        status = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
        self.bar = Progress(
            BarColumn(16),
            MofNCompleteColumn(),
            status,
            console=console,
            transient=True,
            auto_refresh=False,  # A refresh thread would overwrite a debugger's prompt.
            disable=not console.is_terminal,
        )
        self._task_id = self.bar.add_task("starting", total=total_steps)
        # The end time and the metrics of each recent step.
        self._history: deque[tuple[float, dict[str, float]]] = deque(maxlen=RATE_WINDOW_STEPS + 1)
        self._printed_notes: set[str] = set()

    def print_message(self, text: str) -> None:
        print_message(self._console, text)

    def emit(self, record: logging.LogRecord) -> None:
        print_message(self._console, f"warning: {record.getMessage()}", "yellow")

    def on_start(self, step: int) -> None:
        """Reset the bar to `step`. This is called again after each rollback to a checkpoint."""
        self.print_message(
            f"{f'Resuming from step {step}' if step else 'Training'} in {self._run.path}"
        )
        if not self._history:
            self.print_message(
                f"To watch it: tiltyard dashboard {shlex.quote(str(self._run.path))}"
            )
        self.bar.update(self._task_id, completed=step, description="starting", refresh=True)
        self._history.clear()
        self._history.append((time.monotonic(), {}))

    def on_step(self, row: dict[str, float]) -> None:
        self._history.append((time.monotonic(), row))
        (start_time, _), *steps = self._history
        seconds = steps[-1][0] - start_time
        eta = timedelta(seconds=round(seconds / len(steps) * (self._total_steps - row["step"])))
        episode_count, token_count = (
            sum(metrics[key] for _, metrics in steps) for key in ("episodes", "sampled_tokens")
        )
        rates = f"{episode_count / seconds:.3g} episodes/s, {token_count / seconds:,.0f} tokens/s"
        status = f"{eta} left, {seconds / len(steps):.2f} s/step, {rates}{_format_step_means(row)}"
        self.bar.update(
            self._task_id,
            completed=row["step"],
            description=sanitize_text(status).plain,
            refresh=True,
        )
        if self.bar.disable:
            self.print_message(f"step {row['step']}/{self._total_steps}: {status}")

    def on_evaluation(self, report: dict[str, Any]) -> None:
        for name, suite in report["suites"].items():
            exploitability, note = suite["exploitability"], suite["exploitability_note"]
            if note and note not in self._printed_notes:
                self._printed_notes.add(note)
                self.print_message(note)
            detail = "" if exploitability is None else f", exploitability {exploitability:.4f}"
            means = "".join(
                _format_mean(key, result["mean"])
                + format_count(result["episodes"], suite["episodes"])
                for key in _select_displayed_keys(suite["results"])
                for result in [suite["results"][key]]
            )
            failure = f"; failed: {FAILURE_TEXT}" if suite["failed"] else ""
            self.print_message(
                f"evaluation at step {report['step']}: suite {name}{detail}{means}; "
                f"{describe_sample(suite)}{failure}"
            )

    def on_finish(self, evaluations: list[dict[str, Any]]) -> None:
        self.print_message(f"Finished at step {self._total_steps}: {self._run.path}")
        first_suite_rows = [row for row in evaluations if row["suite"] == evaluations[0]["suite"]]
        if rows := [row for row in first_suite_rows if "exploitability" in row]:
            before, after = rows[0], rows[-1]
            self.print_message(
                f"Exploitability: {before['exploitability']:.4f} before (step {before['step']}), "
                f"{after['exploitability']:.4f} after (step {after['step']})"
            )


def _select_displayed_keys(keys: Collection[str]) -> list[str]:
    """Return the policies' own keys, and then the roles' rewards."""
    role_keys = [key for key in keys if key.startswith("reward/")]
    return select_policy_keys(keys)[:MAX_DISPLAYED_REWARDS] + role_keys[:MAX_DISPLAYED_REWARDS]


def _format_mean(key: str, mean: float) -> str:
    return f", {key} {mean:.3f}" if key.startswith("policy_win_rate/") else f", {key} {mean:+.3f}"


def _format_step_means(row: dict[str, float]) -> str:
    """The count of finished episodes comes first, as a terminal cuts off the end of the line."""
    episode_count = int(row["episodes"])
    dropped_count = int(sum(count for key, count in row.items() if key.startswith("dropped/")))
    count = f", {episode_count - dropped_count:,} of {episode_count:,} finished" * bool(
        dropped_count
    )
    return count + "".join(_format_mean(key, row[key]) for key in _select_displayed_keys(row))


@contextmanager
def open_progress_display(
    run: RunDirectory, total_steps: int, quiet: bool
) -> Iterator[ProgressDisplay]:
    """Yield a display. With `quiet` it prints nothing, and other log handlers get the warnings."""
    display, logger = (
        ProgressDisplay(run, total_steps, Console(quiet=quiet)),
        logging.getLogger("tiltyard"),
    )
    if quiet:
        yield display
        return
    logger.addHandler(display)
    try:
        with display.bar:
            yield display
    finally:
        logger.removeHandler(display)
