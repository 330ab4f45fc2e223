"""Computes the log-probs of a micro-batch's terms without materializing all of their logits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tiltyard.learner.batch import MicroBatch
from tiltyard.learner.decoder import compute_hidden_states
from tiltyard.learner.dynamic_shapes import mark_dynamic
from tiltyard.learner.memory import MAX_CHUNK_ROW_COUNT, get_chunk_row_count
from tiltyard.models.causal_lm import CausalLM
from tiltyard.models.tokenization.grammar import pack_masks, unpack_disallowed_mask

# Its probability is exactly 0. Minus infinity would make the entropy and its gradient NaN.
MASKED_LOGIT = -1e20


@dataclass(frozen=True)
class LogprobOutput:
    token_logprobs: Tensor  # [terms], of the sampled tokens
    text_entropies: Tensor  # [text terms]
    choice_logprobs: Tensor  # [choice points, max alternatives], of allowed tokens; 0 in padding


def compute_logprobs(
    causal_lm: CausalLM,
    batch: MicroBatch,
    needs_entropy_gradient: bool = False,
    recomputed_layer_count: int = 0,
) -> LogprobOutput:
    """Return log-probs under the active adapter, with each turn's own temperature and mask."""
    hidden_states = compute_hidden_states(causal_lm, batch.tree, recomputed_layer_count)
    text_logprobs, text_entropies = _compute_text_logprobs(
        causal_lm, batch, hidden_states, needs_entropy_gradient
    )

    choice_terms = slice(batch.text_term_count, None)
    node_indices, token_ids = batch.node_indices[choice_terms], batch.token_ids[choice_terms]
    unique_nodes, rows = node_indices.unique(return_inverse=True)
    unique_token_ids, columns = batch.allowed_token_ids.unique(return_inverse=True)
    unique_logits = causal_lm.compute_logits(hidden_states[unique_nodes], unique_token_ids)
    logits = unique_logits[rows[:, None], columns] / batch.temperatures[choice_terms, None]
    is_padding = batch.uniform_probabilities == 0
    choice_logprobs = (
        logits.masked_fill(is_padding, -torch.inf).log_softmax(1).masked_fill(is_padding, 0)
    )
    chosen_logprobs = (choice_logprobs * (batch.allowed_token_ids == token_ids[:, None])).sum(1)
    return LogprobOutput(
        torch.cat([text_logprobs, chosen_logprobs]), text_entropies, choice_logprobs
    )


def _compute_text_logprobs(
    causal_lm: CausalLM, batch: MicroBatch, hidden_states: Tensor, needs_entropy_gradient: bool
) -> tuple[Tensor, Tensor]:
    """Return the log-prob and the entropy of each text term."""
    term_count, masks = batch.text_term_count, batch.masks
    if not term_count:
        return batch.sampler_logprobs[:0], batch.sampler_logprobs[:0]
    term_states = hidden_states[batch.node_indices[:term_count]]
    inputs = [
        term_states.detach(),
        batch.token_ids[:term_count],
        batch.temperatures[:term_count],
        batch.mask_indices,
    ]
    row_count = get_chunk_row_count(causal_lm.vocabulary_size, causal_lm.device.type)
    chunks = zip(*(tensor.split(row_count) for tensor in inputs), strict=True)
    gradient_count = (1 + needs_entropy_gradient) * term_states.requires_grad
    is_fused = causal_lm.is_compiled or hidden_states.is_cuda
    if is_fused and masks is None:  # One graph then serves text with and without masks.
        masks = pack_masks([None], causal_lm.vocabulary_size).to(
            causal_lm.device, non_blocking=True
        )
    compute_chunk: Callable[..., list[Tensor]] = (
        _compute_chunk_compiled if is_fused else _compute_chunk
    )
    outputs = [
        compute_chunk(causal_lm, gradient_count, *chunk, None if masks is None else masks[indices])
        for *chunk, indices in chunks
    ]
    logprobs, entropies, *gradients = map(torch.cat, zip(*outputs, strict=True))
    if gradients:
        logprobs = _PrecomputedGradient.apply(logprobs, term_states, gradients[0])
    if gradients[1:]:
        entropies = _PrecomputedGradient.apply(entropies, term_states, gradients[1])
    return logprobs, entropies


def _compute_chunk(
    causal_lm: CausalLM,
    gradient_count: int,
    hidden_states: Tensor,
    token_ids: Tensor,
    temperatures: Tensor,
    masks: Tensor | None,
) -> list[Tensor]:
    """Return the log-probs, the entropies, and the gradients of the first `gradient_count` of both.

    Each gradient, [rows, width], is that of a row's value with respect to the row's hidden state.
    Computing it in the forward pass means that the logits are neither saved nor recomputed.
    """
    logits = causal_lm.compute_logits(hidden_states)  # [rows, vocabulary]
    scaled_logits = logits / temperatures[:, None]
    if masks is not None:
        scaled_logits.masked_fill_(
            unpack_disallowed_mask(masks, causal_lm.vocabulary_size), MASKED_LOGIT
        )
    logprobs = scaled_logits.log_softmax(1)
    probabilities = logprobs.exp()
    is_token = (
        torch.arange(causal_lm.vocabulary_size, device=token_ids.device) == token_ids[:, None]
    )
    entropies = -(probabilities * logprobs).sum(1)
    logit_gradients = []
    if gradient_count > 0:
        logit_gradients.append(is_token.float() - probabilities)
    if gradient_count > 1:
        logit_gradients.append(-probabilities * (logprobs + entropies[:, None]))
    state_gradients = [
        causal_lm.backpropagate_logits(logits, gradient / temperatures[:, None])
        for gradient in logit_gradients
    ]
    return [torch.where(is_token, logprobs, 0).sum(1), entropies, *state_gradients]


def _compute_chunk_compiled(causal_lm: CausalLM, gradient_count: int, *inputs: Any) -> list[Tensor]:
    # The compiler specializes on a single row, so that row is repeated.
    row_count = len(inputs[0])
    rows = torch.arange(max(row_count, 2), device=causal_lm.device) % row_count
    with torch.no_grad():
        dynamic_inputs = [mark_dynamic(x[rows], 0, hint=MAX_CHUNK_ROW_COUNT) for x in inputs]
        outputs = _compile_chunk_function()(causal_lm, gradient_count, *dynamic_inputs)
    return [output[:row_count] for output in outputs]


@cache
def _compile_chunk_function() -> Callable[..., list[Tensor]]:
    return torch.compile(_compute_chunk, fullgraph=True, dynamic=False)


class _PrecomputedGradient(torch.autograd.Function):
    """Makes `values` [rows] depend on `states` [rows, width] through `state_gradients`."""

    @staticmethod
    def forward(context: Any, values: Tensor, states: Tensor, state_gradients: Tensor) -> Tensor:
        context.save_for_backward(state_gradients)
        return values.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, Tensor, None]:
        [state_gradients] = context.saved_tensors
        return None, (gradients[0][:, None] * state_gradients).to(state_gradients.dtype), None
