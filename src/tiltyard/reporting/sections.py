"""Builds the report's sections. A section without records has a note instead of a plot."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import starmap

from tiltyard.analysis.evaluations import describe_failures, group_by_suite
from tiltyard.analysis.run_reader import RunReader
from tiltyard.console.evaluation_text import describe_sample
from tiltyard.reporting import plots
from tiltyard.reporting.results import Changes, Suite, select_family, split_into_panels

MAX_PANELS = 24
NO_STEPS_TEXT = "There are no records of this: the run has not finished a step."


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    name: str = ""
    """The stem of the plot's file name."""
    png: bytes | None = None
    suite: Suite | None = None
    changes: Changes | None = None
    """The suite's estimates, for a table."""


def build_sections(run: RunReader) -> Iterator[Section]:
    yield _build_reward_section(run)
    if not run.evaluations:
        yield Section(
            "Before and after",
            "There are no records of this: no evaluation has finished. eval.every turns them on.",
        )
    for suite in starmap(Suite, group_by_suite(run.evaluations).items()):
        yield _build_evaluation_section(suite)
        changes = suite.get_changes()
        yield from (
            _build_change_section(suite, tag, tag_changes) for tag, tag_changes in changes.items()
        )
        if not changes.keys() - {None}:
            yield Section(
                f"Before and after by tag: {suite.name}",
                "There are no records of this: the suite's evaluations have no results by tag.",
            )
    yield _build_game_section(run)


def _build_reward_section(run: RunReader) -> Section:
    families = {
        "mean return by policy": "policy_reward",
        "win rate by policy": "policy_win_rate",
        "mean return": "reward",
        "win rate": "win_rate",
    }
    names = list({name: 0 for key in families.values() for name in select_family(run.metrics, key)})
    panels = [
        partial(plots.plot_training, title=title, lines=lines, palette=names)
        for title, key in families.items()
        if (lines := select_family(run.metrics, key))
    ]
    empty_text = "There are no records of this: no training episode has finished."
    return _build_training_section(
        run, "Reward over training", "reward", panels, empty_text, row_inches=3.6
    )


def _build_game_section(run: RunReader) -> Section:
    panels = [
        partial(plots.plot_training, title=title, lines=lines, palette=list(lines))
        for title, lines in split_into_panels(select_family(run.metrics, "game"))
    ]
    empty_text = "There are no records of this: no training episode's outcome has metrics."
    return _build_training_section(
        run, "The game's own metrics", "game", panels, empty_text, row_inches=2.7
    )


def _build_training_section(
    run: RunReader,
    title: str,
    name: str,
    panels: Sequence[Callable[..., None]],
    empty_text: str,
    row_inches: float,
) -> Section:
    if not panels:
        return Section(title, empty_text if run.step else NO_STEPS_TEXT)
    window_size = plots.compute_window_size(run.step)
    bound_panels = [partial(panel, window_size=window_size) for panel in panels]
    text = "Each dot is the mean over one step's training episodes."
    text += f" The line is the mean of the last {window_size} steps." * (window_size > 1)
    if dropped_count := sum(s.values.sum() for s in select_family(run.metrics, "dropped").values()):
        total_count = run.metrics["episodes"].values.sum()
        finished_count = total_count - dropped_count
        text += f" Only finished episodes count: {finished_count:,.0f} of {total_count:,.0f}."
    return Section(
        title,
        text + _describe_omitted_panels(bound_panels),
        name,
        plots.render_png(title, bound_panels[:MAX_PANELS], row_inches),
    )


def _build_evaluation_section(suite: Suite) -> Section:
    title, curves = f"Evaluations: {suite.name}", suite.get_curves()
    if not curves:
        return Section(title, "There are no records of this: every episode was dropped.")
    exploitability = {key: curves.pop(key) for key in ["exploitability"] if key in curves}
    policies, roles = (
        {key.removeprefix(prefix): curve for key, curve in curves.items() if key.startswith(prefix)}
        for prefix in ("policy_reward/", "reward/")
    )
    panels = [
        partial(plots.plot_evaluations, title=name, lines=lines)
        for name, lines in [
            ("mean return by policy", policies),
            ("mean return", roles),
            ("exploitability", exploitability),
        ]
        if lines
    ]
    text = (
        f"Each dot is one evaluation of {describe_sample(suite.rows[-1])}, and its bar the 95% "
        f"interval. {describe_failures(suite.rows)}"
    ).strip()
    for curve in exploitability.values():
        endpoints = (
            f"{curve[step].mean:.4f} at step {step}" for step in sorted({min(curve), max(curve)})
        )
        text += f" Exploitability is exact: {' and '.join(endpoints)}."
    return Section(title, text, f"evaluations-{suite.name}", plots.render_png(title, panels, 3.2))


def _build_change_section(suite: Suite, tag: str | None, changes: Changes) -> Section:
    title = f"Before and after{'' if tag is None else f' by {tag}'}: {suite.name}"
    first_step, last_step = suite.rows[0]["step"], suite.rows[-1]["step"]
    legend_colors = {
        f"step {first_step}": plots.BEFORE_COLOR,
        f"step {last_step}": plots.AFTER_COLOR,
    }
    text = f"The same seeds at steps {first_step} and {last_step}, with 95% intervals."
    if len(suite.rows) == 1:
        text = f"There is nothing to compare yet: only step {last_step} has been evaluated."
    panels = [
        partial(plots.plot_changes, title=key, changes=metric_changes)
        for key, metric_changes in changes.items()
    ]
    row_inches = 0.7 + 0.3 * max(map(len, changes.values()))
    png = plots.render_png(title, panels[:MAX_PANELS], row_inches, legend_colors)
    name = f"before-after-{suite.name}{'' if tag is None else f'-{tag}'}"
    return Section(title, text + _describe_omitted_panels(panels), name, png, suite, changes)


def _describe_omitted_panels(panels: Sequence[object]) -> str:
    return f" The plot has the first {MAX_PANELS} of {len(panels)} panels." * (
        len(panels) > MAX_PANELS
    )
