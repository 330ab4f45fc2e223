"""The state that a `Table` records during an episode, and the returns computed from it."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from tiltyard.envs.game import Outcome
from tiltyard.envs.request_types import Reply, Request, to_json

# Sums and variances of larger values could overflow float64.
MAX_MAGNITUDE = 1e100


@dataclass(frozen=True)
class RewardEntry:
    seat: str
    seat_turn: int | None
    """None if the reward belongs to the outcome instead of a turn."""
    value: float
    reason: str
    illegal: bool = False
    details: Any = None


@dataclass(frozen=True)
class ScoredOutcome:
    """A validated `Outcome`, with the return and the score of each seat."""

    returns: dict[str, float]
    scores: dict[str, float]
    metrics: dict[str, float]
    tags: dict[str, str]
    truncated: bool


# The append-only lists of `EpisodeState`.
LOG_FIELDS = (
    "requests",
    "reward_entries",
    "events",
    "chance_outcomes",
    "secrets",
    "calls",
    "round_start_indices",
)


@dataclass(frozen=True)
class Snapshot:
    """The state of the game and of its table at a call of `Table.mark`."""

    game_state_json: str
    log_lengths: dict[str, int]
    seats: dict[str, str]
    assigned_roles: frozenset[str]
    rng_states: dict[str, Any]

    @property
    def request_count(self) -> int:
        return self.log_lengths["requests"]


@dataclass
class EpisodeState:
    roles: Sequence[str]
    seats: dict[str, str] = field(default_factory=dict)
    """Maps each seat to its role."""
    assigned_roles: set[str] = field(default_factory=set)
    """The roles for which the game added seats with `Table.seat`."""
    requests: list[Request] = field(default_factory=list)
    replies: dict[tuple[str, int], Reply] = field(default_factory=dict)
    """Keyed by (seat, seat turn)."""
    reward_entries: list[RewardEntry] = field(default_factory=list)
    events: list[tuple[int, str, tuple[str, ...] | None]] = field(default_factory=list)
    """(Request count so far, text, seats to which it is visible or None for all)."""
    chance_outcomes: list[tuple[str, int, str]] = field(default_factory=list)
    """(Key, sampled index, `repr` of the sampled option)."""
    secrets: list[tuple[int, str, tuple[str, ...]]] = field(default_factory=list)
    """(Request count so far, text, seats that may know it from then on)."""
    calls: list[tuple[int, str, int, str]] = field(default_factory=list)
    """(Request count before the `Table.once` call, key, index under that key, JSON result)."""
    cached_calls: dict[tuple[str, int], str] = field(default_factory=dict)
    """JSON results from an earlier run of this episode, keyed by (key, index under that key)."""
    pending_call_count: int = 0
    round_start_indices: list[int] = field(default_factory=list)
    """The indices of the requests that were made while no other request was pending."""
    snapshots: list[Snapshot] = field(default_factory=list)
    faults: dict[object, Exception] = field(default_factory=dict)
    """Errors that the game may not have observed. Any one invalidates the outcome."""
    exit_stack: ExitStack = field(default_factory=ExitStack, compare=False)
    """Contexts that exit when the episode ends. A host plays the game inside this stack."""

    def add_snapshot(self, game_state_json: str, rng_states: dict[str, Any]) -> None:
        log_lengths = {name: len(getattr(self, name)) for name in LOG_FIELDS}
        assigned_roles = frozenset(self.assigned_roles)
        self.snapshots.append(
            Snapshot(game_state_json, log_lengths, dict(self.seats), assigned_roles, rng_states)
        )

    def create_branch(self, branch_turn: int) -> "EpisodeState":
        """Return the initial state of a branch that diverges at the request `branch_turn`.

        That is the state at the last snapshot before the request, or else an empty state.
        """
        cached_calls = {
            (key, call_index): result
            for request_count, key, call_index, result in self.calls
            if request_count <= branch_turn
        }
        snapshots = [
            snapshot for snapshot in self.snapshots if snapshot.request_count <= branch_turn
        ][-1:]
        branch = EpisodeState(self.roles, cached_calls=cached_calls, snapshots=snapshots)
        for snapshot in snapshots:
            branch.seats, branch.assigned_roles = dict(snapshot.seats), set(snapshot.assigned_roles)
            for name, length in snapshot.log_lengths.items():
                setattr(branch, name, getattr(self, name)[:length])
            turns = ((request.seat, request.seat_turn) for request in branch.requests)
            branch.replies = {turn: self.replies[turn] for turn in turns if turn in self.replies}
        return branch

    def get_role(self, seat: str) -> str:
        """Return the role of `seat`, or raise `ValueError` if there is no such seat.

        A role that is not in `assigned_roles` gets a seat of the same name on first use.
        """
        if seat not in self.seats:
            unassigned_roles = [role for role in self.roles if role not in self.assigned_roles]
            if seat not in unassigned_roles:
                raise ValueError(
                    f"There is no seat {seat!r}. The seats are "
                    f"{sorted({*self.seats, *unassigned_roles})}; "
                    "add others with table.seat(name, role=...)."
                )
            self.seats[seat] = seat
        return self.seats[seat]

    def apply_outcome(self, outcome: Outcome) -> ScoredOutcome:
        """Record the rewards of `outcome`, and compute each seat's return and score.

        Raise if the episode has `faults`, or if `outcome` is not valid for training.
        """
        for fault in self.faults.values():
            raise fault
        if not isinstance(outcome, Outcome):
            raise TypeError(f"play() must return an Outcome, not {type(outcome).__name__}.")
        if not self.assigned_roles:
            self.seats = {role: role for role in self.roles}
        for seat in (*outcome.rewards, *(outcome.scores or {})):
            self.get_role(seat)
        for seat, value in outcome.rewards.items():
            self.reward_entries.append(
                RewardEntry(seat, None, require_finite(value, f"{seat}'s reward"), "outcome")
            )
        returns = {
            seat: math.fsum(entry.value for entry in self.reward_entries if entry.seat == seat)
            for seat in self.seats
        }
        scores = _compute_default_scores(returns) if outcome.scores is None else outcome.scores
        if not set(scores.values()) <= {0, 0.5, 1}:
            raise ValueError(f"Scores must be 1, 0.5 or 0, but they are {dict(scores)}.")
        metrics = {
            str(key): require_finite(value, f"The metric {key}")
            for key, value in outcome.metrics.items()
        }
        tags = {str(key): str(value) for key, value in outcome.tags.items()}
        to_json([metrics, tags])
        float_scores = {seat: float(score) for seat, score in scores.items()}
        return ScoredOutcome(returns, float_scores, metrics, tags, bool(outcome.truncated))


def require_finite(value: float, description: str) -> float:
    """Return `value` as a float. If it is not finite, raise a `ValueError` with `description`."""
    if not math.isfinite(value):
        raise ValueError(f"{description} is {value}, but must be a finite number.")
    if abs(value) > MAX_MAGNITUDE:
        raise ValueError(
            f"{description} is {value:.3g}, but must be within ±{MAX_MAGNITUDE:g}. Scale it."
        )
    return float(value)


def is_zero_sum(first_return: float, second_return: float) -> bool:
    return math.isclose(first_return, -second_return, abs_tol=1e-9)


def _compute_default_scores(returns: dict[str, float]) -> dict[str, float]:
    """Score two zero-sum `returns` by their signs. Any other `returns` have no scores."""
    if len(returns) != 2 or not is_zero_sum(*returns.values()):
        return {}
    return {
        seat: 0.5 if abs(value) <= 1e-9 else float(value > 0) for seat, value in returns.items()
    }
