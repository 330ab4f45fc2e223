"""Nodes that join, leave or lack a module, on a real cluster whose head runs no actor."""

import os

import pytest

from support.nodes import Cluster
from support.runs import (
    make_config,
    read_log,
    read_rows,
    read_run_info,
    start_command,
    wait_for_step,
    wait_until,
    write_config,
)

pytestmark = [pytest.mark.ray, pytest.mark.requires("namespaces")]


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path, cpu_count=0) as cluster:
        yield cluster


@pytest.fixture
def start_training(cluster, tmp_path):
    def start_training(config):
        path, env = write_config(tmp_path / "c.toml", config), os.environ | cluster.env
        return start_command(
            "train",
            path,
            "cluster.kind=ray",
            "--run-dir",
            tmp_path / "run",
            log=tmp_path / "log",
            env=env,
        )

    return start_training


def test_workers_join_and_leave_and_a_run_with_no_worker_left_checkpoints_and_stops(
    cluster, start_training, model_dir, tmp_path
):
    run_dir, log = tmp_path / "run", tmp_path / "log"
    config = make_config(
        model_dir,
        "Talk",
        rollout={"workers": 2, "min_workers": 1, "group_size": 4},
        train={"steps": 100_000, "groups_per_step": 3, "checkpoint_every": 10_000},
        cluster__wait_minutes=0.2,
    )

    def wait_for_workers(count):
        wait_for_step(process, run_dir, len(read_log(run_dir)) + 1)
        wait_until(process, lambda: read_log(run_dir)[-1]["workers"] == count)

    nodes = [cluster.add_node(cpu_count=1) for _ in range(2)]
    process = start_training(config)
    wait_for_workers(1)
    [first_node] = [node for node in nodes if node.find_processes("ray::WorkerActor")]
    second_node = cluster.add_node(cpu_count=1)
    wait_for_workers(2)
    first_node.kill()
    wait_for_workers(1)
    second_node.kill()

    assert process.wait() == 1
    assert "There is no room for 1 worker." in log.read_text()
    step_count = len(read_log(run_dir))
    assert (run_dir / f"checkpoints/{step_count}").exists()
    assert len(read_run_info(run_dir)["attempts"]) == 1
    episodes = read_rows(run_dir, "episodes")
    assert len({e["episode_id"] for e in episodes if e["status"] == "ok"}) == 12 * step_count
    assert len(episodes) == 12 * step_count


def test_a_run_waits_for_nodes_and_names_one_that_cannot_import_the_game(
    cluster, start_training, model_dir, tmp_path, monkeypatch
):
    library, game, log = tmp_path / "library", tmp_path / "game", tmp_path / "log"
    library.mkdir(), game.mkdir()
    (library / "dice.py").touch()
    (game / "g.py").write_text(
        "import dice\nfrom tiltyard.envs.games.kuhn_poker import KuhnPoker\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(library))
    process = start_training(make_config(model_dir, f"{game}/g.py:KuhnPoker"))
    wait_until(process, lambda: "The run waits" in log.read_text())
    cluster.add_node(hidden_directories=[library])
    assert process.wait() == 2
    assert "No module named 'dice'" in log.read_text()
    assert "Install what the game imports on every node" in log.read_text()
