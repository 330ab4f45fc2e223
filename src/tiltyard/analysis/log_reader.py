"""Reads a JSON Lines log incrementally, as it grows or is truncated to a checkpoint."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiltyard.analysis.storage import Storage
from tiltyard.records.run_directory import parse_log_line

Row = dict[str, Any]


@dataclass(frozen=True)
class Series:
    """A key's value at each step that has one, in the order of the steps."""

    steps: NDArray[np.int64]
    values: NDArray[np.float64]


class LogReader:
    def __init__(self, storage: Storage, name: str) -> None:
        self._storage, self._name = storage, name
        self._offset, self._last_line = 0, b""

    def read_new_rows(self, exists: bool) -> tuple[list[Row], bool]:
        """Return the rows of new complete lines, and whether they replace all earlier rows."""
        start = self._offset - len(self._last_line)
        data = self._storage.read_from_offset(self._name, start) if exists else b""
        if not data.startswith(self._last_line):
            self._offset, self._last_line = 0, b""
            data = self._storage.read_from_offset(self._name, 0) if exists else b""
        is_reset = self._offset == 0
        *lines, partial_line = data[len(self._last_line) :].split(b"\n")
        rows = [parse_log_line(line, self._name) for line in lines if line.strip()]
        if lines:
            self._offset += len(data) - len(self._last_line) - len(partial_line)
            self._last_line = lines[-1] + b"\n"
        return rows, is_reset


def extend_series(series: Mapping[str, Series], rows: Iterable[Row]) -> dict[str, Series]:
    """Return a copy of `series` with the numeric values of `rows` appended."""
    steps: dict[str, list[int]] = defaultdict(list)
    values: dict[str, list[float]] = defaultdict(list)
    for row in rows:
        step = row["step"]
        for key, value in row.items():
            if isinstance(value, int | float):
                steps[key].append(step)
                values[key].append(value)
    extended = dict(series)
    for key in steps:
        previous = series.get(key) or Series(np.zeros(0, np.int64), np.zeros(0))
        extended[key] = Series(
            np.append(previous.steps, steps[key]), np.append(previous.values, values[key])
        )
    return extended
