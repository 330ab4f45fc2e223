"""The server bridges and their examples, through the training loop."""

import runpy
import subprocess
import sys
import threading
import tomllib
from collections import Counter
from contextlib import contextmanager

import pytest

import tiltyard
from support.runs import (
    ROOT,
    TILTYARD_COMMAND,
    find_files_containing,
    make_config,
    read_log,
    read_rows,
)
from support.servers import bind_socket, serve_in_thread

pytestmark = pytest.mark.slow


def serve_example(name):
    return serve_in_thread(runpy.run_path(ROOT / f"examples/{name}/server.py")["app"])


@contextmanager
def serve_with_restart(step_count, log):
    sock, url = bind_socket()
    sock.listen(64)

    def start_server(step_count):
        arguments = [
            ROOT / "tests/support/dying_server.py",
            str(sock.fileno()),
            log,
            str(step_count),
        ]
        return subprocess.Popen([sys.executable, "-P", *arguments], pass_fds=[sock.fileno()])

    def restart_server():
        processes[0].wait()
        processes.append(start_server(-1))

    processes = [start_server(step_count)]
    (supervisor := threading.Thread(target=restart_server)).start()
    try:
        yield url
    finally:
        processes[0].kill()
        supervisor.join()
        processes[1].kill()
        processes[1].wait()
        sock.close()


def test_a_run_learns_from_openenv_and_from_an_http_server_that_is_restarted(
    model_dir, tmp_path, monkeypatch
):
    monkeypatch.setenv("SERVER_KEY", "made-up-key")
    room = tomllib.loads((ROOT / "examples/openenv/room.toml").read_text())["game"]
    log, run_dir = tmp_path / "steps.log", tmp_path / "run"
    with serve_example("openenv") as room_url, serve_with_restart(61, log) as url:
        room["options"]["url"] = room_url
        options = {"url": url, "choices": ["0", "1"], "key_env": "SERVER_KEY"}
        config = make_config(
            model_dir,
            games=[room, {"name": "http", "options": options}],
            train={"steps": 12, "groups_per_step": 4, "learning_rate": 0.003},
            eval={"every": 6, "episodes": 4, "baselines": []},
        )
        del config["game"]
        tiltyard.train(config, run_dir=run_dir, quiet=True)

    episodes = read_rows(run_dir, "episodes", "")
    assert {row["updates/main"] for row in read_log(run_dir)[:3]} == {1}
    [dropped] = [episode for episode in episodes if episode["status"] != "ok"]
    assert (dropped["game"], dropped["returns"]) == ("http", {})
    assert "restarted" in dropped["error"]

    # The server's own log: no step was sent twice, and every reward is in the records.
    steps = [line.split() for line in log.read_text().splitlines()]
    lengths = Counter(episode for episode, _, _ in steps)
    assert len({(episode, step_index) for episode, step_index, _ in steps}) == len(steps)
    scored = [e["returns"]["player"] for e in episodes if e["game"] == "http" and e is not dropped]
    assert Counter(lengths.values()) == {2: len(scored), 1: 1}
    assert sum(scored) == sum(int(action) for name, _, action in steps if lengths[name] == 2)
    assert read_log(run_dir)[-1]["reward/http/player"] > 1.5

    turns = [t for t in read_rows(run_dir, "turns") if t["choices"] == ["heat", "cool"]]
    assert any(turn["advantage"] for turn in turns)
    for turn in turns:
        is_correct = ("too cold" in turn["messages"][-1]["content"]) == (turn["reply"] == "heat")
        assert [reward["value"] for reward in turn["rewards"]] == [1 if is_correct else -1]
    assert find_files_containing("made-up-key", run_dir) == []


def test_the_http_example_passes_the_check_and_trains_on_branches_from_snapshots(
    model_dir, tmp_path
):
    server = runpy.run_path(ROOT / "examples/http/server.py")
    overrides = {"model.name": str(model_dir), "engine.kind": "local", "rollout.group_size": 4}
    overrides |= {
        "train.steps": 3,
        "eval.episodes": 4,
        "eval.baselines": [],
        "cluster.kind": "process",
    }
    with serve_in_thread(server["app"]) as url:
        overrides["game.options.url"] = url
        config = ROOT / "examples/http/walk.toml"
        tiltyard.train(config, overrides, run_dir=tmp_path, quiet=True)
        game = f"{ROOT}/examples/http/walk.py:Walk"
        check = [
            *TILTYARD_COMMAND,
            "check",
            game,
            f"url={url}",
            "max_turns=4",
            "--episodes",
            "4",
        ]
        subprocess.run(check, check=True)

    assert [row["updates/main"] for row in read_log(tmp_path)] == [1, 1, 1]
    episodes = {episode["episode_id"]: episode for episode in read_rows(tmp_path, "episodes")}
    turns = {name: [] for name in episodes}
    for turn in read_rows(tmp_path, "turns"):
        turns[turn["episode_id"]].append(turn)
    branches = [episode for episode in episodes.values() if episode["status"] != "trunk"]
    assert (len(branches), {branch["status"] for branch in branches}) == (96, {"ok"})
    assert any(branch["branch_turn"] for branch in branches)
    for branch in branches:
        # Computed from the replies: the trunk's up to the branch turn, then the branch's.
        path = turns[branch["parent_episode_id"]][: branch["branch_turn"]]
        path += turns[branch["episode_id"]]
        displacements = [1 if t["reply"] in t["messages"][0]["content"] else -1 for t in path]
        has_won = sum(displacements) == int(branch["tags"]["distance"])
        assert (branch["metrics"], branch["truncated"]) == ({"steps": len(path)}, not has_won)
        assert branch["returns"]["player"] == pytest.approx(has_won - 0.1 * len(path))
    assert (tmp_path / "code/walk.py").exists()
