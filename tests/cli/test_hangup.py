"""A run whose terminal or output pipe goes away."""

import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import tiltyard
from support.runs import (
    TILTYARD_COMMAND,
    make_config,
    read_log,
    read_run_info,
    wait_for_exit,
    wait_for_step,
    write_config,
)
from tiltyard.console.progress import ProgressDisplay
from tiltyard.records.checkpoints import read_latest_manifest
from tiltyard.records.run_directory import RunDirectory

GAME = f"{Path(__file__).with_name('hangup_games.py')}:Printing"


def assert_stopped_with_checkpoint(run_dir):
    assert read_run_info(run_dir)["state"] == "stopped"
    assert read_latest_manifest(RunDirectory(run_dir)).progress.step == len(read_log(run_dir)) > 1


@pytest.fixture
def send_sighup_twice_at_step_2(monkeypatch):
    """A shell forwards a hangup to its jobs, and the kernel sends another when the shell exits."""

    def on_step(_, row):
        for _ in range(2 * (row["step"] == 2)):
            os.kill(os.getpid(), signal.SIGHUP)
            time.sleep(0.02)

    monkeypatch.setattr(ProgressDisplay, "on_step", on_step)
    previous_handler = signal.signal(signal.SIGHUP, lambda *_: None)
    yield
    signal.signal(signal.SIGHUP, previous_handler)


@pytest.mark.usefixtures("send_sighup_twice_at_step_2")
def test_a_repeated_sighup_still_checkpoints(model_dir, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        tiltyard.train(make_config(model_dir, train__steps=30), run_dir=tmp_path, quiet=True)
    assert_stopped_with_checkpoint(tmp_path)


@pytest.mark.usefixtures("send_sighup_twice_at_step_2")
def test_sighup_stays_ignored_under_nohup(model_dir, tmp_path):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    tiltyard.train(make_config(model_dir, train__steps=8), run_dir=tmp_path, quiet=True)
    assert read_run_info(tmp_path)["state"] == "finished"


@pytest.mark.parametrize("open_channel", [os.pipe, pty.openpty])
def test_closed_output_stops_neither_the_run_nor_an_episode(
    model_dir, tmp_path, monkeypatch, open_channel
):
    reader, writer = open_channel()
    os.close(reader)
    with (
        os.fdopen(writer, "w") as stdout,
        os.fdopen(os.dup(writer), "w", buffering=1) as stderr,
        monkeypatch.context() as patch,
    ):
        patch.setattr(sys, "stdout", stdout)
        patch.setattr(sys, "stderr", stderr)
        tiltyard.train(make_config(model_dir, GAME), run_dir=tmp_path)
    assert read_run_info(tmp_path)["state"] == "finished"
    assert [row["episodes"] for row in read_log(tmp_path)] == [12] * 4


@pytest.mark.ray
def test_ray_trains_with_a_long_tmpdir_and_checkpoints_on_a_hangup(model_dir, tmp_path):
    """One test has both, since starting Ray is slow."""
    (temporary_directory := tmp_path / ("long" * 25)).mkdir()
    environment = os.environ | {"TMPDIR": str(temporary_directory)}
    for name in ("RAY_ADDRESS", "RAY_TMPDIR"):
        environment.pop(name, None)
    settings = make_config(model_dir, GAME, cluster__kind="ray", train__steps=9999)
    config, run_dir = write_config(tmp_path / "c.toml", settings), tmp_path / "run"
    terminal, output = pty.openpty()
    with subprocess.Popen(
        [*TILTYARD_COMMAND, "train", config, "--run-dir", run_dir],
        stdout=output,
        stderr=output,
        env=environment,
        start_new_session=True,
    ) as process:
        os.close(output)
        try:
            while b"Training in" not in os.read(terminal, 1 << 16):
                pass
            os.close(terminal)
            wait_for_step(process, run_dir, len(read_log(run_dir)) + 2)
            descendants = psutil.Process(process.pid).children(recursive=True)
            os.killpg(process.pid, signal.SIGHUP)
            assert process.wait() == 128 + signal.SIGHUP
        finally:
            process.kill()
    assert not wait_for_exit(descendants)
    assert list(temporary_directory.glob("ray/session_*/logs/raylet.out"))
    assert_stopped_with_checkpoint(run_dir)
