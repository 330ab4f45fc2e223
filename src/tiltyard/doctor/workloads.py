"""The tokens that the checks run on.

Comparisons use natural text: on random tokens, a trained model amplifies rounding errors.
"""

import random
from itertools import cycle, islice

from tiltyard.learner.sample import TrainingSample
from tiltyard.models.tokenization.chat_template import ChatTemplate
from tiltyard.records.episodes import Episode, Group, Seat, Turn

STORY = (
    "Four travelers met at an inn on the road to the coast, and sat down to a game of cards. The "
    "innkeeper dealt, because nobody else was trusted with the deck. By midnight the merchant had "
    "lost his horse, the sailor had won it and lost it again, and the doctor was asleep by the "
    "fire. Only the student, who had never played before, still had a pile of coins in front of "
    "her. Outside, the rain had washed away the bridge, so that none of them could leave before "
    "the morning. Then someone knocked three times at the door, and the dog began to bark."
)
QUESTIONS = ("Continue the story.", "Describe the visitor.", "Write a poem on it.", "Who cheated?")
CONTINUATIONS = (
    " The innkeeper took a lantern from the wall and went to see who could be out so late.",
    " Nobody moved, until the sailor quietly slid two kings out of his sleeve and under a plate.",
    " It was the ferryman, soaked to the skin, with an offer to row them across for a price.",
    " She counted her winnings twice, put them in her boot, and asked for another cup of tea.",
)
CHOICES = ("yes", "yes, and more", "no", "no, never")
# Below any log-prob that a model computes, so that every importance weight is `max_ratio`.
PLACEHOLDER_LOGPROB = -80.0


def build_prompts(chat_template: ChatTemplate, max_tokens: int) -> list[tuple[int, ...]]:
    """Return chat prompts that share a prefix, unless `max_tokens` truncates it."""
    conversations = ([{"role": "user", "content": f"{STORY} {text}"}] for text in QUESTIONS)
    return [
        chat_template.encode_prompt(messages, think=0)[-max_tokens:] for messages in conversations
    ]


def build_branching_samples(
    chat_template: ChatTemplate, context_length: int
) -> list[TrainingSample]:
    """Return replies to one prompt. Their tree spans several attention blocks of 128 nodes."""

    def encode_repeated(text: str, token_count: int) -> tuple[int, ...]:
        return tuple(islice(cycle(chat_template.encode_markup(text)), token_count))

    reply_length = max(1, min(context_length, 192) // 4)
    prompt_ids = encode_repeated(STORY, 3 * reply_length)
    return [
        TrainingSample(build_turn(prompt_ids, encode_repeated(text, reply_length)), advantage)
        for text, advantage in zip(CONTINUATIONS, (1.0, -0.5, 0.75, -1.0), strict=True)
    ]


def build_random_groups(
    policy: str, group_count: int, group_size: int, sequence_length: int, vocabulary_size: int
) -> list[Group]:
    """Return groups of one-turn episodes. The first half of each sequence is the group's prompt."""
    rng, seats = random.Random(0), (Seat("seat", "role", f"policy:{policy}"),)

    def sample_tokens() -> tuple[int, ...]:
        return tuple(rng.choices(range(vocabulary_size), k=sequence_length // 2))

    groups = []
    for group_id in map(str, range(group_count)):
        prompt_ids = sample_tokens()
        episodes = tuple(
            Episode(
                f"{group_id}-{i}", group_id, 1, "train", "doctor", 0, None, seats, {"seat": i % 2}
            )
            for i in range(group_size)
        )
        turns = tuple(
            build_turn(prompt_ids, sample_tokens(), episode.episode_id, policy)
            for episode in episodes
        )
        groups.append(Group(episodes, turns))
    return groups


def build_turn(
    prompt_ids: tuple[int, ...], reply_ids: tuple[int, ...], episode_id: str = "", policy: str = ""
) -> Turn:
    return Turn(
        episode_id=episode_id,
        turn=0,
        seat="seat",
        seat_turn=0,
        role="role",
        player=f"policy:{policy}",
        temperature=1.0,
        prompt_ids=prompt_ids,
        reply_ids=reply_ids,
        logprobs=(PLACEHOLDER_LOGPROB,) * len(reply_ids),
    )
