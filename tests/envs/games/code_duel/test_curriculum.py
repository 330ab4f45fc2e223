"""The curriculum and the ratings, on the results of real duels between scripts."""

import itertools
import json
import math
import random

import pytest

from support.code_duel import make_reply, make_task, play_duel, play_duels
from tiltyard.envs.curriculum import load_curriculum
from tiltyard.envs.game import EpisodeResult
from tiltyard.envs.games.code_duel import CodeDuel
from tiltyard.envs.games.code_duel.problems import DIFFICULTIES

SCRIPTS = ("novice", "adept", "expert")
COMBINATIONS = list(itertools.product(SCRIPTS, SCRIPTS, DIFFICULTIES))


def make_episode_result(setter, solver, task, result):
    players = {"setter": setter, "solver": solver}
    return EpisodeResult(task, {}, players, **vars(result))


@pytest.fixture(scope="module")
def duels():
    """Results by setter, solver and difficulty. They do not depend on the problem."""
    inputs = [
        (make_task("picking", level), {"setter": setter, "solver": solver})
        for setter, solver, level in COMBINATIONS
    ]
    results = zip(COMBINATIONS, inputs, play_duels(CodeDuel(), inputs), strict=True)
    return {
        combination: make_episode_result(*combination[:2], task, result)
        for combination, (task, _), (_, result) in results
    }


def iterate_states(duels, lineups, **options):
    """Yield the state after each one-episode group, round-tripped through JSON as on a resume."""
    curriculum = load_curriculum(CodeDuel(**options))
    state, rng = curriculum.initial_state, random.Random(0)
    for setter, solver in lineups:
        level = curriculum.sample_task(state, rng)["difficulty"]
        state = json.loads(
            json.dumps(curriculum.observe_groups(state, [[duels[setter, solver, level]]]))
        )
        yield state


def trace_levels(duels, solvers, **options):
    """Return the level after each solver's duel, as a string of digits."""
    lineups = [("expert", solver) for solver in solvers]
    return "".join(str(state["level"]) for state in iterate_states(duels, lineups, **options))


@pytest.mark.slow
def test_each_script_is_correct_up_to_its_own_difficulty(duels):
    for (setter, solver, level), result in duels.items():
        is_valid, is_solved = (
            SCRIPTS.index(script) >= DIFFICULTIES.index(level) for script in (setter, solver)
        )
        expected = "invalid" if not is_valid else "solver_wins" if is_solved else "setter_wins"
        assert (result.tags["outcome"], result.metrics["solved"]) == (expected, is_solved)


def test_the_difficulty_rises_for_a_strong_solver_and_falls_for_a_weak_one(duels):
    assert trace_levels(duels, ["expert"] * 12 + ["novice"] * 8, window=4) == "00011112222222111100"


def test_the_difficulty_can_rise_after_three_wins_in_a_row(duels):
    solvers = ["expert"] * 5 + ["novice"] + ["expert"] * 3 + ["novice"] * 6
    assert trace_levels(duels, solvers, streak=3, window=6) == "001111112222221"


def test_a_fixed_difficulty_stays_and_is_all_that_is_evaluated(duels):
    assert (
        trace_levels(duels, ["expert"] * 3 + ["novice"] * 3, difficulty="medium", window=2)
        == "111111"
    )
    assert {task["difficulty"] for task in CodeDuel(difficulty="hard").tasks("eval")} == {"hard"}


def test_groups_from_before_a_change_of_level_do_not_move_it(duels):
    curriculum = load_curriculum(CodeDuel(window=2))
    assert (
        curriculum.observe_groups(
            curriculum.initial_state, [[duels["expert", "expert", "easy"]]] * 9
        )["level"]
        == 1
    )


def test_an_unconfirmed_problem_is_excluded_from_the_window():
    players = {"setter": make_reply("return hash(tuple(xs)) % 97", [[5]], "x"), "solver": "No."}
    _, result = play_duel(
        players, task := make_task(difficulty="medium"), setter_writes=True, traps=False
    )
    curriculum = load_curriculum(CodeDuel(window=2))
    initial_state = curriculum.initial_state | {"level": 1, "recent": [0]}
    state = curriculum.observe_groups(
        initial_state, [[make_episode_result("a", "b", task, result)] * 2]
    )
    assert (state["level"], state["recent"]) == (1, [0])


@pytest.mark.parametrize("seed", range(5))
def test_ratings_order_the_scripts_in_both_roles(duels, seed):
    rng = random.Random(seed)
    lineups = [rng.choices(SCRIPTS, k=2) for _ in range(400)]
    *_, state = iterate_states(duels, lineups, window=16)
    for role in ("setter", "solver"):
        novice, adept, expert = (state[f"rating/{role}/{name}"] for name in SCRIPTS)
        assert novice < adept < expert


def test_ratings_converge_to_the_elo_difference_of_the_win_rate(duels):
    won, lost = (duels["expert", solver, "medium"] for solver in ("expert", "novice"))
    curriculum = load_curriculum(CodeDuel(difficulty="medium"))
    state = curriculum.observe_groups(curriculum.initial_state, [[won, won, won, lost]] * 200)
    rating_difference = state["rating/solver/expert"] - state["rating/setter/expert"]
    assert rating_difference == pytest.approx(400 * math.log10(3))
