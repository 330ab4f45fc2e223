"""Validates JSON values with jsonschema, replacing the keywords that take exponential time."""

import json
from collections.abc import Iterator
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from jsonschema import Draft202012Validator, SchemaError, ValidationError
from jsonschema.exceptions import best_match
from jsonschema.validators import extend, validator_for
from referencing import Registry, Specification
from referencing.jsonschema import specification_with

from tiltyard.envs.regex_matching import contains_match
from tiltyard.envs.request_types import Schema, to_json

# For the current validation, the error of each `$ref`, by the ids of its schema and its instance.
_reference_errors: ContextVar[dict[tuple[int, int], ValidationError | None]] = ContextVar(
    "reference_errors"
)


def validate_json_value(value: Any, schema: Schema) -> None:
    """Raise `ValueError` unless `value` is valid under `schema`."""
    # 1e999 is valid JSON, but Python parses it as infinity, which no prompt or record can store.
    to_json(value)
    token = _reference_errors.set({})
    try:
        error = best_match(build_validator(to_json(schema)).iter_errors(value))
    finally:
        _reference_errors.reset(token)
    if error:
        raise ValueError(f"at {error.json_path}, {error.message:.200}")


@lru_cache(maxsize=256)
def build_validator(schema_text: str) -> Any:
    """Return the validator of the JSON schema `schema_text`, or raise `SchemaError`."""
    schema = json.loads(schema_text)
    base_class = validator_for(schema, default=Draft202012Validator)
    base_class.check_schema(schema)
    specification = specification_with(base_class.ID_OF(base_class.META_SCHEMA))
    subschemas = list(_iter_subschemas(specification, schema))
    if {"patternProperties", "unevaluatedProperties"} <= set().union(*subschemas):
        # jsonschema's unevaluatedProperties matches those patterns with `re`, and has no hook.
        raise SchemaError(
            "patternProperties with unevaluatedProperties is not supported. Use "
            "additionalProperties"
        )
    for subschema in subschemas:
        subschema.pop("$schema", None)  # It would select jsonschema's unmodified class again.
    # Without an explicit registry, the validator would fetch any URL that a $ref names.
    return _extend_validator_class(base_class)(schema, registry=Registry())


def _iter_subschemas(specification: Specification[Any], schema: Any) -> Iterator[Schema]:
    """Yield `schema` and the schemas nested in it, except for boolean ones."""
    if isinstance(schema, dict):
        yield schema
        for subschema in specification.subresources_of(schema):
            yield from _iter_subschemas(specification, subschema)


@lru_cache
def _extend_validator_class(base_class: Any) -> Any:
    base_keywords = base_class.VALIDATORS

    def check_pattern(validator: Any, pattern: str, instance: Any, schema: Schema) -> Iterator[Any]:
        if isinstance(instance, str) and not contains_match(pattern, instance):
            yield ValidationError(f"{instance!r} does not match {pattern!r}")

    def check_pattern_properties(
        validator: Any, schemas: Schema, instance: Any, schema: Schema
    ) -> Iterator[Any]:
        for key in instance if isinstance(instance, dict) else ():
            for pattern, subschema in schemas.items():
                if contains_match(pattern, key):
                    yield from validator.descend(instance[key], subschema, path=key)

    def check_additional_properties(
        validator: Any, subschema: Any, instance: Any, schema: Schema
    ) -> Iterator[Any]:
        if isinstance(instance, dict):
            patterns = schema.get("patternProperties", ())
            unmatched_items = {
                key: value
                for key, value in instance.items()
                if not any(contains_match(pattern, key) for pattern in patterns)
            }
            yield from base_keywords["additionalProperties"](
                validator, subschema, unmatched_items, {"properties": schema.get("properties", {})}
            )

    def check_reference(validator: Any, uri: str, instance: Any, schema: Schema) -> Iterator[Any]:
        # Uncached, each alternative of a recursive anyOf would validate the same subtree again.
        errors, key = _reference_errors.get(), (id(schema), id(instance))
        if key not in errors:
            errors[key] = best_match(base_keywords["$ref"](validator, uri, instance, schema))
        if error := errors[key]:
            yield ValidationError(error.message, path=error.absolute_path)

    keywords = {
        "pattern": check_pattern,
        "patternProperties": check_pattern_properties,
        "additionalProperties": check_additional_properties,
        "$ref": check_reference,
    }
    return extend(base_class, keywords)
