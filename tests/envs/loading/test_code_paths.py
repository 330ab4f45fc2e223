"""The paths of code and of `game.files` are relative to where they were written."""

import pickle

import pytest

from tiltyard import InputError
from tiltyard.configs.loading import dump_config, load_config
from tiltyard.records.atomic_files import write_files
from tiltyard.specs.resolution import collect_user_code
from tiltyard.specs.user_code import UserCode

GAME_SOURCE = b"""
from tiltyard import Game
class MyGame(Game):
    roles = ("a",)
    async def play(self, table): ...
"""
CONFIG_TEXT = """
model.name = "m"
game.name = "game.py:MyGame"
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {
        "proj/a.toml": CONFIG_TEXT.encode(),
        "proj/game.py": GAME_SOURCE,
        "proj/mine.py": b"def rule(): return 'proj'",
        "proj/words.txt": b"proj",
        "other.py": GAME_SOURCE,
        "mine.py": b"from helper import NAME\ndef rule(): return NAME",
        "helper.py": b"NAME = 'cwd'",
        "words.txt": b"cwd",
    }
    write_files(tmp_path, files)


def load_code(source, overrides=None, **keywords):
    loaded = load_config(source, overrides, **keywords)
    code = UserCode(loaded.base_directory)
    return collect_user_code(loaded.config, code), code


def call_rule(config, code):
    return code.load_function(config.policies["main"].credit, {})()


@pytest.mark.parametrize(
    ("name", "expected"),
    [("mine.py:rule", "cwd"), ("mine:rule", "cwd"), ("proj/mine.py:rule", "proj")],
)
def test_a_rule_in_an_override_is_relative_to_the_cwd(tmp_path, name, expected):
    config, code = load_code("proj/a.toml", {"policies.main.credit": name})
    assert (config.game.name, config.policies["main"].credit) == ("game.py:MyGame", "mine.py:rule")
    assert call_rule(config, code) == expected
    assert code.load_game(config.game.name).roles == ("a",)

    worker_code = pickle.loads(pickle.dumps(code))
    assert call_rule(config, worker_code) == expected
    worker_code.close()
    write_files(tmp_path / "run/code", code.files)
    (tmp_path / "run/config.toml").write_text(dump_config(config))
    assert (
        call_rule(*load_code("run/config.toml", base_directory=tmp_path / "run/code")) == expected
    )


@pytest.mark.parametrize("key", ["league.draw", "eval.suites.a.game", "game.options.reward_funcs"])
def test_an_override_does_not_find_a_file_beside_the_config(tmp_path, key):
    with pytest.raises(InputError, match=f"there is no file {tmp_path}/game.py"):
        load_code("proj/a.toml", {key: "game.py:MyGame"})


def test_overriding_the_game_does_not_move_the_paths_of_the_file(tmp_path):
    extra_text = 'game.files = ["w*.txt"]\npolicies.main.credit = "mine.py:rule"'
    (tmp_path / "proj/a.toml").write_text(CONFIG_TEXT + extra_text)
    config, code = load_code("proj/a.toml", {"game.name": "other.py:MyGame"})
    assert call_rule(config, code) == "proj"
    assert (config.game.files, code.files["proj/words.txt"]) == (("proj/w*.txt",), b"proj")


@pytest.mark.parametrize(("pattern", "expected"), [("w*.txt", b"cwd"), ("proj/w*.txt", b"proj")])
def test_game_files_in_an_override_are_relative_to_the_cwd(pattern, expected):
    config, code = load_code("proj/a.toml", {"game.files": [pattern]})
    assert (config.game.files, code.files["words.txt"]) == (("w*.txt",), expected)


def test_two_files_with_one_name_in_the_run_are_refused():
    overrides = {"policies.main.credit": "mine.py:rule", "league.draw": "proj/mine.py:rule"}
    with pytest.raises(InputError, match=r"differ, and would both be the run's code/mine\.py"):
        load_code("proj/a.toml", overrides)


def test_a_file_cannot_anchor_a_pattern_outside_its_directory(tmp_path):
    (tmp_path / "proj/a.toml").write_text(CONFIG_TEXT + f'game.files = ["{tmp_path}/./words.txt"]')
    with pytest.raises(InputError, match="matches no file inside"):
        load_code("proj/a.toml")
