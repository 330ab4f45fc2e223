"""`tiltyard check`: plays a game in other processes, so that no game can hang the command."""

import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tiltyard.checker.conformance import ALTERNATIVE_ORDERS
from tiltyard.checker.episode_diff import describe_difference
from tiltyard.checker.prefix_stats import format_sharing_ratios
from tiltyard.checker.random_host import ContractViolation
from tiltyard.checker.subprocess_main import (
    FINDINGS_FILE,
    LOCATION_FILE,
    REQUEST_FILE,
    STACK_FILE,
    CheckRequest,
    Findings,
)
from tiltyard.configs.errors import InputError, RunError

MAX_TIMEOUT_SECONDS = 86_400
# One thread's frames from the innermost down to the event loop that runs the game.
GAME_FRAMES_PATTERN = re.compile(r'(?:  File .*\n)+?(?=  File ".*asyncio.events\.py")')

# Runs the check as `_launch_subprocess` does. scripts/survey-bridges has a faster one.
Launch = Callable[[Path, dict[str, str]], int]


def _launch_subprocess(directory: Path, environment: dict[str, str]) -> int:
    """Run `subprocess_main` on `directory` with the extra `environment`. Return its exit status."""
    program = "from tiltyard.checker.subprocess_main import main; main()"
    with (directory / "errors").open("wb") as stderr:
        return subprocess.call(
            [sys.executable, "-P", "-c", program, directory],
            env=os.environ | environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=stderr,
        )


def check_game(request: CheckRequest, launch: Launch = _launch_subprocess) -> str:
    """Check the game of `request`, and return a summary of what was checked.

    Raise `RunError` for a contract violation, and `InputError` if the game cannot be loaded.
    """
    if request.episode_count < 1 or not 0 < request.timeout_seconds <= MAX_TIMEOUT_SECONDS:
        raise InputError(
            f"Pass --episodes above 0, and --seconds above 0 and up to {MAX_TIMEOUT_SECONDS}. "
            f"Got {request.episode_count} and {request.timeout_seconds:g}."
        )
    findings = _run_check_process(request, launch, hash_seed=1)
    second_findings = _run_check_process(
        replace(request, episode_count=len(findings.compared_episodes)), launch, hash_seed=2
    )
    for (location, expected), actual in zip(
        findings.compared_episodes.items(), second_findings.compared_episodes.values(), strict=True
    ):
        if evidence := describe_difference(expected, actual):
            fix = (
                "Sort each set before you use its order, and use no hash() or id(). Sample nothing "
                "at import or in tasks() without a fixed seed."
            )
            raise _create_violation_error(
                request, location, ContractViolation("differs in another process", evidence, fix)
            )
    return _format_summary(request, findings)


def _run_check_process(request: CheckRequest, launch: Launch, hash_seed: int) -> Findings:
    """Run the check in a subprocess, and raise unless the game passes."""
    with tempfile.TemporaryDirectory(prefix="tiltyard-check-") as directory_name:
        directory = Path(directory_name)
        (directory / REQUEST_FILE).write_bytes(pickle.dumps(request))
        environment = {"PYTHONHASHSEED": str(hash_seed), "PYTHONPATH": os.pathsep.join(sys.path)}
        exit_status = launch(directory, environment)
        if not (directory / FINDINGS_FILE).exists():
            raise _diagnose_exit(request, directory, exit_status)
        findings: Findings | InputError = pickle.loads((directory / FINDINGS_FILE).read_bytes())
    if isinstance(findings, InputError):
        raise findings
    if findings.violation:
        raise _create_violation_error(request, findings.location, findings.violation)
    return findings


def _diagnose_exit(
    request: CheckRequest, directory: Path, exit_status: int
) -> InputError | RunError:
    """Return the error for a subprocess that exited without writing `FINDINGS_FILE`."""
    stack, stderr, location = (
        path.read_text("utf-8", "replace") if path.exists() else ""
        for path in (directory / STACK_FILE, directory / "errors", directory / LOCATION_FILE)
    )
    output_excerpt = (stack[:2000] or stderr[-2000:]).rstrip()
    if not location:
        return InputError(
            f"Loading {request.game_name} hung or ended its process (status {exit_status}). "
            "Correct what the game does at import, in tasks(), in curriculum() and in "
            f"resources().\n{output_excerpt}"
        )
    if not stack.startswith("Timeout"):
        evidence = f"It ended its process, with status {exit_status}.\n{output_excerpt}".rstrip()
        fix = "Run code that can exit or crash in a subprocess."
        return _create_violation_error(
            request, location, ContractViolation("crashes", evidence, fix)
        )
    frames_match = GAME_FRAMES_PATTERN.search(stack)
    blocking_stack = frames_match[0].rstrip() if frames_match else output_excerpt
    evidence = (
        f"After {request.timeout_seconds:g} s it was blocking the event loop at:\n{blocking_stack}"
    )
    fix = "Make that loop end, or move a slow call to asyncio.to_thread and raise --seconds."
    return _create_violation_error(
        request, location, ContractViolation("never ends", evidence, fix)
    )


def _create_violation_error(
    request: CheckRequest, location: str, violation: ContractViolation
) -> RunError:
    return RunError(
        f"{request.game_name} {violation.cause} ({location}).\n"
        f"{violation.evidence}\nFix: {violation.fix}"
    )


def _format_summary(request: CheckRequest, findings: Findings) -> str:
    task_clause = f" on {len(findings.task_ids):,} tasks" if findings.task_ids else ""
    order_sentence = (
        f"The {findings.simultaneous_episode_count:,} with simultaneous asks were the same in "
        f"{len(ALTERNATIVE_ORDERS)} more orders of arrival."
        if findings.simultaneous_episode_count
        else "None had simultaneous asks, so no order of arrival was tried."
    )
    secret_sentence = (
        f"None of {findings.secret_count:,} secrets reached a seat that may not know it."
        if findings.secret_count
        else "No secret was declared with table.secret, so no leak was looked for."
    )
    lines = (
        f"{request.game_name} passed: {request.episode_count:,} episodes{task_clause}, "
        f"with {findings.request_count:,} asks.",
        f"Each ended within {request.timeout_seconds:g} s, with finite rewards for known seats.",
        f"Each was the same when replayed, and the first {len(findings.compared_episodes)} "
        "in another process.",
        order_sentence,
        secret_sentence,
        *format_sharing_ratios(findings.prompts),
    )
    return "\n  ".join(lines)
