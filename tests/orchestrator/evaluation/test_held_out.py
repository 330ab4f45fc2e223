"""Which tasks of a suite are equal to a training task."""

from dataclasses import replace

import pytest

from support.runs import make_run_spec
from tiltyard.orchestrator.evaluation.held_out import TrainedTasks


def make_tasks(ids, content_count, **fields):
    return [{"id": i, "content": i % content_count, **fields} for i in ids]


@pytest.mark.parametrize(
    ("train_tasks", "eval_tasks", "expected"),
    [
        (make_tasks(range(10), 1), make_tasks(range(7, 17), 1), ("held_out", 7)),
        (make_tasks(range(30), 10), make_tasks(range(60, 72), 12), ("held_out", 2)),
        (make_tasks(range(10), 10), make_tasks(range(60, 96), 12), ("held_out", 6)),
        (
            make_tasks(range(9), 9, split="train"),
            make_tasks(range(9), 9, split="eval"),
            ("trained", 9),
        ),
    ],
    ids=["id selects", "train repeats", "eval repeats", "split field"],
)
def test_tasks_are_compared_by_the_fields_that_select_the_problem(
    model_dir, train_tasks, eval_tasks, expected
):
    run_spec = make_run_spec(model_dir)
    train_spec, eval_spec = (
        replace(run_spec.game_specs[0], tasks=tasks) for tasks in (train_tasks, eval_tasks)
    )
    suites = {"default": replace(run_spec.suites["default"], game_spec=eval_spec)}
    trained_tasks = TrainedTasks(replace(run_spec, game_specs=(train_spec,), suites=suites))
    held_out_spec, sample = trained_tasks.exclude_from(eval_spec)
    assert (sample.kind, len(held_out_spec.tasks)) == expected
