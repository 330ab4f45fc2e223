"""The reference: PEFT on an unmodified model, one full sequence at a time, with full logits."""

import copy
import random
import tempfile
from pathlib import Path

import torch
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from peft import PeftModel

from support.asks import make_request
from tiltyard.configs.schema import LearnerConfig
from tiltyard.doctor.reference import copy_trainable
from tiltyard.learner.gradient import GradientAccumulator
from tiltyard.learner.planner import MicroBatchPlanner
from tiltyard.learner.sample import TrainingSample
from tiltyard.records.episodes import Seat, Turn
from tiltyard.rollout.record_builder import build_turn


def load_peft_model(model, lora):
    """Return a copy of `model` with `lora` applied by PEFT."""
    with tempfile.TemporaryDirectory() as directory:
        lora.to_adapter("tiny").save(Path(directory))
        return PeftModel.from_pretrained(copy.deepcopy(model), directory, is_trainable=True).eval()


def get_next_token_ids(choice_ids, prefix_ids):
    """Return the next token of each choice that begins with `prefix_ids`."""
    return [ids[len(prefix_ids)] for ids in choice_ids if ids[: len(prefix_ids)] == prefix_ids]


def compute_distributions(model, prompt_ids, reply_ids, temperature=1.0, choice_ids=None):
    """Return [reply tokens, vocabulary]: the log-probs at each position of the reply."""
    ids = torch.tensor([[*prompt_ids, *reply_ids]], device=model.device)
    logits = model(input_ids=ids).logits[0, len(prompt_ids) - 1 : -1].float() / temperature
    if choice_ids:
        mask = torch.full_like(logits, -torch.inf)
        for position in range(len(reply_ids)):
            mask[position, get_next_token_ids(choice_ids, tuple(reply_ids[:position]))] = 0
        logits = logits + mask
    return logits.log_softmax(-1)


@torch.no_grad()
def compute_reference_logprobs(model, prompt_ids, reply_ids, temperature=1.0, choice_ids=None):
    """Return the log-prob of each of `reply_ids`."""
    rows = compute_distributions(model, prompt_ids, reply_ids, temperature, choice_ids)
    return [row[token_id].item() for row, token_id in zip(rows, reply_ids, strict=True)]


def compute_turn_distributions(model, turn, tokenizer=None):
    """Return the position, the id and the vocabulary's log-probs for each unforced token."""
    reply_ids = turn.reply_ids
    rows = compute_distributions(model, turn.prompt_ids, reply_ids, turn.temperature).unbind()
    results = [(index, reply_ids[index], rows[index]) for index in range(turn.reasoning_end)]
    if turn.reasoning_stop_id is not None:
        results.append((turn.reasoning_end, turn.reasoning_stop_id, rows[turn.reasoning_end]))
    matcher = turn.grammar and LLMatcher(from_tokenizer(tokenizer), turn.grammar)
    for position in range(turn.answer_start, len(reply_ids)):
        if turn.choice_ids:
            prefix_ids = reply_ids[turn.answer_start : position]
            allowed_ids = set(get_next_token_ids(turn.choice_ids, prefix_ids))
        elif matcher:
            allowed_ids = [index for index, bias in enumerate(matcher.compute_logit_bias()) if bias]
            matcher.consume_token(reply_ids[position])
        else:
            results.append((position, reply_ids[position], rows[position]))
            continue
        if len(allowed_ids) > 1:
            mask = torch.full_like(rows[position], -torch.inf)
            mask[list(allowed_ids)] = 0
            results.append((position, reply_ids[position], (rows[position] + mask).log_softmax(-1)))
    return results


def compute_flat_gradient(model, lora, samples, objective, tokenizer=None, reference=None):
    """Return the loss of a step's first epoch, computed token by token, and its gradient.

    `reference` is the KL's reference model, by default `model`.
    """
    peft_model, total_loss = load_peft_model(model, lora), 0.0
    for sample in samples:
        turn, terms = sample.turn, []
        with torch.no_grad():
            base_rows = [
                row for _, _, row in compute_turn_distributions(reference or model, turn, tokenizer)
            ]
        distributions = compute_turn_distributions(peft_model, turn, tokenizer)
        for (position, token_id, row), base_row in zip(distributions, base_rows, strict=True):
            ratio = (row[token_id] - row[token_id].detach()).exp()
            importance_weight = (row[token_id].detach() - turn.logprobs[position]).exp()
            term = -importance_weight.clamp(max=objective.max_ratio) * ratio * sample.advantage
            if turn.choice_ids is None or position < turn.answer_start:
                log_ratio = base_row[token_id] - row[token_id]
                term = term + objective.kl * ratio * (log_ratio.exp() - log_ratio - 1)
                logprobs = row[row.isfinite()]
                terms.append(term + objective.text_entropy * (logprobs.exp() * logprobs).sum())
            else:
                prefix_ids = turn.reply_ids[turn.answer_start : position]
                next_ids = get_next_token_ids(turn.choice_ids, prefix_ids)
                for next_id in set(next_ids):
                    uniform = row.new_tensor(next_ids.count(next_id) / len(next_ids))
                    logprob = row[next_id]
                    term = term + objective.entropy * logprob.exp() * (logprob - uniform.log())
                    term = term + objective.explore * uniform * (uniform.log() - logprob)
                    term = term + objective.kl * logprob.exp() * (logprob - base_row[next_id])
                terms.append(term)
        if terms:
            loss = sample.weight * sum(terms)
            loss.backward()
            total_loss += loss.item()
    return total_loss, flatten_peft_gradients(peft_model, lora)


def flatten_peft_gradients(peft_model, lora):
    """Return the gradients of `peft_model` as one vector, in the order of `lora.parameters()`."""
    parameters = dict(peft_model.named_parameters())
    names = [f"base_model.model.{n}.lora_{m}.default.weight" for n in lora.layers for m in "AB"]
    return torch.cat([parameters[name].grad.flatten() for name in names])


def flatten_gradients(lora):
    return torch.cat([matrix.grad.flatten() for matrix in lora.parameters()])


def create_planner(causal_lm, node_count=None, recompute=None):
    config = LearnerConfig(micro_batch_tokens=node_count, gradient_checkpointing=recompute)
    return MicroBatchPlanner.from_causal_lm(causal_lm, config)


def create_accumulator(
    causal_lm, samples, objective, node_count=None, chat_template=None, recompute=None
):
    planner = create_planner(causal_lm, node_count, recompute)
    return GradientAccumulator(causal_lm, samples, objective, planner, chat_template)


def compute_tree_gradient(
    causal_lm, lora, samples, objective, node_count, chat_template=None, recompute=None
):
    """Return the learner's loss and its gradient as one vector. `lora` is not modified."""
    lora = copy_trainable(lora, causal_lm.device)
    accumulator = create_accumulator(
        causal_lm, samples, objective, node_count, chat_template, recompute
    )
    return accumulator.accumulate_gradients(lora)["loss"], flatten_gradients(lora)


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def make_sample(prompt_ids, reply_ids, logprobs=None, advantage=1.0, weight=1.0, **fields):
    fields = {"temperature": 1.0} | fields
    logprobs = tuple(logprobs or [0.0] * len(reply_ids))
    ids = {"prompt_ids": tuple(prompt_ids), "reply_ids": tuple(reply_ids), "logprobs": logprobs}
    turn = Turn("e", 0, "s", 0, "s", "policy:main", **ids, **fields)
    return TrainingSample(turn, advantage, weight)


def make_sample_from_reply(reply, advantage=1.0):
    turn = build_turn("e", 0, Seat("s", "s", "policy:main", 0), make_request(), reply, [])
    return TrainingSample(turn, advantage)


def make_random_samples(seed, turn_count=14, max_segment_length=40):
    """Return samples whose prompts are new, or repeat, extend or branch from an earlier turn.

    About half have choices.
    """
    rng, samples = random.Random(seed), []

    def sample_tokens(min_count, max_count):
        return tuple(rng.randrange(3, 9) for _ in range(rng.randint(min_count, max_count)))

    for _ in range(turn_count):
        prompt_ids = sample_tokens(1, max_segment_length)
        if samples and rng.random() < 0.8:
            earlier_turn = rng.choice(samples).turn
            earlier_ids = earlier_turn.prompt_ids + earlier_turn.reply_ids
            branch_ids = earlier_ids[: rng.randint(1, len(earlier_ids))] + prompt_ids
            prompt_ids = rng.choice([earlier_turn.prompt_ids, earlier_ids + prompt_ids, branch_ids])
        choice_ids, reply_ids = None, sample_tokens(1, 8)
        if rng.random() < 0.5:
            choice_ids = tuple(
                sorted({(*sample_tokens(0, 3), 2) for _ in range(rng.randint(1, 7))})
            )
            reply_ids = rng.choice(choice_ids)
        # Both above and below the learner's log-probs, so that some importance weights are capped.
        logprobs = [rng.uniform(-3, 0) if choice_ids else rng.uniform(-8, -5) for _ in reply_ids]
        fields = {"choice_ids": choice_ids, "temperature": rng.choice([0.7, 1.0])}
        samples.append(
            make_sample(prompt_ids, reply_ids, logprobs, rng.gauss(), rng.random(), **fields)
        )
    return samples
