"""Converts any value to JSON-like data, so that any `view` can be searched and compared."""

import dataclasses
import enum
import re
from collections import deque
from collections.abc import Iterator, Mapping, Set
from typing import Any

ADDRESS_PATTERN = re.compile(r" at 0x[0-9a-fA-F]+")


def to_json_value(value: Any, ancestor_ids: tuple[int, ...] = ()) -> Any:
    """Return `value` as JSON-like data that is equal for equal values, in any process.

    Memory addresses are removed, sets are sorted, and a reference cycle becomes "...".
    """
    if isinstance(value, enum.Enum):
        return [value.name, to_json_value(value.value)]
    if value is None or isinstance(value, str | int | float):
        return value
    if id(value) in ancestor_ids:
        return "..."
    ancestor_ids = (*ancestor_ids, id(value))
    if isinstance(value, Mapping):
        return {
            str(to_json_value(key, ancestor_ids)): to_json_value(item, ancestor_ids)
            for key, item in value.items()
        }
    if isinstance(value, Set):
        return sorted((to_json_value(item, ancestor_ids) for item in value), key=repr)
    if isinstance(value, list | tuple | deque):
        return [to_json_value(item, ancestor_ids) for item in value]
    if not callable(value):
        if dataclasses.is_dataclass(value):
            names = [field.name for field in dataclasses.fields(value)]
            return {name: to_json_value(getattr(value, name), ancestor_ids) for name in names}
        if hasattr(value, "tolist"):
            return to_json_value(value.tolist(), ancestor_ids)
        if getattr(value, "__dict__", None):
            return to_json_value(vars(value), ancestor_ids)
    return ADDRESS_PATTERN.sub("", repr(value))


def iter_strings(data: Any) -> Iterator[str]:
    """Yield every key, string and number in the JSON-like `data`, as a string."""
    if isinstance(data, dict):
        data = [*data, *data.values()]
    if isinstance(data, list):
        for item in data:
            yield from iter_strings(item)
    elif data is not None:
        yield str(data)
