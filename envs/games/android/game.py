"""The Android game: options, tasks, prompts and reward."""

import logging
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from tiltyard.configs.errors import InputError
from tiltyard.envs.failures import UnscoredError
from tiltyard.envs.game import Game, Outcome
from tiltyard.envs.games.android import synthetic
from tiltyard.envs.games.android.actions import (
    GROUP_BY_ACTION_TYPE,
    TEXT_ACTION_TYPES,
    ActionGroup,
    get_action_type,
    grade_action,
    list_legal_codes,
)
from tiltyard.envs.games.android.scripts import SCRIPTS
from tiltyard.envs.games.android.steps import Step, extract_steps
from tiltyard.envs.games.android.tasks import Task, apply_quota, build_scoreable_tasks
from tiltyard.envs.request_types import Message, PromptTooLong
from tiltyard.envs.table import Table

RULES = (
    "You control a phone. Reply with the next action towards the goal: tap or hold and a label on "
    "the screen, type, scroll and a direction, wait, open, back or home. You are asked for the "
    "text to type, or the app to open, afterwards."
)
TEXT_QUESTIONS = {
    "type": "Reply with only the text to type.",
    "open": "Reply with only the app's name.",
}
EXTRA_TEXT_TOKENS = 8

# A command reads the training split more than once.
_warn_once = cache(logging.getLogger(__name__).warning)


class Android(Game):
    """An agent chooses the next action on a phone's screen, as a demonstration did."""

    roles = ("agent",)
    scripts = SCRIPTS

    tasks_file: Path | None = None
    train_shards: PositiveInt | None = None
    eval_shards: PositiveInt | None = None
    eval_split: Literal["test", "validation"] = "test"
    history: NonNegativeInt = 4
    min_history: NonNegativeInt = 0
    tree_chars: Annotated[int, Field(ge=100)] = 5000
    quota: dict[ActionGroup, NonNegativeInt] = {
        "tap": 5,
        "type": 1,
        "scroll": 3,
        "wait": 2,
        "system": 1,
    }

    def tasks(self, split: str) -> list[Task]:
        """Return the scoreable steps of `split` as tasks, subsampled to `quota`.

        Each task is self-contained, so workers need no copy of `tasks_file`.
        """
        source_split = "train" if split == "train" else self.eval_split
        steps = self._iter_steps(
            source_split, self.train_shards if split == "train" else self.eval_shards
        )
        eligible_steps = (step for step in steps if step.step >= self.min_history)
        tasks, unscoreable_counts = build_scoreable_tasks(
            eligible_steps, self.history, self.tree_chars
        )
        step_count = len(tasks) + unscoreable_counts.total()
        if unscoreable_counts:
            reasons = ", ".join(
                f"{reason} ({count:,})" for reason, count in unscoreable_counts.most_common()
            )
            _warn_once(
                f"android: {unscoreable_counts.total():,} of {step_count:,} steps in the "
                f"{source_split} split are unscoreable and excluded. Their action: {reasons}."
            )
        if not tasks:
            raise InputError(
                f"android: the {source_split} split has no scoreable step. Use more shards, or "
                f"lower game.options.min_history ({self.min_history})."
            )
        metrics = {"unscoreable": unscoreable_counts.total() / step_count}
        return [task | metrics for task in apply_quota(tasks, self.quota, source_split)]

    def _iter_steps(self, split: str, shard_count: int | None) -> Iterator[Step]:
        if self.tasks_file:
            # Imported lazily, because pyarrow would slow down `tiltyard list`.
            from tiltyard.envs.games.android.parquet import read_steps

            yield from read_steps(self.tasks_file, split, shard_count)
            return
        shard_count = shard_count or synthetic.DEFAULT_SHARD_COUNT
        if shard_count > synthetic.MAX_SHARD_COUNT:
            raise InputError(
                f"game.options: {shard_count} shards were requested, but there are only "
                f"{synthetic.MAX_SHARD_COUNT} synthetic shards. Lower train_shards or eval_shards."
            )
        for shard in range(shard_count):
            for episode_id in synthetic.get_episode_ids(shard):
                if synthetic.get_split(episode_id) == split:
                    yield from extract_steps(
                        synthetic.generate_demonstration(0, episode_id), split, shard
                    )

    async def play(self, table: Table) -> Outcome:
        task = table.task
        view = {key: task[key] for key in ("goal", "history", "tree")}
        prompt = _build_prompt(**view)
        reply = await table.ask("agent", prompt, choices=list_legal_codes(task["tree"]), view=view)
        text: str | None = ""
        # After any other code, no text could change the reward.
        if reply.text == task["code"] and reply.text in TEXT_ACTION_TYPES:
            text = await _request_text(table, [*prompt, reply.message], view | {"code": reply.text})
        grade = grade_action(reply.text, text, task["code"], task["text"])
        details = {
            "code": reply.text,
            "text": text,
            "right_code": task["code"],
            "right_text": task["text"],
        }
        table.reward("agent", grade.reward, grade.reason, illegal=text is None, details=details)
        table.log(f"The demonstration: {task['code']} {task['text']}".strip())
        return Outcome(
            scores={"agent": float(grade.reward == 1)},
            metrics={"right_type": grade.reward > 0, "unscoreable": task["unscoreable"]},
            tags={"action": GROUP_BY_ACTION_TYPE[get_action_type(task["code"])]},
        )


def _build_prompt(goal: str, history: list[str], tree: str) -> list[Message]:
    history_line = f"Last actions: {'; '.join(history)}\n" if history else ""
    return [
        {"role": "system", "content": RULES},
        {"role": "user", "content": f"Goal: {goal}\n{history_line}Screen:\n{tree}"},
    ]


async def _request_text(table: Table, messages: list[Message], view: dict[str, Any]) -> str | None:
    """Return the agent's text for the action `view["code"]`, or None if the reply is cut off."""
    prompt = [*messages, {"role": "user", "content": TEXT_QUESTIONS[view["code"]]}]
    # No tokenizer needs more tokens than bytes, so the expected text always fits.
    max_tokens = len(table.task["text"].encode()) + EXTRA_TEXT_TOKENS
    try:
        reply = await table.ask("agent", prompt, max_tokens=max_tokens, view=view)
    except PromptTooLong as error:
        # Only the correct code leads here, so a penalty would favor the wrong ones.
        raise UnscoredError(f"{error} Or lower game.options.tree_chars.") from error
    return None if reply.cut_off else reply.text
