"""A user's modules load from any path, in this process and in its children."""

import asyncio
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import pytest

from tiltyard.checker.runner import check_game
from tiltyard.checker.subprocess_main import CheckRequest
from tiltyard.envs.loading.registry import create_game, load_tasks
from tiltyard.records.atomic_files import write_files
from tiltyard.specs.user_code import UserCode

START_METHODS = multiprocessing.get_all_start_methods()

GAME_SOURCE = """
from tiltyard import Game
class MyGame(Game):
    roles = ("a",)
    async def play(self, table): ...
"""

REWARDS_SOURCE = """
import multiprocessing
import helper

def grade(completion, sender):
    sender.send(helper.compare(completion))

def score(completions, start_method, **kwargs):
    receiver, sender = multiprocessing.Pipe(duplex=False)
    context = multiprocessing.get_context(start_method[0])
    process = context.Process(target=grade, args=(completions[0], sender))
    process.start()
    process.join()
    return [receiver.recv() if receiver.poll() else 0.0]
"""


def write_sources(directory, sources):
    write_files(directory, {path: text.encode() for path, text in sources.items()})
    return UserCode(directory)


def call_in_child(function, *arguments, start_method="spawn"):
    with ProcessPoolExecutor(1, multiprocessing.get_context(start_method)) as executor:
        return executor.submit(function, *arguments).result()


@pytest.mark.parametrize("start_method", START_METHODS)
def test_reward_functions_grade_in_a_child_process(tmp_path, start_method):
    sources = {
        "first/rewards.py": REWARDS_SOURCE,
        "first/helper.py": "def compare(completion): return float(completion == 'right')",
        "second.py": REWARDS_SOURCE.replace("import helper", "from first import helper"),
        "rows.csv": "prompt\na\nb",
    }
    code = write_sources(tmp_path, sources)
    options = {
        "reward_funcs": list(map(code.add_source, ["first/rewards.py:score", "second.py:score"]))
    }
    worker_code = pickle.loads(pickle.dumps(code))
    game = create_game(worker_code.load_game("dataset"), options)

    async def compute_reports():
        # A worker enters resources() once for each set of options.
        async with game.resources() as scorer, game.resources():
            return await scorer.compute_rewards(
                {"completions": ["right"], "start_method": [start_method]}
            )

    assert [report["reward"] for report in asyncio.run(compute_reports()).values()] == [1.0, 1.0]
    worker_code.close()


@pytest.mark.parametrize("start_method", START_METHODS)
def test_a_function_and_its_helper_run_in_a_process_pool_after_later_loads(tmp_path, start_method):
    sources = {
        "games/rules.py": "import sys\nsys.path.insert(1, '/')\nfrom .values import Value\n"
        "from helper import double\ndef wrap(number): return Value(double(number))",
        "games/values.py": "class Value(int): ...",
        "helper.py": "def double(number): return 2 * number",
        "game.py": "import helper" + GAME_SOURCE,
    }
    code = write_sources(tmp_path, sources)
    wrap, double = (
        code.load_function(code.add_source(f"games/rules.py:{name}"), {})
        for name in ("wrap", "double")
    )
    code.load_game(code.add_source("game.py:MyGame"))
    value = call_in_child(wrap, 2, start_method=start_method)
    assert (value, type(value)) == (4, type(wrap(2)))
    assert call_in_child(double, 3, start_method=start_method) == 6


def test_a_running_forkserver_imports_from_the_latest_root(tmp_path):
    for version in (1, 2):
        code = write_sources(tmp_path / str(version), {"rules.py": f"def get(): return {version}"})
        function = code.load_function(code.add_source("rules.py:get"), {})
        assert call_in_child(function, start_method="forkserver") == version


@pytest.mark.slow
def test_a_game_with_a_process_pool_and_a_dotted_path_passes_the_check(tmp_path, monkeypatch):
    source = """
from concurrent.futures import ProcessPoolExecutor
from tiltyard import Game, Outcome
def grade(): return 1.0
class MyGame(Game):
    roles = ("a",)
    async def play(self, table):
        with ProcessPoolExecutor(1) as executor:
            return Outcome({"a": executor.submit(grade).result()})
"""
    write_sources(tmp_path, {"lr-0.1/game.py": source})
    monkeypatch.chdir(tmp_path)
    assert "passed" in check_game(CheckRequest("lr-0.1/game.py:MyGame", {}, 1, 120))


@pytest.mark.parametrize(
    ("path", "other_path"),
    [
        ("lr-0.1/g.py", "lr-0/1/g.py"),
        ("g.v2.py", "v2.py"),
        ("g.v2.py", "g/v2.py"),
        (".hidden/a.b/c/g.py", "g.py"),
        ("a b/é:1%2E.py", "a b/é:1..py"),
        ("@g%2Epy.py", "g.py"),
        ("v1.0/__init__.py", "v1.py"),
        ("__init__.py", "g.py"),
        ("g.py", "g/__init__.py"),
        ("g/game.py", "g.py"),
    ],
)
def test_any_path_loads_here_and_in_a_child(tmp_path, path, other_path):
    directory = path.rpartition("/")[0] or "."
    sources = {
        path: "from .sibling import NUMBER\ndef get(): return NUMBER, __file__",
        f"{directory}/sibling.py": "NUMBER = 1",
        other_path: "raise SystemExit('wrong file')",
    }
    code = write_sources(tmp_path, sources)
    function = code.load_function(code.add_source(f"{path}:get"), {})
    expected = (1, str(tmp_path / path))
    assert function() == call_in_child(function, start_method="forkserver") == expected


def test_a_package_with_a_dotted_name_runs_its_init_file(tmp_path):
    sources = {"v1.0/__init__.py": "NUMBER = 1", "v1.0/g.py": f"from . import NUMBER{GAME_SOURCE}"}
    code = write_sources(tmp_path, sources)
    assert (
        load_tasks(create_game(code.load_game(code.add_source("v1.0/g.py:MyGame")), {}), "train")
        is None
    )


def test_each_game_imports_the_helper_package_in_its_own_directory(tmp_path):
    sources = {}
    for name in "ab":
        sources[f"{name}/game.py"] = f"from library.names import NAME{GAME_SOURCE}    name = NAME"
        sources[f"{name}/library/__init__.py"] = ""
        sources[f"{name}/library/names.py"] = f"NAME = {name!r}"
    code = write_sources(tmp_path, sources)
    assert [code.load_game(code.add_source(f"{name}/game.py:MyGame")).name for name in "ab"] == [
        "a",
        "b",
    ]


def test_a_file_named_as_a_standard_module_does_not_replace_it_in_a_child(tmp_path):
    source = "import numbers\ndef is_integral(value): return isinstance(value, numbers.Integral)"
    code = write_sources(tmp_path, {"numbers.py": source})
    assert call_in_child(code.load_function(code.add_source("numbers.py:is_integral"), {}), 1)
