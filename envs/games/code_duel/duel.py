"""One duel's moves: the setter's, and each attempt at its problem."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from tiltyard.envs.games.code_duel import inputs, prompts, replies
from tiltyard.envs.games.code_duel.grading import (
    MAX_DISPLAYED_LENGTH,
    NO_CODE_GRADE,
    SETTER_RUBRIC,
    SOLVER_RUBRIC,
    WIN_REWARD,
    Case,
    Grade,
    execute_code,
    grade_answers,
)
from tiltyard.envs.games.code_duel.problems import Problem
from tiltyard.envs.sandbox import ExecutionResult, SandboxError
from tiltyard.envs.table import Table


@dataclass(frozen=True)
class Challenge:
    """A problem as it is posed to a solver."""

    problem: Problem
    examples: prompts.Examples
    setter_inputs: list[str] = field(default_factory=list)
    is_written: bool = False
    """The setter wrote the problem, so its solution is untrusted."""
    validated_cases: list[Case] = field(default_factory=list)
    """A written problem's cases, except traps, with the answers on which it was validated."""


class Duel:
    def __init__(
        self,
        table: Table,
        seeded_problem: Problem,
        *,
        limits_text: str | None,
        has_traps: bool,
        think_tokens: int,
    ) -> None:
        """`limits_text` is part of the prompts. None selects the short form."""
        self._table, self._seeded_problem = table, seeded_problem
        self._limits_text, self._has_traps, self._think_tokens = (
            limits_text,
            has_traps,
            think_tokens,
        )
        self._public_inputs = inputs.sample_inputs(
            seeded_problem, inputs.PUBLIC_LENGTHS, table.rng("public")
        )
        self._hidden_inputs = inputs.sample_inputs(
            seeded_problem, inputs.HIDDEN_LENGTHS, table.rng("hidden")
        )
        # Built for the first attempt and reused, so a witness must pass what the solver failed.
        self._solver_cases: list[Case] = []
        # A written problem's rewards are deferred until the problem is known to be valid or not.
        self._deferred_rewards: list[Callable[[bool], None]] = []

    async def build_seeded_challenge(self) -> Challenge:
        self._table.secret(self._seeded_problem.solution)
        self._table.secret(self._hidden_inputs[-1])
        return Challenge(
            self._seeded_problem, await self._build_examples(self._seeded_problem, is_written=False)
        )

    async def play_setter(
        self, seeded_challenge: Challenge, setter_writes: bool
    ) -> Challenge | None:
        """Request and reward the setter's move. Return its challenge, or None if it is invalid."""
        argument = self._seeded_problem.argument
        prompt = prompts.build_setter_prompt(
            self._seeded_problem, seeded_challenge.examples, self._limits_text, setter_writes
        )
        view = {
            "statement": self._seeded_problem.statement,
            "argument": argument,
            "writes": setter_writes,
        }
        reply = await self._request_reply(
            "setter", prompt, replies.build_setter_pattern(argument, setter_writes), view
        )
        code, setter_inputs = replies.parse_code(reply), replies.parse_inputs(reply, argument)
        statement = (
            replies.parse_statement(reply) if setter_writes else self._seeded_problem.statement
        )
        self._add_reward(
            "setter",
            "inputs",
            bool(setter_inputs),
            setter_writes,
            illegal=not (code and setter_inputs and statement),
        )
        if not (code and statement):
            return None
        self._table.secret(reply, known_to="setter")
        challenge = replace(seeded_challenge, setter_inputs=setter_inputs)
        if setter_writes:
            problem = replace(self._seeded_problem, statement=statement, solution=code)
            challenge = Challenge(
                problem, await self._build_examples(problem, True), setter_inputs, True
            )
        cases = await self._build_cases("setter", challenge, code)
        grade = await self._grade_code("setter", code, cases)
        pass_rate = grade.compute_pass_rate(*grade.results_by_kind)
        if setter_writes:  # The code has only been compared with itself so far.
            challenge = replace(
                challenge, validated_cases=[case for case in cases if case.kind != "traps"]
            )
            pass_rate = grade.is_perfect and _is_well_formed(challenge, cases)
        self._add_reward("setter", "runs", grade.has_answers, setter_writes)
        self._add_reward("setter", "tests", pass_rate, setter_writes, details=grade.first_failure)
        return challenge if setter_inputs and pass_rate == 1 else None

    async def play_solver(self, seat: str, challenge: Challenge) -> Grade:
        """Request, grade and reward one attempt at `challenge` by `seat`."""
        problem = challenge.problem
        prompt = prompts.build_solver_prompt(problem, challenge.examples, self._limits_text)
        view = {"statement": problem.statement, "argument": problem.argument}
        reply = await self._request_reply(
            seat, prompt, replies.build_solver_pattern(problem.argument), view
        )
        grade = NO_CODE_GRADE
        if code := replies.parse_code(reply):
            self._solver_cases = self._solver_cases or await self._build_cases(
                seat, challenge, code
            )
            # A written solution can distinguish this execution from the previous one by its traps.
            if all(case in self._solver_cases for case in challenge.validated_cases):
                grade = await self._grade_code(seat, code, self._solver_cases)
            else:
                self._table.log("The setter's code has changed its answers, so nothing can pass.")
        self._add_reward(
            seat,
            "runs",
            grade.has_answers,
            challenge.is_written,
            illegal=not code,
            details=grade.first_failure,
        )
        for kind in grade.results_by_kind:
            self._add_reward(seat, kind, grade.compute_pass_rate(kind), challenge.is_written)
        if grade.is_perfect:
            self._table.reward(seat, WIN_REWARD, "win")
        self._table.log(f"The code of {seat} {'passes' if grade.is_perfect else 'fails'}.")
        return grade

    def apply_deferred_rewards(self, is_valid: bool) -> None:
        """Record the rewards that a written problem deferred. Unless `is_valid`, they are 0."""
        for apply_reward in self._deferred_rewards:
            apply_reward(is_valid)

    def reward_setter(self, solver_grade: Grade) -> None:
        """Add the rewards that depend on `solver_grade`. Call this only for a valid move."""
        has_caught_solver = (
            solver_grade.compute_pass_rate("public", "hidden") == 1
            and solver_grade.compute_pass_rate("setter") < 1
        )
        self._add_reward("setter", "catches", has_caught_solver)
        if not solver_grade.is_perfect:
            self._table.reward("setter", WIN_REWARD, "win")

    async def _request_reply(self, seat: str, prompt: str, pattern: str, view: object) -> str:
        """Return the text of the reply, which `pattern` restricts in the short form only."""
        return (
            await self._table.ask(
                seat,
                prompt,
                pattern=None if self._limits_text else pattern,
                think=self._think_tokens,
                view=view,
            )
        ).text

    async def _build_examples(self, problem: Problem, is_written: bool) -> prompts.Examples:
        """Return the public inputs with their answers, or [] if any is missing or too long."""
        answers = await self._compute_expected_answers(problem, self._public_inputs, is_written)
        displayable = [
            answer for answer in answers if answer and len(answer) <= MAX_DISPLAYED_LENGTH
        ]
        return (
            list(zip(self._public_inputs, displayable, strict=True))
            if displayable == answers
            else []
        )

    async def _build_cases(self, seat: str, challenge: Challenge, code: str) -> list[Case]:
        """Return all test cases of `challenge`, with traps that are generated for `code`."""
        inputs_by_kind = {
            "public": self._public_inputs,
            "hidden": self._hidden_inputs,
            "setter": challenge.setter_inputs,
        }
        if self._has_traps:
            inputs_by_kind["traps"] = inputs.generate_traps(
                self._seeded_problem, code, self._table.rng(f"traps for {seat}")
            )
        tests = [(kind, source) for kind in inputs_by_kind for source in inputs_by_kind[kind]]
        sources = [source for _, source in tests]
        answers = await self._compute_expected_answers(
            challenge.problem, sources, challenge.is_written
        )
        return [Case(*test, answer) for test, answer in zip(tests, answers, strict=True)]

    async def _compute_expected_answers(
        self, problem: Problem, input_sources: list[str], is_written: bool
    ) -> list[str | None]:
        result = await self._run_code("reference", problem.solution, input_sources)
        if result.error and not is_written:
            raise SandboxError(
                f"A built-in solution failed ({result.error}). Raise game.options.seconds or "
                "game.options.memory_mb."
            )
        return result.answers

    async def _grade_code(self, seat: str, code: str, cases: list[Case]) -> Grade:
        return grade_answers(
            cases, await self._run_code(seat, code, [case.input_source for case in cases])
        )

    async def _run_code(
        self, cache_key: str, code: str, input_sources: list[str]
    ) -> ExecutionResult:
        return ExecutionResult(
            **await self._table.once(
                cache_key, execute_code, self._table.resources, code, input_sources
            )
        )

    def _add_reward(
        self, seat: str, reason: str, fraction: float, is_deferred: bool = False, **options: Any
    ) -> None:
        """Reward `seat` with `fraction` of the rubric item `reason`, passing `options` on."""
        rubric = SETTER_RUBRIC if seat == "setter" else SOLVER_RUBRIC

        def apply_reward(is_valid: bool) -> None:
            self._table.reward(seat, rubric[reason] * fraction * is_valid, reason, **options)

        if is_deferred:
            self._deferred_rewards.append(apply_reward)
        else:
            apply_reward(True)


def _is_well_formed(challenge: Challenge, cases: list[Case]) -> bool:
    """Return whether a written problem's answers vary, match its examples and cover `cases`."""
    public_tests = [(case.input_source, case.expected) for case in cases if case.kind == "public"]
    has_varied_answers = len({case.expected for case in challenge.validated_cases}) > 1
    return (
        has_varied_answers
        and challenge.examples == public_tests
        and all(case.expected is not None for case in cases)
    )
