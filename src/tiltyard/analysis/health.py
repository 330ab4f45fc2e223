"""Diagnoses a run from its records."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator

from tiltyard.analysis.charts import get_family_keys
from tiltyard.analysis.log_reader import Row
from tiltyard.analysis.run_reader import RunReader
from tiltyard.configs.schema import LearnerConfig
from tiltyard.records import findings
from tiltyard.records.checksums import format_damage
from tiltyard.records.error_signature import ErrorSignature
from tiltyard.records.findings import (
    MIN_OFFER_COUNT,
    MIN_TURN_COUNT,
    RECENT_STEPS,
    Finding,
    get_values,
)

POLICY_TURNS_SQL = """
    FROM turns SEMI JOIN (FROM episodes WHERE split = 'train') USING (episode_id)
    WHERE starts_with(player, 'policy:')
"""
CHOICE_COUNTS_SQL = f"""
    SELECT role, choice, count(*) AS offer_count, bool_or(reply = choice) AS is_chosen
    FROM (SELECT role, reply, unnest(choices) AS choice {POLICY_TURNS_SQL})
    GROUP BY ALL HAVING offer_count >= {MIN_OFFER_COUNT}
"""
# The mean negative log-prob of the sampled replies estimates the entropy per reply.
REPLY_ENTROPY_SQL = f"""
    SELECT player, -avg(list_sum(logprobs)) AS nats {POLICY_TURNS_SQL}
    AND len(logprobs) > 0 AND len(choices) IS DISTINCT FROM 1
    GROUP BY player HAVING count(*) >= {MIN_TURN_COUNT}
"""
ERRORS_SQL = """
    SELECT error FROM episodes WHERE status = ? GROUP BY error ORDER BY max(episode_id) DESC
"""
MAX_DISPLAYED_ERRORS = 5


def diagnose_run(run: RunReader, now: float | None = None) -> list[Finding]:
    """Return the findings of `run`, most severe first. `now` is in seconds since the epoch."""
    results = [
        *_check_state(run, now or time.time()),
        *_check_drops(run),
        *_check_updates(run),
        *findings.find_faulty_replies(run.recent_rows),
    ]
    if run.step >= RECENT_STEPS:
        results += [
            *_check_entropy(run),
            *_check_choices(run),
            *(
                findings.check_signal(policy, run.recent_rows)
                for policy in _get_labels(run, "updates")
            ),
            findings.check_starvation(
                run.recent_rows, run.config.get("rollout", {}).get("max_staleness") == 0
            ),
        ]
    return [finding for finding in results if finding]


def _check_state(run: RunReader, now: float) -> Iterator[Finding | None]:
    if run.info.get("state") == "failed":
        yield findings.describe_failure(run.info.get("error"))
    if run.info.get("state") == "running":
        yield findings.check_stall(
            now - run.modified_time, max(get_values(run.recent_rows, "seconds/step"), default=0)
        )
    if damage := run.find_damage():
        yield Finding(
            "damage",
            "Some of the run's files are damaged",
            f"{format_damage(damage)}.",
            "They were deleted or truncated after a checkpoint, so the figures omit their data.",
            "Restore them from a backup or the mirror.",
        )


def _check_drops(run: RunReader) -> Iterator[Finding]:
    """Yield a finding per drop status. Covers all steps, as one crash shows a bug in the game."""
    counts_by_status: dict[str, Counter[int]] = defaultdict(Counter)
    for status in _get_labels(run, "dropped"):
        series = run.metrics[f"dropped/{status}"]
        counts_by_status[status].update(
            dict(zip(series.steps.tolist(), series.values, strict=True))
        )
    for row in run.evaluations:
        for key in get_family_keys(row, "dropped"):  # A baseline's name precedes the status.
            counts_by_status[key.rpartition("/")[2]][row["step"]] += row[key]
    for status, counts in counts_by_status.items():
        if steps := sorted(+counts):
            evidence = f"The run has lost {counts.total():,.0f}, the last at step {steps[-1]}."
            yield findings.describe_drops(status, evidence, _get_last_errors(run, status, steps))


def _get_last_errors(run: RunReader, status: str, steps: list[int]) -> str:
    """Return the distinct tracebacks with `status` that are recorded in the last two of `steps`.

    The Parquet files lag behind the logs, and the newest file may end in the middle of a step.
    """
    last_recorded_step = _get_last_recorded_step(run)
    errors: dict[ErrorSignature, str] = {}
    for step in [step for step in steps if step <= last_recorded_step][:-3:-1]:
        for row in run.query(ERRORS_SQL, [status], steps=(step, step)):
            error = str(row["error"])
            errors.setdefault(ErrorSignature.from_error(status, error), error)
    return (
        "\n\n".join(list(errors.values())[:MAX_DISPLAYED_ERRORS])
        or "The traceback is not in the records yet. `tiltyard train` has printed it."
    )


def _check_updates(run: RunReader) -> Iterator[Finding | None]:
    max_mismatch = run.config.get("learner", {}).get("max_gap", LearnerConfig().max_gap)
    for policy in _get_labels(run, "gap_mean"):
        yield findings.check_logprob_mismatch(
            policy, run.metrics[f"gap_mean/{policy}"].values.tolist(), max_mismatch, check_count=1
        )
    for policy in _get_labels(run, "skipped"):
        yield findings.check_skipped_steps(policy, run.recent_rows)
    for policy in _get_labels(run, "outlier_return"):
        series = run.metrics[key := f"outlier_return/{policy}"]
        pairs = zip(series.steps.tolist(), series.values.tolist(), strict=True)
        yield findings.check_outliers(policy, [{"step": step, key: value} for step, value in pairs])


def _check_entropy(run: RunReader) -> Iterator[Finding | None]:
    # The learner skips turns with no advantage, so after a full collapse it logs no entropy.
    reply_entropy = {row["player"]: row["nats"] for row in _query_recent(run, REPLY_ENTROPY_SQL)}
    for policy in _get_labels(run, "updates"):
        if entropy := findings.get_lowest_entropy(policy, run.recent_rows):
            yield findings.check_entropy(policy, *entropy)
        elif f"policy:{policy}" in reply_entropy:
            yield findings.check_entropy(policy, reply_entropy[f"policy:{policy}"], "reply")


def _check_choices(run: RunReader) -> Iterator[Finding]:
    rows = _query_recent(run, CHOICE_COUNTS_SQL)
    return findings.find_untried_choices(
        {(row["role"], row["choice"]): row["offer_count"] for row in rows},
        {(row["role"], row["choice"]) for row in rows if row["is_chosen"]},
    )


def _get_labels(run: RunReader, family: str) -> list[str]:
    """Return the roles, policies or statuses that follow `family/` in the metric keys."""
    return sorted(key.partition("/")[2] for key in run.metrics if key.startswith(f"{family}/"))


def _get_last_recorded_step(run: RunReader) -> int:
    return min(
        run.step, max((record_file.last_step for record_file in run.record_files), default=-1)
    )


def _query_recent(run: RunReader, sql: str) -> list[Row]:
    last_step = _get_last_recorded_step(run)
    return (
        run.query(sql, steps=(last_step - RECENT_STEPS + 1, last_step))
        if last_step >= RECENT_STEPS
        else []
    )
