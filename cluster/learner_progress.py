"""Which learners hang, and which only wait for them in a collective."""

from collections.abc import Sequence
from dataclasses import dataclass

from tiltyard.cluster.rule_watchdog import RuleCall

# Loading has no micro-batches to count, so its limit is this multiple of `learner.stall_seconds`.
LOAD_STALL_FACTOR = 4


@dataclass(frozen=True)
class LearnerProgress:
    """A snapshot of one learner. It differs from the previous one only if the learner advanced."""

    is_computing: bool = False
    call_count: int = 0
    """Calls that have finished on its compute thread."""
    micro_batch_count: int = 0
    collective_count: int = 0
    """Collectives that it has entered, including one that it waits in."""
    rule_call: RuleCall | None = None


def find_hung_learners(progress: Sequence[LearnerProgress]) -> list[int]:
    """Return the indices of the learners that block the rest, given that none is advancing.

    All learners enter the same collectives in the same order, so one that has entered more than
    another is waiting for it. If all wait in the same collective, all are returned.
    """
    positions = [(learner.collective_count, not learner.is_computing) for learner in progress]
    return [index for index, position in enumerate(positions) if position == min(positions)]
