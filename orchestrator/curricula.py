"""Samples tasks from the curricula of a run's games, and reports episode results to them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tiltyard.configs.errors import RunError
from tiltyard.envs.curriculum import CurriculumError, PureCurriculum, load_curriculum
from tiltyard.envs.game import EpisodeResult
from tiltyard.envs.seeds import create_rng
from tiltyard.records.checkpoints import CurriculumStates
from tiltyard.records.episodes import OK, Episode
from tiltyard.records.results import GroupSummary
from tiltyard.specs.group_spec import GroupSpec
from tiltyard.specs.run_spec import RunSpec


class GameCurricula:
    """The games' curricula. Callers hold the states, which no method mutates."""

    def __init__(self, run_spec: RunSpec) -> None:
        self._has_several_games = bool(run_spec.config.games)
        self._curricula_by_label: dict[str, PureCurriculum] = {}
        for game_spec in run_spec.game_specs:
            with _reraise_as_run_error():
                if curriculum := load_curriculum(
                    run_spec.code.load_game(game_spec.game)(**game_spec.options)
                ):
                    self._curricula_by_label[game_spec.label] = curriculum

    def restore_states(self, saved_states: CurriculumStates) -> CurriculumStates:
        """Return each curriculum's state in `saved_states`, or its initial state if absent."""
        return {
            label: saved_states.get(label, curriculum.initial_state)
            for label, curriculum in self._curricula_by_label.items()
        }

    def sample_task(self, states: CurriculumStates, group_spec: GroupSpec) -> dict[str, Any] | None:
        """Return the next task of the game's curriculum, or `group_spec.task` if it has none."""
        if group_spec.label not in self._curricula_by_label:
            return group_spec.task
        rng = create_rng(group_spec.sampling_seed, "curriculum")
        with _reraise_as_run_error():
            return self._curricula_by_label[group_spec.label].sample_task(
                states[group_spec.label], rng
            )

    def update_states(
        self,
        states: CurriculumStates,
        group_specs: Sequence[GroupSpec],
        summaries: Sequence[GroupSummary],
    ) -> CurriculumStates:
        """Return the states after each curriculum has observed one step's completed episodes."""
        new_states = {}
        for label, curriculum in self._curricula_by_label.items():
            # With mid-game branching, one group spec yields several groups.
            results_by_group = defaultdict(list)
            for group_spec, summary in zip(group_specs, summaries, strict=True):
                for episode in summary.episodes:
                    if group_spec.label == label and episode.status == OK:
                        results_by_group[episode.group_id].append(
                            _build_episode_result(group_spec, episode)
                        )
            with _reraise_as_run_error():
                new_states[label] = curriculum.observe_groups(
                    states[label], results_by_group.values()
                )
        return new_states

    def get_metrics(self, states: CurriculumStates) -> dict[str, float]:
        """Return the numeric fields of `states` under `curriculum/` metric keys."""
        return {
            f"curriculum/{label}/{name}"
            if self._has_several_games
            else f"curriculum/{name}": float(value)
            for label, state in states.items()
            for name, value in state.items()
            if isinstance(value, int | float)
        }


def _build_episode_result(group_spec: GroupSpec, episode: Episode) -> EpisodeResult:
    return EpisodeResult(
        task=group_spec.task or {},
        roles={seat.seat: seat.role for seat in episode.seats},
        players={seat.seat: seat.player for seat in episode.seats},
        returns=episode.returns,
        scores=episode.scores,
        metrics=episode.metrics,
        tags=episode.tags,
        truncated=episode.truncated,
    )


@contextmanager
def _reraise_as_run_error() -> Iterator[None]:
    try:
        yield
    except CurriculumError as error:
        raise RunError(str(error)) from error
