"""Parses and validates the full form's JSON orders."""

import json
import re
from collections.abc import Collection
from typing import Any

UNPARSABLE_REWARD = -1.0
INVALID_REWARD = -0.5
CODE_FENCE_PATTERN = re.compile(r"[`~]{3,}+ *+[A-Za-z]*+(.+?)(?:[`~]{3}|\Z)", re.DOTALL)


def parse_json_object(text: str) -> dict[str, Any] | None:
    """Parse `text`, or else its last Markdown code fence. Return None unless it is an object."""
    for candidate in (text, *CODE_FENCE_PATTERN.findall(text)[-1:]):
        try:
            value = json.loads(candidate)
        except (ValueError, RecursionError):  # Includes huge integers and very deep nesting.
            continue
        return value if isinstance(value, dict) else None
    return None


def filter_valid_directives(
    order: dict[str, Any], units: Collection[str], sites: list[str]
) -> dict[str, str | None]:
    """Return the entries of `order` that map one of `units` to one of `sites` or to None."""
    return {unit: site for unit, site in order.items() if unit in units and site in [*sites, None]}


def build_order_schema(units: Collection[str], sites: list[str]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": {unit: {"enum": [*sites, None]} for unit in units},
        "required": list(units),
        "additionalProperties": False,
    }
