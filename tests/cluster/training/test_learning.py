"""A tiny random model learns a free-text game of two turns, through the training loop."""

import pytest

import tiltyard
from support.models import RECALL_WORDS, create_tiny_model, create_word_tokenizer, save_model
from support.runs import make_config, read_log

pytestmark = pytest.mark.slow

BLIND_REWARD = 1 / 3


@pytest.fixture(scope="module")
def train_and_get_rewards(tmp_path_factory):
    tokenizer = create_word_tokenizer(RECALL_WORDS)
    model = create_tiny_model(vocab_size=len(tokenizer))
    directory = save_model(tmp_path_factory.mktemp("words"), model, tokenizer)

    def train(learning_rate, step_count):
        config = make_config(
            directory,
            "Recall",
            rollout__group_size=8,
            train={
                "steps": step_count,
                "groups_per_step": 12,
                "text_entropy": {"start": 0.1, "end": 0},
            },
            train__learning_rate=learning_rate,
            eval={"every": step_count, "episodes": 200},
        )
        result = tiltyard.train(config, run_dir=tmp_path_factory.mktemp("run"), quiet=True)
        assert sum(row["updates/main"] for row in read_log(result.run_dir)) == step_count
        return [row["reward/speaker"] for row in result.evaluations]

    return train


def test_the_game_is_learned(train_and_get_rewards):
    initial_reward, final_reward = train_and_get_rewards(learning_rate=0.002, step_count=80)
    assert initial_reward < BLIND_REWARD
    assert final_reward > 0.9


def test_the_game_is_not_learned_with_a_learning_rate_of_zero(train_and_get_rewards):
    initial_reward, final_reward = train_and_get_rewards(learning_rate=0, step_count=10)
    assert final_reward == initial_reward < BLIND_REWARD
