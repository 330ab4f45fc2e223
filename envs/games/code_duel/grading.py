"""Compares a program's answers with the reference solution's, outside the sandbox."""

import hashlib
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from tiltyard.envs.games.code_duel.problems import FUNCTION_NAME
from tiltyard.envs.sandbox import ExecutionResult, Sandbox

WIN_REWARD = 50.0
# Each item's maximum reward. A rubric sums to 20, so that no loss is worth as much as a win.
SOLVER_RUBRIC = {"runs": 2.0, "public": 4.0, "hidden": 6.0, "setter": 4.0, "traps": 4.0}
SETTER_RUBRIC = {"runs": 2.0, "inputs": 2.0, "tests": 10.0, "catches": 6.0}
MAX_DISPLAYED_LENGTH = 200


@dataclass(frozen=True)
class Case:
    kind: str
    """`public`, `hidden`, `setter` or `traps`."""
    input_source: str
    expected: str | None
    """None if the reference solution returned no answer. Grading skips such a case."""


@dataclass(frozen=True)
class Grade:
    has_answers: bool
    """The program answered at least one input."""
    results_by_kind: dict[str, list[bool]]
    """Whether each case passed."""
    first_failure: dict[str, str | None] | None = None
    """The first case that failed, for the reward's details."""

    @property
    def is_perfect(self) -> bool:
        return self.has_answers and all(map(all, self.results_by_kind.values()))

    def compute_pass_rate(self, *kinds: str) -> float:
        """Return the fraction of the cases of `kinds` that passed, or 0 if there are none."""
        results = [result for kind in kinds for result in self.results_by_kind.get(kind, [])]
        return fmean(results) if results else 0.0


NO_CODE_GRADE = Grade(has_answers=False, results_by_kind={})


def grade_answers(cases: list[Case], result: ExecutionResult) -> Grade:
    results_by_kind: dict[str, list[bool]] = {}
    first_failure = None
    for case, answer in zip(cases, result.answers, strict=True):
        if case.expected is None:
            continue
        results_by_kind.setdefault(case.kind, []).append(answer == case.expected)
        if answer != case.expected and not first_failure:
            first_failure = {
                "input": case.input_source[:MAX_DISPLAYED_LENGTH],
                "expected": case.expected,
                "answer": answer,
                "error": result.error if answer is None else None,
            }
    has_answers = any(answer is not None for answer in result.answers)
    return Grade(has_answers, results_by_kind, first_failure)


async def execute_code(sandbox: Sandbox, code: str, inputs: list[str]) -> dict[str, Any]:
    """Return an `ExecutionResult` as JSON, with long answers abbreviated to keep records small."""
    result = await sandbox.run_program(code, FUNCTION_NAME, inputs)
    return {
        "answers": [answer and _abbreviate_answer(answer) for answer in result.answers],
        "error": result.error,
    }


def _abbreviate_answer(answer: str) -> str:
    """Return `answer`, or if it is long, its prefix and a digest of all of it."""
    if len(answer) <= MAX_DISPLAYED_LENGTH:
        return answer
    digest = hashlib.blake2b(answer.encode(), digest_size=16).hexdigest()
    return f"{answer[:MAX_DISPLAYED_LENGTH]}... {digest}"
