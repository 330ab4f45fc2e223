"""Groups a run's metrics and evaluations for the report."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from tiltyard.analysis.charts import (
    describe_point,
    get_displayed_keys,
    get_label,
    group_related_names,
)
from tiltyard.analysis.evaluations import get_mean_keys
from tiltyard.analysis.log_reader import Row, Series
from tiltyard.records.metric_keys import POLICY_FAMILIES, SIDE_FAMILIES

FAMILIES = (*POLICY_FAMILIES, *SIDE_FAMILIES, "reward", "win_rate", "game")
# A tag's value may hold slashes, so the key is found by its family.
RESULT_KEY_PATTERN = re.compile(
    rf"(?:tag/(?P<tag>.*?)=(?P<value>.*?)/)?(?P<baseline>(?:vs_)?(?:base|blind)/)?"
    rf"(?P<key>(?:{'|'.join(FAMILIES)})/.*)",
    re.DOTALL,
)
LINES_PER_PANEL = 8


@dataclass(frozen=True)
class Estimate:
    mean: float
    low: float | None
    high: float | None
    """The bounds are None for a single episode or task."""
    note: str
    """The episode count if the mean does not cover all, and whether the evaluation failed."""

    @classmethod
    def from_row(cls, row: Row, key: str) -> "Estimate | None":
        if key not in row:
            return None
        return cls(
            row[key], row.get(f"{key}/low"), row.get(f"{key}/high"), describe_point(row, key)
        )


@dataclass(frozen=True)
class Change:
    before: Estimate | None
    after: Estimate | None
    vs_base: Estimate | None


# By metric, then by the tag's value.
Changes = dict[str, dict[str, Change]]


@dataclass(frozen=True)
class Suite:
    name: str
    rows: list[Row]
    """The suite's evaluations, sorted by step."""

    def get_curves(self) -> dict[str, dict[int, Estimate]]:
        """Return exploitability and the policies' and roles' rewards, by key and then by step."""
        curves: dict[str, dict[int, Estimate]] = defaultdict(dict)
        for row in self.rows:
            for key in ("exploitability", *get_mean_keys(row, ["policy_reward", "reward"])):
                if estimate := Estimate.from_row(row, key):
                    curves[key][row["step"]] = estimate
        return curves

    def get_changes(self) -> dict[str | None, Changes]:
        """Return the change from the first evaluation to the last, by tag (None: all episodes)."""
        first_row, last_row = self.rows[0] if len(self.rows) > 1 else {}, self.rows[-1]
        changes: dict[str | None, Changes] = defaultdict(lambda: defaultdict(dict))
        keys = {
            key for row in (first_row, last_row) for key in get_mean_keys(row, ["tag", *FAMILIES])
        }
        matches = filter(None, map(RESULT_KEY_PATTERN.fullmatch, keys))
        for match in sorted(
            (match for match in matches if not match["baseline"]), key=_get_sort_key
        ):
            paired_key = f"{match[0][: match.start('key')]}vs_base/{match['key']}"
            changes[match["tag"]][match["key"]][match["value"] if match["tag"] else "all"] = Change(
                Estimate.from_row(first_row, match[0]),
                Estimate.from_row(last_row, match[0]),
                Estimate.from_row(last_row, paired_key),
            )
        return changes


def select_family(metrics: Mapping[str, Series], name: str) -> dict[str, Series]:
    """Return the series whose keys start with `name/`, by the rest of the key."""
    return {get_label(key): metrics[key] for key in get_displayed_keys(metrics, name)}


def split_into_panels(metrics: Mapping[str, Series]) -> list[tuple[str, dict[str, Series]]]:
    """Return the title and lines of each panel."""
    return [
        (title, {name: metrics[name] for name in names[start : start + LINES_PER_PANEL]})
        for title, names in group_related_names(list(metrics)).items()
        for start in range(0, len(names), LINES_PER_PANEL)
    ]


def _get_sort_key(match: re.Match[str]) -> tuple[object, ...]:
    family_index, value = FAMILIES.index(match["key"].partition("/")[0]), match["value"] or ""
    return (
        match["tag"] or "",
        family_index,
        match["key"],
        value.zfill(20) if value.isdecimal() else value,
    )
