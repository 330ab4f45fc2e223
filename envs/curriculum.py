"""Runs a game's curriculum as pure functions of its JSON state, so any version can be saved."""

import copy
import inspect
import json
import math
import random
import traceback
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from numpy.random import Generator

from tiltyard.configs.errors import InputError
from tiltyard.envs.game import Curriculum, EpisodeResult, Game
from tiltyard.envs.request_types import to_json

# A curriculum's public attributes.
CurriculumState = dict[str, Any]


class CurriculumError(InputError):
    """A curriculum raised or violated its contract. The message names the cause and the fix."""


class PureCurriculum:
    """Wraps a user's curriculum, and loads the `state` argument into it before each call."""

    def __init__(self, game_name: str, curriculum: Curriculum) -> None:
        self._name = f"{game_name}'s curriculum"
        self._curriculum = curriculum
        methods = (getattr(curriculum, name, None) for name in ("next", "observe"))
        if not all(
            callable(method) and not inspect.iscoroutinefunction(method) for method in methods
        ):
            raise CurriculumError(
                f"{game_name}.curriculum() returned {curriculum!r:.80}. Return an object with the "
                "methods next(rng) and observe(group), neither of them async."
            )
        if not hasattr(curriculum, "__dict__"):
            raise CurriculumError(f"{self._name} has slots, which are not saved. Remove them.")
        # A class attribute such as `recent = []` would be mutated in place, for every version.
        mutable_class_attributes = {
            key: value
            for key, value in inspect.getmembers(type(curriculum))
            if isinstance(value, list | dict | set | deque) and not key.isupper()
        }
        self.initial_state = copy.deepcopy(
            self._extract_state(mutable_class_attributes | vars(curriculum))
        )
        self._private_attributes = _get_private_attributes(curriculum)
        for key, value in self._private_attributes.items():
            if isinstance(value, Iterator | random.Random | Generator):
                raise CurriculumError(
                    f"{self._name} has {key} = {value!r:.80}, whose internal state is not saved. "
                    "Sample from the rng argument of next()."
                )
        self._private_hashes = _hash_private_attributes(curriculum)

    def sample_task(self, state: CurriculumState, rng: random.Random) -> dict[str, Any]:
        curriculum, expected = (
            self._load_state(state),
            (self.initial_state | state, self._private_attributes),
        )
        with _wrap_curriculum_errors(f"next() of {self._name}"):
            row = curriculum.next(rng)
        if (self._extract_state(vars(curriculum)), _get_private_attributes(curriculum)) != expected:
            raise CurriculumError(
                f"next() of {self._name} changed its state, which steps that are submitted "
                "concurrently would not share. Change it in observe() only, and sample from rng."
            )
        with _wrap_curriculum_errors(f"Writing the task from {self._name} as JSON"):
            task = json.loads(to_json(row))
        if not isinstance(task, dict) or not isinstance(task.get("id"), str | int):
            raise CurriculumError(
                f"next() of {self._name} returned {row!r:.80}. Return a row with an 'id' that is "
                "a string or an integer."
            )
        return task

    def observe_groups(
        self, state: CurriculumState, groups: Iterable[Sequence[EpisodeResult]]
    ) -> CurriculumState:
        """Return the state that follows `state` once the curriculum has observed `groups`."""
        curriculum = self._load_state(state)
        for group in groups:
            with _wrap_curriculum_errors(f"observe() of {self._name}"):
                curriculum.observe(copy.deepcopy(group))
        for key, _ in sorted(_hash_private_attributes(curriculum) - self._private_hashes):
            raise CurriculumError(
                f"{self._name} changed {key}, but a name that starts with _ is not saved. Name it "
                f"{key.lstrip('_')}, and store it as JSON."
            )
        return self._extract_state(vars(curriculum))

    def _load_state(self, state: CurriculumState) -> Curriculum:
        """Replace the attributes of the user's curriculum with a copy of `state`, and return it."""
        self._curriculum.__dict__ = self._private_attributes | json.loads(
            json.dumps(self.initial_state | state)
        )
        return self._curriculum

    def _extract_state(self, attributes: dict[str, Any]) -> CurriculumState:
        """Return the public `attributes`. Raise `CurriculumError` if one is not JSON."""
        state = {key: value for key, value in attributes.items() if not key.startswith("_")}
        for key, value in state.items():
            if not _is_json(value):
                raise CurriculumError(
                    f"{self._name} has {key} = {value!r:.80}, which does not round-trip through "
                    "JSON. Use strings, finite numbers, None, lists and dicts with string keys. "
                    f"If it never changes, name it _{key}."
                )
        return state


def load_curriculum(game: Game) -> PureCurriculum | None:
    """Return the curriculum of `game`, if it has one.

    One task is sampled, so that an error is raised before any model loads.
    """
    game_name = type(game).__name__
    with _wrap_curriculum_errors(f"{game_name}.curriculum()"):
        if (curriculum := game.curriculum()) is None:
            return None
    if type(game).tasks is Game.tasks:
        raise CurriculumError(
            f"{game_name} has a curriculum, but evaluation needs a fixed set of tasks. Add "
            "tasks(split), with rows of every difficulty for train and eval."
        )
    pure_curriculum = PureCurriculum(game_name, curriculum)
    pure_curriculum.sample_task(pure_curriculum.initial_state, random.Random(0))
    return pure_curriculum


def _get_private_attributes(curriculum: Curriculum) -> dict[str, Any]:
    return {key: value for key, value in vars(curriculum).items() if key.startswith("_")}


def _hash_private_attributes(curriculum: Curriculum) -> set[tuple[str, int]]:
    """Return each private attribute's name, with the hash of its `repr`."""
    return {(key, hash(repr(value))) for key, value in _get_private_attributes(curriculum).items()}


def _is_json(value: Any) -> bool:
    """Return whether `value` round-trips through JSON, which tuples and numeric keys do not."""
    if type(value) is dict:
        return all(isinstance(key, str) and _is_json(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_is_json, value))
    if isinstance(value, float):
        return math.isfinite(value)
    return value is None or isinstance(value, str | int)


@contextmanager
def _wrap_curriculum_errors(operation: str) -> Iterator[None]:
    """Re-raise any error as a `CurriculumError` that names `operation` and the user's line."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        user_frames = [frame for frame in frames if frame.filename != __file__]
        location = (
            f" at {user_frames[0].filename}, line {user_frames[0].lineno}" if user_frames else ""
        )
        raise CurriculumError(
            f"{operation} failed{location}: {type(error).__name__}: {error}. "
            "Correct the curriculum."
        ) from error
