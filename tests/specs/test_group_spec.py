from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.runs import make_run_spec
from tiltyard.specs.group_spec import (
    build_fixed_specs,
    build_training_specs,
    enumerate_lineups,
    get_rollout_version,
)

TASKS = [{"id": index} for index in range(40)]


def build_specs(run_spec, steps=100):
    return [
        spec
        for step in range(1, steps + 1)
        for spec in build_training_specs(run_spec.config, run_spec.game_specs, step)
    ]


@given(st.integers(1, 100), st.integers(0, 6), st.data())
def test_a_step_plays_the_oldest_pushed_version_within_the_bound(step, staleness, data):
    push_every = data.draw(st.integers(1, staleness + 1))
    allowed = [version for version in range(0, step, push_every) if step - 1 - version <= staleness]
    assert get_rollout_version(step, staleness, push_every) == allowed[0]


def test_no_seed_repeats_and_no_evaluation_seed_is_trained_on(model_dir):
    runs = [make_run_spec(model_dir, seed=seed) for seed in (0, 1)]
    training = [group_spec for run in runs for group_spec in build_specs(run, steps=500)]
    held_out, other_held_out = (
        build_fixed_specs(run_spec.suites["default"].game_spec, "e", "eval", 200)
        for run_spec in runs
    )
    assert held_out == other_held_out
    seeds = [
        seed
        for group_spec in training + held_out
        for seed in (group_spec.seed, group_spec.sampling_seed)
    ]
    assert len(set(seeds)) == len(seeds)
    assert ({spec.seed % 2 for spec in training}, {spec.seed % 2 for spec in held_out}) == (
        {0},
        {1},
    )


def test_games_are_mixed_by_weight_and_each_cycles_through_its_tasks(model_dir):
    run_spec = make_run_spec(model_dir)
    [game_spec] = run_spec.game_specs
    weights = {"a": 1, "b": 3, "c": 2}
    game_specs = [
        replace(game_spec, label=label, weight=weight, tasks=TASKS)
        for label, weight in weights.items()
    ]
    group_specs = build_specs(replace(run_spec, game_specs=game_specs), steps=160)
    for label, weight in weights.items():
        ids = [group_spec.task["id"] for group_spec in group_specs if group_spec.label == label]
        assert len(ids) == pytest.approx(80 * weight, abs=1)
        assert sorted(ids[:40]) == list(range(40))
        assert len(set(ids[40:79])) == 39
        assert ids[:39] != ids[40:79]


def test_lineups_and_players_are_sampled_by_their_weights(model_dir):
    run_spec = make_run_spec(
        model_dir,
        lineups=[
            {"weight": 2, "players": {"first": [{"use": "base", "weight": 3}, "random"]}},
            {"players": {"second": "random"}},
        ],
    )
    expected = {("base", "policy:main"): 1 / 2, ("random", "policy:main"): 1 / 6}
    expected[("policy:main", "random")] = 1 / 3

    def get_players(lineup):
        return lineup["first"].use, lineup["second"].use

    assert {
        get_players(lineup): probability
        for probability, lineup in enumerate_lineups(run_spec.game_specs[0])
    } == pytest.approx(expected)
    counts = Counter(
        get_players(group_spec.lineup) for group_spec in build_specs(run_spec, steps=1000)
    )
    assert {key: count / 3000 for key, count in counts.items()} == pytest.approx(expected, abs=0.03)


def test_a_team_shares_one_sampled_player_and_a_role_overrides_its_team(model_dir):
    def sample_lineups(**players):
        group_specs = build_specs(make_run_spec(model_dir, "Hunt", players=players))
        return {
            tuple(group_spec.lineup[role].use for role in ("seer", "witch", "wolf"))
            for group_spec in group_specs
        }

    assert sample_lineups() == {("random", "random", "policy:main")}
    assert sample_lineups(village=["base", "policy:v"]) == {
        ("base", "base", "policy:main"),
        ("policy:v", "policy:v", "policy:main"),
    }
    assert sample_lineups(village="base", witch="random") == {("base", "random", "policy:main")}
