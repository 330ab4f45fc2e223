"""The rewards of the fixed players. With `-s`, the tests print the figures in docs/android.md."""

import asyncio
from collections import defaultdict
from dataclasses import replace
from statistics import fmean

import pytest

from support.android import evaluate_script
from support.runs import load_run_spec
from tiltyard.envs.games.android import Android
from tiltyard.envs.games.android.actions import grade_action, list_legal_codes
from tiltyard.orchestrator.evaluation.intervals import estimate_mean
from tiltyard.rollout.players.blind_baseline import create_blind_script
from tiltyard.rollout.worker import Worker
from tiltyard.specs.group_spec import build_fixed_specs

SCRIPTS = Android.scripts


@pytest.fixture(scope="module")
def suite(model_dir):
    run_spec = load_run_spec("android", {"model.name": str(model_dir)})
    return run_spec, run_spec.suites["default"]


@pytest.fixture(scope="module")
def compute_rewards(suite):
    """A function that returns a script's rewards on the tasks of the preset's evaluation."""
    _, suite_spec = suite
    tasks = [
        group_spec.task
        for group_spec in build_fixed_specs(
            suite_spec.game_spec, "eval", "eval", suite_spec.episode_count
        )
    ]

    def get_rewards(name, script):
        script_results = evaluate_script(script, tasks)
        reward = estimate_mean([result.returns["agent"] for result in script_results])
        exact_fraction = fmean(result.scores["agent"] for result in script_results)
        margin = reward["high"] - reward["mean"]
        print(f"\n{name}: reward {reward['mean']:.3f} ± {margin:.3f}, exact {exact_fraction:.0%}")
        return [result.returns["agent"] for result in script_results]

    return get_rewards


def compute_gain_lower_bound(rewards, baseline_rewards):
    """Return the lower bound of the 95% interval of the mean paired difference."""
    return estimate_mean([a - b for a, b in zip(rewards, baseline_rewards, strict=True)])["low"]


def fit_oracle_ranking(tasks):
    """Rank codes greedily by their true reward on the tasks that no earlier code is legal in."""
    remaining, ranking = [(task, list_legal_codes(task["tree"])) for task in tasks], {}
    while remaining:
        rewards_by_code = defaultdict(list)
        for task, legal_codes in remaining:
            for code in legal_codes:
                rewards_by_code[code].append(
                    grade_action(code, "", task["code"], task["text"]).reward
                )
        best_code = max(
            rewards_by_code,
            key=lambda code: sum(rewards_by_code[code]) / (len(rewards_by_code[code]) + 1),
        )
        ranking[best_code] = len(remaining)
        remaining = [
            (task, legal_codes) for task, legal_codes in remaining if best_code not in legal_codes
        ]
    return ranking


def test_scripts_rank_in_order_and_the_veteran_is_always_exact(compute_rewards):
    random, novice, veteran = (compute_rewards(name, script) for name, script in SCRIPTS.items())
    assert compute_gain_lower_bound(novice, random) > 0
    assert compute_gain_lower_bound(veteran, novice) > 0.5
    assert set(veteran) == {1}


@pytest.mark.slow
def test_a_fixed_ranking_of_codes_earns_less_than_half(suite, compute_rewards):
    run_spec, suite_spec = suite
    group_count = run_spec.config.eval.blind_groups
    group_specs = build_fixed_specs(
        replace(suite_spec.game_spec, tasks=suite_spec.blind_tasks),
        "fit-default",
        "train",
        group_count,
    )
    blind_specs = [
        replace(group_spec.with_substitute("blind"), size=8) for group_spec in group_specs
    ]
    rankings = {
        "blind": asyncio.run(Worker(run_spec, {}).fit_blind_baseline(blind_specs))["agent"],
        "fitted to the training answers": fit_oracle_ranking(Android().tasks("train")),
    }
    random = compute_rewards("random", SCRIPTS["random"])
    for name, ranking in rankings.items():
        rewards = compute_rewards(name, create_blind_script(ranking, SCRIPTS["random"]))
        assert compute_gain_lower_bound(rewards, random) > 0
        assert estimate_mean(rewards)["high"] < 0.5


def test_the_veteran_needs_the_goal(compute_rewards):
    def play_without_goal(request, rng):
        return SCRIPTS["veteran"](replace(request, view=request.view | {"goal": ""}), rng)

    assert (
        estimate_mean(compute_rewards("veteran, with the goal hidden", play_without_goal))["high"]
        < 0.7
    )
