"""Invalid input exits 2 with its cause and fix, before any weights load.

Only errors in a model's files need a worker. All others are reported before Ray starts.
"""

import shutil
import subprocess
import sys

import pytest
import ray
from transformers import AutoModelForCausalLM

from support.runs import make_config, write_config


@pytest.fixture(autouse=True)
def forbid_loading(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail())


@pytest.mark.parametrize("subcommand", ["train", "eval"])
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.learning_rat=1", "Did you mean 'learning_rate'?"),
        ("train.steps=true", "steps cannot be true or false"),
        ("game.name=kuhn", "Write one of"),
        ("game.name=gone.py:Game", "Give its path relative to the config"),
        ("game.options.ante=2", "KuhnPoker has no such option"),
        ("players.frist=random", "no such role. Did you mean 'first'?"),
        ("players.first=script:equilibrum", "Did you mean 'equilibrium'?"),
        ("players.first=human", "Write policy:<name>"),
    ],
)
def test_an_invalid_setting_is_rejected_before_ray_starts(
    command, model_dir, tmp_path, subcommand, override, message
):
    config = write_config(tmp_path / "c.toml", make_config(model_dir, cluster__kind="ray"))
    result = command(subcommand, config, override)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("subcommand", ["train", "eval"])
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.name=nobody/nothing", "'nobody/nothing' is neither a directory"),
        ("model.name=~nobody9/x", "Check the name"),
        ("model.name=./gone", "Check the name"),
        ("model.name=.", "neither a directory with a causal language model"),
        ("model.context=5000", "Lower it to the model's 1024"),
        ("policies.main.targets=['lm_head']", "not the output head"),
        ("policies.main.targets=['embed_tokens']", "only linear layers"),
        ("policies.main.targets=['q_prj']", "Did you mean 'q_proj'?"),
    ],
)
def test_an_invalid_model_setting_is_rejected(
    command, model_dir, tmp_path, subcommand, override, message
):
    config = write_config(tmp_path / "c.toml", make_config(model_dir))
    result = command(subcommand, config, override)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("players={first='base', second='random'}", "No role is played by a policy"),
        ("rollout.group_size=1", "Set rollout.group_size to 2 or more"),
        ("policies.main.credit=retrun", "Did you mean 'return'?"),
        ("policies.main.credit=json:nothing", "json has no function 'nothing'"),
        ("league.draw=prioritized", "Did you mean 'prioritised'?"),
        ("players.first=league:mian", "no role is played by policy:mian"),
        ("players.first=model:big", "needs a table [models.big]"),
        ("players.first=adapter:gone", "holds no LoRA adapter"),
        (
            "eval.suites.hard.players.thrid=random",
            "eval.suites.hard.players.thrid: the game has no",
        ),
        ("games=[{name='kuhn_poker'}]", "either [game] or [[games]]"),
        ("branching.kind=mid_game", "a multiple of branching.groups_per_trunk"),
        ("branching={kind='mid_game', groups_per_trunk=3, trunk='script:x'}", "has no script 'x'"),
        ("policies.mian.rank=4", "no role is played by policy:mian"),
        ("players.first={use='policy:main', temperature=0}", "cannot learn from greedy play"),
    ],
)
def test_an_untrainable_config_is_rejected(command, model_dir, tmp_path, override, message):
    config = write_config(tmp_path / "c.toml", make_config(model_dir, cluster__kind="ray"))
    result = command("train", config, override)
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize(
    ("missing_file", "message"),
    [
        ("model.safetensors", "holds no weights"),
        ("tokenizer.json", "no tokenizer"),
        ("chat_template.jinja", "set model.chat_template"),
    ],
)
def test_a_model_directory_with_a_missing_file_is_rejected(
    command, model_dir, tmp_path, missing_file, message
):
    shutil.copytree(model_dir, tmp_path / "incomplete", ignore=shutil.ignore_patterns(missing_file))
    result = command("train", "kuhn_poker", "model.name=incomplete", "cluster.kind=process")
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("train", "kuhn_pokr"), "Did you mean 'kuhn_poker'?"),
        (("eval", "."), "is not a run directory"),
        (("export", "nowhere", "out"), "is not a run directory"),
    ],
)
def test_an_invalid_argument_is_rejected(command, arguments, message):
    result = command(*arguments)
    assert result.exit_code == 2
    assert message in result.stderr


def test_help_and_list_load_neither_torch_nor_ray():
    for argument, expected in [("--help", "export"), ("list", "kuhn_poker")]:
        arguments = [sys.executable, "-X", "importtime", "-m", "tiltyard", argument]
        result = subprocess.run(arguments, capture_output=True, text=True, check=True)
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert expected in result.stdout
        assert "pydantic" in imported
        assert not imported & {"torch", "ray", "transformers"}
