"""Reading, evaluating, exporting and extending a finished run."""

import contextlib
import json
import os
import pty
import re
import shutil
import subprocess

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import tiltyard
from support.models import create_byte_tokenizer, create_tiny_model, save_model
from support.runs import (
    ROOT,
    TILTYARD_COMMAND,
    make_config,
    read_log,
    read_rows,
    read_run_info,
    write_config,
)
from tiltyard.cli.commands import app
from tiltyard.models.causal_lm import CausalLM
from tiltyard.records.run_directory import RunDirectory

GAME_SOURCE = """
import json
from pathlib import Path
from rules import STAKE
from tiltyard import Game, Outcome

class Guess(Game):
    roles = ("hider", "seeker")
    bonus: float = 0

    def tasks(self, split):
        return json.loads(Path(__file__).with_name("tasks.json").read_text())

    async def play(self, table):
        print("a game may print")
        hidden = await table.ask("hider", "Hide.", choices=table.task["sides"])
        sought = await table.ask("seeker", "Seek.", choices=table.task["sides"])
        payoff = STAKE if hidden.text == sought.text else -STAKE
        return Outcome({"seeker": payoff, "hider": -payoff})
"""


@pytest.fixture(scope="module")
def training_result(tmp_path_factory):
    """A user's directory after `tiltyard train guess.toml`, and the command's result."""
    model = create_tiny_model(tie_word_embeddings=True)
    model_dir = save_model(tmp_path_factory.mktemp("tied"), model, create_byte_tokenizer())
    directory = tmp_path_factory.mktemp("user")
    (directory / "guess.py").write_text(GAME_SOURCE)
    (directory / "rules.py").write_text("STAKE = 1")
    (directory / "tasks.json").write_text('[{"id": 1, "sides": ["heads", "tails"]}]')
    config = make_config(
        model_dir,
        "guess.py:Guess",
        game__files=["*.json"],
        policies__main={"rank": 4, "alpha": 32},
        train__entropy=0.1,
        train__groups_per_step=6,
        train__checkpoint_minutes=1e-9,
        record__fraction=0.5,
        eval={"every": 3, "episodes": 30, "blind_groups": 4},
    )
    write_config(directory / "guess.toml", config)
    with contextlib.chdir(directory):
        return directory, CliRunner().invoke(app, ["train", "guess.toml"], catch_exceptions=False)


@pytest.fixture
def run_dir(training_result, tmp_path, monkeypatch):
    """The run directory in a copy of the user's directory, which becomes the working directory."""
    shutil.copytree(training_result[0], tmp_path / "user")
    monkeypatch.chdir(tmp_path / "user")
    return tmp_path / "user/runs/guess"


@pytest.mark.slow
def test_progress_is_one_line_per_step_without_a_terminal(training_result):
    output = training_result[1].stdout
    assert "step 4/4: 0:00:00 left" in output
    assert "before (step 0)" in output
    assert "\r" not in output


@pytest.mark.slow
def test_no_leak_report_follows_the_result(run_dir):
    arguments = [*TILTYARD_COMMAND, "train", "guess.toml", "train.steps=5"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "nanobind" not in result.stderr


def test_the_run_directory_has_the_documented_contents(run_dir):
    assert read_run_info(run_dir)["format_version"] == 2
    assert read_run_info(run_dir)["attempts"][0]["packages"]["torch"].startswith(
        torch.__version__[:4]
    )
    assert sorted(path.name for path in (run_dir / "code").iterdir()) == [
        *("guess.py", "rules.py", "tasks.json")
    ]
    assert sorted(row["step"] for row in read_log(run_dir, "evals.jsonl")) == [0, 3, 4]
    episodes, turns = read_rows(run_dir, "episodes"), read_rows(run_dir, "turns")
    assert len(episodes) == 4 * 6 * 4
    assert 0 < len(turns) < 2 * len(episodes)
    assert set(episodes[0]) >= set(
        "episode_id group_id step split game seed task seats returns scores metrics tags events "  # noqa: SIM905
        "draws calls parent_episode_id branch_turn status error".split()
    )
    assert set(turns[0]) >= set(
        "episode_id turn seat seat_turn role player version messages choices reply reasoning "  # noqa: SIM905
        "cut_off temperature prompt_ids reply_ids logprobs rewards advantage".split()
    )
    episodes_by_id = {episode["episode_id"]: episode for episode in episodes}
    for turn in turns:
        episode = episodes_by_id[turn["episode_id"]]
        siblings = [
            row for row in episodes if row["group_id"] == episode["group_id"] and row is not episode
        ]
        baseline = sum(sibling["returns"][turn["seat"]] for sibling in siblings) / 3
        assert turn["advantage"] == pytest.approx(episode["returns"][turn["seat"]] - baseline)


def test_checkpoints_are_also_triggered_by_time(run_dir):
    assert sorted(path.name for path in (run_dir / "checkpoints").iterdir()) == ["3", "4"]


def test_every_metric_is_in_the_reference(run_dir):
    reference = (ROOT / "docs/metrics.md").read_text()
    names = re.findall(r"`([^`]+)`", " ".join(re.findall(r"^\| (`.*?) \|", reference, re.M)))
    patterns = [re.sub(r"<(?!key)\w+>", "[^/]+", name) for name in names]
    key_pattern = "|".join(pattern for pattern in patterns if "<key>" not in pattern)
    for _ in ("a baseline or a tag", "an interval's end"):
        key_pattern = "|".join(
            pattern.replace("<key>", f"(?:{key_pattern})") for pattern in patterns
        )
    keys = {key for row in read_log(run_dir) + read_log(run_dir, "evals.jsonl") for key in row}
    assert {key for key in {*keys, "reward/a/b"} if not re.fullmatch(key_pattern, key)} == {
        "reward/a/b"
    }


@pytest.mark.slow
def test_eval_needs_only_the_run_and_repeats_its_last_evaluation(run_dir, tmp_path):
    moved_directory = run_dir.rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "user")
    arguments = [*TILTYARD_COMMAND, "eval", moved_directory, "--json"]
    report = json.loads(subprocess.check_output(arguments, cwd=tmp_path))
    first, *_, last = RunDirectory(moved_directory).read_evaluations()
    assert report["step"] == 4
    assert report["exploitability"] == pytest.approx(last["exploitability"], abs=1e-5)
    assert report["exploitability"] != pytest.approx(first["exploitability"], abs=1e-3)
    result = report["suites"]["default"]["results"]["reward/seeker"]
    assert [result[name] for name in ("mean", "low", "high")] == [
        last[f"reward/seeker{suffix}"] for suffix in ("", "/low", "/high")
    ]


def test_eval_of_a_config_plays_the_base_model(run_dir):
    first = RunDirectory(run_dir).read_evaluations()[0]
    report = tiltyard.evaluate("guess.toml")
    assert report["exploitability"] == pytest.approx(first["exploitability"], abs=1e-5)


def test_eval_prints_a_table(command, model_dir):
    players = ("players.first=random", "players.second=random", f"model.name={model_dir}")
    output = command("eval", "kuhn_poker", "cluster.kind=process", *players).stdout
    assert "Exploitability: 0.4583" in output
    assert "win_rate/first" in output


@pytest.mark.parametrize("merge", [False, True])
def test_an_export_has_the_logits_of_the_policy(command, run_dir, tmp_path, merge):
    output_directory, token_ids = tmp_path / "out", torch.arange(3, 20)
    assert command("export", run_dir, output_directory, *["--merge"] * merge).exit_code == 0
    causal_lm = CausalLM(create_tiny_model(tie_word_embeddings=True))
    base = create_tiny_model(tie_word_embeddings=True)
    base_logits = base(token_ids[None]).logits[0]
    causal_lm.model.set_attn_implementation("eager")
    with causal_lm.use_lora(
        causal_lm.load_adapter(RunDirectory(run_dir).load_weights(["main"], 4)["main"])
    ):
        policy_logits = causal_lm.compute_logits(causal_lm.compute_hidden_states(token_ids))
    model = (
        AutoModelForCausalLM.from_pretrained(output_directory)
        if merge
        else PeftModel.from_pretrained(base, output_directory)
    )
    assert torch.allclose(model(token_ids[None]).logits[0], policy_logits, atol=1e-4)
    assert (policy_logits - base_logits).abs().max() > 0.1
    assert AutoTokenizer.from_pretrained(output_directory).chat_template
    assert (output_directory / "adapter_config.json").exists() != merge


def test_an_export_overwrites_nothing_and_names_the_policies(command, run_dir):
    assert "exists already" in command("export", run_dir, ".").stderr
    assert "Did you mean 'main'" in command("export", run_dir, "out", "--policy", "mian").stderr
    assert "has no policy 'other'" in command("eval", run_dir, "players.hider=policy:other").stderr


def test_the_same_command_on_a_finished_run_changes_nothing(command, run_dir):
    result = command("train", "guess.toml")
    assert result.exit_code == 0
    assert "Raise train.steps to" in result.stdout
    assert len(read_run_info(run_dir)["attempts"]) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["seed=1"], "seed was 0 and is now 1"),
        (["policies.main.rank=8", "--accept-changes"], "policies.main.rank was 4 and is now 8"),
        (["players.hider=policy:new", "--accept-changes"], "are now ['main', 'new']"),
        (["train.entropy=9"], "would train nothing:\n  - train.entropy was 0.1 and is now 9"),
        (
            ["game.options.bonus=1", "train.steps=9"],
            "game.options.bonus was unset and is now 1\nPass --accept-",
        ),
        (["train.steps=2"], "is at step 4"),
    ],
)
def test_a_resume_rejects_disallowed_changes_and_lists_them(command, run_dir, arguments, message):
    before = {path: path.read_bytes() for path in run_dir.rglob("*") if path.is_file()}
    result = command("train", "guess.toml", *arguments)
    assert result.exit_code == 2
    assert message in result.stderr
    assert all(path.read_bytes() == data for path, data in before.items())


def test_a_removed_file_with_the_name_of_a_config_key_is_not_taken_for_that_key(command, run_dir):
    (run_dir.parents[1] / "wandb.json").touch()
    assert command("train", "guess.toml", "train.steps=5", "--accept-changes").exit_code == 0
    (run_dir.parents[1] / "wandb.json").unlink()
    result = command("train", "guess.toml", "train.steps=5", "--accept-changes")
    assert result.exit_code == 2
    assert "would train nothing:\n  - wandb.json was removed" in result.stderr


def test_a_changed_game_resumes_only_when_that_is_accepted(command, run_dir):
    (run_dir.parents[1] / "rules.py").write_text("STAKE = 7")
    (run_dir.parents[1] / "tasks.json").write_text('[{"id": 2, "sides": ["bet", "call"]}]')
    rejected = command("train", "guess.toml", "train.steps=5")
    assert rejected.exit_code == 2
    assert "rules.py has changed" in rejected.stderr
    assert "tasks have changed" in rejected.stderr

    accepted = command("train", "guess.toml", "train.steps=5", "--accept-changes")
    assert accepted.exit_code == 0
    assert "train.steps was 4 and is now 5" in accepted.stdout
    assert "rules.py has changed" in read_run_info(run_dir)["attempts"][1]["changes"]
    stakes = {(row["step"], abs(row["returns"]["hider"])) for row in read_rows(run_dir, "episodes")}
    assert stakes == {(1, 1), (2, 1), (3, 1), (4, 1), (5, 7)}


@pytest.mark.slow
def test_a_run_resumes_from_its_copy_of_the_game_and_shows_a_bar_on_a_terminal(run_dir):
    (run_dir.parents[1] / "guess.py").unlink()
    primary_fd, secondary_fd = pty.openpty()
    arguments, output = [*TILTYARD_COMMAND, "train", run_dir, "train.steps=30"], b""
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "160"}
    with subprocess.Popen(arguments, stdout=secondary_fd, env=environment) as process:
        while b"Finished at step 30" not in output:
            output += os.read(primary_fd, 65536)
    assert process.returncode == 0
    assert all(text.encode() in output for text in ("━", "/30", " left, ", " episodes/s"))
    assert b"step 5/30:" not in output
    assert [row["step"] for row in read_log(run_dir)] == list(range(1, 31))
