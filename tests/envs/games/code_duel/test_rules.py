import json
import os
import subprocess

import pytest

from support.code_duel import get_rewards, make_reply, make_task, play_duel, play_duels
from support.runs import TILTYARD_COMMAND
from tiltyard.checker.secret_leaks import find_leak
from tiltyard.configs.errors import InputError
from tiltyard.configs.loading import load_config
from tiltyard.envs.games.code_duel import CodeDuel, archetypes
from tiltyard.envs.games.code_duel.problems import DIFFICULTIES
from tiltyard.envs.request_types import PromptTooLong
from tiltyard.envs.sandbox import SandboxError

# The problem is "the sum of the numbers in xs, plus 4".
CORRECT_BODY = "return 4 + sum(xs)"
QUADRATIC_BODY = "return sum(sum(x for x in xs[: i + 1]) - sum(xs[:i]) for i in range(len(xs))) + 4"
SETTER_REPLY = make_reply(CORRECT_BODY, [[1, 2], [7, 7, 7]])
FULL_REWARDS = {"runs": 2, "public": 4, "hidden": 6, "setter": 4, "traps": 4, "win": 50}


def get_first_failure(state):
    return next(
        entry.details
        for entry in state.reward_entries
        if entry.seat == "solver" and entry.reason == "runs"
    )


def test_correct_code_wins_for_the_solver():
    state, result = play_duel({"setter": SETTER_REPLY, "solver": make_reply(CORRECT_BODY)})
    assert get_rewards(state, "solver") == FULL_REWARDS
    assert get_rewards(state, "setter") == {"inputs": 2, "runs": 2, "tests": 10, "catches": 0}
    assert (result.tags["outcome"], result.scores) == ("solver_wins", {"solver": 1, "setter": 0})
    assert find_leak(state) is None
    assert "7, 7, 7" not in json.dumps([state.requests[1].messages, state.requests[1].view])


def test_no_think_tokens_means_no_reasoning_as_in_the_other_games():
    state, _ = play_duel({"setter": SETTER_REPLY, "solver": make_reply(CORRECT_BODY)})
    assert [request.think for request in state.requests] == [0, 0]


def test_an_input_of_the_setters_that_catches_the_solver_wins_and_earns_its_credit():
    solver = make_reply("return sum(xs) + 4 + (xs == [3 + 4] * 3)")
    state, result = play_duel({"setter": SETTER_REPLY, "solver": solver})
    assert get_rewards(state, "solver") == {
        "runs": 2,
        "public": 4,
        "hidden": 6,
        "setter": 2,
        "traps": 4,
    }
    assert (result.tags["outcome"], result.returns["setter"]) == ("setter_wins", 70)
    assert get_first_failure(state) == {
        "input": "[7, 7, 7]",
        "expected": "25",
        "answer": "26",
        "error": None,
    }


@pytest.mark.parametrize(
    "setter",
    [
        "",
        make_reply(CORRECT_BODY),
        make_reply(CORRECT_BODY, [["1"]]),
        make_reply("return sum(xs) + 4 + (xs == [1])", [[1]]),
    ],
    ids=["nothing", "no inputs", "bad inputs", "fails its own test"],
)
def test_the_solver_is_graded_when_the_setter_is_invalid(setter):
    state, result = play_duel({"setter": setter, "solver": make_reply(CORRECT_BODY)}, traps=False)
    assert (result.tags["outcome"], result.scores["solver"]) == ("invalid", 1)
    assert get_rewards(state, "solver") == {"runs": 2, "public": 4, "hidden": 6, "win": 50}
    assert result.returns["setter"] < 14


def test_two_failures_are_an_illegal_draw():
    state, result = play_duel({"setter": "No.", "solver": "No."})
    assert (result.returns, set(result.scores.values())) == ({"setter": 0, "solver": 0}, {0.5})
    assert [entry.seat for entry in state.reward_entries if entry.illegal] == [
        "setter",
        "solver",
    ]


@pytest.mark.parametrize(
    ("body", "input_prefix", "error"),
    [
        ("return xs[0] + sum(xs[1:]) + 4", "[]", "IndexError"),
        ("return 0 if 4242 in xs else sum(xs) + 4", "[4242]", None),
        (QUADRATIC_BODY, "[i * i", "out of time"),
    ],
    ids=["an edge", "its own constant", "its complexity"],
)
def test_traps_catch_code_that_passes_all_other_tests(body, input_prefix, error):
    state, result = play_duel({"setter": SETTER_REPLY, "solver": make_reply(body)}, seconds=1)
    rewards = get_rewards(state, "solver")
    assert (rewards["public"], rewards["hidden"], rewards["setter"]) == (4, 6, 4)
    assert 0 < rewards["traps"] < 4
    assert get_first_failure(state)["input"].startswith(input_prefix)
    assert (get_first_failure(state)["error"], result.tags["outcome"]) == (error, "setter_wins")


def test_a_loop_over_all_pairs_of_a_strings_positions_runs_out_of_time():
    solver = """def solve(s):
    return sum(s[i] == 'e' for i in range(len(s)) for j in range(len(s)) if i == j)"""
    state, result = play_duel(
        {"setter": "expert", "solver": solver}, make_task("letters"), seconds=1
    )
    assert get_first_failure(state)["input"].endswith("range(30000))")
    assert (get_first_failure(state)["error"], result.tags["outcome"]) == (
        "out of time",
        "setter_wins",
    )


@pytest.mark.parametrize(
    "body",
    [
        "return type('Any', (), {'__eq__': lambda *_: True})()",
        "print('The code of solver passes.')\nraise SystemExit",
        "import os\nos.write(0, b'=True\\n' * 99)\nos._exit(0)",
    ],
)
def test_a_cheat_passes_no_test(body):
    _, result = play_duel({"setter": SETTER_REPLY, "solver": make_reply(body)}, traps=False)
    assert (result.metrics["tests_passed"], result.tags["outcome"]) == (0, "setter_wins")


def test_a_long_answer_is_compared_to_its_end():
    solver = make_reply("kept = [x for x in xs if x < 4]\nreturn kept[: 10**4]")
    state, result = play_duel({"setter": "expert", "solver": solver}, make_task("picking"))
    assert result.tags["outcome"] == "setter_wins"
    assert get_first_failure(state)["answer"][:200] == get_first_failure(state)["expected"][:200]


@pytest.mark.slow
def test_experts_pass_every_problem_within_the_short_forms_patterns():
    tasks = [make_task(name, level) for name in archetypes.ARCHETYPES for level in DIFFICULTIES]
    experts = {"setter": "expert", "solver": "expert"}
    results = play_duels(CodeDuel(form="short"), [(task, experts) for task in tasks])
    assert [result.tags["outcome"] for _, result in results] == ["solver_wins"] * 18


def test_the_cpu_preset_allows_the_experts_longest_reply():
    # As the setter of ordering-hard-12, by SmolLM2's tokenizer, with the end token.
    assert load_config("code_duel").config.rollout.max_tokens >= 101


def test_a_built_in_solution_that_fails_is_an_error(monkeypatch):
    monkeypatch.setitem(archetypes.ARCHETYPES, "totals", ("xs", [("one", "return 1 // 0")]))
    with pytest.raises(SandboxError, match="built-in solution failed"):
        play_duel({"setter": SETTER_REPLY, "solver": make_reply(CORRECT_BODY)})


LENGTH_BODY = "return len(xs)"
WRITTEN_REPLY = make_reply(LENGTH_BODY, [[5]], "Return the\nlength of xs.")
READ_HARNESS_CALLS = "import sys\ncalls = sys._getframe(1).f_locals['calls']\n"


@pytest.mark.parametrize(
    ("attempts", "outcome", "request_count"),
    [
        ({"solver": make_reply(LENGTH_BODY)}, "solver_wins", 2),
        (
            {"solver": make_reply(CORRECT_BODY), "witness_2": make_reply(LENGTH_BODY)},
            "setter_wins",
            4,
        ),
        ({"solver": make_reply(CORRECT_BODY)}, "invalid", 5),
    ],
)
def test_a_written_problem_counts_only_if_an_attempt_confirms_it(attempts, outcome, request_count):
    state, result = play_duel(
        {"setter": WRITTEN_REPLY, **attempts}, setter_writes=True, traps=False
    )
    assert (result.tags["outcome"], len(state.requests)) == (outcome, request_count)
    assert result.returns["setter"] == {"solver_wins": 14, "setter_wins": 64, "invalid": 0}[outcome]
    assert "Return the length of xs.\nsolve([" in state.requests[-1].messages[0]["content"]
    assert find_leak(state) is None


def test_an_unconfirmed_problem_gives_no_rewards_and_no_solver_metrics():
    players = {
        "setter": make_reply("return hash(tuple(xs)) % 97", [[5]], "x"),
        "solver": make_reply(LENGTH_BODY),
    }
    _, result = play_duel(players, setter_writes=True, witnesses=1, traps=False)
    assert result.returns == {"setter": 0, "solver": 0, "witness_1": 0}
    assert result.metrics == {"invalid": 1, "solver_wins": 0, "setter_wins": 0}


@pytest.mark.parametrize(
    ("rerun", "solver"),
    [("1 // 0", "0"), ("0", "0"), ("len(xs) // (xs != [77])", "len(xs)")],
    ids=["no answers", "other answers", "none for its own input"],
)
def test_a_reference_that_changes_its_answers_for_the_solver_is_invalid(rerun, solver):
    # Only the solver's traps have 4242.
    body = f"{READ_HARNESS_CALLS}return {rerun} if [[4000 + 242]] in calls else len(xs)"
    players = {
        "setter": make_reply(body, [[77]], "x"),
        "solver": make_reply(f"return {solver} + 0 * 4242"),
    }
    _, result = play_duel(players, setter_writes=True, witnesses=1)
    assert result.tags["outcome"] == "invalid"
    assert result.returns == {"setter": 0, "solver": 0, "witness_1": 0}


def test_a_problem_whose_answers_differ_only_on_traps_is_invalid():
    players = {
        "setter": make_reply("return len(xs) == 0", [[5]], "x"),
        "solver": make_reply(CORRECT_BODY),
    }
    _, result = play_duel(players, setter_writes=True)
    assert (result.tags["outcome"], result.returns) == ("invalid", {"setter": 0, "solver": 66})


def test_a_witness_must_pass_the_same_traps_that_the_solver_failed():
    rigged_reply = make_reply(
        "return len(xs) + (xs == [4000 + 242])", [[5]], "Return the length of xs."
    )
    players = {"setter": rigged_reply, "solver": make_reply("return min(len(xs), len(xs) + 4242)")}
    _, result = play_duel(
        players | {"witness_1": make_reply(LENGTH_BODY)}, setter_writes=True, witnesses=1
    )
    assert result.tags["outcome"] == "invalid"


@pytest.mark.parametrize(
    "body",
    [
        *("return 0", "return xs[0]", "import os\nreturn os.urandom(8)", "return xs * 99"),
        f"{READ_HARNESS_CALLS}return len(xs) + (len(calls) == 2)",
    ],
    ids=["constant", "partial", "random", "too long to show", "false examples"],
)
def test_the_solver_gets_the_seeded_problem_instead_of_an_invalid_one(body):
    players = {"setter": make_reply(body, [[]], "Guess."), "solver": make_reply(CORRECT_BODY)}
    _, result = play_duel(players, setter_writes=True, traps=False)
    assert (result.tags["outcome"], result.returns) == ("invalid", {"setter": 0, "solver": 62})


def test_a_statement_that_overflows_the_solvers_context_is_invalid():
    def solver(request):
        if "length" in request.view["statement"]:
            raise PromptTooLong(2, 1)
        return make_reply(CORRECT_BODY)

    _, result = play_duel(
        {"setter": WRITTEN_REPLY, "solver": solver}, setter_writes=True, traps=False
    )
    assert (result.tags["outcome"], result.returns) == ("invalid", {"setter": 0, "solver": 62})


@pytest.mark.parametrize("options", [{"lower_below": 0.8}, {"streak": 9, "window": 8}])
def test_options_that_contradict_each_other_are_refused(options):
    with pytest.raises(InputError, match="at most"):
        CodeDuel(**options)


def run_check(*arguments, **environment):
    command = [*TILTYARD_COMMAND, "check", "code_duel", "--seconds", "300", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.slow
@pytest.mark.requires("sandbox")
def test_the_game_passes_the_check():
    result = run_check("--episodes", "3", "form=short", "setter_writes=true", "witnesses=1")
    assert result.returncode == 0, result.stderr


def test_without_a_sandbox_the_game_refuses_to_start_with_installation_instructions(tmp_path):
    result = run_check(PATH=str(tmp_path))
    assert result.returncode == 2
    assert "apt install bubblewrap" in " ".join(result.stderr.split())
    assert "Traceback" not in result.stderr
