"""Through the training loop, a tiny model learns despite crashes and outliers."""

from statistics import fmean

import pytest

import tiltyard
from support.models import RECALL_WORDS, create_tiny_model, create_word_tokenizer, save_model
from support.runs import GAMES_FILE, make_config, read_log, read_rows
from tiltyard.analysis.health import diagnose_run
from tiltyard.analysis.run_reader import RunReader

pytestmark = pytest.mark.slow

ESCAPE_GAMES_FILE = GAMES_FILE.with_name("escape_games.py")


def test_a_policy_stops_crashing_and_plays_the_line_that_pays_best(tmp_path):
    tokenizer = create_word_tokenizer(RECALL_WORDS)
    model = create_tiny_model(vocab_size=len(tokenizer))
    config = make_config(
        save_model(tmp_path / "model", model, tokenizer),
        f"{ESCAPE_GAMES_FILE}:Gamble",
        rollout={"group_size": 8, "max_dropped": 1},
        train={"steps": 40, "groups_per_step": 8, "entropy": {"start": 0.2, "end": 0}},
        train__learning_rate={"start": 0.002, "end": 0},
    )
    run_dir = tiltyard.train(config, run_dir=tmp_path / "run", quiet=True).run_dir
    turns = [turn for turn in read_rows(run_dir, "turns") if turn["seat"] == "player"]

    def compute_reply_rate(prompt, reply, versions):
        return fmean(
            turn["reply"] == reply
            for turn in turns
            if turn["messages"][0]["content"] == prompt and turn["version"] in versions
        )

    last_versions = range(30, 40)
    assert compute_reply_rate("say", "sky", [0]) > 0.5
    assert compute_reply_rate("say", "sky", last_versions) < 0.2
    assert compute_reply_rate("dog", "blue", last_versions) > 0.85
    assert compute_reply_rate("cat", "blue", last_versions) < 0.15
    rows = read_log(run_dir)
    assert rows[0]["dropped/crash"] == rows[0]["penalized/main"] > 0


def test_a_running_baseline_learns_after_an_outlier_and_names_it(model_dir, tmp_path, caplog):
    config = make_config(
        model_dir,
        f"{ESCAPE_GAMES_FILE}:Jackpot",
        game__options={"marker": str(tmp_path / "marker")},
        policies__main={"credit": "running_baseline"},
        train={"steps": 20, "groups_per_step": 8, "learning_rate": 0.003},
    )
    run_dir = tiltyard.train(config, run_dir=tmp_path / "run").run_dir
    advantages = [turn["advantage"] for turn in read_rows(run_dir, "turns")]
    assert sum(abs(advantage) > 1 for advantage in advantages) == 1
    assert read_log(run_dir)[-1]["reward/player"] > 0.85
    evidence = "By step 1, main had a return of 1e+06"
    assert evidence in caplog.text
    assert any(evidence in finding.evidence for finding in diagnose_run(RunReader(run_dir)))
