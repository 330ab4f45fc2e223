"""`ray job submit` on two nodes that share no files. `make test-vllm` runs it on vLLM."""

import os
import subprocess
import time

import pytest

from support.nodes import RAY_EXECUTABLE, Cluster
from support.runs import make_config, read_log, read_rows, read_run_info, write_config

GAME = """
import os
from pathlib import Path

import ray

from rules import SIDES, compute_reward
from tiltyard import Game, Outcome


class Guess(Game):
    roles = ("solo",)
    directories: list[str]

    async def play(self, table):
        reply = await table.ask("solo", "Name a side.", choices=SIDES)
        visible_count = sum(any(Path(directory).glob("*")) for directory in self.directories)
        tags = {"node": ray.util.get_node_ip_address(), "visible directories": str(visible_count)}
        return Outcome({"solo": compute_reward(reply.text)}, tags=tags)
"""
RULES = """
SIDES = ["heads", "tails"]


def compute_reward(side):
    return float(side == "tails")
"""


@pytest.mark.ray
@pytest.mark.requires("namespaces")
def test_a_job_trains_on_both_nodes_and_resumes_after_a_stop(model_dir, engine_kind, tmp_path):
    project, run_dir = tmp_path / "project", tmp_path / "node-0/tiltyard/runs/guess"
    project.mkdir()
    (project / "guess.py").write_text(GAME)
    (project / "rules.py").write_text(RULES)
    config = make_config(
        model_dir,
        "guess.py:Guess",
        game__options={"directories": [str(project), str(run_dir)]},
        cluster__kind="ray",
        engine__kind=engine_kind,
        rollout={"workers": 2, "group_size": 8},
        train={"steps": 100_000, "groups_per_step": 4, "learning_rate": 0.003},
    )
    write_config(project / "guess.toml", config)

    # By default a stopped job has 3 s to end its step and checkpoint, which busy cores can miss.
    timeouts = {"RAY_JOB_STOP_WAIT_TIME_S": "600"}
    # Three actors take one CPU each, so the second node has a worker. The head has the other, since
    # the learner's bundle is reserved first, on the node with the most free CPUs.
    with Cluster(tmp_path, cpu_count=2, has_dashboard=True, env=timeouts) as cluster:
        cluster.add_node(cpu_count=1, hidden_directories=[project])

        def run_job_command(*arguments):
            result = subprocess.run(
                [RAY_EXECUTABLE, "job", *arguments], cwd=project, env=os.environ | cluster.env,
                text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
            )  # fmt: skip
            assert result.returncode == 0, result.stdout
            return result.stdout

        train_arguments = ("--working-dir", ".", "--", "tiltyard", "train", "guess.toml")
        run_job_command("submit", "--no-wait", "--submission-id", "first", *train_arguments)
        while len(read_log(run_dir)) < 5:
            assert "failed" not in run_job_command("status", "first"), run_job_command(
                "logs", "first"
            )
            time.sleep(3)
        run_job_command("stop", "first")
        stop_step = len(read_log(run_dir))
        assert "succeeded" in run_job_command(
            "submit", *train_arguments, f"train.steps={stop_step + 10}"
        )
        assert not cluster.find_processes("ray::WorkerActor") + cluster.find_processes("VLLM")

    run_info, metrics = read_run_info(run_dir), read_log(run_dir)
    assert run_info["state"] == "finished"
    assert [attempt["from_step"] for attempt in run_info["attempts"]] == [0, stop_step]
    assert [row["step"] for row in metrics] == list(range(1, stop_step + 11))
    assert [worker["engine"] for worker in run_info["hardware"]["workers"]] == [engine_kind] * 2
    tag_values = {tuple(episode["tags"].values()) for episode in read_rows(run_dir, "episodes")}
    assert tag_values == {("127.0.0.2", "2"), ("127.0.0.3", "0")}
    assert metrics[0]["reward/solo"] < 0.8 < metrics[-1]["reward/solo"]
