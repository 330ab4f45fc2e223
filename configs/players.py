"""The players that a config assigns to roles."""

import re
from functools import cache
from typing import Annotated, Any, Literal, cast

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveFloat,
    field_validator,
    model_validator,
)

from tiltyard.configs.section import Section

# A policy's name becomes a directory name and a part of metric keys.
NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}"
# vLLM raises lower temperatures to this one, so the learner's log-probs would not match.
MIN_TEMPERATURE = 0.01
# vLLM rejects higher temperatures.
MAX_TEMPERATURE = 2.0

# A config cannot name the last two: evaluations use `blind`, and `tiltyard play` uses `person`.
PlayerKind = Literal[
    "policy", "league", "base", "adapter", "model", "script", "random", "blind", "person"
]


def _validate_temperature(temperature: float) -> float:
    if temperature and not MIN_TEMPERATURE <= temperature <= MAX_TEMPERATURE:
        raise ValueError(f"write 0 for greedy play, or {MIN_TEMPERATURE} to {MAX_TEMPERATURE}.")
    return temperature


Temperature = Annotated[float, AfterValidator(_validate_temperature)]


@cache
def _parse_player(use: str) -> tuple[PlayerKind, str]:
    kind, _, name = use.partition(":")
    return cast(PlayerKind, kind), name


class PlayerSpec(Section):
    """Written as `"base"`, or as a table such as `{ use = "base", temperature = 0.1 }`."""

    use: str
    """The player's name, such as `policy:main`."""
    weight: PositiveFloat = 1.0
    """In a list of players, the relative frequency of this one. A whole group gets one player."""
    temperature: Temperature | None = None
    """Default: its model's, else `rollout.temperature`. 0 is greedy: not for training."""

    @model_validator(mode="before")
    @classmethod
    def _expand_string(cls, data: Any) -> Any:
        return {"use": data} if isinstance(data, str) else data

    @field_validator("use")
    @classmethod
    def _validate_use(cls, use: str) -> str:
        if not re.fullmatch(
            rf"base|random|(policy|league|model):{NAME_PATTERN}|(script|adapter):.+", use
        ):
            raise ValueError(
                f"there is no player {use!r}. Write policy:<name> (letters, digits, - and _), "
                "league:<policy>, base, random, script:<name>, adapter:<folder> or model:<name>."
            )
        return use

    @property
    def kind(self) -> PlayerKind:
        return _parse_player(self.use)[0]

    @property
    def name(self) -> str:
        """The part of `use` after the colon, or an empty string."""
        return _parse_player(self.use)[1]

    @property
    def uses_base_model(self) -> bool:
        return self.kind in ("policy", "league", "base", "adapter")


Candidates = Annotated[
    tuple[PlayerSpec, ...],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
    Field(min_length=1),
]
# By the name of a role or a team.
PlayerCandidates = dict[str, Candidates]
