"""Routes each request of a group to the player of its role."""

import random
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from tiltyard.configs.players import PlayerSpec
from tiltyard.configs.schema import BASE_MODEL
from tiltyard.envs.game import Game, Script
from tiltyard.envs.game_tree import NotEnumerableError
from tiltyard.envs.request_types import Request
from tiltyard.envs.scripted_players import (
    compute_script_probabilities,
    create_random_script,
    sample_reply,
)
from tiltyard.models.tokenization.chat_template import ChatTemplate
from tiltyard.rollout.engines.base import Sampler
from tiltyard.rollout.players.blind_baseline import create_blind_script
from tiltyard.rollout.players.model_player import ModelPlayer, SampledReply
from tiltyard.rollout.players.openai_client import OpenAIClient
from tiltyard.specs.group_spec import AdapterRef, GroupSpec
from tiltyard.specs.run_spec import RunSpec


@dataclass
class PlayerRouter:
    run_spec: RunSpec
    group_spec: GroupSpec
    samplers: Mapping[str, Sampler]
    """By model name. So is `chat_templates`."""
    chat_templates: Mapping[str, ChatTemplate]
    remote_clients: Mapping[str, OpenAIClient]
    """By `PlayerSpec.use`. A worker's groups share them, and so their request limits."""

    @cached_property
    def _game(self) -> Game:
        return self.run_spec.code.load_game(self.group_spec.game)(**self.group_spec.options)

    async def generate_reply(self, request: Request, seed: int) -> SampledReply:
        player = self.group_spec.lineup[request.role]
        if client := self.remote_clients.get(player.use):
            temperature = self._get_temperature(player)
            return SampledReply(
                await client.generate_reply(request, temperature, seed), temperature
            )
        if model_player := self._create_model_player(request.role):
            return await model_player.generate_reply(request, seed)
        rng = random.Random(seed)
        probabilities = compute_script_probabilities(self.get_script(request.role), request, rng)
        return SampledReply(sample_reply(request, probabilities, rng))

    async def compute_probabilities(self, request: Request) -> dict[str, float]:
        """Return the probability that `generate_reply` gives each of the request's choices."""
        self.check_enumerable(request)
        player = self.group_spec.lineup[request.role]
        if model_player := self._create_model_player(request.role):
            return await model_player.compute_probabilities(request)
        rng = random.Random(0)
        probabilities = compute_script_probabilities(self.get_script(request.role), request, rng)
        if rng.getstate() != random.Random(0).getstate():
            raise NotEnumerableError(f"{player.use} draws from rng instead of giving probabilities")
        return probabilities

    def check_enumerable(self, request: Request) -> None:
        """Raise `NotEnumerableError` if a model that gives no probabilities plays `request`."""
        player = self.group_spec.lineup[request.role]
        if player.use in self.remote_clients:
            raise NotEnumerableError(f"{player.use} is remote, and gives no probabilities")
        if model_player := self._create_model_player(request.role):
            model_player.check_enumerable(request)

    def get_script(self, role: str) -> Script:
        """Return the script that plays `role`, whose player is no model."""
        player = self.group_spec.lineup[role]
        if player.kind == "script":
            return self._game.scripts[player.name]
        if player.kind == "blind":
            ranking = self.group_spec.rankings.get(role, {})
            return create_blind_script(ranking, create_random_script(self._game))
        return create_random_script(self._game)

    def _create_model_player(self, role: str) -> ModelPlayer | None:
        """Return None if a script plays `role`."""
        player, config = self.group_spec.lineup[role], self.run_spec.config
        model_name, adapter = BASE_MODEL, None
        if player.kind == "model":
            model_name = player.name
        elif player.kind == "adapter":
            adapter = player.name
        elif role in self.group_spec.versions:
            adapter = AdapterRef(player.name, self.group_spec.versions[role]).name
        elif player.kind == "policy":
            adapter = config.policies[player.name].start
        elif not player.uses_base_model:
            return None
        return ModelPlayer(
            self.samplers[model_name],
            self.chat_templates[model_name],
            self.run_spec.metadata[model_name].context,
            config.rollout.max_tokens,
            adapter,
            self._get_temperature(player),
        )

    def _get_temperature(self, player: PlayerSpec) -> float:
        config, temperature = self.run_spec.config, player.temperature
        if temperature is None and player.kind == "model":
            temperature = config.models[player.name].temperature
        return config.rollout.temperature if temperature is None else temperature
