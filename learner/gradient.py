"""Accumulates one policy's gradient over a step's micro-batches, partitioned across learners."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tiltyard.configs.errors import RunError
from tiltyard.learner.batch import MicroBatch, build_micro_batches, build_padding_batch
from tiltyard.learner.distributed import SINGLE_PROCESS, DistributedContext
from tiltyard.learner.logprobs import LogprobOutput, compute_logprobs
from tiltyard.learner.losses.ppo import Objective, compute_loss
from tiltyard.learner.planner import MicroBatchPlanner
from tiltyard.learner.prefix_tree import partition_sequences
from tiltyard.learner.sample import TrainingSample
from tiltyard.models.causal_lm import CausalLM
from tiltyard.models.layers.lora import Lora
from tiltyard.models.tokenization.chat_template import ChatTemplate
from tiltyard.records.results import ShardedOutOfMemoryError


class GradientAccumulator:
    def __init__(
        self,
        causal_lm: CausalLM,
        samples: Sequence[TrainingSample],
        objective: Objective,
        planner: MicroBatchPlanner,
        chat_template: ChatTemplate | None = None,
        distributed_context: DistributedContext = SINGLE_PROCESS,
        on_micro_batch: Callable[[], None] = lambda: None,
    ) -> None:
        """`chat_template` is required for turns that were sampled under a grammar.

        `on_micro_batch` is called after each micro-batch.

        Every rank of `distributed_context` must pass the same `samples` and make the same calls.
        Each call returns the result for all ranks.
        """
        self._causal_lm = causal_lm
        self._objective = objective
        self._distributed = distributed_context
        self._on_micro_batch = on_micro_batch
        self._samples, self._planner, self._chat_template = samples, planner, chat_template
        self._old_lora: Lora | None = None
        self._build_batches()

    def accumulate_gradients(self, lora: Lora, reference: Lora | None = None) -> dict[str, float]:
        """Set the gradients of `lora`, and return the loss and the mean of each per-term metric.

        The `lora` of the first call is the old policy in the probability ratios of all calls.
        The KL term is measured against `reference`, or against the base model if it is None.
        """
        if self._objective.kl and reference is None and self._causal_lm.is_compiled:
            reference = lora.with_zero_b()  # The base model, through the adapter's graph.
        results = self._map_batches(
            partial(self._backpropagate, lora, reference), lora.parameters()
        )
        self._old_lora = self._old_lora or lora.copy_detached()
        self._distributed.sum_gradients(lora.parameters())
        local_loss = float(sum(loss for loss, _ in results))
        names = results[0][1] if results else ()
        metrics = {name: torch.cat([values[name] for _, values in results]) for name in names}
        return {"loss": sum(self._distributed.all_gather(local_loss))} | self._reduce_means(metrics)

    def compute_logprob_mismatch(self, lora: Lora | None) -> Tensor:
        """Return [terms]: the absolute difference of log-probs under `lora` from the sampler's."""
        differences = self._map_batches(
            lambda _, batch: (
                self._infer_logprobs(lora, batch).token_logprobs - batch.sampler_logprobs
            )
        )
        local_differences = torch.cat(
            [torch.zeros(0, device="cpu"), *(values.cpu() for values in differences)]
        )
        return torch.cat(self._distributed.all_gather(local_differences)).abs()

    def _build_batches(self) -> None:
        causal_lm, context, samples = self._causal_lm, self._distributed, self._samples
        sequences = [sample.turn.prompt_ids + sample.turn.reply_ids[:-1] for sample in samples]
        # Ranks with different values of `max_node_count` would compute different partitions.
        max_node_count = min(
            context.all_gather(
                self._planner.select_node_count(sequences) * causal_lm.supports_packing
            )
        )
        if context.world_size > 1:
            partitions = partition_sequences(sequences, max_node_count, context.world_size)
            samples = [samples[index] for index in partitions[context.rank]]
        self._batches = build_micro_batches(
            samples,
            max_node_count,
            causal_lm.device,
            causal_lm.vocabulary_size,
            self._chat_template,
        )
        self._old_logprobs: dict[int, Tensor] = {}
        self._reference_outputs: dict[int, LogprobOutput] = {}
        trees = [batch.tree for batch in self._batches]
        self.node_counts_by_rank = context.all_gather(sum(map(len, trees)))
        self.tree_node_count = sum(self.node_counts_by_rank)
        self.token_count = sum(
            context.all_gather(sum(len(path) for tree in trees for path in tree.paths.values()))
        )
        """The value that `tree_node_count` would have without prefix sharing."""
        self._unpadded_batch_count = len(trees)
        if causal_lm.is_sharded:
            padding_count = max(context.all_gather(len(trees))) - len(trees)
            self._batches += [
                build_padding_batch(causal_lm.device, causal_lm.vocabulary_size)
            ] * padding_count

    def _map_batches(
        self, function: Callable[[int, MicroBatch], Any], parameters: Iterable[Tensor] = ()
    ) -> list[Any]:
        """Return `function(index, batch)` for each of this rank's micro-batches.

        If any rank runs out of memory, all ranks clear the gradients of `parameters`, halve their
        micro-batches and restart.
        """
        while True:
            for parameter in parameters:
                parameter.grad = None
            results, failure = [], None
            for index, batch in enumerate(self._batches):
                try:
                    results.append(function(index, batch))
                except torch.OutOfMemoryError:
                    failure = len(batch.tree), self._can_shrink(batch)
                    break
                finally:
                    self._on_micro_batch()
            if failure and self._causal_lm.is_sharded:
                # The other ranks are blocked on this rank's shard of a layer, so none can retry.
                raise (
                    ShardedOutOfMemoryError(failure[0])
                    if failure[1]
                    else _create_long_turn_error(failure[0])
                )
            failures = list(filter(None, self._distributed.all_gather(failure)))
            if not failures:
                return results[: self._unpadded_batch_count]
            self._shrink_batches(failures)

    def _can_shrink(self, batch: MicroBatch) -> bool:
        is_one_turn = max(map(len, batch.tree.paths.values())) == len(batch.tree)
        return not is_one_turn or self._planner.can_recompute_more(len(batch.tree))

    def _shrink_batches(self, failures: list[tuple[int, bool]]) -> None:
        """`failures` has the node count and `_can_shrink` of each micro-batch that did not fit."""
        for node_count, can_shrink in failures:
            if not can_shrink:
                raise _create_long_turn_error(node_count)
        self._planner.halve_micro_batch(min(failures)[0])
        self._build_batches()

    @torch.no_grad()
    def _infer_logprobs(self, lora: Lora | None, batch: MicroBatch) -> LogprobOutput:
        with self._causal_lm.use_lora(lora):
            return compute_logprobs(self._causal_lm, batch)

    def _backpropagate(
        self, lora: Lora, reference: Lora | None, index: int, batch: MicroBatch
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Add the gradient of `batch` to `lora`, and return its loss and per-term metrics."""
        causal_lm, objective = self._causal_lm, self._objective
        if objective.kl and index not in self._reference_outputs:
            self._reference_outputs[index] = self._infer_logprobs(reference, batch)
        if self._old_lora and index not in self._old_logprobs:  # Rebuilt after an update.
            self._old_logprobs[index] = self._infer_logprobs(self._old_lora, batch).token_logprobs
        recomputed_count = self._planner.get_recomputed_layer_count(len(batch.tree))
        with causal_lm.use_lora(lora):
            output = compute_logprobs(
                causal_lm, batch, objective.text_entropy > 0, recomputed_count
            )
            old_logprobs = self._old_logprobs.setdefault(index, output.token_logprobs.detach())
            loss, metrics = compute_loss(
                objective, batch, output, old_logprobs, self._reference_outputs.get(index)
            )
            torch.autograd.backward(loss)
        return loss.detach(), metrics

    def _reduce_means(self, metrics: dict[str, Tensor]) -> dict[str, float]:
        """Return the mean of each nonempty metric over the terms of all ranks."""
        local_sums = {name: (v.sum().item(), len(v)) for name, v in metrics.items() if len(v)}
        sums: dict[str, float] = defaultdict(float)
        counts: dict[str, int] = defaultdict(int)
        for rank_sums in self._distributed.all_gather(local_sums):
            for name, (total, count) in rank_sums.items():
                sums[name] += total
                counts[name] += count
        return {name: sums[name] / counts[name] for name in sums}


def _create_long_turn_error(token_count: int) -> RunError:
    return RunError(
        f"A learner ran out of GPU memory on a single turn of {token_count:,} tokens. Lower "
        "model.context, raise learner.memory, leave learner.gradient_checkpointing unset, or free "
        'memory with model.quantization = "nf4" or learner.shard.'
    )
