"""A coefficient that may change over a run."""

import math
from typing import Any, Literal

from pydantic import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from tiltyard.configs.section import Section


class Schedule(Section):
    """Written as a number, or as a table such as `{ start = 1.0, end = 0.2, steps = 140 }`."""

    start: NonNegativeFloat
    """The value at the first step after the warm-up."""
    end: NonNegativeFloat | None = None
    """The value that it moves to and then keeps. Default: `start`."""
    steps: PositiveInt | None = None
    """How many steps the move takes. Default: the rest of the run."""
    warmup: NonNegativeInt = 0
    """Steps over which the value first rises from 0 to `start`."""
    shape: Literal["linear", "cosine"] = "linear"
    """The curve from `start` to `end`."""

    @model_validator(mode="before")
    @classmethod
    def _parse_constant(cls, data: Any) -> Any:
        return data if isinstance(data, dict | Schedule) else {"start": data}

    @model_serializer(mode="wrap")
    def _serialize_constant(self, handler: SerializerFunctionWrapHandler) -> Any:
        return self.start if self.end is None and not self.warmup else handler(self)

    def get_value(self, step: int, total_steps: int) -> float:
        """Return the value at `step`, counted from 1, in a run of `total_steps`."""
        if step <= self.warmup:
            return self.start * step / self.warmup
        if self.end is None:
            return self.start
        progress = min(1.0, (step - 1 - self.warmup) / (self.steps or total_steps - self.warmup))
        if self.shape == "cosine":
            progress = (1 - math.cos(math.pi * progress)) / 2
        return self.start + (self.end - self.start) * progress
