"""The seeded problems: every variant of every archetype, at each difficulty."""

import string
import textwrap
from dataclasses import dataclass
from typing import Any

from tiltyard.envs.games.code_duel.archetypes import ARCHETYPES

DIFFICULTIES = ("easy", "medium", "hard")
VARIANTS = {"train": (2, 3, 5, 6, 8, 9, 11, 12), "eval": (4, 7, 10)}
FUNCTION_NAME = "solve"


@dataclass(frozen=True)
class Problem:
    statement: str
    solution: str
    """The reference program, whose answers are the expected ones."""
    argument: str
    """`xs` for a list of integers, or `s` for a string."""
    variant: int
    """Determines the range of the numbers in generated inputs, or their letters."""

    @property
    def letters(self) -> str:
        return get_variant_letters(self.variant)


def get_variant_letters(variant: int) -> str:
    return string.ascii_lowercase[variant : variant + 3]


def format_function(argument: str, body: str) -> str:
    return f"def {FUNCTION_NAME}({argument}):\n{textwrap.indent(body, '    ')}\n"


def build_problem(task: dict[str, Any]) -> Problem:
    """Return the seeded problem that `task`, an item of `list_tasks`, identifies."""
    (argument, templates), variant = ARCHETYPES[task["archetype"]], task["variant"]
    a, b, _ = tuple(get_variant_letters(variant))
    description, body = (
        string.Template(textwrap.dedent(template).strip()).substitute(k=variant, a=a, b=b)
        for template in templates[DIFFICULTIES.index(task["difficulty"])]
    )
    return Problem(f"Return {description}.", format_function(argument, body), argument, variant)


def list_tasks(split: str) -> list[dict[str, Any]]:
    return [
        {
            "id": f"{archetype}-{difficulty}-{variant}",
            "archetype": archetype,
            "difficulty": difficulty,
            "variant": variant,
        }
        for archetype in ARCHETYPES
        for difficulty in DIFFICULTIES
        for variant in VARIANTS[split]
    ]
