"""The prompts of both roles."""

from tiltyard.envs.games.code_duel.inputs import MAX_LENGTH, MAX_MAGNITUDE
from tiltyard.envs.games.code_duel.problems import FUNCTION_NAME, Problem
from tiltyard.envs.games.code_duel.replies import (
    MAX_INPUT_COUNT,
    MAX_INPUT_LENGTH,
    MAX_STATEMENT_LENGTH,
)

# An input and its expected answer, both as source text.
Examples = list[tuple[str, str]]

ARGUMENT_DESCRIPTIONS = {
    "xs": f"xs is a list of 0 to {MAX_LENGTH} integers, from {-MAX_MAGNITUDE} to {MAX_MAGNITUDE}.",
    "s": f"s is a string of 0 to {MAX_LENGTH} letters from a to z.",
}


def build_solver_prompt(problem: Problem, examples: Examples, limits_text: str | None) -> str:
    """Return the prompt of the full form, or of the short form if `limits_text` is None."""
    lines = [f"Write a Python function {FUNCTION_NAME}({problem.argument}). {problem.statement}"]
    lines += [f"{FUNCTION_NAME}({source}) == {answer}" for source, answer in examples]
    if limits_text:
        lines += [
            ARGUMENT_DESCRIPTIONS[problem.argument],
            limits_text,
            "Put the code in a ```python block.",
        ]
    return "\n".join(lines)


def build_setter_prompt(
    problem: Problem, examples: Examples, limits_text: str | None, setter_writes: bool
) -> str:
    lines = [build_solver_prompt(problem, examples, limits_text)]
    if setter_writes:
        lines.insert(0, "Here is an example of a problem.")
        lines.append(
            f"Now set a new problem about {problem.argument}, and solve that one instead. State it "
            f"first, in a ```text block of at most {MAX_STATEMENT_LENGTH} characters. It counts "
            "only if some solver gets it right."
        )
    if not limits_text:
        return "\n".join([*lines, "Then list hard test inputs in JSON."])
    lines.append(
        f"Then put a list of 1 to {MAX_INPUT_COUNT} values of {problem.argument} in a ```json "
        f"block, each at most {MAX_INPUT_LENGTH} long. They join the hidden tests. You win if your "
        "code passes them all and your rival's fails."
    )
    return "\n".join(lines)
