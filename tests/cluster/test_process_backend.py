"""`cluster.kind = "process"`. `make test-vllm` runs the first test on vLLM."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch

import tiltyard
from support.models import create_byte_tokenizer, create_tiny_model, save_model
from support.runs import (
    TILTYARD_COMMAND,
    make_config,
    read_log,
    read_rows,
    read_run_info,
    wait_for_exit,
    write_config,
)
from tiltyard import InputError, RunError
from tiltyard.learner.learner import Learner
from tiltyard.rollout.engines import factory
from tiltyard.rollout.engines.local.engine import LocalEngine

PROCESS_GAMES = Path(__file__).parents[1] / "support/process_games.py"

NOTEBOOK_SCRIPT = """
import asyncio, gc, json, os, signal, sys, threading

sys.modules["ray"] = None  # Any import of Ray now fails.
import torch, transformers
import tiltyard, tiltyard.models.device

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

def fail():
    raise AssertionError("malloc was configured")

def take_snapshot():
    counts = []  # A new thread shows torch's process-wide default.
    thread = threading.Thread(target=lambda: counts.append(torch.get_num_threads()))
    thread.start(), thread.join()
    return {
        "torch threads": [torch.get_num_threads(), *counts],
        "torch modes": [str(torch.get_default_dtype()), torch.is_grad_enabled()],
        "collector": [gc.isenabled(), gc.get_threshold(), gc.get_freeze_count() > 1000],
        "signals": [id(signal.getsignal(number)) for number in STOP_SIGNALS],
        "environment": dict(os.environ),
        "threads": [thread.name for thread in threading.enumerate()],
        "progress bars": transformers.utils.logging.is_progress_bar_enabled(),
    }

async def run_cells(config, run_dir):
    snapshots = [take_snapshot()]
    for steps in (2, 3):
        assert tiltyard.train(config, {"train.steps": steps}, run_dir=run_dir).step == steps
        snapshots.append(take_snapshot())
    assert tiltyard.evaluate(run_dir)["step"] == 3
    assert set(tiltyard.tournament(run_dir, versions=1)["table"]) == {"base", "v3"}
    assert "1 learner: device cpu" in tiltyard.dry_run(config)
    print(json.dumps([*snapshots, take_snapshot()]))

tiltyard.models.device.configure_malloc = fail
torch.set_num_threads(4)
gc.freeze()
asyncio.run(run_cells(*sys.argv[1:]))
"""


def test_it_trains_on_the_engines_own_log_probs(model_dir, engine_kind, tmp_path):
    config = make_config(model_dir, "Talk", engine__kind=engine_kind, learner__gap_every=1)
    existing_processes = set(psutil.Process().children(recursive=True))
    tiltyard.train(config, run_dir=tmp_path)
    rows = read_log(tmp_path)
    assert read_run_info(tmp_path)["hardware"]["workers"][0]["engine"] == engine_kind
    assert [row["staleness"] for row in rows] == [0, 1, 1, 1]
    assert sum(row["updates/main"] for row in rows) >= 3
    assert max(row["gap_max/main"] for row in rows) < 1e-3
    assert not wait_for_exit(set(psutil.Process().children(recursive=True)) - existing_processes)


@pytest.mark.slow
def test_without_ray_many_calls_leave_a_notebook_unchanged(model_dir, tmp_path):
    config = write_config(tmp_path / "run.toml", make_config(model_dir, eval__every=2))
    command = [sys.executable, "-c", NOTEBOOK_SCRIPT, config, tmp_path / "run"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    initial, *later = json.loads(result.stdout.splitlines()[-1])
    assert initial["torch threads"] == [4, 4]
    assert [(k, v) for snapshot in later for k, v in snapshot.items() if v != initial[k]] == []
    assert len(later) == 3


def test_other_models_play_whether_or_not_they_have_a_pool(model_dir, tmp_path):
    save_model(tmp_path, create_tiny_model(num_hidden_layers=1), create_byte_tokenizer())
    rival = {"name": str(tmp_path), "dtype": "float32"}
    config = make_config(
        model_dir,
        players__second=["model:hosted", "model:pooled"],
        models={"hosted": rival, "pooled": rival | {"workers": 1}},
    )
    tiltyard.train(config, run_dir=tmp_path / "run")
    players = {turn["player"] for turn in read_rows(tmp_path / "run", "turns")}
    assert players == {"policy:main", "model:hosted", "model:pooled"}


@pytest.mark.parametrize(("max_staleness", "expected_thread_count"), [(0, 1), (1, 2)])
def test_engine_and_learner_share_weights_and_overlap_only_with_staleness(
    model_dir, tmp_path, monkeypatch, max_staleness, expected_thread_count
):
    storages, threads = {}, set()

    def record_calls(cls, name):
        method = getattr(cls, name)

        def wrapper(self, *arguments):
            storages[cls] = {p.data_ptr() for p in self._causal_lm.model.parameters()}
            threads.add(threading.current_thread())
            return method(self, *arguments)

        monkeypatch.setattr(cls, name, wrapper)

    record_calls(Learner, "train_step"), record_calls(LocalEngine, "_run_pass")
    # Converted weights are no longer a mapping of the model's file, which two loads would share.
    save_model(tmp_path, create_tiny_model().to(torch.bfloat16), create_byte_tokenizer())
    config = make_config(tmp_path, rollout__max_staleness=max_staleness)
    tiltyard.train(config, run_dir=tmp_path / "run")
    assert storages[Learner] == storages[LocalEngine]
    assert len(threads) == expected_thread_count


@pytest.mark.slow
def test_a_game_that_blocks_ends_the_run_by_name(model_dir, tmp_path):
    config = make_config(
        model_dir, f"{PROCESS_GAMES}:Blocking", game__options__seconds=4, rollout__block_seconds=0.5
    )
    existing_threads = set(threading.enumerate())
    message = r"(?s)train-00000\d-\d+-\d+ blocked the event loop.*time\.sleep.*cluster\.kind"
    with pytest.raises(RunError, match=message):
        tiltyard.train(config, run_dir=tmp_path)
    assert read_run_info(tmp_path)["state"] == "failed"
    for thread in set(threading.enumerate()) - existing_threads:
        thread.join(30)
        assert not thread.is_alive()


@pytest.mark.slow
def test_a_breakpoint_in_a_game_outlasts_every_timeout(model_dir, tmp_path):
    limits = {"block_seconds": 1, "timeout_seconds": 2, "group_size": 4}
    config = make_config(model_dir, f"{PROCESS_GAMES}:Debugged", rollout=limits)
    command = [*TILTYARD_COMMAND, "train", write_config(tmp_path / "run.toml", config)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as process:
        assert any("process_games.py" in line for line in process.stdout)
        time.sleep(3)
        output, _ = process.communicate("p reply.text.upper()\ncontinue\n")
    assert process.returncode == 0, output
    assert "HEADS" in output or "TAILS" in output
    assert {row["status"] for row in read_rows(tmp_path / "runs/run", "episodes")} == {"ok"}


@pytest.mark.parametrize("key", ["rollout.workers", "learner.count", "models.rival.workers"])
def test_what_needs_a_cluster_is_refused_with_its_key(model_dir, tmp_path, key):
    config = make_config(
        model_dir, players__second="model:rival", models__rival={"name": str(model_dir)}
    )
    with pytest.raises(InputError, match=f"{key} is 2.*Set {key} = 1"):
        tiltyard.train(config, {key: 2}, run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_gpu_that_the_machine_lacks_is_refused(model_dir, tmp_path):
    with pytest.raises(InputError, match=r"no room for 1 learner.*learner\.gpus"):
        tiltyard.train(make_config(model_dir, learner__gpus=1, engine__gpus=0), run_dir=tmp_path)


def test_a_learners_error_becomes_a_run_error_with_its_traceback(model_dir, tmp_path):
    (tmp_path / "rule.py").write_text("def credit(siblings):\n    return 1 / 0\n")
    config = make_config(model_dir, policies__main__credit="rule.py:credit")
    with pytest.raises(RunError, match=r"(?s)rule\.py.*ZeroDivisionError"):
        tiltyard.train(write_config(tmp_path / "run.toml", config), run_dir=tmp_path / "run")


@pytest.mark.parametrize("failure", [MemoryError, KeyboardInterrupt])
def test_engines_are_closed_when_the_start_fails_or_is_interrupted(
    model_dir, tmp_path, monkeypatch, failure
):
    engines, start_engine = [], factory.start_engine

    def fail_second_start(*arguments, **options):
        if engines and failure is MemoryError:
            raise MemoryError
        if engines:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.3)
        engines.append(start_engine(*arguments, **options))
        return engines[-1]

    monkeypatch.setattr(factory, "start_engine", fail_second_start)
    config = make_config(
        model_dir, players__second="model:rival", models__rival={"name": str(model_dir)}
    )
    existing_threads = set(threading.enumerate())
    with pytest.raises(RunError if failure is MemoryError else KeyboardInterrupt):
        tiltyard.train(config, run_dir=tmp_path)
    assert len(engines) == (1 if failure is MemoryError else 2)
    assert all(engine.executor._shutdown for engine in engines)
    assert set(threading.enumerate()) <= existing_threads


@pytest.mark.slow
def test_a_second_signal_ends_the_command_while_the_learner_is_stuck(model_dir, tmp_path):
    (tmp_path / "rule.py").write_text(
        "import time\ndef credit(siblings):\n    print('stuck', flush=True)\n    time.sleep(3600)\n"
    )
    config = make_config(model_dir, policies__main__credit="rule.py:credit")
    command = [*TILTYARD_COMMAND, "train", write_config(tmp_path / "run.toml", config)]
    with subprocess.Popen(command, cwd=tmp_path, text=True, stdout=subprocess.PIPE) as process:
        assert any(line == "stuck\n" for line in process.stdout)
        process.send_signal(signal.SIGTERM), process.send_signal(signal.SIGINT)
        assert process.wait() in (130, 143)
    assert read_run_info(tmp_path / "runs/run")["state"] == "stopped"
