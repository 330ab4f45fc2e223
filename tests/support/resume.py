"""A run with a curriculum, staleness and evaluations, which a resumed run must reproduce."""

import numpy as np

import tiltyard
from support.runs import make_config, read_log, read_rows, read_run_info, write_config
from tiltyard.records.checkpoints import read_latest_manifest
from tiltyard.records.run_directory import RunDirectory

STEPS, EVAL_EVERY = 40, 4


def write_resume_config(model_dir, directory):
    config = make_config(
        model_dir,
        "Ladder",
        rollout__max_staleness=2,
        train={"steps": STEPS, "groups_per_step": 3, "checkpoint_every": 4, "push_every": 2},
        train__learning_rate={"start": 1e-4, "end": 0},
        eval__every=EVAL_EVERY,
    )
    return write_config(directory / "ladder.toml", config)


def train_in_process(config_file, run_dir):
    """Train or resume to the last step, and return `run_dir`."""
    return tiltyard.train(config_file, run_dir=run_dir, quiet=True).run_dir


def load_final_weights(run_dir):
    layers = RunDirectory(run_dir).load_weights(["main"], STEPS)["main"].layers
    return np.concatenate([lora_b.ravel() for _, lora_b in layers.values()])


def assert_same_run(run_dir, reference_run):
    assert read_run_info(run_dir)["state"] == "finished"
    assert [row["step"] for row in read_log(run_dir)] == list(range(1, STEPS + 1))
    eval_steps = list(range(0, STEPS + 1, EVAL_EVERY))
    assert sorted(row["step"] for row in read_log(run_dir, "evals.jsonl")) == eval_steps
    for split, count in [("train", STEPS * 3 * 4), ("eval", len(eval_steps) * 8)]:
        episodes = read_rows(run_dir, "episodes", split)
        assert len({episode["episode_id"] for episode in episodes}) == len(episodes) == count
        assert episodes == read_rows(reference_run, "episodes", split)
        actual, expected = (read_rows(path, "turns", split) for path in (run_dir, reference_run))
        assert [turn["reply_ids"] for turn in actual] == [turn["reply_ids"] for turn in expected]
    actual, expected = load_final_weights(run_dir), load_final_weights(reference_run)
    assert np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected)
    assert max(row["staleness"] for row in read_log(run_dir)) == 2
    assert len(list((run_dir / "checkpoints").iterdir())) == 2
    versions = {version for version, _ in RunDirectory(run_dir).list_adapters()}
    assert set(eval_steps) <= versions
    assert len(versions - set(eval_steps)) <= 4


def assert_stopped_with_checkpoint(run_dir, log):
    assert "The same command resumes" in log.read_text()
    assert "Traceback" not in log.read_text()
    assert read_run_info(run_dir)["state"] == "stopped"
    checkpoint_step = read_latest_manifest(RunDirectory(run_dir)).progress.step
    assert checkpoint_step == len(read_log(run_dir)) < STEPS
