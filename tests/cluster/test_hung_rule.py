"""A learner that hangs in a user's credit rule, and an orchestrator that hangs in `league.draw`."""

import os
import re
import signal
import threading
from pathlib import Path

import psutil
import pytest

import tiltyard
from support.runs import (
    make_config,
    read_run_info,
    start_command,
    wait_for_exit,
    wait_until,
    write_config,
)
from tiltyard import RunError

RULE = f"{Path(__file__).with_name('hanging_rule.py')}:hang"


@pytest.fixture
def marker(tmp_path, monkeypatch):
    monkeypatch.setenv("RULE_MARKER", str(tmp_path / "marker"))
    previous_threads = set(threading.enumerate())
    yield tmp_path / "marker"
    (tmp_path / "marker").unlink(missing_ok=True)
    for thread in set(threading.enumerate()) - previous_threads:
        thread.join(10)


@pytest.mark.slow
def test_a_hung_rule_is_named_in_a_warning_and_then_fails_the_run(
    model_dir, tmp_path, marker, monkeypatch, caplog
):
    monkeypatch.setattr("tiltyard.cluster.rule_watchdog.WARNING_SECONDS", 0.5)
    config = make_config(model_dir, policies__main__credit=RULE, learner__stall_seconds=1)
    with pytest.raises(RunError, match=r"(?s)hanging_rule.py:hang has not returned for 1 s.*sleep"):
        tiltyard.train(config, run_dir=tmp_path / "run", quiet=True)
    assert "hanging_rule.py:hang has not returned for 0.5 s" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        {"policies__main__credit": RULE},
        {"league__draw": RULE, "players": {"first": "policy:main", "second": "league:main"}},
    ],
    ids=["credit", "draw"],
)
def test_one_sigterm_ends_a_run_whose_rule_hangs(
    model_dir, tmp_path, marker, monkeypatch, caplog, overrides
):
    def terminate_once_hung():
        while not marker.exists():
            if has_ended.wait(0.05):
                return
        os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr("tiltyard.cluster.rule_watchdog.STOP_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr("tiltyard.orchestrator.supervisor.RULE_BLOCK_SECONDS", 0.5)
    has_ended = threading.Event()
    threading.Thread(target=terminate_once_hung).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            tiltyard.train(make_config(model_dir, **overrides), run_dir=tmp_path / "run")
    finally:
        has_ended.set()
    assert re.search(r'(?s)has not returned.*hanging_rule.py", line \d+, in hang', caplog.text)
    assert read_run_info(tmp_path / "run")["state"] == "stopped"


@pytest.mark.ray
def test_one_sigterm_ends_a_command_whose_rule_hangs_on_ray(model_dir, tmp_path, marker):
    settings = make_config(model_dir, policies__main__credit=RULE, cluster__kind="ray")
    config = write_config(tmp_path / "c.toml", settings)
    run_dir, log = tmp_path / "run", tmp_path / "log"
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    process = start_command("train", config, "--run-dir", run_dir, log=log, env=environment)
    try:
        wait_until(process, marker.exists)
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    finally:
        process.kill()
    assert not wait_for_exit(descendants)
    assert "hanging_rule.py:hang has not returned" in log.read_text()
    run_info = read_run_info(run_dir)
    assert (run_info["state"], len(run_info["attempts"])) == ("stopped", 1)
