"""Draws the report's figures. Names from games and models are drawn as literal text."""

import io
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from tiltyard.analysis.log_reader import Series
from tiltyard.console.output import sanitize_text
from tiltyard.reporting.results import Change, Estimate

Panel = Callable[[Axes], None]

WIDTH_INCHES = 11
MAX_COLUMNS = 3
MAX_LABEL_LENGTH = 36
BEFORE_COLOR, AFTER_COLOR = "#8a8f98", "#1f6fd0"
STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa0a8",
    "axes.titlelocation": "left",
    "axes.titlesize": 10.5,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8eaed",
    "axes.axisbelow": True,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
}


def render_png(
    title: str, panels: Sequence[Panel], row_inches: float, legend_colors: Mapping[str, str] = {}
) -> bytes:
    """Return a PNG of `panels` in a grid. `legend_colors` maps shared legend labels to colors."""
    column_count = 2 if len(panels) == 4 else min(len(panels), MAX_COLUMNS)
    row_count, buffer = math.ceil(len(panels) / column_count), io.BytesIO()
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The page's tables show those names.
        figure = Figure(figsize=(WIDTH_INCHES, 0.4 + row_count * row_inches), layout="constrained")
        figure.suptitle(
            _format_label(title, 80), x=0.005, ha="left", fontweight="bold", fontsize=12
        )
        for index, panel in enumerate(panels, start=1):
            panel(figure.add_subplot(row_count, column_count, index))
        if legend_colors:
            handles = [Line2D([], [], color=color, marker="o") for color in legend_colors.values()]
            figure.legend(
                handles,
                list(legend_colors),
                loc="upper right",
                ncols=len(legend_colors),
                borderaxespad=0.2,
            )
        figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()


def compute_window_size(step_count: int) -> int:
    """Return the number of steps in the running mean of a run of `step_count` steps."""
    return max(1, step_count // 10)


def plot_training(
    axes: Axes, title: str, lines: Mapping[str, Series], window_size: int, palette: Sequence[str]
) -> None:
    """Plot `lines` with their running means. A name's index in `palette` selects its color."""
    handles = {}
    for name, series in lines.items():
        ends = np.arange(len(series.steps)) + 1
        starts = np.searchsorted(series.steps, series.steps - window_size + 1)
        sums, color = np.append(0, series.values.cumsum()), f"C{palette.index(name)}"
        means = (sums[ends] - sums[starts]) / (ends - starts)
        axes.plot(series.steps, series.values, ".", ms=3, c=color, alpha=0.25)
        marker = "." if window_size == 1 else ""
        [handles[name]] = axes.plot(series.steps, means, c=color, lw=1.7, marker=marker, zorder=3)
    _format_step_axes(axes, title, handles)


def plot_evaluations(axes: Axes, title: str, lines: Mapping[str, Mapping[int, Estimate]]) -> None:
    handles = {}
    for name, curve in lines.items():
        means = [estimate.mean for estimate in curve.values()]
        [handles[name]] = axes.plot(list(curve), means, marker="o", ms=3.5, zorder=3)
        if (
            margins := np.transpose([_compute_margins(estimate) for estimate in curve.values()])
        ).any():
            color = handles[name].get_color()
            axes.errorbar(list(curve), means, margins, fmt="none", c=color, alpha=0.4, capsize=3)
        for step, estimate in curve.items():
            _draw_note(axes, estimate, step, estimate.mean, rotation=90)
    axes.update_datalim([(0, 0)])
    axes.autoscale_view()
    _format_step_axes(axes, title, handles)


def plot_changes(axes: Axes, title: str, changes: Mapping[str, Change]) -> None:
    for index, change in enumerate(changes.values()):
        for estimate, offset, color in [
            (change.before, -1, BEFORE_COLOR),
            (change.after, 1, AFTER_COLOR),
        ]:
            if estimate:
                margins, height = np.transpose([_compute_margins(estimate)]), index + offset * 0.15
                axes.errorbar(estimate.mean, height, xerr=margins, marker="o", ms=4.5, c=color)
                _draw_note(axes, estimate, estimate.mean, height)
    axes.set_yticks(range(len(changes)), [_format_label(value, 20) for value in changes])
    axes.set(title=_format_label(title), ylim=(len(changes) - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")


def _draw_note(axes: Axes, estimate: Estimate, x: float, y: float, rotation: int = 0) -> None:
    if estimate.note:
        text = axes.annotate(
            estimate.note,
            (x, y),
            (3, 2),
            textcoords="offset points",
            fontsize=6.5,
            rotation=rotation,
        )
        text.set_in_layout(False)


def _format_step_axes(axes: Axes, title: str, lines: Mapping[str, Line2D]) -> None:
    axes.set(title=_format_label(title), xlabel="step")
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    axes.grid(axis="y")
    if list(lines) != [title]:
        names = [_format_label(name) for name in lines]
        axes.legend(list(lines.values()), names, loc="best", frameon=True, edgecolor="none")


def _compute_margins(estimate: Estimate) -> tuple[float, float]:
    """Return the distances from the mean to the lower and upper bounds, or zeros."""
    if estimate.low is None or estimate.high is None:
        return 0, 0
    return estimate.mean - estimate.low, estimate.high - estimate.mean


def _format_label(text: str, max_length: int = MAX_LABEL_LENGTH) -> str:
    line = " ".join(sanitize_text(text).plain.split())
    return line if len(line) <= max_length else f"{line[: max_length - 1]}…"
