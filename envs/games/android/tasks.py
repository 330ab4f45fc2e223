"""Converts steps to tasks: filtering, truncation of history and tree, and the quota."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from tiltyard.configs.errors import InputError
from tiltyard.envs.games.android.actions import (
    ALWAYS_LEGAL_CODES,
    GROUP_BY_ACTION_TYPE,
    ActionGroup,
    get_action_type,
    list_legal_codes,
)
from tiltyard.envs.games.android.steps import Step, find_unscoreable_reason
from tiltyard.envs.request_types import MAX_CHOICES
from tiltyard.envs.seeds import create_rng

Task = dict[str, Any]

# An element has up to two codes, and `type` is one more.
MAX_ELEMENTS = (MAX_CHOICES - len(ALWAYS_LEGAL_CODES) - 1) // 2


def build_scoreable_tasks(
    steps: Iterable[Step], max_history: int, max_tree_chars: int
) -> tuple[list[Task], Counter[str]]:
    """Return a task for each scoreable step, and the count of unscoreable steps by reason."""
    tasks, unscoreable_counts = [], Counter[str]()
    for step in steps:
        tree = _truncate_tree(step.tree, max_tree_chars)
        reason = find_unscoreable_reason(step)
        if not reason and tree != step.tree and step.code not in list_legal_codes(tree):
            reason = "is past the cap on the tree"
        if reason:
            unscoreable_counts[reason] += 1
            continue
        recent_actions = step.history[-max_history:] if max_history else []
        observation = {"goal": step.goal, "history": recent_actions, "tree": tree}
        expected_action = {"code": step.code, "text": step.text}
        tasks.append({"id": f"{step.episode_id}-{step.step}", **observation, **expected_action})
    return tasks, unscoreable_counts


def apply_quota(tasks: list[Task], quota: Mapping[ActionGroup, int], split: str) -> list[Task]:
    """Return a largest subset of `tasks` in the proportions of `quota`, or all if it is empty."""
    if not quota:
        return tasks
    tasks_by_group = defaultdict(list)
    for task in tasks:
        tasks_by_group[GROUP_BY_ACTION_TYPE[get_action_type(task["code"])]].append(task)
    nonzero_quota = {action_group: count for action_group, count in sorted(quota.items()) if count}
    if not nonzero_quota:
        raise InputError("game.options.quota: every value is 0. Increase one, or use quota = {}.")
    for action_group, count in nonzero_quota.items():
        if len(tasks_by_group[action_group]) < count:
            raise InputError(
                f"game.options.quota.{action_group} is {count}, but the {split} split has "
                f"{len(tasks_by_group[action_group])} scoreable steps of that group. Lower the "
                "quota or min_history, or use more shards."
            )
    multiplier = min(
        len(tasks_by_group[action_group]) // count for action_group, count in nonzero_quota.items()
    )
    return [
        task
        for action_group, count in nonzero_quota.items()
        for task in create_rng("quota", action_group).sample(
            tasks_by_group[action_group], count * multiplier
        )
    ]


def _truncate_tree(tree: str, max_chars: int) -> str:
    """Return the leading lines of `tree` that fit in `max_chars` and `MAX_ELEMENTS`."""
    if len(tree) > max_chars:
        tree = tree[: max_chars + 1].rpartition("\n")[0]
    return "\n".join(tree.split("\n")[:MAX_ELEMENTS])
