"""Plays versions on held-out seeds: each suite with its baselines, or a tournament."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tiltyard.orchestrator.backend import WorkerGroup
from tiltyard.orchestrator.evaluation.held_out import TrainedTasks
from tiltyard.orchestrator.evaluation.report import build_evaluation_report, build_suite_report
from tiltyard.orchestrator.evaluation.tournament import Tournament
from tiltyard.orchestrator.health import HealthMonitor
from tiltyard.orchestrator.metrics import get_episodes
from tiltyard.records.arrow import PackedGroup
from tiltyard.records.episodes import Episode
from tiltyard.records.results import GroupResult
from tiltyard.records.run_directory import RunDirectory
from tiltyard.specs.group_spec import GroupSpec, build_fixed_specs, build_side_specs
from tiltyard.specs.run_spec import RunSpec

BLIND_GROUP_SIZE = 8


@dataclass(frozen=True)
class EvaluationResult:
    report: dict[str, Any]
    groups: list[PackedGroup]


class Evaluator:
    def __init__(
        self,
        run_spec: RunSpec,
        worker_group: WorkerGroup,
        health: HealthMonitor,
        max_in_flight: int,
    ) -> None:
        """`max_in_flight` bounds concurrent episodes, and so evaluation's load on the engines."""
        self.worker_group, self._run_spec, self._health = worker_group, run_spec, health
        self._episode_semaphore = asyncio.Semaphore(max_in_flight)
        self.trained_tasks = TrainedTasks(run_spec)
        # Baselines do not change with the version, so they are played once for a suite's tasks.
        self._baselines: dict[tuple[str, int], dict[str, list[Episode]]] = {}
        self._baseline_lock = asyncio.Lock()

    async def exclude_recorded_tasks(self, location: str | Path) -> None:
        """Leave out the tasks that the run at `location`, a directory or URI, has trained on."""
        await asyncio.to_thread(self.trained_tasks.add_records, location)

    async def evaluate_version(self, version: int | None) -> EvaluationResult:
        """`version` must be published. None evaluates the untrained policies."""
        reports, groups, suites = {}, [], self._run_spec.suites
        # Before any await, so that the tasks of later steps do not affect the selection.
        selections = [self.trained_tasks.exclude_from(s.game_spec) for s in suites.values()]
        for (name, suite), (game_spec, tasks) in zip(suites.items(), selections, strict=True):
            specs = build_fixed_specs(
                game_spec, f"eval-{version or 0:06d}-{name}", "eval", suite.episode_count
            )
            exploitability = await self.worker_group.compute_exploitability(name, version)
            version_specs = [spec.with_version(version) for spec in specs]
            results = await self._run_groups(version_specs)
            has_base = "base" in self._run_spec.config.eval.baselines
            side_specs = build_side_specs(game_spec, version_specs) if has_base else {}
            side_episodes = await self._play_episodes(list(side_specs.values()))
            async with self._baseline_lock:
                if (cache_key := (name, len(game_spec.tasks or ()))) not in self._baselines:
                    self._baselines[cache_key] = await self._play_baselines(name, specs)
            reports[name] = build_suite_report(
                get_episodes([result.summary for result in results]),
                self._baselines[cache_key],
                exploitability,
                sides=game_spec.sides,
                side_episodes=dict(zip(side_specs, side_episodes, strict=True)),
                tasks=replace(tasks, keys=self.trained_tasks.compute_keys(specs)),
                max_dropped=self._run_spec.config.rollout.max_dropped,
            )
            groups += [result.full_group for result in results]
        return EvaluationResult(build_evaluation_report(version or 0, reports), groups)

    async def play_tournament(self, tournament: Tournament, run: RunDirectory) -> dict[str, Any]:
        """Return the tournament's report. Pairs play in turn, so two versions are in memory."""
        await self.exclude_recorded_tasks(run.path)
        game_spec, tasks = self.trained_tasks.exclude_from(tournament.game_spec)
        tournament = replace(tournament, game_spec=game_spec)
        episodes_by_pair, published_versions = {}, set[int]()
        for pair in tournament.list_pairs():
            versions = {participant for participant in pair if isinstance(participant, int)}
            self.worker_group.retain_versions(versions)
            for version in versions - published_versions:
                weights = run.load_weights(self._run_spec.config.policies, version)
                self.worker_group.publish_weights(version, weights)
            published_versions = versions
            specs = tournament.build_group_specs(pair)
            episodes_by_pair[pair] = await self._play_episodes(specs)
        # All pairs play the same tasks in the same order.
        tasks = replace(tasks, keys=self.trained_tasks.compute_keys(specs))
        return tournament.build_report(
            episodes_by_pair, tasks, self._run_spec.config.rollout.max_dropped
        )

    async def _run_groups(self, group_specs: Sequence[GroupSpec]) -> list[GroupResult]:
        async def run_group(group_spec: GroupSpec) -> GroupResult:
            async with self._episode_semaphore:
                result = await self.worker_group.run_group(group_spec)
            self._health.log_drops(result.summary)
            return result

        return await asyncio.gather(*map(run_group, group_specs))

    async def _play_episodes(self, group_specs: Sequence[GroupSpec]) -> list[Episode]:
        return get_episodes([result.summary for result in await self._run_groups(group_specs)])

    async def _play_baselines(
        self, suite_name: str, group_specs: list[GroupSpec]
    ) -> dict[str, list[Episode]]:
        """Return, by baseline name, the episodes in which it takes the policies' seats."""
        suite, config = self._run_spec.suites[suite_name], self._run_spec.config.eval
        if not any(player.kind == "policy" for player in suite.game_spec.iter_players()):
            return {}
        episodes = {}
        if "base" in config.baselines:
            episodes["base"] = await self._play_episodes(
                [spec.with_substitute("base") for spec in group_specs]
            )
        if "blind" in config.baselines:
            game_spec = replace(suite.game_spec, tasks=suite.blind_tasks)
            fit_specs = [
                replace(spec.with_substitute("blind"), size=BLIND_GROUP_SIZE)
                for spec in build_fixed_specs(
                    game_spec, f"fit-{suite_name}", "train", config.blind_groups
                )
            ]
            if rankings := await self.worker_group.fit_blind_baseline(fit_specs):
                episodes["blind"] = await self._play_episodes(
                    [replace(s.with_substitute("blind"), rankings=rankings) for s in group_specs]
                )
        return episodes
