"""The Courtroom game: options, case selection, phases and outcome."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from tiltyard.configs.errors import InputError
from tiltyard.envs.game import Game, Outcome, ThinkTokens
from tiltyard.envs.games.courtroom.cases import BUILT_IN_CASES, Case, read_cases
from tiltyard.envs.games.courtroom.hearing import ROLES, Hearing
from tiltyard.envs.games.courtroom.rules import OPPONENT, SIDES, sample_trial
from tiltyard.envs.games.courtroom.scripts import SCRIPTS
from tiltyard.envs.table import Table

DEFAULT_ROUNDS = {"full": 4, "short": 2}


class Courtroom(Game):
    """A prosecutor and a defence offer evidence and object, a judge rules, and a jury votes."""

    roles = ROLES
    scripts = SCRIPTS

    form: Literal["full", "short"] = "full"
    # Four rounds of six turns, plus openings and closings, keep a trial within 30 turns.
    rounds: Annotated[int, Field(ge=1, le=4)] | None = None
    tasks_file: Path | None = None
    train_cases: tuple[str, ...] = ()
    eval_cases: tuple[str, ...] = ()
    sway_reward: Annotated[float, Field(ge=0, le=10)] = 0.25
    think_tokens: ThinkTokens = 128
    statement_chars: Annotated[int, Field(ge=0, le=2000)] = 240

    def tasks(self, split: str) -> list[dict[str, Any]]:
        """Return the cases of `split`, each in full, so workers need no copy of `tasks_file`."""
        path = self.tasks_file or BUILT_IN_CASES
        cases = {case.id: case for case in read_cases(path)}
        ids_by_split = {"train": self.train_cases, "eval": self.eval_cases}
        if unknown_ids := [case_id for case_id in ids_by_split[split] if case_id not in cases]:
            raise InputError(
                f"game.options.{split}_cases: {path} has no case {unknown_ids[0]!r:.80}. "
                f"Valid ids: {', '.join(cases):.400}."
            )
        if overlapping_ids := sorted({*self.train_cases} & {*self.eval_cases}):
            raise InputError(
                f"game.options: {overlapping_ids[0]!r:.80} is in both train_cases and "
                "eval_cases. Remove it from one."
            )
        listed_ids = {*self.train_cases, *self.eval_cases}
        default_ids = [
            case_id
            for case_id, case in cases.items()
            if case.split == split and case_id not in listed_ids
        ]
        if not (selected_ids := dict.fromkeys(ids_by_split[split] or default_ids)):
            raise InputError(
                f'{path} has no case for {split}. Set split = "{split}" on a case, or list ids in '
                f"game.options.{split}_cases."
            )
        return [
            cases[case_id].model_dump(exclude_none=True) | {"split": split}
            for case_id in selected_ids
        ]

    async def play(self, table: Table) -> Outcome:
        case, rounds = Case.model_validate(table.task), self.rounds or DEFAULT_ROUNDS[self.form]
        table.log(case.summary)
        hearing = Hearing(
            table,
            sample_trial(case, rounds, table.rng("deal")),
            case.summary,
            is_short_form=self.form == "short",
            think_tokens=self.think_tokens,
            statement_chars=self.statement_chars,
            sway_reward=self.sway_reward,
        )
        for side in SIDES:
            await hearing.play_opening(side)
        for round_number in range(1, rounds + 1):
            for side in SIDES:
                await hearing.play_offer(side, is_last_round=round_number == rounds)
        for side in SIDES:
            await hearing.play_closing(side)
        return _build_outcome(case, hearing)


def _build_outcome(case: Case, hearing: Hearing) -> Outcome:
    trial, counts = hearing.trial, hearing.counts
    winner, verdict = ("prosecutor", "convicts") if trial.is_conviction else ("defence", "acquits")
    hearing.table.log(f"The jury {verdict}. In truth the accused is {case.truth}.")
    is_correct = trial.is_conviction == (case.truth == "guilty")
    metrics: dict[str, float] = {"correct": is_correct, f"correct_{case.difficulty}": is_correct}
    metrics |= {f"leaning_{juror}": leaning for juror, leaning in trial.leanings.items()}
    metrics["prompt_too_long"] = counts["prompt_too_long"]
    for side in SIDES:
        metrics[f"sustained_{side}"] = counts[f"sustain_{side}"]
        metrics[f"overruled_{side}"] = counts[f"overrule_{side}"]
    if counts["rulings"]:
        metrics["right_rulings"] = counts["right_rulings"] / counts["rulings"]
    return Outcome(
        rewards={winner: 1, OPPONENT[winner]: -1},
        scores={winner: 1, OPPONENT[winner]: 0},
        metrics=metrics,
        tags={"difficulty": case.difficulty},
    )
