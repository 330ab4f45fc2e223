"""The example, with a function from `trl.rewards` added to its own, through the training loop."""

import json
import shutil

import pytest

import tiltyard
from support.runs import ROOT, read_log, read_rows

pytestmark = pytest.mark.slow

EXTRA_REWARD_FUNCTIONS = """
from trl.rewards import get_soft_overlong_punishment
overlong = get_soft_overlong_punishment(16, 16)

def varied(completions, completion_ids, trainer_state, log_metric, **kwargs):
    log_metric("global_step", trainer_state.global_step)
    log_metric("max_steps", trainer_state.max_steps)
    if completion_ids[0][0] % 8 == 0:
        raise KeyError("injected fault")
    return [sum(ids) % 5 for ids in completion_ids]
"""


def test_the_example_trains_and_resumes_from_the_copy_in_the_run_directory(model_dir, tmp_path):
    directory, run_dir = (
        shutil.copytree(ROOT / "examples/dataset", tmp_path / "example"),
        tmp_path / "run",
    )
    (directory / "more.py").write_text(EXTRA_REWARD_FUNCTIONS)
    example_functions = [
        f"{directory}/{name}" for name in ("rewards.py:correct", "rewards.py:brief")
    ]
    extra_functions = [f"{directory}/more.py:{name}" for name in ("overlong", "varied")]
    weights = {"correct": 1, "brief": 0.2, "overlong": 3, "varied": 0.5, "think_format_reward": 2}
    overrides = {
        "game.options.reward_funcs": [
            *example_functions,
            *extra_functions,
            "trl.rewards:think_format_reward",
        ],
        "game.options.reward_weights": list(weights.values()),
        "model": {"name": str(model_dir), "dtype": "float32", "context": 256},
        "cluster.kind": "process",
        "engine.kind": "local",
        "train.steps": 2,
        "eval": {"every": 2, "episodes": 5},
    }
    tiltyard.train(directory / "sums.toml", overrides, run_dir=run_dir, quiet=True)
    shutil.rmtree(directory)
    tiltyard.train(run_dir, {"train.steps": 3}, quiet=True)

    assert {path.name for path in (run_dir / "code").iterdir()} == {
        "more.py",
        "rewards.py",
        "sums.csv",
    }
    metrics = read_log(run_dir)
    trainer_states = [(row["game/global_step"], row["game/max_steps"]) for row in metrics]
    assert trainer_states == [(0, 2), (1, 2), (2, 3)]
    assert all(row["grad_norm/main"] > 0 for row in metrics)

    trained, evaluated = read_rows(run_dir, "episodes"), read_rows(run_dir, "episodes", "eval")
    assert {episode["status"] for episode in trained} == {"ok", "crash"}
    for episode in trained:
        if episode["status"] == "crash":
            assert not episode["returns"] and "varied raised KeyError" in episode["error"]
        else:
            weighted_rewards = [
                weight * episode["metrics"][f"rewards/{name}"] for name, weight in weights.items()
            ]
            assert episode["returns"]["assistant"] == pytest.approx(sum(weighted_rewards))
    train_prompts, eval_prompts = (
        {json.loads(e["task"])["prompt"] for e in episodes} for episodes in (trained, evaluated)
    )
    assert (len(train_prompts), len(eval_prompts), train_prompts & eval_prompts) == (12, 5, set())
