"""Seven-seat games of werewolf in its full form, with the real model in every seat."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from harness import ALPHA, RANK
from workloads import Turns

from tiltyard.cluster.process_backend import start_standalone_engines
from tiltyard.configs.loading import load_config
from tiltyard.configs.schema import BASE_MODEL, ModelConfig
from tiltyard.models.device import configure_malloc
from tiltyard.models.layers.lora import Lora, get_target_shapes
from tiltyard.models.metadata import load_skeleton, read_model_metadata
from tiltyard.records.adapter import Adapter
from tiltyard.rollout.engines.base import Engine
from tiltyard.rollout.worker import Worker
from tiltyard.specs.group_spec import AdapterRef, build_training_specs
from tiltyard.specs.run_spec import resolve_run_spec

GAME_COUNT = 2
GAME_OPTIONS = {"max_days": 2, "think_tokens": 8, "statement_tokens": 16}


@dataclass(frozen=True)
class ModelArguments:
    name: str
    dtype: str


class StandaloneWorker:
    """A worker and its engine, without Ray."""

    kind = "local"

    def __init__(
        self, model: ModelArguments, engine_config: Mapping[str, Any] | None = None
    ) -> None:
        """`engine_config` holds keys of `[engine]`, such as `memory` and `gpus`."""
        configure_malloc()
        config = {
            "game": {"name": "werewolf", "options": GAME_OPTIONS},
            "model": {"name": model.name, "dtype": model.dtype, "context": 2048},
            "policies": {"main": {"rank": RANK, "alpha": ALPHA}},
            "engine": {"kind": self.kind, **(engine_config or {})},
            "rollout": {"group_size": GAME_COUNT},
            "train": {"groups_per_step": 1},
        }
        run_spec = resolve_run_spec(load_config(config))
        self.run_spec = run_spec.with_metadata(read_model_metadata(run_spec))
        [self._group_spec] = build_training_specs(self.run_spec.config, run_spec.game_specs, 1)
        self.run_coroutine = asyncio.Runner().run
        self.engine: Engine = self.run_coroutine(self._start_engine())
        self._worker, self._version = Worker(self.run_spec, {BASE_MODEL: self.engine}), 0
        # As in a worker, only the engine's thread keeps OpenMP threads.
        with ThreadPoolExecutor(1) as executor:
            self._adapter = executor.submit(create_random_adapter, run_spec.config.model).result()
        self.run_coroutine(self._worker.load_weights(0, {"main": self._adapter}))

    async def _start_engine(self) -> Engine:
        return (await start_standalone_engines(self.run_spec))[BASE_MODEL]

    def load_next_version(self) -> str:
        """Reload the weights under a new adapter name, whose cache is empty. Return that name."""
        self.run_coroutine(self._worker.unload_weights(self._version))
        self._version += 1
        self.run_coroutine(self._worker.load_weights(self._version, {"main": self._adapter}))
        return AdapterRef("main", self._version).name

    def play_games(self) -> Turns:
        versions = dict.fromkeys(self._group_spec.versions, self._version)
        group = self.run_coroutine(
            self._worker.run_group(replace(self._group_spec, versions=versions))
        )
        if errors := [episode.error for episode in group.episodes if episode.is_dropped]:
            raise RuntimeError(errors[0])
        return [(turn.prompt_ids, turn.reply_ids) for turn in group.turns]

    def close(self) -> None:
        self.run_coroutine(self._worker.close())
        self.run_coroutine(self.engine.close())


def create_random_adapter(model: ModelConfig) -> Adapter:
    """Return an adapter that is small enough not to change the model's behavior."""
    shapes = get_target_shapes(load_skeleton(model))
    return Lora.initialize(shapes, RANK, ALPHA, seed=0, b_std=0.001).to_adapter(model.name)
