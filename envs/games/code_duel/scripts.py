"""Scripted players for either seat. They look up the seeded problems by statement."""

import json
import random
from functools import cache, partial

from tiltyard.envs.game import Script
from tiltyard.envs.games.code_duel.problems import (
    DIFFICULTIES,
    VARIANTS,
    build_problem,
    format_function,
    list_tasks,
)
from tiltyard.envs.games.code_duel.replies import format_block
from tiltyard.envs.request_types import Request

GUESSES = ("return 0", "return {0}", "return len({0})", "return {0}[0]", "return sorted({0})", "(")
TYPICAL_INPUTS = {"xs": [[1, 2, 3]], "s": ["abc"]}
EDGE_CASE_INPUTS = {"xs": [[], [-1], [0, 0, 0]], "s": ["", "z", "aaa"]}


@cache
def _index_solutions() -> dict[str, tuple[int, str]]:
    """Return each seeded problem's difficulty level and solution, by statement."""
    pairs = [(task, build_problem(task)) for split in VARIANTS for task in list_tasks(split)]
    return {
        problem.statement: (DIFFICULTIES.index(task["difficulty"]), problem.solution)
        for task, problem in pairs
    }


def _solve_problem(max_level: int, request: Request, rng: random.Random) -> str:
    """Return a reply whose code is correct up to `max_level`, and else fails on an empty input."""
    argument = request.view["argument"]
    if request.view["statement"] not in _index_solutions():
        return _guess_solution(request, rng)
    level, code = _index_solutions()[request.view["statement"]]
    if level > max_level:
        code = code.replace(":\n", f":\n    first = {argument}[0]\n", 1)
    return _format_reply(
        request, code, (EDGE_CASE_INPUTS if max_level else TYPICAL_INPUTS)[argument]
    )


def _guess_solution(request: Request, rng: random.Random) -> str:
    argument = request.view["argument"]
    code = format_function(argument, rng.choice(GUESSES).format(argument))
    return _format_reply(request, code, rng.choice([TYPICAL_INPUTS, EDGE_CASE_INPUTS])[argument])


def _format_reply(request: Request, code: str, inputs: object) -> str:
    blocks = [format_block("python", code)]
    if request.role == "setter":
        blocks.append(format_block("json", json.dumps(inputs)))
        if request.view["writes"]:
            blocks.insert(0, format_block("text", request.view["statement"]))
    return "\n".join(blocks)


SCRIPTS: dict[str, Script] = {
    "random": _guess_solution,
    "novice": partial(_solve_problem, 0),
    "adept": partial(_solve_problem, 1),
    "expert": partial(_solve_problem, 2),
}
