"""Keeps the tasks that a run trains on out of its evaluations."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from tiltyard.envs.bridges.dataset_rows import Task, hash_prompt, is_dataset_task
from tiltyard.envs.seeds import derive_seed
from tiltyard.orchestrator.evaluation.intervals import Estimator
from tiltyard.records.trained_tasks import read_trained_tasks
from tiltyard.specs.game_spec import GameSpec
from tiltyard.specs.group_spec import GroupSpec
from tiltyard.specs.run_spec import RunSpec

# These fields say where a task is listed, not what its problem is.
METADATA_FIELDS = ("id", "split")


@dataclass(frozen=True)
class TaskSample:
    """The tasks behind a list of episodes."""

    kind: Literal["held_out", "levels", "trained"] | None = None
    """None if the game has no tasks."""
    keys: Sequence[int] = ()
    """By episode index. Equal tasks have equal keys."""
    excluded_count: int = 0
    """The suite's tasks that were left out, because the run trains on them."""

    @property
    def is_clustered(self) -> bool:
        """False for levels or a game's only task, which are all there is and not a sample."""
        return self.kind == "held_out" or (self.kind == "trained" and len({*self.keys}) > 1)

    def estimate(self, values: Mapping[int, float], estimator: Estimator) -> dict[str, Any]:
        """Return the estimate of `values`, which is keyed by episode index, and its counts."""
        keys = [self.keys[index] for index in values] if self.keys else []
        estimate = estimator(list(values.values()), keys if self.is_clustered else None)
        return estimate | {"episodes": len(values), "tasks": len({*keys}) or None}

    def describe(self) -> dict[str, Any]:
        """Return the fields of a report."""
        return {
            "task_kind": self.kind,
            "tasks": len({*self.keys}) or None,
            "excluded_tasks": self.excluded_count,
        }


NO_TASKS = TaskSample()


class TrainedTasks:
    """Which of the suites' tasks occur in training: in its games' lists, or in its groups."""

    def __init__(self, run_spec: RunSpec) -> None:
        suite_specs = [suite.game_spec for suite in run_spec.suites.values()]
        self._system_prompts = [
            prompt
            for spec in (*run_spec.game_specs, *suite_specs)
            if isinstance(prompt := spec.options.get("system_prompt"), str)
        ]
        self._games_by_label = {spec.label: spec.game for spec in run_spec.game_specs}
        # Only if all of a game's lists repeat their content, as one may do so to weight its tasks.
        specs = (*suite_specs, *run_spec.game_specs)
        self._id_keyed_games = {
            game
            for game in {spec.game for spec in suite_specs if spec.tasks}
            if all(_has_repeated_content(s.tasks) for s in specs if s.game == game and s.tasks)
        }
        self._suite_keys = {
            self._compute_key(spec.game, task)
            for spec in suite_specs
            if not spec.tasks_are_levels
            for task in spec.tasks or ()
        }
        self._trained_keys: set[int] = set()
        self._add_tasks((s.game, task) for s in run_spec.game_specs for task in s.tasks or ())

    def add_records(self, location: str | Path) -> None:
        """Add the tasks that the run at `location` has played, under any of its configs."""
        self._add_tasks(
            (game, task)
            for label, task in read_trained_tasks(location)
            # If the label is no longer in use, the game may be any of the current ones.
            for game in (
                [self._games_by_label[label]]
                if label in self._games_by_label
                else self._games_by_label.values()
            )
        )

    def add_groups(self, group_specs: Iterable[GroupSpec]) -> None:
        """Add the tasks of training groups, which a curriculum may have generated."""
        self._add_tasks((spec.game, spec.task) for spec in group_specs if spec.task)

    def exclude_from(self, game_spec: GameSpec) -> tuple[GameSpec, TaskSample]:
        """Return `game_spec` without the trained tasks, and a sample that has no `keys` yet.

        If no task would remain, all are kept, and the sample's kind is `trained`.
        """
        if not game_spec.tasks:
            return game_spec, NO_TASKS
        if game_spec.tasks_are_levels:
            return game_spec, TaskSample("levels")
        held_out_tasks = [
            task
            for task in game_spec.tasks
            if self._compute_key(game_spec.game, task) not in self._trained_keys
        ]
        if not held_out_tasks:
            return game_spec, TaskSample("trained")
        excluded_count = len(game_spec.tasks) - len(held_out_tasks)
        return replace(game_spec, tasks=held_out_tasks), TaskSample("held_out", (), excluded_count)

    def compute_keys(self, group_specs: Iterable[GroupSpec]) -> list[int]:
        return [self._compute_key(spec.game, spec.task) for spec in group_specs if spec.task]

    def _add_tasks(self, tasks: Iterable[tuple[str, Task]]) -> None:
        # Iterating over `tasks` may read files, which is needless if no held-out task remains.
        if self._trained_keys != self._suite_keys:
            keys = (self._compute_key(game, task) for game, task in tasks)
            self._trained_keys |= self._suite_keys.intersection(keys)

    def _compute_key(self, game: str, task: Task) -> int:
        """Hash the content of `task`, with `game` and the `id` if that selects the problem.

        Two sources may give one task different ids, or different tasks the same id.
        """
        if is_dataset_task(task):
            return hash_prompt(task, self._system_prompts)
        content = _serialize_content(task)
        if content == "{}" or game in self._id_keyed_games:
            return derive_seed(json.dumps([content, game, task["id"]]))
        return derive_seed(content)


def _serialize_content(task: Task) -> str:
    fields = {k: v for k, v in task.items() if k not in METADATA_FIELDS and v is not None}
    return json.dumps(fields, sort_keys=True)


def _has_repeated_content(tasks: Sequence[Task]) -> bool:
    """Return whether `tasks` has at least twice as many tasks as distinct contents."""
    if is_dataset_task(tasks[0]):  # Keyed by its prompt, and costly to serialize.
        return False
    return 2 * len({*map(_serialize_content, tasks)}) <= len(tasks)
