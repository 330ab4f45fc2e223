"""Configs for small runs, and readers for what a run wrote."""

import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import tomli_w

from tiltyard.configs.loading import load_config
from tiltyard.models.metadata import read_model_metadata
from tiltyard.specs.run_spec import resolve_run_spec

ROOT = Path(__file__).parents[2]
GAMES_FILE = Path(__file__).with_name("games.py")
TILTYARD_COMMAND = [sys.executable, "-m", "tiltyard"]


def make_config(model_dir, game="kuhn_poker", **overrides):
    """Return a small config as a mapping. In an override's name, `__` stands for a dot."""
    config = {
        "game": {"name": game if ":" in game or game.islower() else f"{GAMES_FILE}:{game}"},
        "model": {"name": str(model_dir), "dtype": "float32", "context": 256},
        "engine": {"kind": "local"},
        "cluster": {"kind": "process"},
        "rollout": {"group_size": 4},
        "train": {"steps": 4, "groups_per_step": 3, "learning_rate": 0.003},
        "eval": {"every": 0, "episodes": 8, "baselines": []},
    }
    for key, value in overrides.items():
        *parents, leaf_key = key.split("__")
        config_section = config
        for parent in parents:
            config_section = config_section.setdefault(parent, {})
        config_section[leaf_key] = value
    return config


def load_run_spec(source, overrides=None, is_training=True):
    """Return the spec of a preset, config file or mapping, with its models' metadata."""
    run_spec = resolve_run_spec(load_config(source, overrides), is_training=is_training)
    return run_spec.with_metadata(read_model_metadata(run_spec))


def make_run_spec(model_dir, game="kuhn_poker", **overrides):
    return load_run_spec(make_config(model_dir, game, **overrides), is_training=False)


def write_config(path, config):
    path.write_text(tomli_w.dumps(config))
    return path


def read_log(run_dir, log_name="metrics.jsonl"):
    """Return the complete rows of a JSON Lines log, which a run may still be writing."""
    path = run_dir / log_name
    complete_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in complete_lines]


def read_rows(run_dir, table_name, split="train"):
    """Return the rows of `split` in `episodes` or `turns`, sorted by episode id and turn."""
    all_rows = pq.read_table(run_dir / table_name).to_pylist(maps_as_pydicts="strict")
    split_rows = [row for row in all_rows if row["episode_id"].startswith(split)]
    return sorted(split_rows, key=lambda row: (row["episode_id"], row.get("turn")))


def find_files_containing(secret, run_dir):
    """Return the files that contain `secret`. Parquet is decoded, as compression hides text."""

    def contains_secret(path):
        decoded = repr(pq.read_table(path).to_pylist()) if path.suffix == ".parquet" else ""
        return secret in decoded or secret.encode() in path.read_bytes()

    return sorted(path for path in run_dir.rglob("*") if path.is_file() and contains_secret(path))


def read_run_info(run_dir):
    return json.loads((run_dir / "run.json").read_text())


def start_command(*arguments, log, **options):
    """Start `tiltyard` in a new process group, as a shell would, with its output in `log`."""
    with log.open("w") as output:
        command = [*TILTYARD_COMMAND, *map(str, arguments)]
        return subprocess.Popen(
            command, stdout=output, stderr=output, start_new_session=True, **options
        )


def wait_until(process, condition):
    while not condition():
        assert process.poll() is None, "the run ended early"
        time.sleep(0.02)


def wait_for_step(process, run_dir, step):
    wait_until(process, lambda: len(read_log(run_dir)) >= step)


def wait_for_exit(processes, timeout_seconds=30):
    """Return those of `processes` that are still running after `timeout_seconds`."""

    def is_running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + timeout_seconds
    while (
        remaining := [process for process in processes if is_running(process)]
    ) and time.monotonic() < deadline:
        time.sleep(0.1)
    return remaining
