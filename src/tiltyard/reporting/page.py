"""Writes the report's files. The page has no scripts and loads no external resources."""

import base64
import re
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import jinja2
import tomli_w

from tiltyard.analysis.catalog import describe_run
from tiltyard.analysis.health import diagnose_run
from tiltyard.analysis.run_reader import RunReader
from tiltyard.configs.errors import InputError
from tiltyard.console.output import sanitize_text
from tiltyard.records.atomic_files import write_file_atomically
from tiltyard.reporting.sections import Section, build_sections

PAGE_NAME = "report.html"


def write_report(run: RunReader, output_directory: Path) -> Path:
    """Write the page and its plots to `output_directory`, and return the page's path."""
    sections = list(build_sections(run))
    template = jinja2.Template(
        files(__package__).joinpath("page.html").read_text("utf-8"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = template.render(
        run=run,
        summary=_build_summary(run),
        findings=diagnose_run(run),
        sections=sections,
        config=tomli_w.dumps(run.config),
        base64=lambda data: base64.b64encode(data).decode(),
    )
    try:
        for name, data in (
            _name_plot_files(sections) | {PAGE_NAME: sanitize_text(page).plain.encode()}
        ).items():
            write_file_atomically(output_directory / name, data)
    except OSError as error:
        raise InputError(
            f"{output_directory} cannot be written: {error.strerror}. Name another --out."
        ) from None
    return output_directory / PAGE_NAME


def _build_summary(run: RunReader) -> dict[str, object]:
    description, episodes = describe_run(run.info, run.config), run.metrics.get("episodes")
    summary = {
        "Game": description["game"],
        "Model": description["model"],
        "State": description["state"],
        "Step": description["steps"] and f"{run.step:,} of {description['steps']:,}",
        "Training episodes": episodes and f"{episodes.values.sum():,.0f}",
        "Forked from": run.info.get("forked_from"),
    }
    return {name: value for name, value in summary.items() if value}


def _name_plot_files(sections: Sequence[Section]) -> dict[str, bytes]:
    """Return each plot by a safe, unique file name, since a game's tags are arbitrary text."""
    plots: dict[str, bytes] = {}
    for index, section in enumerate(sections):
        if section.png:
            name = re.sub(r"[^a-z0-9_-]+", "-", section.name.lower())[:100].strip("-")
            plots[f"{name}.{index}.png" if f"{name}.png" in plots else f"{name}.png"] = section.png
    return plots
