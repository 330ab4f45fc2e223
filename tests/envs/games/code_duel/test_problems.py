"""Compares each built-in solution with a brute-force one, and tests the parsing of replies."""

import itertools
import random
import re

import pytest

from tiltyard.envs.games.code_duel import inputs, replies
from tiltyard.envs.games.code_duel.archetypes import ARCHETYPES
from tiltyard.envs.games.code_duel.problems import DIFFICULTIES, build_problem, list_tasks


def list_slices(xs):
    return [xs[i:j] for i, j in itertools.combinations(range(len(xs) + 1), 2)]


def list_subsets(xs):
    return [c for n in range(len(xs) + 1) for c in itertools.combinations(xs, n)]


def list_pairs(xs):
    return itertools.combinations(xs, 2)


def is_spaced(xs, k):
    return all(b - a >= k for a, b in itertools.pairwise(xs))


def delete_repeatedly(s, word):
    return delete_repeatedly(s.replace(word, "", 1), word) if word in s else s


BRUTE_FORCE = {
    "totals": (
        lambda xs, k: sum([k, *xs]),
        lambda xs, k: max([sum(s) for s in list_slices(xs) if len(s) == k] or [0]),
        lambda xs, k: max([0] + [sum(s) - k * len(s) for s in list_slices(xs)]),
    ),
    "counting": (
        lambda xs, k: len([x for x in xs if k < x]),
        lambda xs, k: [a + b for a, b in list_pairs(xs)].count(k),
        lambda xs, k: [sum(s) % k for s in list_slices(xs)].count(0),
    ),
    "ordering": (
        lambda xs, k: list(min(itertools.combinations(sorted(xs), min(k, len(xs))), key=sum)),
        lambda xs, k: min((x for x in xs if len({y for y in xs if y < x}) == k), default=None),
        lambda xs, k: max(len(c) for c in list_subsets(xs) if is_spaced(c, k)),
    ),
    "picking": (
        lambda xs, k: list(filter(k.__gt__, xs)),
        lambda xs, k: max([0] + [b - a - k for a, b in list_pairs(xs)]),
        lambda xs, k: max(
            sum(xs[i] for i in c) for c in list_subsets(range(len(xs))) if is_spaced(c, k)
        ),
    ),
    "letters": (
        lambda s, k, a, b: len(re.findall(a, s)),
        lambda s, k, a, b: max(map(len, re.findall(f"{a}*", s))),
        lambda s, k, a, b: [substring.count(a) for substring in list_slices(s)].count(k),
    ),
    "rewriting": (
        lambda s, k, a, b: re.sub(a, b, s),
        lambda s, k, a, b: re.sub(f"{a}+", a, s),
        lambda s, k, a, b: delete_repeatedly(s, a + b),
    ),
}
TASKS = list_tasks("train") + list_tasks("eval")


def compile_solution(problem):
    exec(problem.solution, scope := {})
    return scope["solve"]


@pytest.mark.parametrize("archetype", ARCHETYPES)
def test_each_solution_does_what_its_statement_says(archetype):
    for task in (task for task in TASKS if task["archetype"] == archetype):
        problem, rng = build_problem(task), random.Random(0)
        solve = compile_solution(problem)
        brute_force = BRUTE_FORCE[archetype][DIFFICULTIES.index(task["difficulty"])]
        parameters = (problem.variant, *(problem.letters[:2] if problem.argument == "s" else ()))
        max_length = 30 if archetype in ("totals", "counting", "letters", "rewriting") else 10
        for value in map(eval, inputs.sample_inputs(problem, tuple(range(max_length)) * 2, rng)):
            assert repr(solve(value)) == repr(brute_force(value, *parameters)), (task, value)


def test_no_constant_passes_a_problems_hidden_tests():
    for task, seed in itertools.product(TASKS, range(3)):
        problem = build_problem(task)
        hidden_inputs = inputs.sample_inputs(problem, inputs.HIDDEN_LENGTHS, random.Random(seed))
        assert len({repr(compile_solution(problem)(eval(value))) for value in hidden_inputs}) > 1, (
            task
        )


def test_statements_are_distinct_so_that_evaluation_is_held_out():
    assert len({build_problem(task).statement for task in TASKS}) == len(TASKS) == 6 * 3 * 11


@pytest.mark.parametrize("archetype", ["totals", "letters"])
def test_traps_stay_within_the_domain_that_the_prompt_states(archetype):
    problem = build_problem(next(task for task in TASKS if task["archetype"] == archetype))
    for trap in inputs.generate_traps(
        problem, "999999 999 12345678 'é' 'AB' 'ab'", random.Random(0)
    ):
        assert inputs.is_allowed(problem.argument, eval(trap))


CODE = "def solve(xs):\n    return 1\n"


@pytest.mark.parametrize(
    "reply",
    [
        CODE,
        f"Here it is: ```Python\n{CODE}``` and that is all.",
        f"```\n{CODE}```\n```python\nprint(solve([]))\n```",
        f"```python\ndef solve(xs): pass\n```\nOr better:\n```py \n{CODE}```",
        f"```python\n{CODE}```".replace("\n", "\r\n"),
        "1. Code:\n   ```python\n   def solve(xs):\n       return 1\n   ```",
    ],
)
def test_code_is_parsed_in_the_formats_that_models_write(reply):
    assert replies.parse_code(reply) == CODE


@pytest.mark.parametrize("reply", ["", "No.", f"```python\n{CODE}", "```" + " " * 99_000])
def test_a_reply_without_a_complete_function_has_no_code(reply):
    assert replies.parse_code(reply) is None


@pytest.mark.parametrize(
    "text",
    [
        *("[]", "[1, 2]", "{}", "[[1.0]]", "[[true]]", "[[NaN]]", "[[1000001]]", '["ab"]', "[[1],"),
        *("[" * 50_000, f"[[{'9' * 5000}]]", str([[1]] * 9), "[[0" + ",0" * 1000 + "]]"),
    ],
    ids=lambda text: text[:12],
)
def test_inputs_outside_the_rules_are_refused(text):
    assert replies.parse_inputs(replies.format_block("json", text), "xs") == []


def test_a_string_input_stays_a_string():
    assert replies.parse_inputs('```json\n["", "ab"]\n```', "s") == ["''", "'ab'"]
    assert replies.parse_inputs("```json\n[\"'+str(1)+'\"]\n```", "s") == []
