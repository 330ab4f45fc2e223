import asyncio
import io
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from support.flat import compute_reference_logprobs, load_peft_model
from support.models import create_random_lora, create_tiny_model
from support.runs import make_run_spec
from tiltyard.learner.learner import Learner
from tiltyard.models.causal_lm import CausalLM
from tiltyard.models.metadata import load_chat_template
from tiltyard.records.episodes import Episode, Group, Seat, Turn
from tiltyard.rollout.engines.base import SamplingRequest
from tiltyard.rollout.engines.local.engine import LocalEngine

PROMPT = (3, 4, 5)
SAMPLER = create_tiny_model()


def make_learner(model_dir, **overrides):
    return Learner(make_run_spec(model_dir, **overrides).config, CausalLM(create_tiny_model()))


def make_group(group_id, rewards, player="policy:main", status="ok"):
    """Return a group of one-seat episodes. The reply in episode `index` is token `10 + index`."""
    episodes, turns = [], []
    for index, reward in enumerate(rewards):
        episode_id, reply_ids = f"{group_id}-{index}", (10 + index,)
        seats, returns = (Seat("s", "s", player, 0),), {"s": reward}
        episodes.append(
            Episode(episode_id, group_id, 1, "train", "g", 0, None, seats, returns, status=status)
        )
        logprobs = tuple(compute_reference_logprobs(SAMPLER, PROMPT, reply_ids))
        fields = {"prompt_ids": PROMPT, "reply_ids": reply_ids, "logprobs": logprobs}
        turns.append(Turn(episode_id, 0, "s", 0, "s", player, temperature=1.0, **fields))
    return Group(tuple(episodes), tuple(turns))


def replace_turn_fields(group, **fields):
    return replace(group, turns=tuple(replace(turn, **fields) for turn in group.turns))


def flatten_weights(learner, policy="main"):
    layers = learner.get_weights()[policy].layers
    return np.concatenate([matrix.ravel() for pair in layers.values() for matrix in pair])


def test_the_loss_is_divided_by_the_number_of_finished_episodes_including_tied_ones(model_dir):
    def compute_norm(*groups):
        return make_learner(model_dir).train_step(1, groups).metrics["grad_norm/main"]

    group = make_group("a", [1, 0])
    norm = compute_norm(group)
    assert compute_norm(group, make_group("b", [5, 5])) == pytest.approx(norm / 2)
    assert compute_norm(group, make_group("b", [9, 0], status="crash")) == norm
    assert compute_norm(make_group("a", [3, 0])) == pytest.approx(3 * norm)


def test_the_weights_do_not_depend_on_the_order_of_groups(model_dir):
    groups = [make_group("a", [1, 0, 2]), make_group("b", [0, 1]), make_group("c", [3, 1])]
    first, second = make_learner(model_dir), make_learner(model_dir)
    first.train_step(1, groups)
    second.train_step(1, groups[::-1])
    assert np.array_equal(flatten_weights(first), flatten_weights(second))


def test_a_non_finite_gradient_is_skipped_and_changes_no_state(model_dir):
    learner, control = make_learner(model_dir), make_learner(model_dir)
    group = make_group("a", [1, 0])
    result = learner.train_step(1, [replace_turn_fields(group, logprobs=(math.nan,))])
    assert (result.update_count, result.metrics["skipped/main"]) == (0, 1)
    assert all(map(math.isfinite, result.metrics.values()))
    assert np.array_equal(flatten_weights(learner), flatten_weights(control))
    assert learner.train_step(2, [group]).update_count == 1
    assert control.train_step(2, [group]).update_count == 1
    assert np.array_equal(flatten_weights(learner), flatten_weights(control))


def test_gradients_are_clipped(model_dir):
    learner = make_learner(model_dir, train__max_grad_norm=1e-12, train__learning_rate=1.0)
    initial_weights = flatten_weights(learner)
    learner.train_step(1, [make_group("a", [1, 0])])
    # Adam's first step is the learning rate, unless the gradient is far below its epsilon.
    assert 0 < np.abs(flatten_weights(learner) - initial_weights).max() < 1e-4


def test_a_policy_learns_only_from_its_own_seats(model_dir):
    players = {"first": "policy:one", "second": "policy:two"}
    learner = make_learner(model_dir, players=players)
    initial_weights = {name: flatten_weights(learner, name) for name in ("one", "two")}
    learner.train_step(1, [make_group("a", [1, 0], "policy:one"), make_group("b", [1, 0], "base")])
    assert not np.array_equal(flatten_weights(learner, "one"), initial_weights["one"])
    assert np.array_equal(flatten_weights(learner, "two"), initial_weights["two"])


@pytest.mark.parametrize("reference_every", [0, 2])
def test_a_restored_learner_continues_bit_for_bit(model_dir, reference_every):
    train = {"kl": 1.0, "learning_rate": 0.01, "reference_every": reference_every}
    original = make_learner(model_dir, train=train)
    restored = make_learner(model_dir, train=train, seed=1)
    for step in (1, 2, 3):
        original.train_step(step, [make_group("a", [1, 0])])
    restored.restore_state(original.get_weights(), original.get_optimizer_state())
    for learner in (original, restored):
        learner.train_step(4, [make_group("b", [0, 2, 1])])
    assert np.array_equal(flatten_weights(original), flatten_weights(restored))


@pytest.mark.parametrize(
    ("reference_every", "reference_versions"), [(0, [0, 0, 0, 0, 0]), (2, [0, 0, 2, 2, 4])]
)
def test_the_kl_is_to_the_latest_reference_version(model_dir, reference_every, reference_versions):
    train = {"kl": 0.1, "learning_rate": 0.003, "reference_every": reference_every}
    learner, choice_ids = make_learner(model_dir, train=train), ((10,), (11,))
    group = replace_turn_fields(make_group("a", [1, 0]), choice_ids=choice_ids)
    logprobs = []  # By version.
    for step, version in enumerate(reference_versions, 1):
        model = load_peft_model(SAMPLER, learner.loras["main"])
        rows = [compute_reference_logprobs(model, PROMPT, c, 1.0, choice_ids) for c in choice_ids]
        logprobs.append(np.array(rows))
        expected = (np.exp(logprobs[-1]) * (logprobs[-1] - logprobs[version])).sum()
        assert (expected > 1e-4) == (version < step - 1)
        actual = learner.train_step(step, [group]).metrics["kl/main"]
        assert actual == pytest.approx(expected, abs=1e-5)


def make_started_learner(model_dir, start_seed=0):
    """Return a learner whose policy starts from a random adapter, and has a KL term."""
    config = make_run_spec(model_dir, train={"kl": 0.1, "learning_rate": 0.003}).config
    policies = {"main": config.policies["main"].model_copy(update={"start": "sft"})}
    adapters = {"sft": create_random_lora(SAMPLER, start_seed).to_adapter("tiny")}
    return Learner(
        config.model_copy(update={"policies": policies}),
        CausalLM(create_tiny_model()),
        initial_adapters=adapters,
    )


@pytest.mark.parametrize("is_format_1", [False, True])
def test_with_start_the_reference_is_version_0_unless_the_state_is_of_format_1(
    model_dir, is_format_1
):
    def compute_logprobs(model):
        rows = [compute_reference_logprobs(model, PROMPT, c, 1.0, choice_ids) for c in choice_ids]
        return np.array(rows)

    learner, choice_ids = make_started_learner(model_dir), ((10,), (11,))
    group = replace_turn_fields(make_group("a", [1, 0]), choice_ids=choice_ids)
    start_logprobs = compute_logprobs(load_peft_model(SAMPLER, learner.loras["main"]))
    assert learner.train_step(1, [group]).metrics["kl/main"] == pytest.approx(0, abs=1e-6)

    states, buffer = torch.load(io.BytesIO(learner.get_optimizer_state())), io.BytesIO()
    if is_format_1:
        states["main"] = {k: states["main"][k] for k in ("optimizer", "role_means", "reference")}
    torch.save(states, buffer)
    # A fork takes the reference from its parent's state, whatever its own `start` is.
    fork = make_started_learner(model_dir, start_seed=1)
    fork.restore_state(learner.get_weights(), buffer.getvalue())
    fork.restore_state(fork.get_weights(), fork.get_optimizer_state())
    logprobs = compute_logprobs(load_peft_model(SAMPLER, fork.loras["main"]))
    reference = compute_logprobs(SAMPLER) if is_format_1 else start_logprobs
    expected = (np.exp(logprobs) * (logprobs - reference)).sum()
    assert expected > 1e-4
    assert fork.train_step(2, [group]).metrics["kl/main"] == pytest.approx(expected, abs=1e-5)


def penalize_last_episode(group):
    crash = replace(group.episodes[-1], status="crash", returns={}, penalized_seats=("s",))
    return replace(group, episodes=(*group.episodes[:-1], crash))


def test_a_penalized_episode_trains_as_a_finished_one_with_a_return_from_before_a_resume(model_dir):
    learner = make_learner(model_dir)
    learner.train_step(1, [make_group("a", [-4, 1, 1])])
    norms = []
    for group in (make_group("b", [1, -5]), penalize_last_episode(make_group("b", [1, 0]))):
        resumed = make_learner(model_dir)
        resumed.restore_state(learner.get_weights(), learner.get_optimizer_state())
        norms.append(resumed.train_step(2, [group]).metrics["grad_norm/main"])
    assert norms[0] == norms[1] > 0


def test_the_logprob_mismatch_is_measured_under_the_rollout_weights(model_dir):
    learner, groups = make_learner(model_dir, train__learning_rate=0.05), [make_group("a", [1, 0])]
    rollout_weights = learner.get_weights()
    learner.train_step(1, groups)
    assert learner.train_step(2, groups, rollout_weights).metrics["gap_max/main"] < 1e-4
    assert learner.train_step(3, groups, learner.get_weights()).metrics["gap_mean/main"] > 0.1


def test_later_epochs_clip_ratios(model_dir):
    learner = make_learner(model_dir, train__epochs=3, train__learning_rate=0.05)
    assert learner.train_step(1, [make_group("a", [1, 0])]).metrics["clipped/main"] > 0


@pytest.mark.parametrize("term", ["entropy", "explore"])
@pytest.mark.slow
def test_with_no_reward_choices_that_share_a_prefix_become_equally_likely(model_dir, term):
    schedule = {"start": 0.003, "end": 0}
    run_spec = make_run_spec(model_dir, train={"steps": 80, "learning_rate": schedule, term: 1.0})
    causal_lm = CausalLM(create_tiny_model())
    learner, engine = Learner(run_spec.config, causal_lm), LocalEngine(causal_lm, 1024)
    choices = ["Player 1", "Player 10", "Player 11", "Player 2", "fold"]
    choice_ids = load_chat_template(run_spec).encode_choices(choices)

    async def train_policy():
        probabilities = []
        for step in range(1, 81):
            request, group = SamplingRequest(PROMPT, str(step)), make_group("a", [0] * 8)
            await engine.load_adapter(request.adapter, learner.get_weights()["main"])
            probabilities.append(await engine.compute_choice_probabilities(request, choice_ids))
            turns = []
            for seed, turn in enumerate(group.turns):
                output = await engine.sample_choice(request, choice_ids, 8 * step + seed)
                fields = {"reply_ids": output.token_ids, "logprobs": output.logprobs}
                turns.append(replace(turn, choice_ids=choice_ids, **fields))
            learner.train_step(step, [replace(group, turns=tuple(turns))])
        return probabilities

    first, *_, last = asyncio.run(train_policy())
    assert max(abs(probability - 0.2) for probability in first) > 0.1
    assert last == pytest.approx([0.2] * 5, abs=0.01)
