"""Detects a user's credit rule that does not return, and names it."""

import asyncio
import logging
import math
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from tiltyard.learner.credit.rule import CreditRule
from tiltyard.orchestrator.supervisor import Supervisor
from tiltyard.records.rewards import Siblings
from tiltyard.rollout.watchdog import DEBUGGER_MODULES

POLL_SECONDS = 0.25
WARNING_SECONDS = 30
# A run that is stopping waits this long for one call, or twice as long as the slowest earlier one.
STOP_TIMEOUT_SECONDS = 10

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RuleCall:
    """A call in progress. Two snapshots of the same call are equal."""

    name: str
    start_time: float
    max_previous_seconds: float
    stack: str = field(default="", compare=False)

    def describe(self, seconds: float) -> str:
        return f"The credit rule {self.name} has not returned for {seconds:g} s.\n{self.stack}"


class RuleTracker:
    """Records the call in progress on the learner's thread, for other threads to read."""

    def __init__(self) -> None:
        self._call: RuleCall | None = None
        self._thread_id, self._max_seconds = 0, 0.0

    def wrap_rule(self, name: str, rule: CreditRule) -> CreditRule:
        def call_rule(siblings: Siblings) -> Sequence[Sequence[float]]:
            self._thread_id, start_time = threading.get_ident(), time.monotonic()
            self._call = RuleCall(name, start_time, self._max_seconds)
            try:
                return rule(siblings)
            finally:
                self._call = None
                self._max_seconds = max(self._max_seconds, time.monotonic() - start_time)

        return call_rule

    def get_call(self) -> RuleCall | None:
        """Return the call in progress, unless a debugger holds it."""
        if not (call := self._call):
            return None
        frame = sys._current_frames()[self._thread_id]
        modules = (caller.f_globals.get("__name__") for caller, _ in traceback.walk_stack(frame))
        if any(module in DEBUGGER_MODULES for module in modules):
            return None
        return replace(call, stack="".join(traceback.format_stack(frame, limit=8)).rstrip())


async def wait_for_hung_rule(
    get_call: Callable[[], RuleCall | None],
    supervisor: Supervisor,
    timeout_seconds: float = math.inf,
) -> str:
    """Return a description of a call that exceeds `timeout_seconds`, or that blocks a stop."""
    call, poll_count = None, 0
    while True:
        # Counted in sleeps, so that time in which this process was suspended is left out.
        await asyncio.sleep(POLL_SECONDS)
        previous_call, call = call, get_call()
        if not call or call != previous_call:
            poll_count = 0
            continue
        poll_count += 1
        seconds = poll_count * POLL_SECONDS
        stop_timeout_seconds = max(STOP_TIMEOUT_SECONDS, 2 * call.max_previous_seconds)
        if seconds >= timeout_seconds or (
            supervisor.is_interrupted and seconds >= stop_timeout_seconds
        ):
            return call.describe(seconds)
        if poll_count == round(WARNING_SECONDS / POLL_SECONDS):
            logger.warning(call.describe(seconds))
