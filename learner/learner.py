"""The learner: one frozen base model, and an adapter with its optimizer for each policy."""

import io
import math
import random
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from tiltyard.configs.schema import Config
from tiltyard.envs.seeds import derive_seed
from tiltyard.learner.credit import CREDIT_RULES
from tiltyard.learner.credit.estimator import AdvantageEstimator
from tiltyard.learner.credit.rule import CreditRule
from tiltyard.learner.credit.step_rewards import count_scored_episodes
from tiltyard.learner.decoder import compile_layers
from tiltyard.learner.distributed import SINGLE_PROCESS, DistributedContext
from tiltyard.learner.gradient import GradientAccumulator
from tiltyard.learner.losses.ppo import Objective
from tiltyard.learner.planner import MicroBatchPlanner
from tiltyard.learner.sample import TrainingSample
from tiltyard.models.causal_lm import CausalLM
from tiltyard.models.layers.lora import Lora, get_target_shapes
from tiltyard.models.tokenization.chat_template import ChatTemplate
from tiltyard.records.adapter import Adapter, Weights
from tiltyard.records.episodes import Group, Turn
from tiltyard.records.results import StepResult

MISMATCH_TURN_COUNT = 16
CPU = torch.device("cpu")


class Learner:
    def __init__(
        self,
        config: Config,
        causal_lm: CausalLM,
        credit_rules: Mapping[str, CreditRule] = CREDIT_RULES,
        initial_adapters: Mapping[str, Adapter] | None = None,
        chat_template: ChatTemplate | None = None,
        distributed_context: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        """`credit_rules` is keyed by the policies' `credit`, and `initial_adapters` by `start`.

        `chat_template` rebuilds the masks of replies that were sampled under a grammar.

        Every rank of `distributed_context` must receive all of a step's groups, so that all compute
        the same advantages. Each rank computes the gradient of one partition, and all end the step
        with the same weights, optimizer state and result.
        """
        self._chat_template = chat_template
        self._distributed = distributed_context
        self._config = config
        self._causal_lm = causal_lm
        self.micro_batch_count = 0
        """Finished micro-batches. Any thread may read it, to detect a learner that hangs."""
        self.loras: dict[str, Lora] = {}
        self._optimizers: dict[str, torch.optim.AdamW] = {}
        self._estimators: dict[str, AdvantageEstimator] = {}
        self._references: dict[str, Lora] = {}
        """The latest copies for `train.reference_every`."""
        self._initial_references: dict[str, Lora] = {}
        """Version 0, on the CPU. A policy that is absent has the base model as its reference."""
        is_nested = config.branching.kind == "nested"
        self._continuation_count = config.branching.continuations if is_nested else 1
        for name, policy in config.policies.items():
            self._estimators[name] = AdvantageEstimator(
                name, credit_rules[policy.credit], policy.discount, self._continuation_count
            )
            if policy.start:
                self.loras[name] = causal_lm.load_adapter((initial_adapters or {})[policy.start])
                self._initial_references[name] = self.loras[name].copy_detached().to(CPU)
            else:
                shapes = get_target_shapes(causal_lm.model, policy.targets)
                self.loras[name] = Lora.initialize(
                    shapes, policy.rank, policy.alpha, derive_seed(config.seed, name)
                ).to(causal_lm.device)
            parameters = [matrix.requires_grad_() for matrix in self.loras[name].parameters()]
            self._optimizers[name] = torch.optim.AdamW(parameters, fused=True)
        if config.learner.compile and causal_lm.device.type == "cuda":
            compile_layers(causal_lm, self.loras.values())
        self.planner = MicroBatchPlanner.from_causal_lm(
            causal_lm, config.learner, self.loras.values()
        )

    def get_weights(self) -> Weights:
        return {name: lora.to_adapter(self._config.model.name) for name, lora in self.loras.items()}

    def get_optimizer_state(self) -> bytes:
        """Serialize each policy's optimizer, statistics of its roles and KL references."""
        buffer = io.BytesIO()
        states = {
            name: {
                "optimizer": optimizer.state_dict(),
                **self._estimators[name].get_state(),
                "reference": _get_layers(self._references.get(name)),
                "initial_reference": _get_layers(self._initial_references.get(name)),
            }
            for name, optimizer in self._optimizers.items()
        }
        torch.save(states, buffer)
        return buffer.getvalue()

    @torch.no_grad()
    def restore_state(self, weights: Weights, optimizer_state: bytes) -> None:
        states = torch.load(io.BytesIO(optimizer_state), map_location="cpu", weights_only=True)
        for name, lora in self.loras.items():
            for layer, pair in lora.layers.items():
                for matrix, saved_matrix in zip(pair, weights[name].layers[layer], strict=True):
                    matrix.copy_(torch.tensor(saved_matrix))
            self._optimizers[name].load_state_dict(states[name]["optimizer"])
            self._estimators[name].restore_state(states[name])
            # Format 1 has no such key, and its reference is the base model even with `start`.
            self._initial_references.pop(name, None)
            if layers := states[name].get("initial_reference"):
                self._initial_references[name] = Lora(lora.alpha, layers)
            if layers := states[name].get("reference"):
                self._references[name] = Lora(lora.alpha, layers).to(self._causal_lm.device)

    def train_step(
        self, step: int, groups: Sequence[Group], rollout_weights: Weights | None = None
    ) -> StepResult:
        """Update each policy's adapter from `groups`, and return the metrics and advantages.

        If `rollout_weights` is given, recompute log-probs under it for up to `MISMATCH_TURN_COUNT`
        turns per policy, and report their absolute difference from the engine's as `gap_mean` and
        `gap_max`.
        """
        start_time, result = time.perf_counter(), StepResult()
        train = self._config.train
        objective = Objective(
            entropy=train.entropy.get_value(step, train.steps),
            explore=train.explore.get_value(step, train.steps),
            text_entropy=train.text_entropy.get_value(step, train.steps),
            kl=train.kl.get_value(step, train.steps),
            clip=train.clip,
            max_ratio=train.max_ratio,
        )
        for name, lora in self.loras.items():
            samples = self.build_samples(name, groups)
            result.advantages |= {(s.turn.episode_id, s.turn.turn): s.advantage for s in samples}
            metrics = dict(self._estimators[name].metrics)
            if samples:
                metrics["signal"] = sum(sample.advantage != 0 for sample in samples) / len(samples)
                if rollout_weights:
                    metrics |= self._measure_mismatch(
                        self._causal_lm.load_adapter(rollout_weights[name]), samples
                    )
            accumulator = self._create_accumulator(_drop_zero_loss(samples, objective), objective)
            metrics |= self._optimize_policy(name, step, accumulator)
            if train.reference_every and step % train.reference_every == 0:
                self._references[name] = lora.copy_detached()
            result.update_count += int(metrics["updates"])
            result.metrics |= {f"{k}/{name}": v for k, v in metrics.items() if math.isfinite(v)}
        result.metrics["seconds/learner"] = max(
            self._distributed.all_gather(time.perf_counter() - start_time)
        )
        return result

    def build_samples(self, policy: str, groups: Sequence[Group]) -> list[TrainingSample]:
        """Return a sample for each turn of `policy` in a scored episode, in deterministic order.

        Weights are divided by the number of finished and penalized episodes, and with
        `train.divide_by_length` by the seat's number of reply tokens. Each call updates the
        statistics of the policy's roles.
        """
        samples = self._estimators[policy].estimate_advantages(groups)
        scored_count = sum(
            count_scored_episodes(episode, self._continuation_count)
            for group in groups
            for episode in group.episodes
        )
        lengths = _count_reply_tokens(samples) if self._config.train.divide_by_length else {}
        return [
            replace(s, weight=s.weight / scored_count / lengths.get(_get_seat_key(s.turn), 1))
            for s in samples
        ]

    def _create_accumulator(
        self, samples: Sequence[TrainingSample], objective: Objective
    ) -> GradientAccumulator:
        return GradientAccumulator(
            self._causal_lm,
            samples,
            objective,
            self.planner,
            self._chat_template,
            self._distributed,
            self._count_micro_batch,
        )

    def _count_micro_batch(self) -> None:
        self.micro_batch_count += 1

    def _optimize_policy(
        self, name: str, step: int, accumulator: GradientAccumulator
    ) -> dict[str, float]:
        """Run `train.epochs` optimizer steps on the policy `name`, and return their metrics."""
        train, policy = self._config.train, self._config.policies[name]
        lora, optimizer = self.loras[name], self._optimizers[name]
        learning_rate = (policy.learning_rate or train.learning_rate).get_value(step, train.steps)
        optimizer.param_groups[0].update(
            lr=learning_rate, betas=policy.betas, weight_decay=policy.weight_decay
        )
        metrics = {"learning_rate": learning_rate, "updates": 0, "skipped": 0}
        reference = self._get_reference(name) if train.kl.get_value(step, train.steps) else None
        for _ in range(train.epochs if accumulator.tree_node_count else 0):
            metrics |= accumulator.accumulate_gradients(lora, reference)
            norm = torch.nn.utils.clip_grad_norm_(lora.parameters(), train.max_grad_norm).item()
            metrics["grad_norm"] = norm
            if not math.isfinite(norm):
                metrics["skipped"] += 1
            elif norm > 0:
                optimizer.step()
                metrics["updates"] += 1
            optimizer.zero_grad()
        if self._distributed.world_size > 1 and accumulator.tree_node_count:
            metrics["imbalance"] = (
                max(accumulator.node_counts_by_rank)
                * self._distributed.world_size
                / accumulator.tree_node_count
            )
        return metrics | {"tokens": accumulator.token_count, "nodes": accumulator.tree_node_count}

    def _get_reference(self, name: str) -> Lora | None:
        """Return the KL reference of the policy `name`, or None for the base model."""
        if self._config.train.reference_every and name in self._references:
            return self._references[name]
        initial_reference = self._initial_references.get(name)
        return initial_reference.to(self._causal_lm.device) if initial_reference else None

    def _measure_mismatch(
        self, rollout_lora: Lora, samples: Sequence[TrainingSample]
    ) -> dict[str, float]:
        """Return `gap_mean` and `gap_max` for a subset of `samples`, or {} if it has no terms."""
        # A fixed stride could select the same kind of turn in every episode.
        subset = random.Random(len(samples)).sample(samples, min(MISMATCH_TURN_COUNT, len(samples)))
        errors = self._create_accumulator(subset, Objective()).compute_logprob_mismatch(
            rollout_lora
        )
        return (
            {"gap_mean": errors.mean().item(), "gap_max": errors.max().item()}
            if len(errors)
            else {}
        )


def _get_layers(lora: Lora | None) -> object:
    return lora.layers if lora else None


def _get_seat_key(turn: Turn) -> tuple[str, str]:
    """Return the episode id and the seat."""
    return turn.episode_id, turn.seat


def _count_reply_tokens(samples: Sequence[TrainingSample]) -> Mapping[tuple[str, str], int]:
    """Return the number of reply tokens by episode id and seat."""
    token_counts: Counter[tuple[str, str]] = Counter()
    for sample in samples:
        token_counts[_get_seat_key(sample.turn)] += len(sample.turn.reply_ids)
    return token_counts


def _drop_zero_loss(
    samples: Sequence[TrainingSample], objective: Objective
) -> list[TrainingSample]:
    """Return `samples` without those whose every loss term is 0 under `objective`."""
    has_text_regularizer = objective.kl or objective.text_entropy
    has_choice_regularizer = objective.kl or objective.entropy or objective.explore
    return [
        sample
        for sample in samples
        if sample.advantage
        or (has_choice_regularizer and sample.turn.choice_ids)
        or (has_text_regularizer and (not sample.turn.choice_ids or sample.turn.think))
    ]
