"""Another account is simulated by another state directory."""

import os
import py_compile
import shutil
from importlib.util import cache_from_source

import pytest

import tiltyard
from support.runs import make_config, write_config
from tiltyard.configs.loading import dump_config, load_config
from tiltyard.lifecycle.trust import require_trust
from tiltyard.records.run_directory import RunDirectory

GAME_SOURCE = """
import os
from tiltyard import Game, Outcome
os.environ["IMPORTED_GAME"] = "original"
class Guess(Game):
    roles = ("a",)
    level: int = 1
    async def play(self, table):
        reply = await table.ask("a", "Pick.", choices=["x", "y"])
        return Outcome({"a": float(reply.text == "x")})
"""
EDITED_SOURCE = GAME_SOURCE.replace("original", "edited")
URL = "http://127.0.0.1:9"


def train_project(directory, model_dir):
    (directory / "game.py").write_text(GAME_SOURCE)
    config = make_config(
        model_dir, "game.py:Guess", train__steps=1, mirror=str(directory / "mirror")
    )
    tiltyard.train(
        write_config(directory / "a.toml", config), run_dir=directory / "run", quiet=True
    )
    return directory


@pytest.fixture(scope="module")
def foreign_project(tmp_path_factory, model_dir):
    directory = tmp_path_factory.mktemp("foreign")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(directory / "state"))
        patch.setenv("IMPORTED_GAME", "")
        return train_project(directory, model_dir)


@pytest.fixture(autouse=True)
def use_new_account(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("IMPORTED_GAME", "")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def foreign_run(foreign_project, tmp_path):
    return shutil.copytree(foreign_project / "run", tmp_path / "copy")


def write_run(directory, overrides):
    run = RunDirectory(directory / "run")
    run.update_info(id="a")
    run.config.write_text(dump_config(load_config(make_config("m"), overrides).config))
    return run


@pytest.mark.parametrize(
    "arguments",
    [
        "eval {run}",
        "eval file://{mirror}",
        "play {run} --watch",
        "play file://{mirror} --watch",
        "tournament {run}",
        "doctor {run}",
        "train {run} train.steps=2 --accept-changes",
        "train {run} --dry-run",
        "train --from {run}@1 train.steps=2",
    ],
)
def test_a_foreign_run_is_refused_before_its_code_is_imported(
    command, foreign_project, foreign_run, arguments
):
    result = command(*arguments.format(run=foreign_run, mirror=foreign_project / "mirror").split())
    assert (result.exit_code, os.environ["IMPORTED_GAME"]) == (2, "")
    for text in ('game.name = "game.py:Guess"', "code/: game.py", "--trust"):
        assert text in result.stderr


def test_trust_is_needed_once_and_covers_the_mirror(command, foreign_project, foreign_run):
    assert command("eval", foreign_run, "--trust").exit_code == 0
    assert tiltyard.evaluate(f"file://{foreign_project}/mirror")["step"] == 1


def test_a_trusted_fork_belongs_to_this_account(foreign_run):
    result = tiltyard.train(None, {"train.steps": 2}, fork_from=f"{foreign_run}@1", trust=True)
    assert tiltyard.evaluate(result.run_dir)["step"] == 2


def test_a_resume_with_its_own_config_needs_no_trust(foreign_project, foreign_run, tmp_path):
    overrides = {"train.steps": 2, "mirror": str(tmp_path / "mirror")}
    tiltyard.train(foreign_project / "a.toml", overrides, run_dir=foreign_run, quiet=True)
    assert tiltyard.evaluate(foreign_run)["step"] == 2


def test_an_own_run_may_be_edited_but_an_edited_copy_is_foreign(tmp_path, model_dir):
    run = train_project(tmp_path, model_dir) / "run"
    copy = shutil.copytree(run, tmp_path / "copy")
    assert tiltyard.evaluate(copy)["step"] == 1
    for directory in (run, copy):
        (directory / "code/game.py").write_text(EDITED_SOURCE)
    require_trust(RunDirectory(run), trust=False)
    with pytest.raises(tiltyard.InputError, match="--trust"):
        require_trust(RunDirectory(copy), trust=False)


def test_code_that_a_mirror_brings_to_an_own_run_needs_trust(tmp_path, model_dir, monkeypatch):
    run = train_project(tmp_path, model_dir) / "run"
    (tmp_path / "game.py").write_text(EDITED_SOURCE)
    with monkeypatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path / "other-state"))
        tiltyard.train("a.toml", {"train.steps": 2}, run_dir="other", accept_changes=True)
    for _ in range(2):  # The second command finds the mirror's code in the run.
        os.environ["IMPORTED_GAME"] = ""
        with pytest.raises(tiltyard.InputError, match="--trust"):
            tiltyard.train(run, {"train.steps": 3}, accept_changes=True)
        assert os.environ["IMPORTED_GAME"] != "edited"


@pytest.mark.parametrize("change", ["source", "module", "link", "option", "id"])
def test_a_change_ends_the_trust(foreign_run, change):
    run = RunDirectory(foreign_run)
    require_trust(run, trust=True)
    match change:
        case "source":
            (run.code / "game.py").write_text(EDITED_SOURCE)
        case "module":
            (run.code / "helper.py").touch()
        case "link":
            (run.code / "helper").symlink_to(".")
        case "option":
            text = run.config.read_text().replace("[game.options]", "[game.options]\nlevel = 2")
            run.config.write_text(text)
        case "id":
            run.update_info(id="another")
    with pytest.raises(tiltyard.InputError, match="--trust"):
        require_trust(run, trust=False)


def test_cached_bytecode_does_not_replace_trusted_source(foreign_run, tmp_path):
    require_trust(RunDirectory(foreign_run), trust=True)
    (tmp_path / "edited.py").write_text(EDITED_SOURCE)
    py_compile.compile(
        tmp_path / "edited.py",
        cache_from_source(foreign_run / "code/game.py"),
        invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH,
    )
    tiltyard.evaluate(foreign_run)
    assert os.environ["IMPORTED_GAME"] == "original"


@pytest.mark.parametrize(
    ("overrides", "expected_line"),
    [
        ({"game": {"name": "http", "options": {"url": URL}}}, f'game.options.url = "{URL}"'),
        ({"eval.suites.a.options.key_env": "A_KEY"}, 'eval.suites.a.options.key_env = "A_KEY"'),
        ({"models.a": {"name": "m", "url": URL, "key_env": "B"}}, 'models.a.key_env = "B"'),
        ({"game.options.reward_funcs": "a:b"}, 'game.options.reward_funcs = ["a:b"]'),
        ({"policies.main.credit": "a:b"}, 'policies.main.credit = "a:b"'),
        ({"league.draw": "a:b"}, 'league.draw = "a:b"'),
        ({"eval.suites.a.game": "a:B"}, 'eval.suites.a.game = "a:B"'),
        ({"engine.args.worker_cls": "a.B"}, 'engine.args.worker_cls = "a.B"'),
        ({"game": {"name": "a:B", "options": {"api_key": "k"}}}, 'api_key = "<redacted>"'),
    ],
)
def test_each_kind_of_code_and_server_is_listed(tmp_path, overrides, expected_line):
    with pytest.raises(tiltyard.InputError) as error:
        require_trust(write_run(tmp_path, overrides), trust=False)
    assert expected_line in str(error.value)


def test_a_built_in_game_needs_trust_only_to_write_to_its_mirror(tmp_path):
    mirror = str(tmp_path / "mirror")
    run = write_run(tmp_path, {"mirror": mirror, "eval.suites.a.options.form": "short"})
    require_trust(run, trust=False)
    own_config = load_config(make_config("m", mirror=str(tmp_path / "own-mirror"))).config
    require_trust(run, trust=False, training_config=own_config)
    with pytest.raises(tiltyard.InputError, match=f'mirror = "{mirror}"'):
        tiltyard.train(run.path)
    assert not (tmp_path / "mirror").exists()


def test_without_a_writable_state_directory_trust_lasts_for_one_command(
    foreign_run, tmp_path, caplog
):
    (tmp_path / "state").touch()
    require_trust(RunDirectory(foreign_run), trust=True)
    assert "Set XDG_STATE_HOME to a writable directory" in caplog.text
    with pytest.raises(tiltyard.InputError, match="--trust"):
        require_trust(RunDirectory(foreign_run), trust=False)


@pytest.mark.parametrize(("key", "value"), [("wandb.entity", "them"), ("wandb.transcripts", True)])
def test_wandb_settings_need_trust_only_for_training(tmp_path, key, value):
    run = write_run(tmp_path, {"wandb.project": "p", "wandb.mode": "disabled", key: value})
    require_trust(run, trust=False)
    with pytest.raises(tiltyard.InputError, match=f"(?s){key} = .*--trust"):
        tiltyard.train(run.path, {"model.name": str(tmp_path)})
    config = load_config(run.config).config
    require_trust(run, trust=True, training_config=config)
    require_trust(run, trust=False, training_config=config)


def test_a_link_in_place_of_the_code_is_not_followed(tmp_path):
    run, cache_directory = write_run(tmp_path, {}), tmp_path / "other/package/__pycache__"
    cache_directory.mkdir(parents=True)
    run.code.symlink_to(tmp_path / "other")
    with pytest.raises(tiltyard.InputError, match="is a symlink to"):
        require_trust(run, trust=False)
    assert cache_directory.is_dir()
