"""A fixed sequence of training steps, for a single learner or for each rank of a process group."""

import io
import math
import pickle
from dataclasses import dataclass, replace
from itertools import chain, repeat

import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from support.flat import make_random_samples
from support.memory import limit_tree_size
from support.models import create_random_lora
from tiltyard.configs.schema import Config
from tiltyard.learner.distributed import join_process_group
from tiltyard.learner.learner import Learner
from tiltyard.learner.sharding import load_causal_lm
from tiltyard.records.episodes import Episode, Group, Seat
from tiltyard.records.results import StepResult

CPU = torch.device("cpu")
POLICIES = ("one", "two", "unplayed")
LOSS_SETTINGS = {"entropy": 0.3, "explore": 0.2, "text_entropy": 0.1, "kl": 0.4, "max_ratio": 1.5}
LAYOUTS = {
    "data-parallel": {},
    "out of memory": {},
    "sharded": {"shard": True},
    "sharded, recomputing": {"shard": True, "gradient_checkpointing": True},
}


def make_group(policy, samples):
    """Return a group with a one-turn episode for each sample. Its return is the advantage."""
    player, episodes, turns = f"policy:{policy}", [], []
    for index, sample in enumerate(samples):
        episode_id, seats = f"{policy}-{index}", (Seat("s", "s", player, 0),)
        returns = {"s": sample.advantage}
        episodes.append(Episode(episode_id, policy, 1, "train", "g", 0, None, seats, returns))
        turns.append(replace(sample.turn, episode_id=episode_id, player=player))
    return Group(tuple(episodes), tuple(turns))


def inject_nan_logprobs(samples):
    *others, last = samples
    turn = replace(last.turn, logprobs=(math.nan,) * len(last.turn.reply_ids), choice_ids=None)
    return [*others, replace(last, turn=turn)]


SHORT_SAMPLES = make_random_samples(2, turn_count=6, max_segment_length=8)
TEXT_SAMPLE = replace(SHORT_SAMPLES[0], turn=replace(SHORT_SAMPLES[0].turn, choice_ids=None))
STEPS = {
    "unequal loads": [make_group("one", make_random_samples(1)), make_group("two", SHORT_SAMPLES)],
    "one turn": [make_group("one", [TEXT_SAMPLE])],
    "not finite": [make_group("two", inject_nan_logprobs(SHORT_SAMPLES))],
    "afterwards": [make_group("two", SHORT_SAMPLES)],
}


@dataclass
class StepRecord:
    result: StepResult
    gradients: list
    """The optimizers' inputs, by policy and then by epoch."""
    state: torch.Tensor
    """All weights and optimizer state."""


def make_learner(model_directory, distributed_context, **layout):
    """Return a learner and its `CausalLM`. `layout` has keys of `[learner]`."""
    config = Config.model_validate(
        {
            "game": {"name": "kuhn_poker"},
            "model": {"name": str(model_directory), "dtype": "float32"},
            "policies": {name: {"start": f"adapter:{name}"} for name in POLICIES},
            "train": {"epochs": 2, "max_grad_norm": 1e9, "reference_every": 2} | LOSS_SETTINGS,
            "learner": {"micro_batch_tokens": 100} | layout,
        }
    )
    causal_lm = load_causal_lm(config, CPU, distributed_context)
    adapters = {
        f"adapter:{name}": create_random_lora(causal_lm.model, seed).to_adapter("tiny")
        for seed, name in enumerate(POLICIES)
    }
    learner = Learner(
        config, causal_lm, initial_adapters=adapters, distributed_context=distributed_context
    )
    return learner, causal_lm


def run_steps(learner):
    """Return a `StepRecord` for each name in `STEPS`."""
    gradients, records, rollout_weights = [], {}, learner.get_weights()

    def record_gradient(optimizer, *_):
        gradients.append(torch.cat([p.grad.flatten() for p in optimizer.param_groups[0]["params"]]))

    with register_optimizer_step_pre_hook(record_gradient):
        for step, (name, groups) in enumerate(STEPS.items(), 1):
            result = learner.train_step(step, groups, rollout_weights)
            tensors = [m.detach() for lora in learner.loras.values() for m in lora.parameters()]
            for policy_state in torch.load(io.BytesIO(learner.get_optimizer_state())).values():
                for parameter_state in policy_state["optimizer"]["state"].values():
                    tensors += parameter_state.values()
            state = torch.cat([tensor.flatten() for tensor in tensors])
            records[name] = StepRecord(result, gradients[:], state)
            gradients.clear()
    return records


def count_layer_bytes(causal_lm):
    """Return the size of the storage of the layers' weights in this process."""
    weights = causal_lm.model.model.layers.parameters()
    local_weights = (w.to_local() if isinstance(w, DTensor) else w for w in weights)
    return sum(weight.untyped_storage().nbytes() for weight in local_weights)


def run_rank(rank, world_size, port, model_directory):
    """Run `STEPS` in each of `LAYOUTS`, and pickle the results into `model_directory`."""
    torch.set_num_threads(1)
    context, results = join_process_group(rank, world_size, "127.0.0.1", port, CPU), {}
    for name, layout in LAYOUTS.items():
        learner, causal_lm = make_learner(model_directory, context, **layout)
        calls, failures = [], chain([name == "out of memory" and rank == 1], repeat(False))
        causal_lm.model.model.register_forward_hook(lambda *_, calls=calls: calls.append("pass"))
        with (
            register_optimizer_step_pre_hook(lambda *_, calls=calls: calls.append("update")),
            limit_tree_size(0, failures.__next__),
        ):
            steps = run_steps(learner)
        results[name] = {"steps": steps, "bytes": count_layer_bytes(causal_lm), "passes": calls}
        results[name]["node_counts"] = learner.planner.list_node_counts(0)
    (model_directory / f"{rank}.pickle").write_bytes(pickle.dumps(results))
    torch.distributed.destroy_process_group()
