"""Builds micro-batches: a prefix tree, and one loss term for each token that had alternatives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tiltyard.learner.prefix_tree import PrefixTree, pack_sequences
from tiltyard.learner.sample import TrainingSample
from tiltyard.models.tokenization.chat_template import ChatTemplate
from tiltyard.models.tokenization.choice_trie import TrieNode, build_choice_trie
from tiltyard.models.tokenization.grammar import Grammar, pack_masks
from tiltyard.records.episodes import Turn


@dataclass(frozen=True)
class MicroBatch:
    """A prefix tree and its loss terms.

    Terms for text, free or under a grammar, come first. Terms for choice points follow: the
    positions at which the remaining `choices` of a turn have different next tokens.
    """

    tree: PrefixTree
    text_term_count: int
    node_indices: Tensor  # [terms], the node whose hidden state predicts the token
    token_ids: Tensor  # [terms]
    temperatures: Tensor  # [terms]
    sampler_logprobs: Tensor  # [terms]
    advantages: Tensor  # [terms]
    weights: Tensor  # [terms]
    allowed_token_ids: Tensor  # [choice points, max alternatives]
    uniform_probabilities: Tensor  # Same shape; for equally likely choices, and 0 in the padding
    mask_indices: Tensor  # [text terms], rows of `masks`
    masks: Tensor | None  # [distinct masks, vocabulary / 8]; None if all text is free


class _SampledToken(NamedTuple):
    """A token that had alternatives. Without `choice_point` or `mask`, every token was allowed."""

    position: int
    """The index in the reply."""
    token_id: int
    choice_point: TrieNode | None = None
    mask: bytes | None = None


def build_micro_batches(
    samples: Sequence[TrainingSample],
    max_node_count: int,
    device: torch.device,
    vocabulary_size: int,
    chat_template: ChatTemplate | None = None,
) -> list[MicroBatch]:
    """Pack `samples` into trees, omitting those in which every token was forced."""
    # A mask has a bit for every token, and most masks recur, so each is stored once.
    interned_masks: dict[bytes, bytes] = {}
    entries = [
        (sample, tokens)
        for sample in samples
        if (tokens := list(_iter_sampled_tokens(sample.turn, chat_template, interned_masks)))
    ]
    # The last sampled token is only predicted, and no term depends on the forced tokens after it.
    sequences = [
        sample.turn.prompt_ids + sample.turn.reply_ids[: tokens[-1].position]
        for sample, tokens in entries
    ]
    return [
        _build_micro_batch(tree, entries, device, vocabulary_size)
        for tree in pack_sequences(sequences, max_node_count)
    ]


def build_padding_batch(device: torch.device, vocabulary_size: int) -> MicroBatch:
    """Return a micro-batch that runs both passes and adds nothing to the gradient."""
    turn = Turn(
        "", 0, "", 0, "", "", temperature=1.0, prompt_ids=(0, 0), reply_ids=(0,), logprobs=(0.0,)
    )
    return build_micro_batches([TrainingSample(turn, weight=0.0)], 0, device, vocabulary_size)[0]


def _iter_sampled_tokens(
    turn: Turn, chat_template: ChatTemplate | None, interned_masks: dict[bytes, bytes]
) -> Iterator[_SampledToken]:
    for position in range(turn.reasoning_end):
        yield _SampledToken(position, turn.reply_ids[position])
    if turn.reasoning_stop_id is not None:
        yield _SampledToken(turn.reasoning_end, turn.reasoning_stop_id)
    start, answer_ids = turn.answer_start, turn.reply_ids[turn.answer_start :]
    if turn.choice_ids is not None:
        for position, node in build_choice_trie(turn.choice_ids).iter_choice_points(answer_ids):
            yield _SampledToken(start + position, answer_ids[position], node)
    elif turn.grammar is not None:
        if chat_template is None:
            raise ValueError(
                f"A turn of {turn.episode_id} was sampled under a grammar, but chat_template is "
                "None. Pass the model's chat template to compute its log-probs."
            )
        for position, mask in enumerate(
            Grammar(turn.grammar, chat_template).iter_masks(answer_ids)
        ):
            token_id, allowed_bits = answer_ids[position], int.from_bytes(mask, "little")
            if not allowed_bits >> token_id & 1:
                raise ValueError(
                    f"{turn.episode_id} has token {token_id}, which the learner's grammar forbids. "
                    "Install the same llguidance version and tokenizer on every node."
                )
            if allowed_bits.bit_count() > 1:
                yield _SampledToken(
                    start + position, token_id, mask=interned_masks.setdefault(mask, mask)
                )
    else:
        for position, token_id in enumerate(answer_ids, start):
            yield _SampledToken(position, token_id)


def _build_micro_batch(
    tree: PrefixTree,
    entries: Sequence[tuple[TrainingSample, list[_SampledToken]]],
    device: torch.device,
    vocabulary_size: int,
) -> MicroBatch:
    terms = []
    for index, path in tree.paths.items():
        sample, tokens = entries[index]
        predicting_nodes = path[len(sample.turn.prompt_ids) - 1 :].tolist()
        terms += [(predicting_nodes[token.position], token, sample) for token in tokens]
    terms.sort(key=lambda term: term[1].choice_point is not None)
    index_rows, value_rows, choice_points, mask_indices = [], [], [], []
    mask_rows: dict[bytes | None, int] = {}
    for node_index, token, sample in terms:
        turn = sample.turn
        index_rows.append((node_index, token.token_id))
        value_rows.append(
            (turn.temperature, turn.logprobs[token.position], sample.advantage, sample.weight)
        )
        if token.choice_point is None:
            mask_indices.append(mask_rows.setdefault(token.mask, len(mask_rows)))
        else:
            choice_points.append(token.choice_point)
    shape = (len(choice_points), max((len(node.children) for node in choice_points), default=1))
    allowed_ids, probabilities = np.zeros(shape, dtype=np.int64), np.zeros(shape, dtype=np.float32)
    for row, node in enumerate(choice_points):
        allowed_ids[row, : len(node.children)] = list(node.children)
        probabilities[row, : len(node.children)] = node.uniform_probabilities
    node_indices, token_ids = torch.tensor(index_rows, device=device).T
    temperatures, sampler_logprobs, advantages, weights = torch.tensor(value_rows, device=device).T
    return MicroBatch(
        tree=tree,
        text_term_count=len(index_rows) - len(choice_points),
        node_indices=node_indices,
        token_ids=token_ids,
        temperatures=temperatures,
        sampler_logprobs=sampler_logprobs,
        advantages=advantages,
        weights=weights,
        allowed_token_ids=torch.as_tensor(allowed_ids, device=device),
        uniform_probabilities=torch.as_tensor(probabilities, device=device),
        mask_indices=torch.tensor(mask_indices, dtype=torch.int64, device=device),
        masks=pack_masks(list(mask_rows), vocabulary_size).to(device) if any(mask_rows) else None,
    )
