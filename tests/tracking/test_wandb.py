"""The real wandb client, offline or against a server on loopback."""

import base64
import gzip
import hashlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import metadata
from unittest.mock import Mock

import psutil
import pytest

import tiltyard
from support.fake_runs import WEIGHTS, commit_step, record_step
from support.runs import (
    ROOT,
    find_files_containing,
    make_config,
    read_log,
    read_rows,
    read_run_info,
    wait_for_exit,
)
from support.wandb_files import read_sessions
from tiltyard import InputError
from tiltyard.configs.loading import dump_config, load_config
from tiltyard.orchestrator import training_loop
from tiltyard.records.arrow import PackedGroup
from tiltyard.records.checkpoints import TrainingProgress, begin_attempt, commit_checkpoint
from tiltyard.records.episodes import ChatMessage, Episode, Group, Seat, Turn
from tiltyard.records.recorder import Recorder
from tiltyard.records.run_directory import RunDirectory
from tiltyard.tracking import launch
from tiltyard.tracking.wandb_sync import DIGEST_KEYS, Uploader

OFFLINE = {"project": "games", "entity": "lab", "mode": "offline"}
OFFLINE_CONFIG = load_config(make_config("unused", wandb=OFFLINE)).config
ONLINE_CONFIG = load_config(make_config("unused", wandb=OFFLINE | {"mode": "online"})).config


@pytest.fixture(autouse=True)
def isolated_wandb(monkeypatch, tmp_path):
    """Remove the user's key, and point wandb at a loopback socket that never responds."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name in ("WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "NETRC"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_socket:
        monkeypatch.setenv(
            "WANDB_BASE_URL", f"http://127.0.0.1:{unresponsive_socket.getsockname()[1]}"
        )
        yield unresponsive_socket


def begin_run(directory, config=OFFLINE_CONFIG):
    run = RunDirectory(directory)
    begin_attempt(run)
    run.config.write_text(dump_config(config))
    return run


def log_evaluation(run, step):
    Recorder(run).add_row("evals.jsonl", {"step": step, "suite": "s", "reward/a": step / 10})


def get_points(session, key):
    return [(row["step"], row[key]) for row in session.rows if key in row]


def poll_until(condition):
    while not condition():
        time.sleep(0.05)


def count_sent(run):
    return sum(len(path.read_text().splitlines()) for path in run.path.glob("wandb/sent-*"))


@pytest.mark.slow
def test_a_real_run_is_logged_completely(model_dir, tmp_path):
    directory = tmp_path / "talk"
    config = make_config(model_dir, "Talk", wandb=OFFLINE | {"transcripts": True}, eval__every=2)
    tiltyard.train(config, run_dir=directory, quiet=True)

    [session] = read_sessions(directory)
    run = session.run
    assert (run.entity, run.project, run.display_name) == ("lab", "games", "talk")
    assert run.run_id == read_run_info(directory)["id"]
    assert session.config["train"]["learning_rate"] == 0.003
    assert ("*", "step") in [
        (metric.glob_name, metric.step_metric) for metric in session.get_records("metric")
    ]
    steps = [row for row in session.rows if "episodes" in row]
    public_fields = [{key: value for key, value in row.items() if key[0] != "_"} for row in steps]
    assert public_fields == [row | {"attempt": 1} for row in read_log(directory)]
    for key in ("reward/caller", "reward/caller/low"):
        expected = [(row["step"], row[key]) for row in read_log(directory, "evals.jsonl")]
        assert get_points(session, f"eval/default/{key}") == expected
        assert sorted(step for step, _ in expected) == [0, 2, 4]

    episodes = {episode["episode_id"]: episode for episode in read_rows(directory, "episodes", "")}
    samples = session.read_tables()[-1]
    assert len({episodes[sample["episode_id"]]["group_id"] for sample in samples}) == 8
    guesses = {
        turn["episode_id"]: turn["reply"]
        for turn in read_rows(directory, "turns", "")
        if turn["turn"] == 1
    }
    for sample in samples:
        assert json.loads(sample["returns"]) == episodes[sample["episode_id"]]["returns"]
        assert sample["transcript"].endswith(f"Reply: {guesses[sample['episode_id']]}")

    [adapter] = [
        artifact for artifact in session.get_records("artifact") if artifact.type == "model"
    ]
    assert (adapter.name, "step-4" in adapter.aliases) == (f"main-{run.run_id}", True)
    assert {entry.path: base64.b64decode(entry.digest) for entry in adapter.manifest.contents} == {
        path.name: hashlib.md5(path.read_bytes()).digest()
        for path in (directory / "adapters/main/4").iterdir()
    }
    assert session.get_records("exit")[0].exit_code == 0


KILLED_AT_7 = """
import os, pathlib, sys
from support.fake_runs import commit_step, record_step
from tiltyard.configs.wandb import WandbConfig
from tiltyard.records.run_directory import RunDirectory
from tiltyard.tracking.launch import track_run

run = RunDirectory(pathlib.Path(sys.argv[1]))
with track_run(run, WandbConfig(project="games"), lambda line: None):
    for step in range(1, 8):
        (commit_step if step == 4 else record_step)(run, step, loss=step)
    print(flush=True)
    input()
"""


@pytest.mark.slow
def test_a_resume_continues_the_same_wandb_run_with_every_row_at_its_step(tmp_path):
    run = begin_run(tmp_path / "run")
    log_evaluation(run, 0)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": ROOT / "tests"}
    with subprocess.Popen([sys.executable, "-c", KILLED_AT_7, run.path], **pipes) as process:
        process.stdout.readline()
        sync_processes = psutil.Process(process.pid).children()
        process.kill()
    assert sync_processes
    assert not wait_for_exit(sync_processes, timeout_seconds=300)

    begin_attempt(run)
    with launch.track_run(run, OFFLINE_CONFIG.wandb, print):
        for step in (5, 6, 7, 8):
            commit_step(run, step, loss=-step)
        log_evaluation(run, 8)
        log_evaluation(run, 4)

    first, second = read_sessions(run.path)
    assert first.run.run_id == second.run.run_id == run.read_info()["id"]
    assert first.get_records("exit")[0].exit_code == 1
    assert get_points(first, "loss") == [(step, step) for step in range(1, 8)]
    assert get_points(second, "loss") == [(step, -step) for step in range(5, 9)]
    assert get_points(first, "eval/s/reward/a") == [(0, 0)]
    assert get_points(second, "eval/s/reward/a") == [(8, 0.8), (4, 0.4)]
    assert {row["attempt"] for row in second.rows if "loss" in row} == {2}


@pytest.mark.slow
def test_steps_rolled_back_after_a_learner_failure_are_sent_again(tmp_path):
    run = begin_run(tmp_path / "run")
    with launch.track_run(run, OFFLINE_CONFIG.wandb, print):
        commit_step(run, 1, loss=1)
        record_step(run, 2, loss=2)
        poll_until(lambda: count_sent(run) == 3)
        begin_attempt(run)
        record_step(run, 2, loss=7)
        with (run.path / "metrics.jsonl").open("a") as log:
            log.write('{"step": 3, "lo')
    [session] = read_sessions(run.path)
    assert get_points(session, "loss") == [(1, 1), (2, 2), (2, 7)]
    assert get_points(session, "attempt") == [(1, 1), (2, 1), (2, 2)]


@pytest.mark.slow
def test_a_finished_run_can_be_sent_once_and_its_fork_is_a_new_run(model_dir, tmp_path):
    parent, child = tmp_path / "parent", tmp_path / "child"
    tiltyard.train(make_config(model_dir, train__checkpoint_every=3), run_dir=parent, quiet=True)
    assert not (parent / "wandb").exists()
    for _ in range(2):
        tiltyard.train(parent, {"wandb": OFFLINE}, quiet=True)
    tiltyard.train(None, {"train.steps": 6}, fork_from=f"{parent}@3", run_dir=child, quiet=True)

    (first, second), [fork] = read_sessions(parent), read_sessions(child)
    assert [step for step, _ in get_points(first, "attempt")] == [1, 2, 3, 4]
    assert not second.rows + second.get_records("artifact")
    assert [step for step, _ in get_points(fork, "attempt")] == [1, 2, 3, 4, 5, 6]
    assert fork.run.run_id != first.run.run_id


def test_a_reply_is_escaped_in_the_samples_table(tmp_path):
    config = load_config(make_config("unused", wandb=OFFLINE | {"transcripts": True})).config
    run = begin_run(tmp_path / "run", config)
    reply = "=cmd|' /C calc'!A0 <script>alert(1)</script> \x1b[2J"
    seats, prompt = (Seat("-a", "a", "policy:main"),), (ChatMessage("user", "@SUM(1)"),)
    episode = Episode("train-1", "g", 1, "train", "game", 0, seats=seats, tags={"+said": reply})
    turn = Turn(
        "train-1", 0, "-a", 0, "a", "policy:main", None, prompt, reply=reply, reasoning="hm"
    )
    with launch.track_run(run, OFFLINE_CONFIG.wandb, print):
        recorder = Recorder(run)
        recorder.add_group(PackedGroup.pack(Group((episode,), (turn,))), {}, keep_turns=True)
        recorder.flush()
        commit_checkpoint(run, TrainingProgress(step=1), {1: WEIGHTS}, b"")
    [[sample]] = read_sessions(run.path)[0].read_tables()
    assert sample["transcript"] == (
        "Turn 0, -a\nPrompt: @SUM(1)\nPrivate reasoning: hm\n"
        "Reply: =cmd|' /C calc'!A0 <script>alert(1)</script> \\x1b[2J"
    )
    assert json.loads(sample["tags"]) == {"+said": reply}
    assert not [cell for cell in sample.values() if str(cell)[0] in "=+-@" or "\x1b" in str(cell)]


def test_by_default_no_prompt_reasoning_or_reply_is_sent(tmp_path):
    options = {"system_prompt": "A confidential prompt.", "rules": ["confidential rule"], "n": "a"}
    config = load_config(make_config("unused", wandb=OFFLINE, game__options=options)).config
    run, prompt = begin_run(tmp_path / "run", config), (ChatMessage("user", "confidential"),)
    episode = Episode("train-1", "g", 1, "train", "game", 0, returns={"a": 1.0})
    texts = {"reply": "confidential", "reasoning": "confidential"}
    turn = Turn("train-1", 0, "a", 0, "a", "policy:main", None, prompt, **texts)
    with launch.track_run(run, config.wandb, print):
        recorder = Recorder(run)
        recorder.add_group(PackedGroup.pack(Group((episode,), (turn,))), {}, keep_turns=True)
        recorder.flush()
        commit_checkpoint(run, TrainingProgress(step=1), {1: WEIGHTS}, b"")
    assert find_files_containing("confidential", run.path / "wandb") == []
    [session] = read_sessions(run.path)
    [[sample]] = session.read_tables()
    assert json.loads(sample["returns"]) == {"a": 1}
    assert session.config["game"]["options"]["n"] == "a"


def test_with_no_key_the_run_is_warned_and_finishes(model_dir, tmp_path, caplog):
    result = tiltyard.train(
        make_config(model_dir, wandb__project="games"), run_dir=tmp_path / "run"
    )
    assert read_run_info(result.run_dir)["state"] == "finished"
    assert "wandb has stopped (" in caplog.text
    assert "API key" in caplog.text


def test_an_unresponsive_server_delays_no_step_and_times_out(
    model_dir, tmp_path, monkeypatch, isolated_wandb, caplog
):
    async def train_while_wandb_waits(*arguments):
        connections.append(isolated_wandb.accept()[0])
        sync_processes = [
            child for child in psutil.Process().children() if "wandb_sync" in str(child.cmdline())
        ]
        processes.extend([*sync_processes, *sync_processes[0].children()])
        await run_training(*arguments)

    connections, processes, run_training = [], [], training_loop.run_training
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setattr(launch, "FINISH_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(training_loop, "run_training", train_while_wandb_waits)
    result = tiltyard.train(
        make_config(model_dir, wandb__project="games"), run_dir=tmp_path / "run"
    )
    assert read_run_info(result.run_dir)["state"] == "finished"
    assert "wandb did not finish in time" in caplog.text
    assert not wait_for_exit(processes)
    connections[0].close()


def test_a_killed_sync_process_is_reported_and_the_next_one_sends_the_rest(tmp_path, caplog):
    run = begin_run(tmp_path / "run")
    with launch.track_run(run, OFFLINE_CONFIG.wandb, print):
        [sync_process] = [
            child for child in psutil.Process().children() if str(run.path) in child.cmdline()
        ]
        sync_process.send_signal(signal.SIGKILL)
        poll_until(lambda: "wandb has stopped (exit status -9)" in caplog.text)
        commit_step(run, 1, loss=1)
    with launch.track_run(run, OFFLINE_CONFIG.wandb, print):
        pass
    assert get_points(read_sessions(run.path)[-1], "loss") == [(1, 1)]


class WandbHandler(BaseHTTPRequestHandler):
    """The subset of wandb's API that resumes a run and receives its history."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = json.loads(gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body)
        history = self.server.history
        if chunk := request.get("files", {}).get("wandb-history.jsonl"):
            history[chunk["offset"] :] = chunk["content"]
        if chunk := request.get("files", {}).get("wandb-summary.json"):
            self.server.summaries.append(json.loads(chunk["content"][-1]))
        summary = {key: value for row in history for key, value in json.loads(row).items()}
        project = {"id": "p", "name": "games", "entity": {"id": "e", "name": "lab"}}
        run = {
            "id": "r",
            "name": request.get("variables", {}).get("name"),
            "project": project,
            "historyLineCount": len(history),
            "historyTail": json.dumps(history[-1:]),
            "eventsTail": "[]",
            **dict.fromkeys(["eventsLineCount", "logLineCount"], 0),
            "config": "{}",
            "summaryMetrics": json.dumps(summary),
            "wandbConfig": '{"t": 1}',
        }
        files = request.get("variables", {}).get("files", [])
        url = f"http://127.0.0.1:{self.server.server_port}/upload"
        data = {
            "viewer": {"id": "u", "entity": "lab", "username": "lab"},
            "model": project | {"bucket": run if history else None},
            "upsertBucket": {"bucket": run},
            "createRunFiles": {"files": [{"name": name, "uploadUrl": url} for name in files]},
        }
        self.send_body(json.dumps({"data": data}).encode())

    def do_PUT(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_body(b"")

    def send_body(self, body):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), WandbHandler) as server:
        server.history, server.summaries = [], []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        yield server
        server.shutdown()


@pytest.mark.slow
def test_online_a_resume_sends_what_the_server_lacks_even_from_a_new_machine(tmp_path, server):
    def train(steps, sign):
        with launch.track_run(run, ONLINE_CONFIG.wandb, messages.append):
            for step in steps:
                Recorder(run).add_row("metrics.jsonl", {"step": step, "loss": sign * step})
                if step == 4:
                    commit_checkpoint(run, TrainingProgress(step=4), {4: WEIGHTS}, b"")
        begin_attempt(run)
        return [(row["step"], row["loss"]) for row in map(json.loads, server.history)]

    run, messages = begin_run(tmp_path / "run", ONLINE_CONFIG), []
    saved = [(step, step) for step in range(1, 5)]
    assert train(range(1, 6), 1) == [*saved, (5, 5)]
    del server.history[2:]  # Simulate an upload that the kill interrupted.
    assert train([5], -1) == [*saved, (5, -5)]
    (run.path / "wandb").rename(tmp_path / "moved")
    assert train([5, 6], 10) == [*saved, (5, -5), (5, 50), (6, 60)]
    assert (
        f"wandb: {os.environ['WANDB_BASE_URL']}/lab/games/runs/{run.read_info()['id']}" in messages
    )


@pytest.mark.slow
def test_a_new_machine_sends_rows_from_before_its_checkpoint_if_the_server_lacks_them(
    tmp_path, server
):
    def sync_from_new_machine():
        shutil.rmtree(run.path / "wandb", ignore_errors=True)
        previous_count = len(server.history)
        with launch.track_run(run, ONLINE_CONFIG.wandb, print):
            pass
        return [
            (row["step"], "loss" in row) for row in map(json.loads, server.history[previous_count:])
        ]

    def train(*steps):
        for step in steps:
            Recorder(run).add_row("metrics.jsonl", {"step": step, "loss": step})

    run = begin_run(tmp_path / "run", ONLINE_CONFIG)
    train(1, 2)
    log_evaluation(run, 0)
    assert sync_from_new_machine() == [(1, True), (2, True), (0, False)]
    assert {*DIGEST_KEYS.values()} <= server.summaries[-1].keys()

    train(3, 4)  # Without a sync process.
    commit_checkpoint(run, TrainingProgress(step=4, pending_evaluations=[2]), {4: WEIGHTS}, b"")
    begin_attempt(run)
    log_evaluation(run, 2)
    train(5)
    assert sync_from_new_machine() == [(3, True), (4, True), (5, True), (2, False)]
    # A finished run that is fetched gets no new attempt.
    assert sync_from_new_machine() == []


def test_an_adapter_that_was_logged_offline_is_still_uploaded_online(tmp_path):
    def count_uploads(offline):
        wandb_run = Mock(offline=offline, summary={}, id="r")
        Uploader(run, OFFLINE_CONFIG, wandb_run).finish()
        return wandb_run.log_artifact.call_count

    run = begin_run(tmp_path / "run")
    (run.path / "wandb").mkdir()
    commit_checkpoint(run, TrainingProgress(step=1), {1: WEIGHTS}, b"")
    run.update_info(state="finished")
    assert [count_uploads(offline) for offline in (True, False, False, True)] == [1, 1, 0, 0]


def test_without_wandb_the_extra_is_named_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda name: metadata.distribution(f"no-{name}"))
    with pytest.raises(InputError, match=r"Install tiltyard\[wandb\]"):
        tiltyard.train(make_config("unused", wandb=OFFLINE), run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("config_section", "message"),
    [({"project": "lab/games"}, "as wandb.entity"), ({"mode": "offline"}, "Set wandb.project")],
)
def test_a_wandb_section_that_would_log_nothing_is_rejected(config_section, message):
    with pytest.raises(InputError, match=message):
        load_config(make_config("unused", wandb=config_section))
