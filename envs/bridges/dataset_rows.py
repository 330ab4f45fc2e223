"""Converts a data set's rows to tasks, and excludes evaluation prompts from training."""

import math
import re
from collections.abc import Collection
from typing import Any

from tiltyard.configs.errors import InputError
from tiltyard.envs.bridges.reward_funcs import RESERVED_KEYWORDS
from tiltyard.envs.loading.task_files import TaskRow
from tiltyard.envs.request_types import Message, Prompt, parse_prompt
from tiltyard.envs.seeds import derive_seed

Task = dict[str, Any]

MAX_HELD_OUT = 1000
# TRL does not pass columns with these names to reward functions.
OMITTED_COLUMNS = ("prompt", "completion", "completion_ids")
SERIALIZED_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:.*\}\s*\]\s*""", re.DOTALL)


def build_task(row: TaskRow, split: str, prompt_column: str) -> Task:
    """Return a task with an `id`, the `prompt`, and the `columns` that reward functions receive."""
    columns = {name: value for name, value in row.values.items() if name not in OMITTED_COLUMNS}
    if prompt_column in RESERVED_KEYWORDS:
        columns.pop(prompt_column, None)
    if conflicts := [name for name in columns if name in RESERVED_KEYWORDS]:
        raise InputError(
            f"{row.location}: {conflicts[0]} is a reserved keyword of reward functions. "
            "Rename that column."
        )
    try:
        prompt = _validate_prompt(row.values[prompt_column])
    except (TypeError, ValueError) as error:
        raise InputError(f"{row.location}, column {prompt_column!r}: {error}") from None
    return {"id": f"{split}-{row.row_number}", "prompt": prompt, "columns": columns}


def is_dataset_task(task: Task) -> bool:
    """Return whether `task` has the fields that `build_task` returns."""
    return task.keys() == {"id", "prompt", "columns"} and isinstance(task["prompt"], str | list)


def build_messages(prompt: Prompt, system_prompt: str | None) -> list[Message]:
    """Return `prompt` as messages, after `system_prompt` unless it starts with a system message."""
    messages = list(parse_prompt(prompt))
    if system_prompt and messages[0]["role"] != "system":
        return [{"role": "system", "content": system_prompt}, *messages]
    return messages


def select_held_out_tasks(
    tasks: list[Task], prompt_count: int | None, system_prompt: str | None
) -> list[Task]:
    """Return the tasks of `prompt_count` distinct prompts (default: 10%, up to `MAX_HELD_OUT`).

    The prompts with the lowest hashes are selected, so the order of `tasks` does not matter.
    """
    hashes = [hash_prompt(task, [system_prompt]) for task in tasks]
    distinct_hashes = sorted(set(hashes))
    prompt_count = prompt_count or min(math.ceil(len(distinct_hashes) / 10), MAX_HELD_OUT)
    if prompt_count >= len(distinct_hashes):
        raise InputError(
            f"Holding out {prompt_count:,} of {len(distinct_hashes):,} distinct prompts leaves "
            "none to train on. Add prompts, lower game.options.eval_size or set "
            "game.options.eval_file."
        )
    return [
        task
        for task, prompt_hash in zip(tasks, hashes, strict=True)
        if prompt_hash < distinct_hashes[prompt_count]
    ]


def exclude_eval_prompts(
    tasks: list[Task], eval_tasks: list[Task], system_prompt: str | None
) -> list[Task]:
    """Return the items of `tasks` whose prompt does not occur in `eval_tasks`."""
    eval_hashes = {hash_prompt(task, [system_prompt]) for task in eval_tasks}
    return [task for task in tasks if hash_prompt(task, [system_prompt]) not in eval_hashes]


def hash_prompt(task: Task, system_prompts: Collection[str | None]) -> int:
    """Hash the prompt's text, ignoring roles, spacing and explicit copies of `system_prompts`."""
    messages = parse_prompt(task["prompt"])
    texts = [
        message["content"]
        for message in messages
        if message["role"] != "system" or message["content"] not in system_prompts
    ]
    return derive_seed(*(" ".join(text.split()) for text in texts))


def _validate_prompt(value: Any) -> Any:
    """Return `value` as text or as a list of messages. Raise `TypeError` or `ValueError`."""
    if isinstance(value, list):
        # Arrow fills in each message with nulls for the keys of all the others.
        messages = [
            {key: field for key, field in item.items() if field is not None}
            if isinstance(item, dict)
            else item
            for item in value
        ]
        for message in parse_prompt(messages):
            # A chat template would silently render `User`, a role that the model does not know.
            if not re.fullmatch("[a-z_]+", role := message["role"]):
                raise ValueError(
                    f"the prompt has the role {role!r:.80}. Write system, user or assistant."
                )
        return messages
    if value is None or not str(value).strip():
        raise ValueError("the prompt is empty. Write a prompt, or remove the row.")
    if not isinstance(value, str):
        raise ValueError(f"the prompt is {value!r:.80}. Write text or a list of messages.")
    if SERIALIZED_MESSAGES.fullmatch(value):
        raise ValueError(
            "the prompt has messages as text. Save them as a list, in JSON Lines or Parquet."
        )
    return value
