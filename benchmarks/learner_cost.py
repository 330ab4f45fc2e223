"""Times the learner per tree node against per token of flat batches, and on a large batch.

.venv/bin/python benchmarks/learner_cost.py
"""

import time
from functools import partial

import torch
from harness import RunnerProcess, Timing, create_parser, print_ratios, run_rounds
from real_games import ModelArguments, StandaloneWorker, create_random_adapter
from workloads import (
    Turns,
    build_samples,
    build_shared_turns,
    count_tokens,
    create_token_sampler,
    remove_sharing,
)

from tiltyard.configs.schema import LearnerConfig, ModelConfig
from tiltyard.learner.gradient import GradientAccumulator
from tiltyard.learner.losses.ppo import Objective
from tiltyard.learner.planner import MicroBatchPlanner
from tiltyard.models.causal_lm import CausalLM
from tiltyard.models.device import configure_malloc


class GradientRunner:
    def __init__(self, model: ModelArguments) -> None:
        configure_malloc()
        config = ModelConfig.model_validate(vars(model))
        self._causal_lm = CausalLM.load(config, torch.device("cpu"))
        self._lora = self._causal_lm.load_adapter(create_random_adapter(config))
        for matrix in self._lora.parameters():
            matrix.requires_grad_()
        self.time_nodes(self.build_turns(1))

    def build_turns(self, prompt_count: int) -> Turns:
        sample_tokens = create_token_sampler(self._causal_lm.vocabulary_size, seed=0)
        return build_shared_turns(sample_tokens, prompt_count)

    def time_nodes(self, turns: Turns) -> Timing:
        """Time the gradient of `turns`, with the tree node as the unit."""
        samples, start_time = build_samples(turns), time.perf_counter()
        planner = MicroBatchPlanner.from_causal_lm(self._causal_lm, LearnerConfig())
        accumulator = GradientAccumulator(self._causal_lm, samples, Objective(), planner)
        accumulator.accumulate_gradients(self._lora)
        return Timing(time.perf_counter() - start_time, accumulator.tree_node_count)

    def time_batch(self, turns: Turns) -> Timing:
        """Time the gradient of `turns` as a single unit."""
        return Timing(self.time_nodes(turns).seconds)


def main() -> None:
    arguments = create_parser(__doc__).parse_args()
    model, round_count = ModelArguments(arguments.model, arguments.dtype), arguments.rounds
    with RunnerProcess(StandaloneWorker, model) as worker:
        werewolf_turns = worker.call_method("play_games")
    start_runner = partial(RunnerProcess, GradientRunner, model)
    with start_runner() as tree, start_runner() as flat:
        workloads = {"shared": tree.call_method("build_turns", 4), "werewolf": werewolf_turns}
        for name, turns in workloads.items():
            # The cost of a flat token does not depend on the number of turns.
            timings = run_rounds(
                round_count,
                partial(tree.measure_method, "time_nodes", turns),
                partial(flat.measure_method, "time_nodes", remove_sharing(turns[::7])),
            )
            title = f"A node of {name} ({count_tokens(turns):,} tokens) / a flat token"
            print_ratios(title, *timings)
    with start_runner() as large, start_runner() as small:
        timings = run_rounds(
            round_count,
            partial(large.measure_method, "time_batch", large.call_method("build_turns", 40)),
            partial(small.measure_method, "time_batch", small.call_method("build_turns", 4)),
        )
        print_ratios("Ten times the batch of shared / the batch", *timings)


if __name__ == "__main__":
    main()
