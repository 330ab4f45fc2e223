import subprocess
import sys

import pytest

from support.requirements import require
from support.runs import ROOT
from tiltyard.envs.loading import registry

GAMES_FILE = ROOT / "tests/support/checked_games.py"
REPLAY_CAUSE = "differs when replayed with the same seed and replies (seed 0)"
ORDER_CAUSE = "depends on the order in which simultaneous replies arrive (seed 0)"


@pytest.mark.slow
@pytest.mark.parametrize("game", registry.GAMES)
def test_the_built_in_games_pass(command, game):
    if game == "code_duel":
        require("sandbox")
    result = command("check", game, "--episodes", 20)
    assert result.exit_code == 0, result.output
    assert f"{game} passed: 20 episodes" in result.stdout


def test_the_example_passes_without_torch_or_ray(tmp_path):
    for name in ("torch", "ray"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')")
    program = f"import sys; sys.path[0] = {str(tmp_path)!r}; import tiltyard.cli as c; c.main()"
    game = f"{ROOT}/examples/pennies/pennies.py:Pennies"
    output = subprocess.check_output([sys.executable, "-c", program, "check", game], text=True)
    assert "100 episodes, with 200 asks" in output
    assert "The 100 with simultaneous asks were the same" in output
    assert "no leak was looked for" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "expected_output"),
    [
        (f"{GAMES_FILE}:ConcurrentChains", "The 100 with simultaneous asks"),
        (f"{GAMES_FILE}:RevealsSecret", "None of 100 secrets"),
        ("support.checked_games:Quiz", "100 episodes on 6 tasks"),
        (f"{GAMES_FILE}:SharesTask", "100 episodes"),
    ],
    ids=[
        "concurrent chains",
        "a secret declared again",
        "tasks and a random script",
        "a shared task",
    ],
)
def test_a_conforming_game_passes(command, game, expected_output):
    result = command("check", game)
    assert result.exit_code == 0, result.output
    assert expected_output in result.stdout


def test_the_summary_reports_prefix_sharing(command):
    result = command("check", f"{GAMES_FILE}:Dialogue", "--episodes", 10)
    assert result.exit_code == 0, result.output
    assert "times fewer across 10 episodes (120 asks)" in result.stdout


VIOLATIONS = {
    "LeaksSecret channel=messages": [
        "leaks a secret (seed 0)",
        "the messages of turn 1 of seat 'b'",
    ],
    "LeaksSecret channel=json": ["'épée' is known to a,", "the messages of turn 1 of seat 'b'"],
    "LeaksSecret channel=choices": ["the choices of turn 1 of seat 'b'"],
    "LeaksSecret channel=view": ["the view of turn 1 of seat 'b'"],
    "UnseededGame source=random": [REPLAY_CAUSE, "from the global `random`.", "turn 0 of seat 'b'"],
    "UnseededGame source=numpy": [REPLAY_CAUSE, "from numpy's global generator."],
    "UnseededGame source=unseeded": [f"{REPLAY_CAUSE}.\nThe first difference"],
    "UnseededScript": [REPLAY_CAUSE, "the reply of turn 0 of seat 'a'"],
    "SetOrder": ["differs in another process (seed 0)", "turn 0 of seat 'a'"],
    "Race": [ORDER_CAUSE, "the rewards of seat 'a'"],
    "SharedRng": [ORDER_CAUSE, "the messages of turn 1 of seat 'a'"],
    "Endless --seconds 120": ["never ends (seed 0)", "more than 10,000 times", "seat 'a'"],
    "Hangs --seconds 0.5": ["never ends (seed 0)", "turn 0 of seat 'a'", "threading.Event().wait"],
    "Blocks --seconds 0.5": ["never ends (seed 0)", "blocking the event loop", "in play_rules"],
    "Blocks is_native=true --seconds 0.5": ["blocking the event loop", "in play_rules"],
    "Crashes": ["crashes (seed 0)", "turn 0 of seat 'b', which replied", "invalid literal"],
    "Quiz bad_task=eval-2": ["crashes (seed ", "task 'eval-2'"],
    "CurriculumQuiz bad_task=after-3": ["crashes (seed 6, task 'after-3')"],
    "RaisesControlCodes": [r"ValueError: [bold]\x1b[2J"],
    "Exits": ["crashes (seed 0)", "SystemExit"],
    "Exits skips_cleanup=true": ["crashes (seed 0)", "ended its process"],
    "ReturnsNan": ["returns a bad outcome (seed 0)", "a's reward is nan"],
    "RewardsUnknownSeat": ["returns a bad outcome (seed 0)", "There is no seat 'c'"],
}


@pytest.mark.parametrize("arguments", VIOLATIONS)
def test_a_violation_exits_1_with_its_cause_location_and_fix(command, arguments):
    game, *extra_arguments = arguments.split()
    result = command("check", f"{GAMES_FILE}:{game}", *extra_arguments)
    assert result.exit_code == 1, result.output
    for fragment in (*VIOLATIONS[arguments], "\nFix: "):
        assert fragment in result.stderr


@pytest.mark.parametrize(
    ("fault", "exit_code", "expected_output", "expected_log"),
    [
        ("none", 0, "passed", ["enter", "leave"] * 2),
        ("fail to enter", 2, "Ladder.resources() failed", []),
        ("fail to leave", 1, "does not leave its resources", ["enter"]),
    ],
)
def test_each_process_enters_and_exits_the_resources(
    command, tmp_path, fault, exit_code, expected_output, expected_log
):
    (log_file := tmp_path / "event_log").touch()
    game = GAMES_FILE.with_name("games.py")
    result = command("check", f"{game}:Ladder", f"event_log={log_file}", f"fault={fault}")
    assert (result.exit_code, log_file.read_text().split()) == (exit_code, expected_log)
    assert expected_output in result.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("kuhn", "no built-in game 'kuhn'"),
        ("missing.py:Game", "there is no file"),
        ("raises.py:Game", "ZeroDivisionError"),
        ("dies.py:Game", "ended its process (status 3)"),
        ("kuhn_poker ante=2", "has no such option"),
        ("kuhn_poker ante", "Write key=value"),
        ("kuhn_poker --episodes 0", "--episodes above 0"),
        ("kuhn_poker --seconds nan", "--seconds above 0"),
    ],
)
def test_invalid_input_exits_2(command, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "raises.py").write_text("1 / 0")
    (tmp_path / "dies.py").write_text("import os; os._exit(3)")
    result = command("check", *arguments.split())
    assert result.exit_code == 2
    assert message in result.stderr


def test_a_dotted_option_sets_one_key_of_a_table(command):
    result = command("check", "android", "quota.tap=1", "--episodes", 2)
    assert result.exit_code == 0, result.output
