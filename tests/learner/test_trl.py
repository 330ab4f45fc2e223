"""With the original GRPO's options, one batch gives TRL's advantages, loss and gradient."""

import random

import pytest
import torch
from datasets import Dataset
from trl import GRPOTrainer

from support.flat import (
    compute_reference_logprobs,
    compute_relative_error,
    create_accumulator,
    flatten_gradients,
    flatten_peft_gradients,
    load_peft_model,
)
from support.grpo import make_grpo_config
from support.models import create_byte_tokenizer, create_random_lora, create_tiny_model
from support.runs import make_run_spec
from tiltyard.doctor.reference import copy_trainable
from tiltyard.learner.learner import Learner
from tiltyard.learner.losses.ppo import Objective
from tiltyard.models.causal_lm import CausalLM
from tiltyard.records.episodes import Episode, Group, Seat, Turn

TEMPERATURE, KL, CLIP = 0.7, 0.3, 0.2
RNG = random.Random(0)
PROMPTS = [ids for index in (9, 14, 5) for ids in [tuple(RNG.choices(range(3, 300), k=index))] * 4]
REPLIES = [(*RNG.choices(range(3, 300), k=RNG.randint(1, 9)), 2) for _ in PROMPTS]
REWARDS = [1.0, 0.0, 0.5, 3.0, -1.0, 2.0, 2.0, 0.0, 1.0, 1.0, 1.0, 1.0]


def pad_rows(rows):
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)


def run_trl_step(model, new_lora, old_logprobs, output_directory):
    arguments = make_grpo_config(
        output_directory,
        len(PROMPTS),
        loss_type="grpo",
        scale_rewards="group",
        beta=KL,
        epsilon=CLIP,
        temperature=TEMPERATURE,
    )
    trainer = GRPOTrainer(
        model=load_peft_model(model, new_lora),
        reward_funcs=lambda **_: REWARDS,
        args=arguments,
        train_dataset=Dataset.from_dict({"prompt": ["unused"] * 3}),
        processing_class=create_byte_tokenizer(),
        rollout_func=lambda *_: {
            "prompt_ids": [list(ids) for ids in PROMPTS],
            "completion_ids": [list(ids) for ids in REPLIES],
            "logprobs": old_logprobs,
        },
    )
    # TRL takes its reference from a copy of a loaded adapter. With B at 0 that is the base model.
    for name, matrix in trainer.model.named_parameters():
        if ".lora_B.ref." in name:
            matrix.data.zero_()
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions([{"prompt": "unused"} for _ in PROMPTS])
    inputs["old_per_token_logps"] = pad_rows(old_logprobs)
    loss = trainer.compute_loss(trainer.model, inputs)
    loss.backward()
    clip_fractions = [
        trainer._metrics["train"][f"clip_ratio/{side}_mean"][0] for side in ("low", "high")
    ]
    return (
        inputs["advantages"].tolist(),
        loss.item(),
        flatten_peft_gradients(trainer.model, new_lora),
        clip_fractions,
    )


def test_loss_and_gradient_equal_trls_with_clipping_and_kl_active(model_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    model = create_tiny_model(attention_dropout=0.0)
    old_lora, new_lora = (create_random_lora(model, seed, b_std=0.02) for seed in (1, 2))
    sampler, pairs = load_peft_model(model, old_lora), list(zip(PROMPTS, REPLIES, strict=True))
    old_logprobs = [
        compute_reference_logprobs(sampler, prompt, reply, TEMPERATURE) for prompt, reply in pairs
    ]
    advantages, loss, gradient, clip_fractions = run_trl_step(
        model, new_lora, old_logprobs, tmp_path
    )

    episodes, turns, seats = [], [], (Seat("s", "s", "policy:main", 0),)
    for index, (prompt, reply) in enumerate(pairs):
        name, returns = f"{index:02d}", {"s": REWARDS[index]}
        episodes.append(Episode(name, str(index // 4), 1, "train", "g", 0, None, seats, returns))
        ids = {"prompt_ids": prompt, "reply_ids": reply, "logprobs": tuple(old_logprobs[index])}
        turns.append(Turn(name, 0, "s", 0, "s", "policy:main", temperature=TEMPERATURE, **ids))
    config = make_run_spec(
        model_dir, policies__main__credit="grpo", train__divide_by_length=True
    ).config
    causal_lm = CausalLM(create_tiny_model())
    samples = Learner(config, causal_lm).build_samples(
        "main", [Group(tuple(episodes), tuple(turns))]
    )
    accumulator = create_accumulator(causal_lm, samples, Objective(kl=KL, clip=CLIP), 40)
    accumulator.accumulate_gradients(copy_trainable(old_lora, model.device))  # The old policy.
    lora = copy_trainable(new_lora, model.device)
    metrics = accumulator.accumulate_gradients(lora)

    assert min(clip_fractions) > 0.05
    assert metrics["kl"] > 0.01
    assert metrics["clipped"] == pytest.approx(sum(clip_fractions))
    assert [sample.advantage for sample in samples] == pytest.approx(advantages, abs=1e-6)
    assert metrics["loss"] == pytest.approx(loss, rel=1e-4)
    assert compute_relative_error(flatten_gradients(lora), gradient) < 1e-4
