"""Checks each training step for faults that prevent learning, and reports their causes."""

import logging
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence

from tiltyard.configs.errors import RunError
from tiltyard.configs.schema import Config
from tiltyard.orchestrator.error_log import ErrorLog
from tiltyard.orchestrator.metrics import get_episodes
from tiltyard.records import findings
from tiltyard.records.episodes import OK
from tiltyard.records.findings import MAX_MISMATCH_CHECKS, RECENT_STEPS, Finding
from tiltyard.records.results import GroupSummary
from tiltyard.specs.group_spec import GroupSpec

RECENT_GROUP_SPECS = 25

logger = logging.getLogger(__name__)


class TooManyDropsError(RunError):
    """Too many episodes were dropped. The game is at fault, so the weights can be saved."""


class HealthMonitor:
    def __init__(self, config: Config) -> None:
        self._config = config
        branching = config.branching
        groups_per_spec = (
            branching.continuations if branching.kind == "nested" else config.groups_per_spec
        )
        self._episodes_per_spec = config.rollout.group_size * groups_per_spec
        self._recent_summaries: dict[str, deque[GroupSummary]] = defaultdict(
            lambda: deque(maxlen=RECENT_GROUP_SPECS)
        )
        self._offer_counts: Counter[tuple[str, str]] = Counter()
        self._chosen: set[tuple[str, str]] = set()
        self._recent_rows: deque[Mapping[str, float]] = deque(maxlen=RECENT_STEPS)
        self._mismatches: dict[str, list[float]] = defaultdict(list)
        self._logged_titles: set[str] = set()
        self._error_log = ErrorLog()

    def check_step(
        self,
        group_specs: Sequence[GroupSpec],
        summaries: Sequence[GroupSummary],
        metrics: Mapping[str, float],
    ) -> None:
        """Log new findings for one step. Raise `RunError` if training should not continue."""
        for summary in summaries:
            self.log_drops(summary)
        for group_spec, summary in zip(group_specs, summaries, strict=True):
            self._check_drops(group_spec, summary)
            self._offer_counts.update(summary.offered_counts)
            self._chosen.update(+summary.chosen_counts)
        if metrics["step"] % RECENT_STEPS == 0:
            self._log_once(*findings.find_untried_choices(self._offer_counts, self._chosen))
            self._offer_counts, self._chosen = Counter(), set()
        self._recent_rows.append(metrics)
        self._log_once(*findings.find_faulty_replies(self._recent_rows))
        if len(self._recent_rows) == RECENT_STEPS:
            is_synchronous = self._config.rollout.max_staleness == 0
            self._log_once(findings.check_starvation(self._recent_rows, is_synchronous))
        for policy in self._config.policies:
            self._check_policy(policy, metrics)

    def log_drops(self, summary: GroupSummary) -> None:
        """Count the errors of the dropped episodes, and log those that are new."""
        for episode in summary.episodes:
            if episode.is_dropped:
                self._error_log.add_episode(episode)

    def log_error_counts(self) -> None:
        """Log the count of each distinct error. Call this once, after the last episode."""
        self._error_log.log_counts()

    def _check_drops(self, group_spec: GroupSpec, summary: GroupSummary) -> None:
        lineup = ", ".join(f"{role}={player.use}" for role, player in group_spec.lineup.items())
        lineup = f"{group_spec.label} ({lineup})"
        recent = self._recent_summaries[lineup]
        recent.append(summary)
        dropped = [episode for episode in get_episodes(recent) if episode.is_dropped]
        # A dropped trunk counts for all the episodes that would have branched from it.
        affected_groups = [
            recent_summary.episodes
            for recent_summary in recent
            if any(episode.is_dropped for episode in recent_summary.episodes)
        ]
        lost_count = sum(
            self._episodes_per_spec - sum(episode.status == OK for episode in episodes)
            for episodes in affected_groups
        )
        if (
            lost_count
            > self._config.rollout.max_dropped * RECENT_GROUP_SPECS * self._episodes_per_spec
        ):
            causes = dict(Counter(episode.status for episode in dropped))
            raise TooManyDropsError(
                f"{lost_count} of the last {len(recent) * self._episodes_per_spec} episodes of "
                f"{lineup} were dropped: {causes}. Fix the game, or raise rollout.max_dropped. "
                f"The last one:\n{dropped[-1].error}"
            )

    def _check_policy(self, policy: str, metrics: Mapping[str, float]) -> None:
        if finding := findings.check_skipped_steps(policy, [metrics]):
            logger.warning(finding)
        self._log_once(findings.check_signal(policy, self._recent_rows))
        self._log_once(findings.check_outliers(policy, [metrics]))
        entropy = findings.get_lowest_entropy(policy, self._recent_rows)
        if entropy and len(self._recent_rows) == RECENT_STEPS:
            self._log_once(findings.check_entropy(policy, *entropy))
        mismatches, max_mismatch = self._mismatches[policy], self._config.learner.max_gap
        mismatches += findings.get_values([metrics], f"gap_mean/{policy}")
        if finding := findings.check_logprob_mismatch(
            policy, mismatches, max_mismatch, MAX_MISMATCH_CHECKS
        ):
            raise RunError(str(finding))
        self._log_once(findings.check_logprob_mismatch(policy, mismatches, max_mismatch, 1))

    def _log_once(self, *results: Finding | None) -> None:
        """Log each finding whose title, which names its role or policy, is new."""
        for finding in results:
            if finding and finding.title not in self._logged_titles:
                self._logged_titles.add(finding.title)
                logger.warning(finding)
