"""Builds each step's group specs, from the league and curricula as of the version that it plays."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from tiltyard.envs.seeds import create_rng
from tiltyard.orchestrator.curricula import GameCurricula
from tiltyard.orchestrator.metrics import get_episodes
from tiltyard.records.checkpoints import CurriculumStates, LeagueState, TrainingProgress
from tiltyard.records.results import GroupSummary
from tiltyard.specs.group_spec import GroupSpec, build_training_specs, get_rollout_version
from tiltyard.specs.league import MATCHMAKERS, sample_opponents, update_league
from tiltyard.specs.run_spec import RunSpec


class GroupSpecBuilder:
    def __init__(self, run_spec: RunSpec) -> None:
        self.leagues: dict[int, LeagueState] = {}
        """By live version. So is `curricula`."""
        self.curricula: dict[int, CurriculumStates] = {}
        self.sides_by_game = {spec.label: spec.sides for spec in run_spec.game_specs}
        self._config, self._game_specs = run_spec.config, run_spec.game_specs
        self._game_curricula = GameCurricula(run_spec)
        self._matchmaker = run_spec.code.load_function(run_spec.config.league.draw, MATCHMAKERS)
        self._has_league = any(player.kind == "league" for player in run_spec.players)

    def restore_state(self, progress: TrainingProgress) -> None:
        """If `progress` has no league but the run needs one, its oldest live version starts it."""
        versions = self.get_live_versions(progress.step)
        self.curricula = {
            version: self._game_curricula.restore_states(progress.curricula.get(version, {}))
            for version in versions
        }
        if self._has_league:
            initial_league = LeagueState(members=(min(versions),))
            self.leagues = progress.leagues or dict.fromkeys(versions, initial_league)

    def get_rollout_version(self, step: int) -> int:
        config = self._config
        return get_rollout_version(step, config.rollout.max_staleness, config.train.push_every)

    def get_live_versions(self, step: int) -> set[int]:
        """Return the version that `step` made, and the earlier ones that later steps play."""
        later_steps = range(step + 1, step + self._config.rollout.max_staleness + 2)
        return {step, *(v for v in map(self.get_rollout_version, later_steps) if v <= step)}

    def build_group_specs(self, step: int) -> list[GroupSpec]:
        config, version = self._config, self.get_rollout_version(step)

        @cache
        def get_opponents(policy: str) -> list[int]:
            rng = create_rng(config.seed, "league", step, policy)
            return sample_opponents(
                self.leagues[version], policy, self._matchmaker, config.league.opponents, rng
            )

        return [
            replace(spec, task=self._game_curricula.sample_task(self.curricula[version], spec))
            for spec in build_training_specs(config, self._game_specs, step, get_opponents)
        ]

    def observe_step(
        self, group_specs: Sequence[GroupSpec], summaries: Sequence[GroupSummary]
    ) -> bool:
        """Update the curricula and league, and return whether the new version joins the league."""
        step = group_specs[0].step
        self.curricula[step] = self._game_curricula.update_states(
            self.curricula[step - 1], group_specs, summaries
        )
        self.curricula = {v: self.curricula[v] for v in self.get_live_versions(step)}
        if not self._has_league:
            return False
        self.leagues[step] = update_league(
            self.leagues[step - 1],
            self._config.league,
            step,
            get_episodes(summaries),
            self.sides_by_game,
        )
        self.leagues = {v: self.leagues[v] for v in self.get_live_versions(step)}
        return step in self.leagues[step].members

    def get_metrics(self, version: int) -> dict[str, float]:
        row = self._game_curricula.get_metrics(self.curricula[version])
        if self._has_league:
            row["league_size"] = len(self.leagues[version].members)
        return row
