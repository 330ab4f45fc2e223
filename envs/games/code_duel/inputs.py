"""Test inputs. Each is the source text of an argument, so that a large value stays short."""

import random
import re

from tiltyard.envs.games.code_duel.problems import Problem

MAX_LENGTH = 30_000
MAX_MAGNITUDE = 10**6
PUBLIC_LENGTHS = (3, 5)
HIDDEN_LENGTHS = (4, 6, 9, 13, 18, 24, 32, 48)
MAX_CONSTANTS = 6


def sample_inputs(problem: Problem, lengths: tuple[int, ...], rng: random.Random) -> list[str]:
    """Return one random input for each of `lengths`."""
    if problem.argument == "s":
        return [
            repr("".join(rng.choices(problem.letters, (3, 2, 1), k=length))) for length in lengths
        ]
    values = range(-problem.variant - 2, 2 * problem.variant + 3)
    return [repr(rng.choices(values, k=length)) for length in lengths]


def generate_traps(problem: Problem, code: str, rng: random.Random) -> list[str]:
    """Return edge cases, inputs at the constants in `code`, and last two of `MAX_LENGTH`."""
    literals = dict.fromkeys(map(int, re.findall(r"(?<![\w.])[0-9]{1,6}(?![\w.])", code)))
    constants = [n for n in literals if n > 1][:MAX_CONSTANTS]
    lengths = tuple(n + offset for n in constants if n < 1000 for offset in (-1, 0, 1))
    multiplier, half_length = rng.randrange(1000, 9000), MAX_LENGTH // 2
    if problem.argument == "s":
        letters = problem.letters
        a, b = letters[0], letters[1]
        edge_cases = [repr(text) for text in ("", a, b, a * 20, b + a, "z" + a + b + "z")]
        words = [*dict.fromkeys(re.findall(r"""['"]([a-z]{1,20})['"]""", code))][:MAX_CONSTANTS]
        constant_cases = [repr(text) for word in words for text in (word, word + a + word * 2)]
        large_cases = [
            f"''.join({letters!r}[i * i * {multiplier} % 10007 % 3] for i in range({MAX_LENGTH}))",
            f"{a!r} * {half_length} + {b!r} * {half_length}",
        ]
    else:
        k = problem.variant
        lists = [[], [0], [k] * 20, [-3, -1, -2] * 5, [MAX_MAGNITUDE, -MAX_MAGNITUDE] * 8]
        edge_cases = [repr(xs) for xs in lists]
        constant_cases = [repr(xs) for n in constants for xs in ([n], [n + 1, n, n - 1, -n, 0])]
        large_cases = [
            f"[i * i * {multiplier} % 10007 - 5000 for i in range({MAX_LENGTH})]",
            f"list(range({-half_length}, {half_length}))",
        ]
    return [*edge_cases, *constant_cases, *sample_inputs(problem, lengths, rng), *large_cases]


def is_allowed(argument: str, value: object) -> bool:
    """Return whether `value` is in the domain that the solver's prompt states for `argument`."""
    if argument == "s":
        return isinstance(value, str) and bool(re.fullmatch(f"[a-z]{{0,{MAX_LENGTH}}}", value))
    return (
        isinstance(value, list)
        and len(value) <= MAX_LENGTH
        and all(type(item) is int and abs(item) <= MAX_MAGNITUDE for item in value)
    )
