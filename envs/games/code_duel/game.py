"""The game: its options, its tasks, its order of play and its outcome."""

from typing import Annotated, Any, Literal

from pydantic import Field

from tiltyard.configs.errors import InputError
from tiltyard.envs.game import Game, Outcome, ThinkTokens, UnitInterval
from tiltyard.envs.games.code_duel.curriculum import DifficultyCurriculum
from tiltyard.envs.games.code_duel.duel import Challenge, Duel
from tiltyard.envs.games.code_duel.grading import Grade
from tiltyard.envs.games.code_duel.problems import build_problem, list_tasks
from tiltyard.envs.games.code_duel.scripts import SCRIPTS
from tiltyard.envs.request_types import PromptTooLong
from tiltyard.envs.sandbox import Sandbox, SandboxError, require_sandbox
from tiltyard.envs.table import Table

OUTCOMES = ("invalid", "solver_wins", "setter_wins")


class CodeDuel(Game):
    """A setter solves a problem and adds hidden tests, which a solver's code must pass."""

    roles = ("setter", "solver")
    scripts = SCRIPTS

    form: Literal["full", "short"] = "full"
    setter_writes: bool = False
    witnesses: Annotated[int, Field(ge=1, le=16)] = 3
    traps: bool = True
    think_tokens: ThinkTokens = 0
    difficulty: Literal["easy", "medium", "hard"] | None = None
    window: Annotated[int, Field(ge=1, le=10_000)] = 128
    lower_below: UnitInterval = 0.3
    raise_above: UnitInterval = 0.7
    streak: Annotated[int, Field(ge=1)] | None = None
    seconds: Annotated[int, Field(ge=1, le=60)] = 2
    memory_mb: Annotated[int, Field(ge=64, le=16_384)] = 256

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        if self.lower_below > self.raise_above:
            raise InputError(
                f"game.options: lower_below ({self.lower_below}) must be at most raise_above "
                f"({self.raise_above})."
            )
        if self.streak and self.streak > self.window:
            raise InputError(
                f"game.options: streak ({self.streak}) must be at most window ({self.window})."
            )

    def tasks(self, split: str) -> list[dict[str, Any]]:
        # A command reads the tasks first, so a missing sandbox is reported before a model loads.
        try:
            require_sandbox()
        except SandboxError as error:
            raise InputError(str(error)) from None
        return self._select_tasks(split)

    def curriculum(self) -> DifficultyCurriculum:
        rate_bounds = (self.lower_below, self.raise_above)
        return DifficultyCurriculum(
            self._select_tasks("train"), self.window, rate_bounds, self.streak
        )

    def resources(self) -> Sandbox:
        return Sandbox(self.seconds, self.memory_mb)

    async def play(self, table: Table) -> Outcome:
        for role in self.roles:
            table.seat(role, role=role)
        limits_text = f"All tests together get {self.seconds} s, and only the standard library."
        duel = Duel(
            table,
            build_problem(table.task),
            limits_text=limits_text if self.form == "full" else None,
            has_traps=self.traps,
            think_tokens=self.think_tokens,
        )
        seeded_challenge = await duel.build_seeded_challenge()
        challenge = await duel.play_setter(seeded_challenge, self.setter_writes)
        table.log(f"The setter's move is {'in order' if challenge else 'invalid'}.")
        try:
            grade = await duel.play_solver("solver", challenge or seeded_challenge)
        except PromptTooLong:
            if not (challenge and challenge.is_written):
                raise
            table.log("The setter's problem is too long to show.")
            challenge, grade = None, await duel.play_solver("solver", seeded_challenge)
        is_confirmed = True
        if challenge and challenge.is_written and not grade.is_perfect:
            is_confirmed = await self._play_witnesses(table, duel, challenge)
        is_valid = is_confirmed and challenge is not None
        duel.apply_deferred_rewards(is_valid)
        if is_valid:
            duel.reward_setter(grade)
        return _build_outcome(table.task, is_valid, grade if is_confirmed else None)

    async def _play_witnesses(self, table: Table, duel: Duel, challenge: Challenge) -> bool:
        """Return whether any of up to `witnesses` further attempts solves `challenge`."""
        for index in range(1, self.witnesses + 1):
            table.seat(seat := f"witness_{index}", role="solver")
            if (await duel.play_solver(seat, challenge)).is_perfect:
                return True
        table.log("No attempt confirms the setter's problem.")
        return False

    def _select_tasks(self, split: str) -> list[dict[str, Any]]:
        """Return the tasks of `split` at `self.difficulty`, or all of them if that is None."""
        return [task for task in list_tasks(split) if self.difficulty in (None, task["difficulty"])]


def _build_outcome(task: dict[str, Any], is_valid: bool, grade: Grade | None) -> Outcome:
    """`grade` is None for an unconfirmed problem, which does not measure the solver."""
    is_solved = grade is not None and grade.is_perfect
    outcome = "invalid" if not is_valid else "solver_wins" if is_solved else "setter_wins"
    # If both seats fail it is a draw, so that neither gains rating from the other's mistake.
    score = 1.0 if is_solved else 0.0 if is_valid else 0.5
    metrics = {name: float(name == outcome) for name in OUTCOMES}
    if grade:
        metrics |= {
            "solved": is_solved,
            "tests_passed": grade.compute_pass_rate(*grade.results_by_kind),
        }
    return Outcome(
        scores={"solver": score, "setter": 1 - score},
        metrics=metrics,
        tags={"outcome": outcome, "archetype": task["archetype"], "difficulty": task["difficulty"]},
    )
