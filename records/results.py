"""What workers and learners return to the orchestrator."""

from collections import Counter
from dataclasses import dataclass, field, replace

from tiltyard.records.arrow import PackedGroup
from tiltyard.records.episodes import Episode, Group


@dataclass(frozen=True)
class GroupSummary:
    """The part of a group that the orchestrator reads: its episodes, and counts of its turns."""

    episodes: tuple[Episode, ...]
    counts: Counter[tuple[str, str]]
    """By quantity (`turns`, `illegal`, `cut_off`, `reply_tokens`) and role."""
    offered_counts: Counter[tuple[str, str]]
    """By role and choice, for policies only. So is `chosen_counts`."""
    chosen_counts: Counter[tuple[str, str]]

    @classmethod
    def from_group(cls, group: Group) -> "GroupSummary":
        episodes = tuple(replace(e, task=None, events=(), draws=()) for e in group.episodes)
        summary = cls(episodes, Counter(), Counter(), Counter())
        for turn in group.turns:
            summary.counts["turns", turn.role] += 1
            summary.counts["illegal", turn.role] += any(reward.illegal for reward in turn.rewards)
            summary.counts["cut_off", turn.role] += turn.cut_off
            if turn.think:
                summary.counts["reasoning_overrun", turn.role] += turn.reasoning_overrun
            summary.counts["reply_tokens", turn.role] += len(turn.reply_ids)
            if turn.choices and turn.player.startswith("policy:"):
                summary.offered_counts.update((turn.role, choice) for choice in turn.choices)
                summary.chosen_counts[turn.role, turn.reply] += 1
        return summary


@dataclass(frozen=True)
class GroupResult:
    """A finished group, in the form in which its worker returns it."""

    summary: GroupSummary
    full_group: PackedGroup
    """For the run's records."""
    training_group: PackedGroup | None
    """Only the policies' turns, for the learners. None outside training."""

    @classmethod
    def from_group(cls, group: Group, is_training: bool) -> "GroupResult":
        training_group = PackedGroup.pack(group.strip_for_learner()) if is_training else None
        return cls(GroupSummary.from_group(group), PackedGroup.pack(group), training_group)


@dataclass(frozen=True)
class ExploitabilityResult:
    value: float | None
    """NashConv / 2, or None if it cannot be computed exactly."""
    note: str | None = None
    """The reason why `value` is None."""


@dataclass
class StepResult:
    metrics: dict[str, float] = field(default_factory=dict)
    advantages: dict[tuple[str, int], float] = field(default_factory=dict)
    """By episode id and turn index."""
    update_count: int = 0


class ShardedOutOfMemoryError(Exception):
    """All learners must be replaced. The argument is the failed micro-batch's tree node count."""
