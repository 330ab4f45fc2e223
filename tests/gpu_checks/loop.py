"""A tiny random model learns a free-text game of two turns, with each `cluster.kind`."""

import statistics
import tempfile
from pathlib import Path

import tiltyard
from support.flex_on_cpu import count_graphs
from support.models import RECALL_WORDS, create_tiny_model, create_word_tokenizer, save_model
from support.runs import make_config, read_log

STEP_COUNT = 80
BLIND_REWARD = 1 / 3


def create_config(directory, dtype, cluster_kind):
    tokenizer = create_word_tokenizer(RECALL_WORDS)
    save_model(directory / "model", create_tiny_model(vocab_size=len(tokenizer)), tokenizer)
    return make_config(
        directory / "model",
        "Recall",
        cluster__kind=cluster_kind,
        model__dtype=str(dtype).removeprefix("torch."),
        rollout__group_size=8,
        train={"steps": STEP_COUNT, "groups_per_step": 12, "learning_rate": 0.002},
        train__text_entropy={"start": 0.1, "end": 0},
        eval={"every": STEP_COUNT, "episodes": 200, "baselines": []},
    )


def check_training(device, dtype, cluster_kind):
    with tempfile.TemporaryDirectory() as directory:
        config = create_config(Path(directory), dtype, cluster_kind)
        result = tiltyard.train(config, run_dir=Path(directory, "run"), quiet=True)
        metric_rows = read_log(result.run_dir)
    first_reward, last_reward = (row["reward/speaker"] for row in result.evaluations)
    yield "reward before", first_reward, BLIND_REWARD
    yield "1 - reward after", 1 - last_reward, 0.1
    mismatches = [row["gap_mean/main"] for row in metric_rows if "gap_mean/main" in row]
    yield "mean log-prob mismatch between engine and learner", statistics.mean(mismatches), 0.05
    uses_gpu = "gpu_bytes/learner" in metric_rows[-1]
    yield "the learner is on another device", uses_gpu != (device.type == "cuda"), 0


def check_process_loop(device, dtype):
    yield from check_training(device, dtype, "process")
    yield "compiled graphs", count_graphs(), 4


def check_ray_loop(device, dtype):
    yield from check_training(device, dtype, "ray")
