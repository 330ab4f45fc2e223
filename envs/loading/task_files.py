"""Reads rows of tasks from Parquet, JSON Lines, CSV or the hub, and reports invalid rows."""

import csv
import datetime
import decimal
import io
import json
import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from tiltyard.configs.errors import InputError

MAX_BYTES = 2 << 30
MAX_DEPTH = 64
# A title or a note may precede a table's header.
MAX_HEADER_LINE = 20
NUMBER_PATTERN = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][-+][0-9]{1,2})?")
NUMBER_LIKE_PATTERN = re.compile(r"[-+]?\d[\d\s.,'\uff0e]*")
THOUSANDS_PATTERN = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")
BOOLEANS = {"true": True, "false": False}
SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")

# (Number of the record's first line, or None if the format has no lines; record).
Records = Iterable[tuple[int | None, Any]]

# A command reads a file once for each split.
_warn_once = cache(logging.getLogger(__name__).warning)


class MissingColumnError(InputError):
    """The required column is absent. A caller may catch this to suggest a different fix."""


@dataclass(frozen=True)
class TaskRow:
    row_number: int
    location: str
    """The file, the row number and the line number, for error messages."""
    values: dict[str, Any]
    """JSON values keyed by column. Every row has every column, with None for a missing value."""


def read_task_file(path: Path, required_column: str) -> list[TaskRow]:
    """Return the rows of `path`. Raise `MissingColumnError` if it lacks `required_column`."""
    readers = {
        ".parquet": _read_parquet,
        ".jsonl": _read_json,
        ".json": _read_json,
        ".csv": _read_csv,
        ".tsv": _read_csv,
    }
    if not path.is_file():
        raise InputError(f"There is no file {path.absolute()}. Correct the path.")
    if path.suffix.lower() not in readers:
        raise InputError(f"{path} has an unknown format. Save it as {', '.join(readers)}.")
    _check_size(path, path.stat().st_size)
    try:
        return build_task_rows(
            str(path), readers[path.suffix.lower()](path, required_column), required_column
        )
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None


def read_hub_dataset(
    name: str, subset: str | None, split: str, revision: str | None, required_column: str
) -> list[TaskRow]:
    """Return the rows of `split`, which `datasets.load_dataset` finds on the hub or on disk."""
    try:
        import datasets
    except ImportError:
        raise InputError(
            "A data set on the hub needs the datasets library. Install tiltyard[hub-datasets]."
        ) from None
    try:
        records = datasets.load_dataset(name, subset, split=split, revision=revision)
    except Exception as error:  # `datasets` propagates any error of the network or a reader.
        raise InputError(
            f"The split {split!r} of {name} cannot be loaded: {error.__cause__ or error}\n"
            "Check game.options.dataset, subset and the split's name."
        ) from None
    return build_task_rows(
        f"{name} ({split})", ((None, record) for record in records), required_column
    )


def build_task_rows(source: str, records: Records, required_column: str) -> list[TaskRow]:
    """Validate `records`, and convert their values to JSON. Error messages name `source`."""
    rows: list[TaskRow] = []
    for row_number, (line, record) in enumerate(records, start=1):
        location = _format_location(source, row_number, line)
        if not isinstance(record, Mapping):
            raise InputError(f"{location}: it is {record!r:.80}. Write an object with columns.")
        rows.append(TaskRow(row_number, location, {}))
        for name, value in record.items():
            try:
                rows[-1].values[_to_json_value(name)] = _to_json_value(value)
            except ValueError as error:
                raise InputError(f"{location}, column {name!r:.80}: {error}") from None
    if not rows:
        raise InputError(f"{source} has no rows. Add at least one.")
    columns = dict.fromkeys(name for row in rows for name in row.values)
    if required_column not in columns:
        raise _create_missing_column_error(source, required_column, columns)
    return [TaskRow(row.row_number, row.location, columns | row.values) for row in rows]


def _to_json_value(value: Any, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"it nests deeper than {MAX_DEPTH} levels. Flatten it.")
    match value:
        case str() if SURROGATE_PATTERN.search(value):
            raise ValueError("it has an unpaired surrogate escape. Remove that.")
        case float() if math.isinf(value):
            raise ValueError("it has an infinite number. Write it as text.")
        case float() if math.isnan(value):
            return None
        case None | str() | int() | float():
            return value
        case datetime.date() | datetime.time():
            return value.isoformat()
        case decimal.Decimal():
            return str(value)
        case Mapping():
            return {
                _to_json_value(str(key)): _to_json_value(item, depth + 1)
                for key, item in value.items()
            }
        case list() | tuple():
            return [_to_json_value(item, depth + 1) for item in value]
    raise ValueError(f"it has {type(value).__name__}, which is not JSON. Remove the column.")


def _read_parquet(path: Path, required_column: str) -> Records:
    # pyarrow would slow down `tiltyard list`.
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            row_groups = map(file.metadata.row_group, range(file.num_row_groups))
            _check_size(path, sum(row_group.total_byte_size for row_group in row_groups))
            _reject_duplicates(str(path), file.schema_arrow.names)
            return [(None, record) for record in file.read().to_pylist(maps_as_pydicts="lossy")]
    except pa.ArrowException as error:
        raise InputError(f"{path} is not valid Parquet: {error} Write it again.") from None


def _read_json(path: Path, required_column: str) -> Records:
    text = _read_text(path)
    if text.lstrip().startswith("["):
        yield from ((None, record) for record in _parse_json(text, str(path), "Correct that line."))
        return
    # Not splitlines(), which also splits at characters that a JSON string may contain.
    lines = (
        (line_number, line)
        for line_number, line in enumerate(text.split("\n"), start=1)
        if line.strip()
    )
    for row_number, (line_number, line) in enumerate(lines, start=1):
        yield (
            line_number,
            _parse_json(
                line,
                _format_location(str(path), row_number, line_number),
                "Write one object on each line.",
            ),
        )


def _parse_json(text: str, location: str, fix: str) -> Any:
    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(json_object := dict(pairs)) < len(pairs):
            _reject_duplicates(location, (key for key, _ in pairs))
        return json_object

    try:
        return json.loads(text, object_pairs_hook=build_object)
    except RecursionError:
        raise InputError(f"{location}: it nests over {MAX_DEPTH} levels. Flatten it.") from None
    except ValueError as error:
        cause = str(error) if "\n" in text else str(error).replace("line 1 ", "")
        raise InputError(f"{location}: it is not valid JSON: {cause}. {fix}") from None


def _read_csv(path: Path, required_column: str) -> Records:
    csv.field_size_limit(MAX_BYTES - 1)
    text = _read_text(path)
    header, header_line, dialect = _find_header(path, text, required_column)
    _reject_duplicates(str(path), filter(None, header))
    records: list[tuple[int, dict[str, Any]]] = []
    reader = csv.reader(islice(io.StringIO(text), header_line, None), strict=True, **dialect)
    line = header_line + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                if len(cells) < len(header) or any(cell.strip() for cell in cells[len(header) :]):
                    raise csv.Error(f"it has {len(cells)} cells, and the header {len(header)}")
                records.append(
                    (line, {name: cell for name, cell in zip(header, cells, strict=False) if name})
                )
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{_format_location(str(path), len(records) + 1, line)}: {error}. Put a cell that "
            "has a separator, a quote or a line break in quotes, and double the quotes in it."
        ) from None

    def warn_not_numeric(name: str, index: int) -> None:
        line_number, record = records[index]
        _warn_once(
            f"{_format_location(str(path), index + 1, line_number)}: {record[name]!r:.80} is "
            f"not a valid number, so the column {name!r:.80} is read as text. "
            "For numbers, write them as 1200.5."
        )

    for name in filter(None, header):
        if name != required_column:
            cells = [record[name] for _, record in records]
            values = _infer_values(cells, dialect["delimiter"], partial(warn_not_numeric, name))
            for (_, record), value in zip(records, values, strict=True):
                record[name] = value
    return records


def _find_header(
    path: Path, text: str, required_column: str
) -> tuple[list[str], int, dict[str, Any]]:
    """Return (column names, line number, CSV dialect) of the first line with `required_column`."""
    lines = list(islice(io.StringIO(text), MAX_HEADER_LINE))
    for line_number, line in enumerate(lines, start=1):
        for separator in ",;\t|":
            has_spaces = 0 < line.count(separator) == line.count(f"{separator} ")
            dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": has_spaces}
            names = [name.strip() for name in next(csv.reader([line], **dialect))]
            if required_column in names:
                while not names[-1]:
                    names.pop()
                return names, line_number, dialect
    if not (first_line := next((line.strip() for line in lines if line.strip()), None)):
        raise InputError(f"{path} has no rows. Add at least one.")
    raise _create_missing_column_error(str(path), required_column, [first_line])


def _infer_values(
    cells: list[str], separator: str, warn_not_numeric: Callable[[int], None]
) -> list[Any]:
    """Convert a column's `cells` to booleans or numbers if all parse, and else keep the strings.

    If most of them resemble numbers, `warn_not_numeric` gets the index of the first invalid one.
    """
    stripped_cells = [cell.strip() for cell in cells]
    if all(text.lower() in BOOLEANS for text in stripped_cells if text):
        return [BOOLEANS.get(text.lower()) for text in stripped_cells]
    invalid_indices = [
        index
        for index, text in enumerate(stripped_cells)
        if text and not NUMBER_PATTERN.fullmatch(text)
    ]
    float_indices = [
        index
        for index, text in enumerate(stripped_cells)
        if not text.lstrip("-").isdigit() and text
    ]
    # In a semicolon-separated file, 1.200 often means 1200.
    if (
        not invalid_indices
        and separator == ";"
        and all(THOUSANDS_PATTERN.fullmatch(stripped_cells[index]) for index in float_indices)
    ):
        invalid_indices = float_indices
    if not invalid_indices:
        return [
            (float if float_indices else int)(text) if text else None for text in stripped_cells
        ]
    if 2 * sum(bool(NUMBER_LIKE_PATTERN.fullmatch(text)) for text in stripped_cells) > sum(
        map(bool, stripped_cells)
    ):
        warn_not_numeric(invalid_indices[0])
    return [cell or None for cell in cells]


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: it is not UTF-8. Save it as UTF-8.") from None


def _format_location(source: str, row_number: int, line: int | None) -> str:
    return f"{source}, row {row_number}" + (f" (line {line})" if line else "")


def _create_missing_column_error(
    source: str, required_column: str, columns: Iterable[str]
) -> MissingColumnError:
    column_names = ", ".join(columns)
    return MissingColumnError(
        f"{source} has no column {required_column!r}. It has: {column_names!r:.400}. Add it."
    )


def _reject_duplicates(location: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"{location}: {name!r:.80} occurs {count} times. Keep one.")


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path} has over {MAX_BYTES >> 30} GiB. Keep fewer rows in it.")
