"""Plays group specs on a worker in this process, with untrained policies."""

import asyncio
from dataclasses import replace

from support.models import create_tiny_model
from tiltyard.configs.schema import BASE_MODEL
from tiltyard.models.causal_lm import CausalLM
from tiltyard.rollout.engines.local.engine import LocalEngine
from tiltyard.rollout.worker import Worker
from tiltyard.specs.group_spec import build_training_specs

CAUSAL_LM = CausalLM(create_tiny_model())


def make_worker(run_spec, engine=None):
    return Worker(run_spec, {BASE_MODEL: engine or LocalEngine(CAUSAL_LM, 8192)})


def play_group_specs(run_spec, group_specs, engine=None):
    async def main():
        worker = make_worker(run_spec, engine)
        return await asyncio.gather(
            *(worker.run_group(replace(spec, versions={})) for spec in group_specs)
        )

    return asyncio.run(main())


def play_first_step(run_spec, engine=None):
    """Return the groups of step 1."""
    return play_group_specs(
        run_spec, build_training_specs(run_spec.config, run_spec.game_specs, 1), engine
    )


def list_episodes(groups):
    return [episode for group in groups for episode in group.episodes]
