"""The `random` player of a server whose actions are free text or JSON."""

import math
import random
from typing import Any

from tiltyard.envs.request_types import Request, Schema, to_json

WORDS = ("go", "left", "yes", "no", "7", "-1.5", "{", '"so"', "café", "\n")
# The width of the interval that a number is sampled from if its schema lacks a bound.
DEFAULT_INTERVAL_WIDTH = 9


def sample_random_reply(request: Request, rng: random.Random) -> str:
    if request.schema is None:
        return _sample_words(rng)
    return to_json(_sample_value(request.schema, request.schema.get("$defs", {}), rng))


def _sample_words(rng: random.Random) -> str:
    return " ".join(rng.choices(WORDS, k=rng.randint(1, 3)))


def _sample_value(schema: Schema, definitions: dict[str, Schema], rng: random.Random) -> Any:
    """Return an instance of `schema`, without optional fields or items.

    Supports the keywords that pydantic generates for simple fields.
    """
    if "$ref" in schema:
        return _sample_value(definitions[schema["$ref"].rpartition("/")[2]], definitions, rng)
    if alternatives := schema.get("anyOf") or schema.get("oneOf"):
        return _sample_value(rng.choice(alternatives), definitions, rng)
    if "const" in schema or "enum" in schema:
        return rng.choice(schema.get("enum") or [schema["const"]])
    match schema.get("type"):
        case "object":
            fields, required = schema.get("properties", {}), schema.get("required", ())
            return {
                name: _sample_value(fields.get(name, {}), definitions, rng) for name in required
            }
        case "array":
            items = schema.get("prefixItems") or [schema.get("items", {})] * schema.get(
                "minItems", 0
            )
            return [_sample_value(item, definitions, rng) for item in items]
        case "integer" | "number" as type_name:
            return _sample_number(schema, type_name == "integer", rng)
        case "string":
            return _sample_words(rng).ljust(schema.get("minLength", 0), ".")[
                : schema.get("maxLength")
            ]
        case "boolean":
            return rng.random() < 0.5
    return None


def _sample_number(schema: Schema, is_integer: bool, rng: random.Random) -> float:
    low = schema.get("minimum", schema.get("exclusiveMinimum"))
    high = schema.get("maximum", schema.get("exclusiveMaximum"))
    low = low if low is not None else 0 if high is None else high - DEFAULT_INTERVAL_WIDTH
    high = high if high is not None else low + DEFAULT_INTERVAL_WIDTH
    if not is_integer:
        return rng.uniform(low, high)
    min_integer = math.floor(low) + 1 if "exclusiveMinimum" in schema else math.ceil(low)
    max_integer = math.ceil(high) - 1 if "exclusiveMaximum" in schema else math.floor(high)
    return rng.randint(min_integer, max_integer)
