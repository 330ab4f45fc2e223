"""Runs that cannot learn end with their cause."""

import pytest
from typer.testing import CliRunner

import tiltyard
from support.runs import make_config, read_log, read_rows, read_run_info, write_config
from tiltyard.cli.commands import app


def test_a_game_that_keeps_crashing_stops_the_run_with_its_traceback(model_dir, tmp_path):
    options = {"fault": "raise", "always": True}
    config = make_config(model_dir, "Faulty", game__options=options, train__steps=50)
    config_file, run_dir = write_config(tmp_path / "config.toml", config), tmp_path / "run"
    result = CliRunner().invoke(app, ["train", str(config_file), "--run-dir", str(run_dir)])
    assert result.exit_code == 1
    assert "28 of the last 28 episodes of Faulty (solo=policy:main) were dropped" in result.output
    assert "in inject_fault" in result.output
    assert "injected fault \\x1b[2J" in result.output
    assert "\x1b" not in result.output
    assert [row["dropped/crash"] for row in read_log(run_dir)] == [12] * 3
    assert {turn["advantage"] for turn in read_rows(run_dir, "turns")} == {0}


def test_equal_rewards_are_reported_and_a_run_that_never_updated_fails(model_dir, tmp_path, caplog):
    with pytest.raises(tiltyard.RunError, match="10 steps made no update"):
        tiltyard.train(make_config(model_dir, "CatchAll", train__steps=10), run_dir=tmp_path)
    assert "every group gave main equal rewards" in caplog.text
    assert read_run_info(tmp_path)["state"] == "failed"


def test_weights_that_break_the_engine_are_named_and_not_checkpointed(model_dir, tmp_path):
    config = make_config(model_dir, train__learning_rate=1e30, rollout__max_staleness=0)
    with pytest.raises(tiltyard.RunError, match=r"Lower train.learning_rate"):
        tiltyard.train(config, run_dir=tmp_path)
    overrides = {"train.learning_rate": 1e-4}
    assert tiltyard.train(config, overrides, run_dir=tmp_path, accept_changes=True).step == 4
    assert [row["learning_rate/main"] for row in read_log(tmp_path)] == [1e-4] * 4
