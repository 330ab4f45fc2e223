"""The base class of the config's sections."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, model_validator


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `valid_names` to `name`, or lists them."""
    names = sorted(valid_names)
    if close_names := get_close_matches(name, names, n=1):
        return f"Did you mean {close_names[0]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "There are none."


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys_and_booleans(cls, data: Any) -> Any:
        if isinstance(data, dict):
            for key, value in data.items():
                if key not in cls.model_fields:
                    raise ValueError(
                        f"unknown key {key!r}. {suggest_name(str(key), cls.model_fields)}"
                    )
                annotation = cls.model_fields[key].annotation
                # pydantic would coerce the boolean to 1 or 0.
                if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
                    raise ValueError(f"{key} cannot be true or false. Give it a value.")
        return data
