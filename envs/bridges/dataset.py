"""Prompts from a data set, scored by reward functions with TRL's signature."""

import logging
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, FiniteFloat, PositiveInt

from tiltyard.configs.errors import InputError
from tiltyard.envs.bridges.dataset_rows import (
    Task,
    build_messages,
    build_task,
    exclude_eval_prompts,
    select_held_out_tasks,
)
from tiltyard.envs.bridges.reward_funcs import RewardFuncs, RewardRunner, check_signatures
from tiltyard.envs.failures import UnscoredError
from tiltyard.envs.game import Game, Outcome
from tiltyard.envs.loading.registry import load_functions
from tiltyard.envs.loading.task_files import (
    MissingColumnError,
    TaskRow,
    build_task_rows,
    read_hub_dataset,
    read_task_file,
)
from tiltyard.envs.table import Table

SEAT = "assistant"
OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)

logger = logging.getLogger(__name__)


class DatasetGame(Game):
    """One reply to each prompt of a data set, scored by reward functions as TRL calls them."""

    roles = (SEAT,)
    _code_root: ClassVar[Path] = Path()
    """The directory that file names in `reward_funcs` are relative to. A run sets it."""

    reward_funcs: Annotated[list[str | Callable[..., Any]], OneOrMore, Field(min_length=1)]
    reward_weights: list[FiniteFloat] | None = None
    reward_threads: Annotated[int, Field(ge=1, le=1024)] = 1
    tasks_file: Path | None = None
    eval_file: Path | None = None
    dataset: str | None = None
    subset: str | None = None
    revision: str | None = None
    train_split: str = "train"
    eval_split: str | None = None
    eval_size: PositiveInt | None = None
    prompt_column: str = "prompt"
    system_prompt: str | None = None
    conversational: bool = False

    def rows(self, split: str) -> Iterable[Mapping[str, Any]] | None:
        """Return the rows of `split`, or None to read the configured source. For subclasses.

        If the `eval` split has no rows from either, a subset of the training rows is held out.
        """
        return None

    def tasks(self, split: str) -> list[Task]:
        self._check_options()
        try:
            all_tasks, explicit_eval_tasks = self._read_tasks("train"), self._read_tasks("eval")
        except MissingColumnError as error:
            raise InputError(f"{error} Or set game.options.prompt_column.") from None
        if not all_tasks:
            raise InputError("game.options: there are no prompts. Set tasks_file or dataset.")
        if explicit_eval_tasks and self.eval_size:
            raise InputError(
                "game.options.eval_size: there are evaluation rows, so none are held out. Remove "
                "the option."
            )
        eval_tasks = explicit_eval_tasks or select_held_out_tasks(
            all_tasks, self.eval_size, self.system_prompt
        )
        if split != "train":
            return eval_tasks
        train_tasks = exclude_eval_prompts(all_tasks, eval_tasks, self.system_prompt)
        if not train_tasks:
            raise InputError("Every training prompt is an evaluation prompt too. Add others.")
        if explicit_eval_tasks and len(train_tasks) < len(all_tasks):
            logger.warning(
                f"dataset: {len(all_tasks) - len(train_tasks):,} training rows have an evaluation "
                "row's prompt, and are excluded."
            )
        functions = self._load_reward_funcs()
        for tasks in (train_tasks, eval_tasks):
            check_signatures(functions, list(tasks[0]["columns"]))
        return train_tasks

    @asynccontextmanager
    async def resources(self) -> AsyncIterator[RewardRunner]:
        async with RewardRunner(self._load_reward_funcs(), self.reward_threads).open() as runner:
            yield runner

    async def play(self, table: Table) -> Outcome:
        prompt = table.task["prompt"]
        if self.conversational or self.system_prompt:
            prompt = build_messages(prompt, self.system_prompt)
        reply = await table.ask(SEAT, prompt)
        text = reply.decoded or reply.text
        example = table.task["columns"] | {
            "prompts": prompt,
            "completions": text if isinstance(prompt, str) else [{"role": SEAT, "content": text}],
            "completion_ids": list(reply.token_ids),
        }
        batch = {name: [value] for name, value in example.items()}
        results = await table.once("rewards", table.resources.compute_rewards, batch)
        if all(result["reward"] is None for result in results.values()):
            raise UnscoredError(
                f"Every reward function returned None for the task {table.task['id']}, so this "
                "reply is not trained on. Remove the row, or add a function that scores it."
            )
        metrics: dict[str, float] = {}
        weights = self.reward_weights or [1.0] * len(results)
        for (name, result), weight in zip(results.items(), weights, strict=True):
            metrics |= result["metrics"]
            if result["reward"] is not None:
                metrics[f"rewards/{name}"] = result["reward"]
                table.reward(SEAT, weight * result["reward"], name, details=result["extra"] or None)
        return Outcome(metrics=metrics)

    def _check_options(self) -> None:
        weights, function_count = self.reward_weights, len(self.reward_funcs)
        if weights is not None and len(weights) != function_count:
            raise InputError(
                f"game.options.reward_weights has {len(weights)} weights for {function_count} "
                "reward functions. Set one weight per function."
            )
        for first, second in (("tasks_file", "dataset"), ("eval_file", "eval_split")):
            if getattr(self, first) and getattr(self, second):
                raise InputError(f"game.options has both {first} and {second}. Remove one.")
        for name in ("subset", "revision", "train_split", "eval_split"):
            if not self.dataset and getattr(self, name) != getattr(DatasetGame, name):
                raise InputError(f"game.options.{name} needs game.options.dataset. Set it.")

    def _read_tasks(self, split: str) -> list[Task]:
        """Read `split` from the first source that has it: `rows`, a file, then `dataset`."""
        column, is_train = self.prompt_column, split == "train"
        rows: list[TaskRow] = []
        if (records := self.rows(split)) is not None:
            source = f"{type(self).__name__}.rows({split!r})"
            rows = build_task_rows(source, ((None, record) for record in records), column)
        elif path := self.tasks_file if is_train else self.eval_file:
            rows = read_task_file(path, column)
        elif self.dataset and (split_name := self.train_split if is_train else self.eval_split):
            rows = read_hub_dataset(self.dataset, self.subset, split_name, self.revision, column)
        return [build_task(row, split, column) for row in rows]

    def _load_reward_funcs(self) -> RewardFuncs:
        """Return the functions by metric name. A duplicate name gets its position as a suffix."""
        imported_functions = load_functions(
            [entry for entry in self.reward_funcs if isinstance(entry, str)], self._code_root
        )
        functions: dict[str, Callable[..., Any]] = {}
        for position, entry in enumerate(self.reward_funcs, start=1):
            if isinstance(entry, str):
                name, function = entry.rpartition(":")[2], imported_functions[entry]
            else:
                name, function = getattr(entry, "__name__", type(entry).__name__), entry
            functions[f"{name}_{position}" if name in functions else name] = function
        return functions
