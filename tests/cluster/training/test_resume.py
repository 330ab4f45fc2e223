"""A run that is killed, stopped or out of disk space resumes as if it had been uninterrupted."""

import asyncio
import json
import os
import random
import resource
import signal
import threading
import time

import psutil
import pytest

import tiltyard
from support.resume import (
    STEPS,
    assert_same_run,
    assert_stopped_with_checkpoint,
    train_in_process,
    write_resume_config,
)
from support.runs import (
    read_log,
    read_rows,
    read_run_info,
    start_command,
    wait_for_step,
)
from tiltyard.orchestrator import run_writer
from tiltyard.orchestrator.evaluation.evaluator import Evaluator
from tiltyard.records.checkpoints import commit_checkpoint, read_latest_manifest
from tiltyard.records.run_directory import RunDirectory

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def config(model_dir, tmp_path_factory):
    return write_resume_config(model_dir, tmp_path_factory.mktemp("config"))


@pytest.fixture(scope="module")
def reference_run(config, tmp_path_factory):
    return train_in_process(config, tmp_path_factory.mktemp("reference"))


def test_the_curriculum_samples_and_observes_only_training_tasks(reference_run):
    levels = [0, *(row["curriculum/level"] for row in read_log(reference_run))]
    assert len(set(levels)) > 2
    for episode in read_rows(reference_run, "episodes"):
        task, version = json.loads(episode["task"]), episode["seats"][0]["version"]
        assert (task["level"], task["groups"]) == (levels[version], 3 * version)
    held_out = {json.loads(e["task"])["id"] for e in read_rows(reference_run, "episodes", "eval")}
    assert held_out == {f"eval-{index}" for index in range(5)}


def test_a_fork_with_no_change_continues_as_its_parent_did(config, reference_run, tmp_path):
    tiltyard.train(config, fork_from=f"{reference_run}@{STEPS - 4}", run_dir=tmp_path, quiet=True)
    assert read_run_info(tmp_path)["forked_from"] == f"{reference_run}@{STEPS - 4}"
    assert [attempt["from_step"] for attempt in read_run_info(tmp_path)["attempts"]] == [STEPS - 4]
    assert_same_run(tmp_path, reference_run)


def test_after_kills_at_random_times_the_same_command_resumes(config, reference_run, tmp_path):
    rng, run_dir = random.Random(0), tmp_path / "run"
    for step in (rng.randint(1, 12), rng.randint(18, 30)):
        process = start_command("train", config, "--run-dir", run_dir, log=tmp_path / "log")
        wait_for_step(process, run_dir, step)
        time.sleep(rng.uniform(0, 0.1))
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert_same_run(train_in_process(config, run_dir), reference_run)
    assert len(read_run_info(run_dir)["attempts"]) == 3


def test_sigterm_checkpoints_and_the_run_resumes(config, reference_run, tmp_path):
    run_dir, log = tmp_path / "run", tmp_path / "log"
    process = start_command("train", config, "--run-dir", run_dir, log=log)
    wait_for_step(process, run_dir, 13)
    process.terminate()
    assert process.wait() == 128 + signal.SIGTERM
    assert_stopped_with_checkpoint(run_dir, log)
    assert_same_run(train_in_process(config, run_dir), reference_run)
    assert not (run_dir / "set_aside").exists()


def test_an_evaluation_cannot_write_after_the_checkpoint_of_a_stop(config, tmp_path, monkeypatch):
    evaluate, is_saving = Evaluator.evaluate_version, threading.Event()

    async def evaluate_and_stop(self, version):
        result = await evaluate(self, version)
        os.kill(os.getpid(), signal.SIGTERM)
        while not is_saving.is_set():
            await asyncio.sleep(0.01)
        return result

    def commit_slowly(run, *arguments):
        if read_latest_manifest(run):
            is_saving.set()
            time.sleep(1)
        commit_checkpoint(run, *arguments)

    monkeypatch.setattr(Evaluator, "evaluate_version", evaluate_and_stop)
    monkeypatch.setattr(run_writer, "commit_checkpoint", commit_slowly)
    large_intervals = dict.fromkeys(["train.steps", "train.checkpoint_every", "eval.every"], 10**6)
    with pytest.raises(KeyboardInterrupt):
        tiltyard.train(config, large_intervals, run_dir=tmp_path, quiet=True)
    assert read_latest_manifest(RunDirectory(tmp_path)).progress.pending_evaluations == [0]
    assert RunDirectory(tmp_path).read_evaluations() == []


def test_a_failed_save_exits_1_with_the_cause_and_the_run_resumes(config, reference_run, tmp_path):
    run_dir, log = tmp_path / "run", tmp_path / "log"
    process = start_command("train", config, "--run-dir", run_dir, log=log)
    wait_for_step(process, run_dir, 6)
    # As on a full disk, the next checkpoint's writes fail part of the way through.
    psutil.Process(process.pid).rlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
    assert process.wait() == 1
    assert "File too large. Free some space" in log.read_text()
    assert read_run_info(run_dir)["state"] == "failed"
    assert_same_run(train_in_process(config, run_dir), reference_run)
