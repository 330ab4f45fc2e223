"""Health measurements and their findings, shared by the training loop, dashboard and reports.

Each `check_*` function returns a `Finding` if its measurement crosses the threshold, else None.
`rows` are the latest lines of `metrics.jsonl`, oldest first, and at most `RECENT_STEPS` of them.
"""

import itertools
import operator
import statistics
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta

# A policy may start badly and recover within a few steps, so trends cover this many steps.
RECENT_STEPS = 10
# In nats. Below this, one of two choices has a probability above 99%.
MIN_ENTROPY = 0.05
# A choice that is offered this many times should be sampled at least once.
MIN_OFFER_COUNT = 300
MAX_DISPLAYED_CHOICES = 5
MIN_SIGNAL_FRACTION = 0.1
MAX_FAULTY_FRACTION = 0.1
MIN_TURN_COUNT = 50
MAX_MISMATCH_CHECKS = 3
MAX_WAITING_FRACTION = 0.75
STALL_SECONDS = 600
STALL_STEPS = 5

MetricRows = Sequence[Mapping[str, float]]

DROP_ADVICE = {
    "crash": (
        "The game raised an error, or returned an outcome that cannot be used.",
        "Fix the game where the traceback points. `tiltyard check` plays it with no model.",
    ),
    "timeout": (
        "The game waited too long for something other than the engine.",
        "Fix what it waits for, or raise rollout.timeout_seconds.",
    ),
    "blocked": (
        "The game computed or slept without an await, which blocks every game on its worker.",
        "Move that call to asyncio.to_thread, or raise rollout.block_seconds.",
    ),
    "too_many_asks": (
        "The game has a loop that the players can keep going.",
        "End it with Outcome(truncated=True), or raise rollout.max_asks.",
    ),
}


@dataclass(frozen=True)
class Finding:
    key: str
    """The kind of fault. Not unique: a run can have one finding of a kind per role."""
    title: str
    evidence: str
    cause: str
    fix: str
    detail: str | None = None
    """Verbatim text, such as a traceback."""

    def __str__(self) -> str:
        return f"{self.evidence} {self.cause} {self.fix}" + f"\n{self.detail}" * bool(self.detail)


def get_values(rows: MetricRows, key: str) -> list[float]:
    """Return the values of `key` in those `rows` that have a number for it."""
    return [row[key] for row in rows if isinstance(row.get(key), int | float)]


def get_labels(rows: MetricRows, family: str) -> list[str]:
    """Return the roles, policies or statuses that follow `family/` in the keys of `rows`."""
    prefix = f"{family}/"
    return sorted(
        {key.removeprefix(prefix) for row in rows for key in row if key.startswith(prefix)}
    )


def get_lowest_entropy(policy: str, rows: MetricRows) -> tuple[float, str] | None:
    """Return the lower mean entropy of `policy` and its unit, if enough `rows` have one."""
    entropies = [
        (statistics.fmean(values), unit)
        for name, unit in [("entropy", "choice"), ("text_entropy", "token")]
        if len(values := get_values(rows, f"{name}/{policy}")) >= RECENT_STEPS / 2
    ]
    return min(entropies, default=None)


def check_entropy(policy: str, nats: float, unit: str) -> Finding | None:
    """Check the mean entropy of `policy`, in `nats` per `unit`: "choice", "token" or "reply"."""
    if nats >= MIN_ENTROPY:
        return None
    bonus_keys = {"choice": "train.entropy and train.explore", "token": "train.text_entropy"}
    return Finding(
        "entropy_collapse",
        f"The entropy of {policy} has collapsed",
        f"Over {RECENT_STEPS} steps, the entropy of {policy} was {abs(nats):.3f} nats a {unit}: it "
        "nearly always gives a prompt the same reply.",
        "Large updates have locked in an early favorite, or its temperature is too low. That is "
        "harmless only if the game has one best reply and this is it.",
        f"Raise {bonus_keys.get(unit, 'train.explore, train.text_entropy')} or "
        "rollout.temperature, or lower train.learning_rate.",
    )


def find_untried_choices(
    offer_counts: Mapping[tuple[str, str], int], chosen: Container[tuple[str, str]]
) -> Iterator[Finding]:
    """Yield a finding for each role with a frequently offered choice that is not in `chosen`.

    The keys of `offer_counts` and the items of `chosen` are pairs of a role and a choice.
    """
    untried_choices = sorted(
        (role, -count, choice)
        for (role, choice), count in offer_counts.items()
        if count >= MIN_OFFER_COUNT and (role, choice) not in chosen
    )
    for role, entries in itertools.groupby(untried_choices, lambda entry: entry[0]):
        (_, negated_count, choice), *others = entries
        other_choices = ", ".join(
            f"{entry[2]!r:.80}" for entry in others[: MAX_DISPLAYED_CHOICES - 1]
        )
        yield Finding(
            "never_tried",
            f"{role} never tries a legal move",
            f"{role} never chose {choice!r:.80} in its last {-negated_count} chances"
            + (f", nor {other_choices}." if other_choices else "."),
            "The model gives that move almost no probability, so it cannot learn whether it pays.",
            "If it might, raise train.explore.",
        )


def check_signal(policy: str, rows: MetricRows) -> Finding | None:
    """Check the fraction of the turns of `policy` with an advantage, once `rows` is full."""
    fraction = sum(get_values(rows, f"signal/{policy}")) / RECENT_STEPS
    if len(rows) < RECENT_STEPS or fraction >= MIN_SIGNAL_FRACTION:
        return None
    return Finding(
        "no_signal",
        f"The groups of {policy} carry no signal",
        f"For {RECENT_STEPS} steps, {'nearly ' * bool(fraction)}every group gave {policy} equal "
        f"rewards, or no turns: {fraction:.1%} of its turns had an advantage.",
        "It learns only where a group's episodes end differently. The game is too hard or too "
        "easy for it, or it plays alike each time.",
        "Give partial rewards, or raise rollout.group_size or rollout.temperature.",
    )


def check_outliers(policy: str, rows: MetricRows) -> Finding | None:
    """Name the largest outlier among the returns of `policy` in `rows`."""
    key = f"outlier_return/{policy}"
    outlier_rows = [row for row in rows if get_values([row], key)]
    if not outlier_rows:
        return None
    row = max(outlier_rows, key=lambda row: abs(row[key]))
    return Finding(
        "outlier_return",
        f"A return of {policy} is an outlier",
        f"By step {row['step']:.0f}, {policy} had a return of {row[key]:g}, far beyond the other "
        "returns of its role.",
        "The game's reward has a bug or no bound. The return is left out of the running baseline, "
        "but it dominates the update of its step.",
        "Find the episode among the replays by its return, and correct or clip that reward.",
    )


def find_faulty_replies(rows: MetricRows) -> Iterator[Finding]:
    """Yield a finding for each role and kind of fault that is frequent among its replies."""
    for role in get_labels(rows, "turns"):
        role_rows = [row for row in rows if row.get(f"turns/{role}")]
        turn_counts = [row[f"turns/{role}"] for row in role_rows]
        if (turn_count := int(sum(turn_counts))) < MIN_TURN_COUNT:
            continue
        for family, describe_fault in [
            ("cut_off", _describe_cut_off),
            ("illegal", _describe_illegal_moves),
            ("reasoning_overrun", _describe_reasoning_overrun),
        ]:
            fractions = [row.get(f"{family}/{role}") or 0 for row in role_rows]
            if (fraction := statistics.fmean(fractions, turn_counts)) > MAX_FAULTY_FRACTION:
                yield describe_fault(role, fraction, turn_count)


def _describe_cut_off(role: str, fraction: float, turn_count: int) -> Finding:
    return Finding(
        "cut_off",
        f"The replies of {role} are cut off",
        f"{fraction:.0%} of the last {turn_count:,} replies of {role} were cut off at their token "
        "limit.",
        "The limit is too low for what the prompt asks, or the model is verbose. The game then "
        "scores half a reply.",
        "Raise the ask's max_tokens, or rollout.max_tokens where it sets none. Or ask for less.",
    )


def _describe_reasoning_overrun(role: str, fraction: float, turn_count: int) -> Finding:
    return Finding(
        "reasoning_overrun",
        f"The reasoning of {role} exceeds its budget",
        f"In {fraction:.0%} of its last {turn_count:,} turns, {role} was still reasoning at its "
        "token limit.",
        "The block is then closed by force, and an answer that is cut off after that is withheld.",
        "Raise the ask's think, which in built-in games is game.options.think_tokens.",
    )


def _describe_illegal_moves(role: str, fraction: float, turn_count: int) -> Finding:
    return Finding(
        "illegal",
        f"{role} makes illegal moves",
        f"The game marked {fraction:.0%} of the last {turn_count:,} turns of {role} as illegal.",
        "The model does not follow the format or the rules, so it learns those and not the game.",
        "Restrict the ask with choices, pattern or schema, or list the legal moves in the prompt.",
    )


def describe_drops(status: str, evidence: str, error: str | None) -> Finding:
    cause, fix = DROP_ADVICE.get(status, DROP_ADVICE["crash"])
    return Finding("dropped", f"Episodes are dropped: {status}", evidence, cause, fix, error)


def check_logprob_mismatch(
    policy: str, mismatches: Sequence[float], max_mismatch: float, check_count: int
) -> Finding | None:
    """Check whether the last `check_count` of `mismatches` all exceed `max_mismatch`."""
    if sum(not value <= max_mismatch for value in mismatches[-check_count:]) < check_count:
        return None
    return Finding(
        "gap",
        f"The sampler and the learner disagree about {policy}",
        f"The engine's log-probs for {policy} differ from the learner's by {mismatches[-1]:.3g} "
        f"a token, above learner.max_gap ({max_mismatch:g}). {MAX_MISMATCH_CHECKS} consecutive "
        "failed checks stop the run.",
        "The learner is not scoring what was sampled: the two compute in different ways, or with "
        "different weights.",
        'Try engine.kind = "local", if need be with model.dtype = "float32".',
    )


def check_skipped_steps(policy: str, rows: MetricRows) -> Finding | None:
    """Report the last of `rows` in which an update of `policy` was skipped."""
    if not (steps := [int(row["step"]) for row in rows if row.get(f"skipped/{policy}")]):
        return None
    return Finding(
        "not_finite",
        f"A step of {policy} was skipped",
        f"Step {steps[-1]}: the gradient of {policy} was not finite, so its weights stay as they "
        "were.",
        "An earlier update or a reward was too large.",
        "If this goes on, lower train.learning_rate.",
    )


def check_starvation(rows: MetricRows, is_synchronous: bool) -> Finding | None:
    """Check the fraction of a step during which the learner waited for groups."""
    waiting_seconds = get_values(rows, "seconds/waiting")
    step_seconds = get_values(rows, "seconds/step")
    if not (step_seconds and all(step_seconds) and len(waiting_seconds) == len(step_seconds)):
        return None
    # Not the mean: an attempt's first step waits for all of its games, however many workers play.
    fraction = statistics.median(map(operator.truediv, waiting_seconds, step_seconds))
    if fraction <= MAX_WAITING_FRACTION:
        return None
    idle_note = "At rollout.max_staleness = 0 it is also idle while the games are played."
    return Finding(
        "starved",
        "The learner is starved",
        f"In the median of {RECENT_STEPS} steps, the learner waited for groups {fraction:.0%} of "
        "the time.",
        f"Games take far longer to play than to learn from. {idle_note * is_synchronous}".strip(),
        "Raise rollout.workers, or rollout.max_staleness, which lets more groups play at once.",
    )


def check_stall(idle_seconds: float, max_step_seconds: float) -> Finding | None:
    """Check the time since a running run last wrote a file."""
    if idle_seconds <= max(STALL_SECONDS, STALL_STEPS * max_step_seconds):
        return None
    step_note = f" Its recent steps took at most {max_step_seconds:,.1f} s." * bool(
        max_step_seconds
    )
    return Finding(
        "silent",
        "The run has gone silent",
        f"It says that it is running, and has written nothing for "
        f"{timedelta(seconds=round(idle_seconds))}.{step_note}",
        "It was killed or lost its machine, or it waits for a node, a model or a very long game.",
        "Read the output of `tiltyard train`. If it has ended, the same command resumes the run. "
        "rollout.timeout_seconds and cluster.wait_minutes bound the waits.",
    )


def describe_failure(error: str | None) -> Finding:
    return Finding(
        "failed",
        "The run has failed",
        "Its last attempt ended with an error.",
        "The error below names the cause.",
        "Fix that error. The same command then resumes from the last checkpoint.",
        error,
    )
