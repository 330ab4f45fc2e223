"""Branches repeat their trunks, and their advantages estimate what OpenSpiel computes exactly."""

import copy
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest

from support.models import create_tiny_model
from support.playing import CAUSAL_LM, list_episodes, play_first_step, play_group_specs
from support.runs import make_run_spec
from support.spiel import (
    ACTION_BY_MOVE,
    GAME,
    STATES_BY_PROMPT,
    build_tabular_policy,
    compute_policy_values,
)
from tiltyard.envs.games.kuhn_poker import CARDS
from tiltyard.learner.learner import Learner
from tiltyard.models.metadata import load_chat_template
from tiltyard.rollout.branching import sample_branch_turns
from tiltyard.specs.group_spec import build_fixed_specs

MID_GAME = {"kind": "mid_game", "groups_per_trunk": 3}
NESTED = {"kind": "nested", "continuations": 2}


def get_turns(group, episode_id):
    return [turn for turn in group.turns if turn.episode_id == episode_id]


@pytest.mark.parametrize("trunk_player", [{}, {"trunk": "script:heads"}])
def test_one_trunk_yields_groups_that_start_at_its_turns(model_dir, trunk_player):
    [group] = play_first_step(make_run_spec(model_dir, "Walk", branching=MID_GAME | trunk_player))
    trunk, *branches = group.episodes
    trunk_turns = get_turns(group, trunk.episode_id)
    assert (trunk.status, len(trunk_turns), len(branches)) == ("trunk", 12, 3 * 4)
    assert {turn.player for turn in trunk_turns} == {trunk_player.get("trunk", "policy:main")}
    assert sorted({(b.group_id[-1], b.branch_turn // 4) for b in branches}) == [
        *(("0", 0), ("1", 1), ("2", 2))
    ]
    for branch in branches:
        branch_turns = get_turns(group, branch.episode_id)
        assert branch.parent_episode_id == trunk.episode_id
        assert [turn.turn for turn in branch_turns] == list(range(branch.branch_turn, 12))
        assert branch_turns[0].messages == trunk_turns[branch.branch_turn].messages
        rewards = (
            r.value for t in trunk_turns[: branch.branch_turn] + branch_turns for r in t.rewards
        )
        assert sum(branch.returns.values()) == sum(rewards)


@pytest.mark.parametrize(
    "branching", [MID_GAME, MID_GAME | {"horizon": 1}, NESTED | {"opening_asks": 5}]
)
def test_a_snapshot_skips_the_replay_and_changes_nothing(model_dir, branching):
    def play_walk(marks_every):
        settings = {"game__options__marks_every": marks_every, "train__groups_per_step": 6}
        groups = play_first_step(make_run_spec(model_dir, "Walk", branching=branching, **settings))
        turns = [replace(turn, logprobs=()) for group in groups for turn in group.turns]
        round_count = sum(
            episode.metrics.get("rounds played", 0) for episode in list_episodes(groups)
        )
        return (
            turns,
            [replace(episode, metrics={}) for episode in list_episodes(groups)],
            round_count,
        )

    replayed, restored = play_walk(0), play_walk(2)
    assert replayed[:2] == restored[:2]
    assert restored[2] < replayed[2] or "horizon" in branching


def test_a_branch_reuses_only_the_calls_from_before_its_branch_turn(model_dir):
    [group] = play_first_step(
        make_run_spec(model_dir, "Walk", game__options__has_judge=True, branching=MID_GAME)
    )
    trunk, *branches = group.episodes
    for branch in branches:
        reused = [
            branch_call == trunk_call
            for branch_call, trunk_call in zip(branch.calls, trunk.calls, strict=True)
        ]
        assert reused == [2 * index <= branch.branch_turn for index in range(6)]


def test_a_game_that_is_not_replayable_branches_only_at_snapshots(model_dir):
    def play_branches(marks_every):
        settings = {"game__options__marks_every": marks_every, "branching": MID_GAME}
        return list_episodes(
            play_first_step(make_run_spec(model_dir, "UnreplayableWalk", **settings))
        )[1:]

    assert {(b.status, b.branch_turn) for b in play_branches(2)} == {
        ("ok", 0),
        ("ok", 4),
        ("ok", 8),
    }
    assert all("table.mark()" in branch.error for branch in play_branches(0))


def test_every_turn_is_equally_likely_as_a_branch_turn():
    counts = Counter(
        turn for seed in range(2000) for turn in sample_branch_turns([1, 3, 5, 7, 9], 2, seed)
    )
    assert counts == pytest.approx(dict.fromkeys([1, 3, 5, 7, 9], 800), rel=0.1)


def test_a_branch_stops_at_its_horizon_with_the_rewards_so_far(model_dir):
    branching = MID_GAME | {"horizon": 2}
    groups = play_first_step(
        make_run_spec(model_dir, "Walk", branching=branching, train__groups_per_step=12)
    )
    for group in groups:
        for branch in group.episodes[1:]:
            branch_turns = get_turns(group, branch.episode_id)
            assert branch.status == "ok"
            assert all(turn.rewards for turn in branch_turns)
            assert max(Counter(turn.seat for turn in branch_turns).values()) <= 2
            assert branch.truncated == (branch.branch_turn < 8)
            assert len(branch_turns) == min(4, 12 - branch.branch_turn)
    assert any(
        branch.truncated and any(branch.returns.values()) for branch in list_episodes(groups)
    )


def test_the_horizon_waits_for_a_slow_judge(model_dir):
    [group] = play_first_step(
        make_run_spec(model_dir, "Judged", branching=MID_GAME | {"horizon": 1})
    )
    for branch in group.episodes[1:]:
        branch_turns = get_turns(group, branch.episode_id)
        assert branch_turns
        assert all(turn.rewards for turn in branch_turns)


def test_a_game_that_does_not_replay_is_dropped_and_not_trained_on(model_dir):
    groups = play_first_step(
        make_run_spec(model_dir, "Walk", game__options__is_nondeterministic=True, branching=NESTED)
    )
    assert {episode.status for episode in list_episodes(groups)} == {"trunk", "crash"}
    assert "differs from the trunk's" in list_episodes(groups)[1].error


def test_evaluation_plays_full_episodes(model_dir):
    run_spec = make_run_spec(model_dir, "Walk", branching=MID_GAME | {"horizon": 1})
    groups = play_group_specs(
        run_spec, build_fixed_specs(run_spec.suites["default"].game_spec, "e", "eval", 3)
    )
    assert [(len(group.episodes), len(group.turns)) for group in groups] == [(1, 12)] * 3


def build_kuhn_samples(model_dir, group_count, **overrides):
    """Return (group, samples) pairs, weighted as one group per step, and the tabular policy."""
    run_spec = make_run_spec(
        model_dir, train__groups_per_step=group_count, rollout__temperature=2.0, **overrides
    )
    learner = Learner(run_spec.config, CAUSAL_LM)
    samples_by_group = [
        (group, learner.build_samples("main", [group])) for group in play_first_step(run_spec)
    ]
    return samples_by_group, build_tabular_policy(
        create_tiny_model(), load_chat_template(run_spec), 2.0
    )


def compute_exact_gradient(policy):
    """Return the gradient of each seat's value by its logit of betting or calling per state."""
    gradient = []
    for state, _ in STATES_BY_PROMPT.values():
        seat, values = (len(state) - 1) % 2, []
        for probabilities in ([1, 0], [0, 1]):
            pure_policy = copy.copy(policy)
            pure_policy.policy_for_key(state)[:] = probabilities
            values.append(compute_policy_values(pure_policy, pure_policy)[seat])
        gradient.append(np.prod(policy.policy_for_key(state)) * (values[1] - values[0]))
    return np.array(gradient)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"branching": NESTED}], ids=["unbranched", "nested"])
def test_the_mean_gradient_is_the_exact_policy_gradient(model_dir, settings):
    samples_by_group, policy = build_kuhn_samples(model_dir, 2400, **settings)
    gradients = np.zeros((len(samples_by_group), len(STATES_BY_PROMPT)))
    for row, (_, samples) in zip(gradients, samples_by_group, strict=True):
        for sample in samples:
            prompt = sample.turn.messages[0].content
            logprob_gradient = (
                ACTION_BY_MOVE[sample.turn.reply]
                - policy.policy_for_key(STATES_BY_PROMPT[prompt][0])[1]
            )
            row[list(STATES_BY_PROMPT).index(prompt)] += (
                sample.weight * sample.advantage * logprob_gradient
            )
    expected, standard_error = (
        compute_exact_gradient(policy),
        gradients.std(0) / len(samples_by_group) ** 0.5,
    )
    assert np.all(np.abs(gradients.mean(0) - expected) <= 4 * standard_error)
    assert np.linalg.norm(gradients.mean(0) - expected) < 0.15 * np.linalg.norm(expected)


@pytest.mark.slow
def test_mid_game_advantages_are_the_exact_ones(model_dir):
    samples_by_group, policy = build_kuhn_samples(model_dir, 1500, branching=MID_GAME)
    errors, expected = defaultdict(list), []
    for group, samples in samples_by_group:
        trunk, *branches = group.episodes
        by_id = {branch.episode_id: branch for branch in branches}
        assert {sample.turn.episode_id for sample in samples} == set(by_id)
        for sample in samples:
            turn = sample.turn
            if turn.turn == by_id[turn.episode_id].branch_turn:
                state = GAME.new_initial_state()
                for chance_outcome in trunk.draws:
                    state.apply_action(CARDS.index(chance_outcome.value.strip("'")))
                for earlier in get_turns(group, trunk.episode_id)[: turn.turn]:
                    state.apply_action(ACTION_BY_MOVE[earlier.reply])
                next_values = compute_policy_values(
                    policy, policy, state.child(ACTION_BY_MOVE[turn.reply])
                )
                expected.append(
                    (next_values - compute_policy_values(policy, policy, state))[
                        state.current_player()
                    ]
                )
                errors[turn.turn, turn.reply, expected[-1] > 0].append(
                    sample.advantage - expected[-1]
                )
    assert {key[0] for key in errors} == {0, 1, 2}
    assert (
        max(abs(np.mean(key_errors)) for key_errors in errors.values() if len(key_errors) > 200)
        < np.abs(expected).mean() / 3
    )
