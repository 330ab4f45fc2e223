"""A rollout worker: many concurrent episodes, on one engine for each model."""

import asyncio
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tiltyard.configs.errors import RunError
from tiltyard.configs.schema import BASE_MODEL
from tiltyard.envs.episode_context import TrainerState, trainer_state
from tiltyard.envs.episode_state import EpisodeState
from tiltyard.envs.exploitability import GameTree
from tiltyard.envs.game_tree import NotEnumerableError, enumerate_trajectories
from tiltyard.envs.request_types import Request
from tiltyard.envs.resources import ResourceError, ResourceManager
from tiltyard.models.metadata import load_chat_template
from tiltyard.records.adapter import Weights
from tiltyard.records.episodes import Group
from tiltyard.records.results import ExploitabilityResult
from tiltyard.rollout.branching import BranchSpec, play_group
from tiltyard.rollout.engines.base import Engine, EngineError
from tiltyard.rollout.episode_runner import EpisodeRunner
from tiltyard.rollout.players.blind_baseline import fit_rankings
from tiltyard.rollout.players.openai_client import OpenAIClient
from tiltyard.rollout.players.router import PlayerRouter
from tiltyard.rollout.record_builder import DroppedEpisode, build_episode_records
from tiltyard.rollout.watchdog import task_label
from tiltyard.rollout.worker_context import EMPTY_CONTEXT, CallContext
from tiltyard.specs.game_spec import GameSpec
from tiltyard.specs.group_spec import (
    AdapterRef,
    GroupSpec,
    Rankings,
    build_fixed_specs,
    enumerate_lineups,
)
from tiltyard.specs.run_spec import RunSpec

logger = logging.getLogger(__name__)


class Worker:
    def __init__(self, run_spec: RunSpec, engines: Mapping[str, Engine]) -> None:
        """`run_spec` must have its metadata. `engines` is keyed by model name."""
        self._run_spec, self._config, self._engines = run_spec, run_spec.config, engines
        self._chat_templates = {
            name: load_chat_template(run_spec, name) for name in run_spec.served_model_names
        }
        self._remote_clients = {
            player.use: OpenAIClient(self._config, player.name)
            for player in run_spec.players
            if player.kind == "model" and self._config.models[player.name].url
        }
        # It is first in, first out, and groups are submitted in the order of their steps.
        self._episode_semaphore = asyncio.Semaphore(self._config.rollout.max_in_flight)
        self._game_trees: dict[str, asyncio.Task[GameTree]] = {}
        self._resource_managers: dict[str, ResourceManager] = {}

    async def open(self) -> None:
        """Import the games and enter their resources, which later could count as blocking."""
        try:
            for game_config in self._config.game_configs:
                await self._get_resources(game_config.name, game_config.options)
            for suite in self._run_spec.suites.values():
                await self._get_resources(suite.game_spec.game, suite.game_spec.options)
        except RunError:
            await self.close()
            raise

    async def load_weights(self, version: int, weights: Weights) -> None:
        for policy in self._config.policies:
            name = AdapterRef(policy, version).name
            await self._engines[BASE_MODEL].load_adapter(name, weights[policy])

    async def unload_weights(self, version: int) -> None:
        for policy in self._config.policies:
            await self._engines[BASE_MODEL].unload_adapter(AdapterRef(policy, version).name)

    async def run_group(self, group_spec: GroupSpec, context: CallContext = EMPTY_CONTEXT) -> Group:
        game, blocklist = self._run_spec.code.load_game(group_spec.game), context.blocklist
        resources = await self._get_resources(group_spec.game, group_spec.options)
        stacks = [
            s for label, s in blocklist.items() if label.startswith(f"{group_spec.group_id}-")
        ]

        async def run_episode(
            spec: GroupSpec, index: int, branch_spec: BranchSpec
        ) -> tuple[Group, EpisodeState]:
            # If two episodes of a group blocked, its seed or task is the likely cause, and each
            # further episode would cost another worker.
            stack = stacks[0] if len(stacks) > 1 else None
            if error := stack or blocklist.get(group_spec.group_id):
                state, outcome = (
                    EpisodeState(()),
                    DroppedEpisode("blocked" if stack else "crash", error),
                )
                return build_episode_records(spec, index, branch_spec, state, {}, outcome), state
            task_label.set(spec.get_episode_id(index))
            finished_step_count = spec.eval_version or max(0, spec.step - 1)
            trainer_state.set(TrainerState(finished_step_count, self._config.train.steps))
            async with self._episode_semaphore:
                runner = self._create_runner(self._create_router(spec, context), index, branch_spec)
                stall_message = blocklist.get(spec.get_episode_id(index))
                return await runner.play_episode(game, resources, stall_message), runner.state

        group = await play_group(self._config.branching, group_spec, run_episode, game.replayable)
        # Raises if the resources failed meanwhile, since the game may have scored that failure.
        await self._get_resources(group_spec.game, group_spec.options)
        return group

    async def fit_blind_baseline(
        self, group_specs: Sequence[GroupSpec], context: CallContext = EMPTY_CONTEXT
    ) -> Rankings:
        return fit_rankings(
            await asyncio.gather(*(self.run_group(s, context) for s in group_specs))
        )

    async def compute_exploitability(
        self, suite_name: str, version: int | None, context: CallContext = EMPTY_CONTEXT
    ) -> ExploitabilityResult:
        game_spec = self._run_spec.suites[suite_name].game_spec
        resources = await self._get_resources(game_spec.game, game_spec.options)
        task_label.set(label := f"The enumeration of {suite_name}")
        try:
            if label in context.blocklist:
                raise NotEnumerableError("one trajectory blocked the event loop")
            [spec], mixture = build_fixed_specs(game_spec, "", "eval", 1), []
            probabilities, lineups = zip(*enumerate_lineups(game_spec), strict=True)
            routers = [
                self._create_router(replace(spec, lineup=lineup).with_version(version), context)
                for lineup in lineups
            ]
            if suite_name not in self._game_trees:
                self._game_trees[suite_name] = asyncio.create_task(
                    self._build_game_tree(game_spec, resources, routers)
                )
            tree = await asyncio.shield(self._game_trees[suite_name])
            for probability, router in zip(probabilities, routers, strict=True):
                strategy = await asyncio.gather(*map(router.compute_probabilities, tree.requests))
                mixture.append((probability, strategy))
        except EngineError:
            raise
        except Exception as error:
            reason = (
                error if isinstance(error, NotEnumerableError) else f"a player raised {error!r}"
            )
            return ExploitabilityResult(
                None, f"The game has no exact exploitability, because {reason}."
            )
        return ExploitabilityResult(tree.compute_exploitability(mixture))

    async def close(self) -> None:
        """Exit the games' resources. The caller closes the engines."""
        errors = await asyncio.gather(*(m.close() for m in self._resource_managers.values()))
        for error in filter(None, errors):
            logger.warning(error)

    def _create_router(self, group_spec: GroupSpec, context: CallContext) -> PlayerRouter:
        samplers = {**self._engines, **context.pool_engines}
        return PlayerRouter(
            self._run_spec, group_spec, samplers, self._chat_templates, self._remote_clients
        )

    def _create_runner(
        self, router: PlayerRouter, index: int, branch_spec: BranchSpec
    ) -> EpisodeRunner:
        return EpisodeRunner(self._config.rollout, router, router.group_spec, index, branch_spec)

    async def _get_resources(self, game: str, options: dict[str, Any]) -> Any:
        """Return what the game's `resources()` yields, entering it on the first call."""
        key = json.dumps([game, options], sort_keys=True, default=repr)
        if key not in self._resource_managers:
            instance = self._run_spec.code.load_game(game)(**options)
            self._resource_managers[key] = ResourceManager(instance)
        try:
            return await self._resource_managers[key].get_resources(
                self._config.rollout.timeout_seconds
            )
        except ResourceError as error:
            raise RunError(str(error)) from None

    async def _build_game_tree(
        self, game_spec: GameSpec, resources: Any, routers: Sequence[PlayerRouter]
    ) -> GameTree:
        def check_request(request: Request) -> None:
            for router in routers:
                router.check_enumerable(request)

        timeout_seconds = self._config.rollout.timeout_seconds
        game, tasks = self._run_spec.code.load_game(game_spec.game), game_spec.tasks or (None,)
        try:
            async with asyncio.timeout(timeout_seconds):
                return GameTree(
                    await enumerate_trajectories(
                        game, game_spec.options, tasks, resources, check_request
                    )
                )
        except TimeoutError:
            raise NotEnumerableError(
                f"enumerating its trajectories took over {timeout_seconds:g} s"
            ) from None
