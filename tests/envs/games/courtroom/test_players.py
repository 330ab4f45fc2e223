"""The returns of the fixed players. With `-s`, the tests print the figures in docs/courtroom.md."""

import asyncio
from dataclasses import replace
from statistics import fmean

import pytest

from support.courtroom import CASES, EVAL_CASES, SCRIPTS, assign_all_roles, play_episode
from support.runs import load_run_spec
from tiltyard.envs.games.courtroom import Courtroom
from tiltyard.orchestrator.evaluation.intervals import estimate_mean
from tiltyard.rollout.players.blind_baseline import create_blind_script
from tiltyard.rollout.worker import Worker
from tiltyard.specs.group_spec import build_fixed_specs

PRESET_PLAYERS = {"prosecutor": "zealot", "judge": "veteran"}
EPISODE_COUNTS = {"short": 240, "full": 120}


def evaluate_defense(player, form="short", episode_count=None):
    """Return the results of `player` on held-out cases, against `PRESET_PLAYERS`."""
    game, seeds = Courtroom(form=form), range(episode_count or EPISODE_COUNTS[form])
    cases = EVAL_CASES * len(seeds)
    return [
        play_episode(game, seed, cases[seed], defence=player, **PRESET_PLAYERS)[1] for seed in seeds
    ]


def compute_mean_return(results):
    return fmean(result.returns["defence"] for result in results)


def compute_gain_lower_bound(results, baseline_results):
    """Return the lower bound of the 95% interval of the mean paired difference in return."""
    pairs = zip(results, baseline_results, strict=True)
    return estimate_mean([a.returns["defence"] - b.returns["defence"] for a, b in pairs])["low"]


def print_results(form, name, results):
    """Print the mean return and acquittal rate of `results`, and return `results`."""
    reward = estimate_mean([result.returns["defence"] for result in results])
    win_rate = fmean(result.scores["defence"] for result in results)
    margin = reward["high"] - reward["mean"]
    print(
        f"\n{form} {name}: return {reward['mean']:+.2f} ± {margin:.2f}, acquittals {win_rate:.0%}"
    )
    return results


@pytest.fixture(scope="module")
def blind(model_dir):
    """The results of the blind player, fitted as an evaluation of the preset fits it."""
    run_spec = load_run_spec("courtroom", {"model.name": str(model_dir)})
    [game_spec] = run_spec.game_specs
    group_specs = build_fixed_specs(game_spec, "fit", "train", run_spec.config.eval.blind_groups)
    blind_specs = [
        replace(group_spec.with_substitute("blind"), size=8) for group_spec in group_specs
    ]
    rankings = asyncio.run(Worker(run_spec, {}).fit_blind_baseline(blind_specs))
    script = create_blind_script(rankings["defence"], SCRIPTS["random"])
    return print_results(
        "short",
        "blind",
        evaluate_defense(lambda request, rng: rng.choice(list(script(request, rng)))),
    )


@pytest.fixture(scope="module")
def veteran():
    return evaluate_defense("veteran")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["short", "full"])
def test_scripts_rank_in_order_of_strength(form):
    names = ("random", "novice", "zealot", "veteran")
    results_by_rank = [print_results(form, name, evaluate_defense(name, form)) for name in names]
    assert all(
        compute_gain_lower_bound(results_by_rank[rank], results_by_rank[rank - 1]) > 0
        for rank in (1, 2, 3)
    )


@pytest.mark.slow
def test_the_veteran_is_far_above_the_blind_player(veteran, blind):
    assert compute_gain_lower_bound(veteran, blind) > 2


def test_correct_objections_alone_beat_the_blind_player(blind):
    def play_objections_only(request, rng):
        is_objection = request.view["decision"] == "objection"
        return SCRIPTS["veteran" if is_objection else "random"](request, rng)

    assert (
        compute_gain_lower_bound(
            print_results("short", "objections alone", evaluate_defense(play_objections_only)),
            blind,
        )
        > 0.3
    )


@pytest.mark.slow
def test_fixed_choice_indices_are_far_below_the_veteran(veteran):
    """Greedily searches for the best fixed choice index at each of the eight requests."""

    def make_fixed_index_player(choice_indices):
        return lambda request, _: request.choices[
            choice_indices[request.seat_turn] % len(request.choices)
        ]

    best_indices = [0] * 8
    for turn in range(8):
        candidates = [
            [*best_indices[:turn], choice_index, *best_indices[turn + 1 :]]
            for choice_index in range(3)
        ]
        best_indices = max(
            candidates,
            key=lambda choice_indices: compute_mean_return(
                evaluate_defense(make_fixed_index_player(choice_indices), episode_count=48)
            ),
        )
    assert (
        compute_gain_lower_bound(
            veteran,
            print_results(
                "short",
                "best fixed indices",
                evaluate_defense(make_fixed_index_player(best_indices)),
            ),
        )
        > 1.5
    )


def test_the_novice_judge_misses_hearsay():
    def compute_ruling_accuracy(judge):
        players = assign_all_roles("zealot") | {"judge": judge}
        results = [play_episode(Courtroom(), seed, **players)[1] for seed in range(12)]
        return fmean(result.metrics["right_rulings"] for result in results)

    assert compute_ruling_accuracy("novice") < 0.7 < compute_ruling_accuracy("veteran") == 1


def test_verdicts_of_veterans_are_correct_more_often_in_easier_cases():
    seeds = range(20 * len(CASES))
    results = [play_episode(Courtroom(), seed, **assign_all_roles("veteran"))[1] for seed in seeds]
    easy, medium, hard = (
        fmean(result.metrics["correct"] for result in results if result.tags["difficulty"] == level)
        for level in ("easy", "medium", "hard")
    )
    print(f"\ncorrect verdicts: easy {easy:.0%}, medium {medium:.0%}, hard {hard:.0%}")
    assert easy > medium > hard
