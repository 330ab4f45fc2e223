"""Batches of turns with the shapes of real data, and random tokens."""

import random
from collections.abc import Callable

from tiltyard.learner.sample import TrainingSample
from tiltyard.records.episodes import Turn

Tokens = tuple[int, ...]
# Takes a count, and returns that many random tokens.
TokenSampler = Callable[[int], Tokens]
# Pairs of a prompt and a reply.
Turns = list[tuple[Tokens, Tokens]]


def build_shared_turns(sample_tokens: TokenSampler, prompt_count: int) -> Turns:
    """Return prompts of 600 tokens with a common prefix of 450, each with 8 replies of 32."""
    prefix = sample_tokens(450)
    prompts = [prefix + sample_tokens(150) for _ in range(prompt_count)]
    return [(prompt, sample_tokens(32)) for prompt in prompts for _ in range(8)]


def build_unshared_turns(sample_tokens: TokenSampler, prompt_count: int) -> Turns:
    """Return distinct prompts of 32 tokens, each with 8 replies of 128."""
    prompts = [sample_tokens(32) for _ in range(prompt_count)]
    return [(prompt, sample_tokens(128)) for prompt in prompts for _ in range(8)]


def build_transcript_turns(
    sample_tokens: TokenSampler, context_length: int, game_count: int
) -> Turns:
    """Return games of 12 turns, the last of which has `context_length` tokens.

    Each prompt has the rules, the public transcript so far, and `context_length / 100` private
    tokens. Each reply has `context_length / 25` tokens.
    """
    rules = sample_tokens(context_length // 16)
    private_length, reply_length = context_length // 100, context_length // 25
    turns = []
    for _ in range(game_count):
        transcript = sample_tokens(context_length - len(rules) - private_length - reply_length)
        for turn in range(1, 13):
            prefix = rules + transcript[: len(transcript) * turn // 12]
            turns.append((prefix + sample_tokens(private_length), sample_tokens(reply_length)))
    return turns


def remove_sharing(turns: Turns) -> Turns:
    """Return `turns`, each with a distinct first token, so that none shares a prefix."""
    return [((index, *prompt[1:]), reply) for index, (prompt, reply) in enumerate(turns)]


def count_tokens(turns: Turns) -> int:
    return sum(len(prompt) + len(reply) for prompt, reply in turns)


def create_token_sampler(vocabulary_size: int, seed: int) -> TokenSampler:
    rng = random.Random(seed)
    return lambda count: tuple(rng.choices(range(vocabulary_size), k=count))


def build_samples(turns: Turns) -> list[TrainingSample]:
    return [
        TrainingSample(
            Turn(
                *(f"e{index}", 0, "s", 0, "s", "policy:main"),
                temperature=1.0,
                prompt_ids=prompt,
                reply_ids=reply,
                logprobs=(-12.0,) * len(reply),
            ),
            advantage=(-1.0) ** index,
            weight=1 / len(turns),
        )
        for index, (prompt, reply) in enumerate(turns)
    ]
