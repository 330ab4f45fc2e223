"""The subprocess in which `tiltyard check` plays a game.

A game may kill it at any time, so it writes its progress and its stack to files.
"""

import asyncio
import contextlib
import faulthandler
import os
import pickle
import sys
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TextIO, TypeVar

from tiltyard.checker.conformance import check_episode
from tiltyard.checker.episode_diff import EpisodeFields, serialize_episode
from tiltyard.checker.prefix_stats import PromptSet
from tiltyard.checker.random_host import CheckedEpisode, ContractViolation, EpisodeSpec, RandomHost
from tiltyard.configs.errors import InputError
from tiltyard.envs.curriculum import PureCurriculum, load_curriculum
from tiltyard.envs.game import EpisodeResult, Game
from tiltyard.envs.loading.registry import create_game, load_game, load_tasks
from tiltyard.envs.loading.source_files import find_source
from tiltyard.envs.resources import ResourceError, ResourceManager
from tiltyard.envs.seeds import create_rng

T = TypeVar("T")

REQUEST_FILE, FINDINGS_FILE, LOCATION_FILE, STACK_FILE = "request", "findings", "location", "stack"
LOAD_TIMEOUT_SECONDS = 120.0
# Lets `RandomHost` report a timeout first, if the event loop is not blocked.
GRACE_SECONDS = 1.0
COMPARED_EPISODE_COUNT = 10


@dataclass(frozen=True)
class CheckRequest:
    game_name: str
    options: dict[str, Any]
    episode_count: int
    timeout_seconds: float


@dataclass
class Findings:
    request_count: int = 0
    secret_count: int = 0
    simultaneous_episode_count: int = 0
    task_ids: set[tuple[int, str | int]] = field(default_factory=set)
    compared_episodes: dict[str, EpisodeFields] = field(default_factory=dict)
    """The first episodes, keyed by `location`, to compare with those of another process."""
    prompts: PromptSet = field(default_factory=PromptSet)
    location: str = ""
    """The seed and the task of the latest episode, or of `violation`."""
    violation: ContractViolation | None = None


def main() -> None:
    directory = Path(sys.argv[1])
    request = pickle.loads((directory / REQUEST_FILE).read_bytes())
    findings: Findings | InputError
    with (directory / STACK_FILE).open("w") as stack_file:
        faulthandler.enable(stack_file)
        try:
            findings = _load_and_check_game(request, directory, stack_file)
        except (InputError, ResourceError) as error:
            findings = InputError(str(error))
        (directory / FINDINGS_FILE).write_bytes(pickle.dumps(findings))
        # An ordinary exit would wait for any thread that the game left running.
        os._exit(0)


def _load_and_check_game(request: CheckRequest, directory: Path, stack_file: TextIO) -> Findings:
    loop = asyncio.new_event_loop()

    def set_deadline(timeout_seconds: float) -> None:
        # faulthandler's timer needs no interpreter lock, so it also ends a hang in native code.
        faulthandler.dump_traceback_later(timeout_seconds, exit=True, file=stack_file)

    def run_with_deadline(coroutine: Coroutine[Any, Any, T], timeout_seconds: float) -> T:
        set_deadline(timeout_seconds)
        task = loop.create_task(coroutine)
        while not task.done():
            # asyncio raises a task's sys.exit() from the loop, after passing it to its awaiter.
            with contextlib.suppress(SystemExit):
                loop.run_until_complete(task)
        return task.result()

    async def create_resource_manager() -> ResourceManager:
        return ResourceManager(game)

    async def host_episode(spec: EpisodeSpec, order: str) -> CheckedEpisode:
        return await RandomHost(
            replace(spec, resources=await resource_manager.get_resources()), order
        ).play_episode(request.timeout_seconds)

    def play_episode(spec: EpisodeSpec, order: str) -> CheckedEpisode:
        episode = run_with_deadline(
            host_episode(spec, order), request.timeout_seconds + GRACE_SECONDS
        )
        set_deadline(load_timeout_seconds)  # The curriculum runs between episodes.
        return episode

    set_deadline(load_timeout_seconds := max(LOAD_TIMEOUT_SECONDS, request.timeout_seconds))
    game = create_game(load_game(find_source(request.game_name, Path.cwd())), request.options)
    specs, curriculum = _build_episode_specs(request, game), load_curriculum(game)
    resource_manager = run_with_deadline(create_resource_manager(), load_timeout_seconds)
    try:
        run_with_deadline(resource_manager.get_resources(), load_timeout_seconds)
        findings = _check_episodes(specs, curriculum, play_episode, directory)
    finally:
        close_error = run_with_deadline(resource_manager.close(), load_timeout_seconds)
    if close_error and not findings.violation:
        findings.violation = ContractViolation(
            "does not leave its resources", close_error, "Correct resources()."
        )
        findings.location = "after the last episode"
    return findings


def _check_episodes(
    specs: list[EpisodeSpec],
    curriculum: PureCurriculum | None,
    play_episode: Callable[[EpisodeSpec, str], CheckedEpisode],
    directory: Path,
) -> Findings:
    """Check `specs` in order, and stop at the first violation."""
    findings, curriculum_state = Findings(), curriculum.initial_state if curriculum else {}
    for spec in specs:
        active_curriculum = None if spec.seed % 2 else curriculum
        if active_curriculum:
            spec = replace(
                spec,
                task=active_curriculum.sample_task(
                    curriculum_state, create_rng("check", "task", spec.seed)
                ),
            )
        findings.location = f"seed {spec.seed}" + (
            f", task {spec.task['id']!r}" if spec.task else ""
        )
        (directory / LOCATION_FILE).write_text(findings.location, "utf-8")
        episode = check_episode(partial(play_episode, spec))
        if isinstance(episode, ContractViolation):
            findings.violation = episode
            break
        if active_curriculum:
            curriculum_state = active_curriculum.observe_groups(
                curriculum_state, [[_build_episode_result(spec, episode)]]
            )
        findings.request_count += len(episode.state.requests)
        findings.secret_count += len({text for _, text, _ in episode.state.secrets})
        findings.simultaneous_episode_count += episode.has_simultaneous_requests
        findings.prompts.add_episode(episode.state.requests)
        if spec.task:
            findings.task_ids.add((spec.seed % 2, spec.task["id"]))
        if len(findings.compared_episodes) < COMPARED_EPISODE_COUNT:
            findings.compared_episodes[findings.location] = serialize_episode(episode)
    return findings


def _build_episode_result(spec: EpisodeSpec, episode: CheckedEpisode) -> EpisodeResult:
    roles = episode.state.seats
    return EpisodeResult(
        spec.task or {}, roles, dict.fromkeys(roles, "random"), **vars(episode.result)
    )


def _build_episode_specs(request: CheckRequest, game: Game) -> list[EpisodeSpec]:
    """Return one spec per seed. As in a run, even seeds get training tasks, odd ones eval tasks."""
    splits = [load_tasks(game, split) or [] for split in ("train", "eval")]
    if any(splits) and not all(splits):
        raise InputError("The game has tasks for one split only. Return rows for train and eval.")
    for rows in splits:
        create_rng("check", "tasks").shuffle(rows)
    specs = []
    for seed in range(request.episode_count):
        rows = splits[seed % 2]
        task = rows[seed // 2 % len(rows)] if rows else None
        specs.append(EpisodeSpec(type(game), request.options, seed, task))
    return specs
