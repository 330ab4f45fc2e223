"""Kuhn poker with a league: training, resuming, the tournament, and interactive play."""

import json

import pytest
from peft import PeftModel
from rich.console import Console
from typer.testing import CliRunner

import tiltyard
from support.flat import compute_reference_logprobs
from support.models import create_tiny_model
from support.runs import make_config, make_run_spec, read_log, read_rows
from support.spiel import build_tabular_policy, compute_policy_values
from tiltyard.cli.commands import app
from tiltyard.cluster.process_backend import ProcessBackend
from tiltyard.console.result_tables import print_tournament
from tiltyard.models.metadata import load_chat_template

pytestmark = pytest.mark.slow

LINEUPS = [{"players": {"first": "league:main"}}, {"players": {"second": "league:main"}}]


def make_league_config(model_dir, **overrides):
    league = {"every": 3, "size": 5, "draw": "prioritised", "opponents": 2}
    train = {"steps": 18, "groups_per_step": 6, "learning_rate": 0.001, "entropy": 0.3}
    return make_config(
        model_dir, **{"lineups": LINEUPS, "league": league, "train": train} | overrides
    )


@pytest.fixture(scope="module")
def run_dir(model_dir, tmp_path_factory):
    directory = tmp_path_factory.mktemp("league")
    return tiltyard.train(make_league_config(model_dir), run_dir=directory, quiet=True).run_dir


def load_version(run_dir, version):
    return PeftModel.from_pretrained(create_tiny_model(), run_dir / f"adapters/main/{version}")


def test_members_play_their_own_weights_and_are_never_trained_on(run_dir):
    saved_versions = {int(path.name) for path in (run_dir / "adapters/main").iterdir()}
    turns = [turn for turn in read_rows(run_dir, "turns") if turn["player"] == "league:main"]
    assert {turn["advantage"] for turn in turns} == {None}
    assert len({turn["version"] for turn in turns} & saved_versions) >= 3
    for version in saved_versions:
        peft = load_version(run_dir, version)
        for turn in [turn for turn in turns if turn["version"] == version][:20]:
            mask = tuple(map(tuple, turn["choice_ids"]))
            expected = compute_reference_logprobs(
                peft, turn["prompt_ids"], turn["reply_ids"], 1, mask
            )
            assert turn["logprobs"] == pytest.approx(expected, abs=1e-3)
    for episode in read_rows(run_dir, "episodes"):
        version_by_player = {seat["player"]: seat["version"] for seat in episode["seats"]}
        assert version_by_player["league:main"] <= version_by_player["policy:main"]
    assert max(row["league_size"] for row in read_log(run_dir)) == 5


def test_a_resumed_league_plays_the_episodes_of_an_uninterrupted_one(model_dir, run_dir, tmp_path):
    for steps in (10, 18):
        tiltyard.train(
            make_league_config(model_dir), {"train.steps": steps}, run_dir=tmp_path, quiet=True
        )
    assert read_rows(tmp_path, "episodes") == read_rows(run_dir, "episodes")


def test_a_league_of_200_holds_only_a_few_members_at_once(model_dir, tmp_path, monkeypatch):
    version_counts, retain_versions = [], ProcessBackend.retain_versions

    def count_and_retain(backend, versions):
        version_counts.append(max(len(backend._weights), len(backend._versions.loads)))
        retain_versions(backend, versions)

    monkeypatch.setattr(ProcessBackend, "retain_versions", count_and_retain)
    league, train = {"every": 1, "size": 200, "opponents": 2}, {"steps": 210, "groups_per_step": 2}
    config = make_league_config(model_dir, league=league, train=train, policies__main__rank=1)
    tiltyard.train(config, run_dir=tmp_path, quiet=True)
    played_versions = {
        seat["version"] for e in read_rows(tmp_path, "episodes")[-400:] for seat in e["seats"]
    }
    assert read_log(tmp_path)[-1]["league_size"] == 200
    assert len([version for version in played_versions if version < 150]) > 30
    # Two opponents and one version for each of the three steps that are submitted at a time.
    assert max(version_counts) <= 9


def test_the_cross_table_agrees_with_open_spiel_within_its_intervals(model_dir, run_dir, capsys):
    command = ["tournament", str(run_dir), "eval.suites.long.episodes=400", "--versions", "3"]
    rejected = CliRunner().invoke(app, [*command, "--suite", "lnog"])
    assert (rejected.exit_code, "Did you mean 'long'" in rejected.stderr) == (2, True)
    report = json.loads(CliRunner().invoke(app, [*command, "--suite", "long", "--json"]).stdout)
    assert (report["episodes"], len(report["table"])) == (400, 4)
    chat_template, names = load_chat_template(make_run_spec(model_dir)), list(report["table"])
    assert (names[:2], names[-1]) == (["base", "v0"], "v18")
    policies = {
        name: build_tabular_policy(load_version(run_dir, name[1:]), chat_template)
        for name in names[1:]
    }
    policies["base"] = build_tabular_policy(create_tiny_model(), chat_template)
    relative_errors, exact_rewards = [], []
    for row, cells in report["table"].items():
        for column, cell in cells.items():
            row_policy, column_policy, reward = policies[row], policies[column], cell["reward"]
            exact_rewards.append(
                (
                    compute_policy_values(row_policy, column_policy)[0]
                    + compute_policy_values(column_policy, row_policy)[1]
                )
                / 2
            )
            relative_errors.append(
                abs(reward["mean"] - exact_rewards[-1]) / (reward["high"] - reward["mean"])
            )
    # Six pairs, each in the table twice. One of six 95% intervals may miss, though not by much.
    assert sum(error > 1 for error in relative_errors) <= 2
    assert max(relative_errors) < 1.6
    assert max(exact_rewards) > 0.1
    assert report["ratings"]["base"] == {"elo": 0, "low": 0, "high": 0}
    assert report["ratings"]["v0"]["low"] < 0 < report["ratings"]["v0"]["high"]
    print_tournament(Console(width=120), report)
    assert "Elo" in capsys.readouterr().out


def test_a_person_plays_the_trained_run_and_sees_only_their_own_card(run_dir):
    arguments = ["play", str(run_dir), "--as", "first", "--seed", "1"]
    result = CliRunner().invoke(app, arguments, input="raise\nBET\n")
    assert result.exit_code == 0
    assert "1) check  2) bet" in result.stdout
    assert "not a legal reply" in result.stdout
    assert "first bets." in result.stdout
    assert "Returns: first" in result.stdout
    assert sum(card in result.stdout for card in ("Jack", "Queen", "King")) == 1
    assert CliRunner().invoke(app, arguments, input="").exit_code == 130


def test_a_watcher_sees_every_prompt(run_dir):
    output = CliRunner().invoke(app, ["play", str(run_dir), "--watch"]).stdout
    assert all(f"[user to {seat}]" in output for seat in ("first", "second"))
    assert "[second, policy:main]" in output
    assert sum(card in output for card in ("Jack", "Queen", "King")) == 2
