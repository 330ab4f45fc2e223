"""The base class of games, and the types of their results."""

import copy
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Protocol

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from tiltyard.configs.errors import InputError
from tiltyard.envs.loading.annotations import AnnotationError, get_field_types
from tiltyard.envs.request_types import Request

if TYPE_CHECKING:
    from tiltyard.envs.table import Table

Script = Callable[[Request, random.Random], str | Mapping[str, float]]

# Option types that several built-in games share.
UnitInterval = Annotated[float, Field(ge=0, le=1)]
ThinkTokens = Annotated[int, Field(ge=0, le=32_768)]


@dataclass(frozen=True)
class Outcome:
    """The result that `Game.play` returns."""

    rewards: Mapping[str, float] = field(default_factory=dict)
    """Keyed by seat. Omitted seats get 0."""
    scores: Mapping[str, float] | None = None
    """1, 0.5 or 0 by seat. Default: the sign of the return, where two returns sum to 0."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Game-specific numbers, averaged over episodes."""
    tags: Mapping[str, str] = field(default_factory=dict)
    """Labels to group results by, such as `{"difficulty": "hard"}`."""
    truncated: bool = False
    """The game was stopped early. The episode is still trained on."""


@dataclass(frozen=True)
class EpisodeResult:
    """A finished training episode, as passed to `Curriculum.observe`."""

    task: Mapping[str, Any]
    roles: Mapping[str, str]
    players: Mapping[str, str]
    returns: Mapping[str, float]
    scores: Mapping[str, float]
    """Keyed by seat, like `roles`, `players` and `returns`. Empty if the episode has no scores."""
    metrics: Mapping[str, float]
    tags: Mapping[str, str]
    truncated: bool


class Curriculum(Protocol):
    """Its attributes are its state, and must be JSON. Those that start with `_` are constants."""

    def next(self, rng: random.Random, /) -> Mapping[str, Any]:
        """Return a group's task, as a JSON row with an `id`, without changing any state."""

    def observe(self, group: Sequence[EpisodeResult], /) -> None:
        """Update the state from `group`, the finished episodes of one training group."""


class Game(ABC):
    """Set `roles` and write `play`. Annotated fields are the game's validated options.

    Each episode gets a new instance.
    """

    teams: ClassVar[Mapping[str, Sequence[str]]] = {}
    """Maps a team's name to its roles. A config may use the name instead of the roles."""
    default_players: ClassVar[Mapping[str, str]] = {}
    scripts: ClassVar[Mapping[str, Script]] = {}
    replayable: ClassVar[bool] = True
    """False if the game has external state, which replaying the replies does not restore."""
    tasks_are_levels: ClassVar[bool] = False
    """True if a task is a setting that each seed fills with a new problem, such as a difficulty."""

    def __init__(self, **options: Any) -> None:
        vars(self).update(_validate_options(type(self), options))

    @property
    @abstractmethod
    def roles(self) -> Sequence[str]:
        """The roles that are assigned to players. A subclass may override this with a tuple."""

    @abstractmethod
    async def play(self, table: "Table") -> Outcome:
        """Play one episode."""

    def tasks(self, split: str) -> Iterable[Mapping[str, Any]] | None:
        """Return the JSON rows of `split` ("train" or "eval"), each with an `id`.

        Each group plays one row.
        """
        return None

    def curriculum(self) -> Curriculum | None:
        """Return the sampler of training tasks, or None to iterate over `tasks("train")`."""
        return None

    @property
    def single_worker(self) -> bool:
        """True if the episodes of two workers would interfere through external state."""
        return False

    def resources(self) -> AbstractAsyncContextManager[Any]:
        """Return a context that each worker enters once. It yields `table.resources`."""
        return nullcontext()


@cache
def _build_options_model(game_class: type[Game]) -> type[BaseModel]:
    try:
        option_types = get_field_types(game_class, excluded_names=dir(Game))
    except AnnotationError as error:
        raise InputError(
            f"{error} An option's type is needed at run time, so import it outside `if "
            "TYPE_CHECKING`. If the attribute is not an option, start its name with `_`."
        ) from error
    fields: dict[str, Any] = {
        name: (hint, getattr(game_class, name, ...)) for name, hint in option_types.items()
    }
    config = ConfigDict(extra="forbid", arbitrary_types_allowed=True, protected_namespaces=())
    return create_model(game_class.__name__, __config__=config, **fields)


def _validate_options(game_class: type[Game], options: dict[str, Any]) -> dict[str, Any]:
    model = _build_options_model(game_class)
    try:
        return dict(model(**copy.deepcopy(options)))
    except ValidationError as error:
        lines = []
        for detail in error.errors():
            key = ".".join(str(segment) for segment in detail["loc"])
            message = detail["msg"] + "."
            if detail["type"] == "extra_forbidden":
                valid_names = get_close_matches(key, model.model_fields, n=1) or model.model_fields
                message = (
                    f"{game_class.__name__} has no such option. "
                    f"It has: {', '.join(valid_names) or 'none'}."
                )
            lines.append(f"game.options.{key}: {message}")
        raise InputError("\n".join(lines)) from None
