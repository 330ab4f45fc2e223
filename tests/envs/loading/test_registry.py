import pickle
import shutil

import pytest

from tiltyard.configs.errors import InputError
from tiltyard.configs.loading import dump_config, load_config
from tiltyard.envs.games.courtroom.cases import BUILT_IN_CASES
from tiltyard.envs.loading.registry import create_game, load_game, load_tasks
from tiltyard.envs.loading.source_files import find_data_files, find_source
from tiltyard.records.atomic_files import write_files
from tiltyard.specs import user_code
from tiltyard.specs.resolution import collect_user_code

GAME_SOURCE = """
from tiltyard import Game
class MyGame(Game):
    roles = ("a",)
    async def play(self, table): ...
"""


def write_and_load_game(directory, name, files):
    write_files(directory, {path: text.encode() for path, text in files.items()})
    source = find_source(name, directory)
    return source, load_game(source)


def test_a_source_has_only_the_files_that_the_game_imports(tmp_path):
    imports = "from envs.rules import A\nfrom .near import B\nimport beside\n"
    files = {
        "envs/my-game.py": imports
        + GAME_SOURCE
        + "    def later(self):\n        import lazy.deep\n",
        "envs/rules.py": "from top import A",
        "envs/near.py": "B = 2",
        "envs/beside.py": "",
        "top.py": "A = 1",
        "lazy/__init__.py": "",
        "lazy/deep.py": "",
        "data/cases.json": "[]",
    }
    unused_files = {"envs/other.py": "", "analysis.py": "", "data/notes.txt": ""}
    unused_files |= {"runs/old/run.json": "", "runs/old/code/cases.json": "", ".hidden/a.json": ""}
    source, game = write_and_load_game(tmp_path, "envs/my-game.py:MyGame", files | unused_files)
    assert find_data_files("**/*.json", tmp_path) == {tmp_path / "data/cases.json"}
    assert {*source.files, "data/cases.json"} == set(files)
    assert game().roles == ("a",)


@pytest.mark.parametrize("pattern", ["**.json", ".", "../*/game.py", "/etc/hostname"])
def test_data_must_be_files_inside_the_directory(tmp_path, pattern):
    write_files(tmp_path, {"game.py": b""})
    with pytest.raises(InputError, match="matches no file inside"):
        find_data_files(pattern, tmp_path)


def test_a_module_in_the_user_directory_is_copied_like_a_file(tmp_path):
    source, _ = write_and_load_game(tmp_path, "games.mine:MyGame", {"games/mine.py": GAME_SOURCE})
    assert (source.name, list(source.files)) == ("games/mine.py:MyGame", ["games/mine.py"])


def test_an_installed_module_is_imported_without_a_copy(tmp_path):
    source, game = write_and_load_game(tmp_path, "tiltyard.envs.games.kuhn_poker:KuhnPoker", {})
    assert (source.files, game.__name__) == ({}, "KuhnPoker")


def test_loading_again_reads_edits_and_other_directories(tmp_path):
    game = "from helper import N\n" + GAME_SOURCE + "    n = N\n"
    for directory, value in [("one", 1), ("one", 2), ("two", 3)]:
        files = {"game.py": game, "helper.py": f"N = {value}"}
        write_files(tmp_path / directory, {path: text.encode() for path, text in files.items()})
        code = user_code.UserCode(tmp_path / directory)
        assert code.load_game(code.add_source("game.py:MyGame")).n == value


def test_a_game_saved_on_windows_loads(tmp_path):
    files = {"game.py": "\ufeff" + GAME_SOURCE.replace("\n", "\r\n")}
    assert write_and_load_game(tmp_path, "game.py:MyGame", files)[1]().roles == ("a",)


@pytest.mark.parametrize(
    ("name", "code", "message"),
    [
        ("kuhn", GAME_SOURCE, "no built-in game 'kuhn'. Write one of .*kuhn_poker"),
        ("game.py", GAME_SOURCE, "file.py:Class"),
        ("missing.py:MyGame", GAME_SOURCE, "there is no file .*missing.py"),
        ("missing:MyGame", GAME_SOURCE, "No module named 'missing'"),
        ("game.py:Other", GAME_SOURCE, "It has: MyGame"),
        ("game.py:MyGame", "def broken(:", "not valid Python.*line 1"),
        ("game.py:MyGame", "\nimport absent", "game.py, line 2: ModuleNotFoundError"),
        ("game.py:MyGame", GAME_SOURCE.replace("async def", "def"), "async def play"),
        ("game.py:MyGame", GAME_SOURCE.replace('roles = ("a",)', ""), "MyGame needs roles"),
        ("game.py:MyGame", GAME_SOURCE.replace('("a",)', '("a")'), "tuple of distinct names"),
        (
            "game.py:MyGame",
            GAME_SOURCE + "    def tasks(s, _): return [{'id': 1}, {}]",
            "Row 2 .* no id",
        ),
        (
            "game.py:MyGame",
            GAME_SOURCE + "    def tasks(s, _): return [{'id': 1}] * 2",
            "Row 2 .* repeats",
        ),
        ("game.py:MyGame", GAME_SOURCE + "    teams = {'t': ('a', 'b')}", "each role in one team"),
        ("game.py:MyGame", GAME_SOURCE + "    def tasks(s, _): return []", "returned no rows"),
    ],
)
def test_an_invalid_game_raises_with_the_cause(tmp_path, name, code, message):
    with pytest.raises(InputError, match=message):
        load_tasks(
            create_game(write_and_load_game(tmp_path, name, {"game.py": code})[1], {}), "train"
        )


DATASET_CONFIG = """
model.name = "m"
game.name = "dataset"
game.files = ["words.txt"]
game.options = { tasks_file = "data/rows.csv", reward_funcs = "scoring.main:listed" }
eval.suites.other.options.eval_file = "data/other.csv"
"""
SCORING_SOURCE = b"""
from pathlib import Path
from shared import NAME
WORDS = (Path(__file__).parents[1] / NAME).read_text()
def listed(completions, **kwargs): ...
"""
FILES = {
    "data/rows.csv": b"prompt\na\nb",
    "data/other.csv": b"prompt\nc",
    "scoring/main.py": SCORING_SOURCE,
    "shared.py": b"NAME = 'words.txt'",
    "words.txt": b"",
}


def load_config_and_code(*source, **keywords):
    loaded = load_config(*source, **keywords)
    code = user_code.UserCode(loaded.base_directory)
    return collect_user_code(loaded.config, code), code


def load_split(config, code, split):
    return load_tasks(create_game(code.load_game(config.game.name), config.game.options), split)


def test_files_of_a_built_in_game_are_copied_and_load_identically_from_a_run(tmp_path):
    write_files(
        tmp_path / "project", FILES | {"run.toml": DATASET_CONFIG.encode(), "unused.csv": b""}
    )
    config, code = load_config_and_code(tmp_path / "project/run.toml")
    assert code.files == FILES
    tasks = load_split(config, code, "train")
    shutil.rmtree(tmp_path / "project")

    worker_code = pickle.loads(pickle.dumps(code))
    assert load_split(config, worker_code, "train") == tasks
    worker_code.close()
    write_files(tmp_path / "code", code.files)
    (saved_config_path := tmp_path / "config.toml").write_text(dump_config(config))
    assert load_config(saved_config_path, base_directory=tmp_path / "code").config == config
    reloaded_config, reloaded_code = load_config_and_code(
        saved_config_path, base_directory=tmp_path / "code"
    )
    assert (
        reloaded_config,
        reloaded_code.files,
        load_split(reloaded_config, reloaded_code, "train"),
    ) == (config, FILES, tasks)


@pytest.mark.parametrize(
    ("config_value", "override", "expected_name"),
    [
        ("cases.toml", None, "cases.toml"),
        ("link.toml", None, "link.toml"),
        ("missing.toml", "project/cases.toml", "cases.toml"),
        ("../cases.toml", None, None),
        ("cases.toml", "cases.toml", None),
    ],
)
def test_a_file_is_relative_to_its_config_or_in_an_override_to_the_cwd_and_copied_if_inside(
    tmp_path, monkeypatch, config_value, override, expected_name
):
    monkeypatch.chdir(tmp_path)
    cases = BUILT_IN_CASES.read_bytes().replace(b"ring-road", b"my-road")
    text = f'model.name = "m"\ngame.name = "courtroom"\ngame.options.tasks_file = "{config_value}"'
    files = {"cases.toml": cases, "project/cases.toml": cases, "project/run.toml": text.encode()}
    write_files(tmp_path, files)
    (tmp_path / "project/link.toml").symlink_to("../cases.toml")
    config, code = load_config_and_code(
        "project/run.toml", override and {"game.options.tasks_file": override}
    )
    assert config.game.options["tasks_file"] == (expected_name or str(tmp_path / "cases.toml"))
    assert code.files == ({expected_name: cases} if expected_name else {})
    assert "my-road" in [task["id"] for task in load_split(config, code, "train")]


def test_a_large_task_file_is_not_copied(tmp_path, monkeypatch):
    monkeypatch.setattr(user_code, "MAX_OPTION_BYTES", len(FILES["data/other.csv"]))
    write_files(tmp_path, FILES | {"run.toml": DATASET_CONFIG.encode()})
    config, code = load_config_and_code(tmp_path / "run.toml")
    assert FILES.keys() - code.files.keys() == {"data/rows.csv"}
    assert config.game.options["tasks_file"] == str(tmp_path / "data/rows.csv")
    assert len(load_split(config, code, "train")) == 1
