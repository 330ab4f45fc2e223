"""PPO's clipped loss. It is a weighted sum over terms, so micro-batching cannot change it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tiltyard.learner.batch import MicroBatch
from tiltyard.learner.logprobs import LogprobOutput


@dataclass(frozen=True)
class Objective:
    """The values at one step of the `[train]` keys with the same names."""

    entropy: float = 0.0
    explore: float = 0.0
    text_entropy: float = 0.0
    kl: float = 0.0
    clip: float = 0.2
    max_ratio: float = 2.0


def compute_loss(
    objective: Objective,
    batch: MicroBatch,
    output: LogprobOutput,
    old_logprobs: Tensor,
    reference: LogprobOutput | None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the loss of `batch`, and detached metrics with one value for each applicable term.

    `old_logprobs` are the log-probs before the step's first update. If `reference` is None, the
    loss has no KL term.
    """
    text_terms = slice(batch.text_term_count)
    ratios = (output.token_logprobs - old_logprobs).exp()
    clipped_ratios = ratios.clamp(1 - objective.clip, 1 + objective.clip)
    surrogates = torch.minimum(ratios * batch.advantages, clipped_ratios * batch.advantages)
    importance_weights = (old_logprobs - batch.sampler_logprobs).exp()
    losses = -surrogates * importance_weights.clamp(max=objective.max_ratio)

    logprobs, is_allowed = output.choice_logprobs, batch.uniform_probabilities > 0
    probabilities = logprobs.exp() * is_allowed
    uniform_log_ratios = logprobs - batch.uniform_probabilities.masked_fill(~is_allowed, 1).log()
    kl_to_uniform = (probabilities * uniform_log_ratios).sum(1)
    kl_from_uniform = -(batch.uniform_probabilities * uniform_log_ratios).sum(1)
    choice_penalties = objective.entropy * kl_to_uniform + objective.explore * kl_from_uniform
    losses = losses + torch.cat([-objective.text_entropy * output.text_entropies, choice_penalties])
    metrics = {
        "entropy": -(probabilities * logprobs).sum(1),
        "text_entropy": output.text_entropies,
        "clipped": (surrogates < ratios * batch.advantages).float(),
        "capped": (importance_weights > objective.max_ratio).float(),
    }

    if reference is not None:
        # In text, KL is estimated from the sampled token. Multiplying by `ratios` makes the
        # estimate's gradient that of KL(policy, reference), instead of KL(reference, policy).
        log_ratios = reference.token_logprobs[text_terms] - output.token_logprobs[text_terms]
        text_kl = (log_ratios.exp() - log_ratios - 1) * ratios[text_terms]
        metrics["kl"] = torch.cat(
            [text_kl, (probabilities * (logprobs - reference.choice_logprobs)).sum(1)]
        )
        losses = losses + objective.kl * metrics["kl"]
    return (batch.weights * losses).sum(), {k: values.detach() for k, values in metrics.items()}
