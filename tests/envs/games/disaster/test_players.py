"""The returns of the fixed players. With `-s`, the first test prints docs/disaster.md's table."""

import asyncio
import json
from dataclasses import replace
from statistics import fmean

import pytest

from support.disaster import play_episode
from support.runs import load_run_spec
from tiltyard.envs.games.disaster.maps import LANDMARKS, list_sites
from tiltyard.orchestrator.evaluation.evaluator import BLIND_GROUP_SIZE
from tiltyard.orchestrator.evaluation.intervals import estimate_mean
from tiltyard.rollout.players.router import PlayerRouter
from tiltyard.rollout.worker import Worker
from tiltyard.specs.group_spec import build_fixed_specs, build_training_specs

EPISODE_COUNTS = {"short": 200, "full": 50}


def resolve_preset(model_dir, preset="disaster", **overrides):
    overrides = {"model.name": str(model_dir), "model.context": 1024, **overrides}
    return load_run_spec(preset, overrides)


async def play_held_out_episodes(run_spec, game_spec, episode_count):
    """Return the episodes of each player, on the seeds of an evaluation."""
    worker = Worker(run_spec, {})
    blind_specs = build_fixed_specs(game_spec, "fit", "train", run_spec.config.eval.blind_groups)
    blind_specs = [
        replace(group_spec.with_substitute("blind"), size=BLIND_GROUP_SIZE)
        for group_spec in blind_specs
    ]
    players, rankings = ["script:triage", "script:nearest", "random"], {}
    if game_spec.options["form"] == "short":
        players.append("blind")
        rankings = await worker.fit_blind_baseline(blind_specs)
        assert set(rankings["commander"]) == set(LANDMARKS)
    group_specs = [
        replace(group_spec, rankings=rankings)
        for group_spec in build_fixed_specs(game_spec, "e", "eval", episode_count)
    ]
    return {
        player: [
            (await worker.run_group(group_spec.with_substitute(player))).episodes[0]
            for group_spec in group_specs
        ]
        for player in players
    }


@pytest.mark.slow
@pytest.mark.parametrize(("form", "margin"), [("short", 4), ("full", 20)])
def test_scripts_rank_in_order_and_far_above_the_baselines(model_dir, form, margin):
    run_spec = resolve_preset(model_dir, **{"game.options.form": form})
    [game_spec] = run_spec.game_specs
    episodes_by_player = asyncio.run(
        play_held_out_episodes(run_spec, game_spec, EPISODE_COUNTS[form])
    )
    returns = {
        player: [episode.returns["commander"] for episode in episodes]
        for player, episodes in episodes_by_player.items()
    }
    for player, episodes in episodes_by_player.items():
        result = "{mean:.2f} ({low:.2f} to {high:.2f})".format(**estimate_mean(returns[player]))
        saved, died = (
            fmean(episode.metrics[key] for episode in episodes) for key in ("saved", "died")
        )
        print(f"\n| {form} | `{player}` | {result} | {saved:.1f} | {died:.1f} |", end="")

    def compute_gain_lower_bound(player, baseline):
        return estimate_mean(
            [a - b for a, b in zip(returns[player], returns[baseline], strict=True)]
        )["low"]

    assert compute_gain_lower_bound("script:triage", "script:nearest") > 0
    for baseline in returns.keys() & {"random", "blind"}:
        assert compute_gain_lower_bound("script:nearest", baseline) > margin / 2
        assert compute_gain_lower_bound("script:triage", baseline) > margin


def compute_mean_return(player, seed_count, form):
    return fmean(
        play_episode(player, seed, form=form)[1].returns["commander"] for seed in range(seed_count)
    )


def test_fixed_strategies_are_far_below_the_best_script_in_the_short_form():
    def make_cycling_player(turns_per_site, start_index=0):
        return lambda request: LANDMARKS[
            (start_index + request.seat_turn // turns_per_site) % len(LANDMARKS)
        ]

    def choose_site_by_unit(request):
        return LANDMARKS[("engineering", "rescue", "medical").index(request.view["unit"])]

    fixed_players = [
        choose_site_by_unit,
        make_cycling_player(1),
        make_cycling_player(2),
        make_cycling_player(3),
        *(make_cycling_player(99, start_index) for start_index in range(6)),
    ]
    best_return = max(compute_mean_return(player, 100, "short") for player in fixed_players)
    assert best_return < compute_mean_return("triage", 100, "short") - 3


def test_fixed_strategies_are_far_below_the_best_script_in_the_full_form():
    def make_single_target_player(turns_per_site):
        def generate_order(request):
            site = list_sites(request.view["roads"])[request.seat_turn // turns_per_site]
            return json.dumps(dict.fromkeys(request.view["units"], site))

        return generate_order

    fixed_players = [
        lambda _: "{}",
        make_single_target_player(1),
        make_single_target_player(2),
        make_single_target_player(99),
    ]
    best_return = max(compute_mean_return(player, 15, "full") for player in fixed_players)
    assert best_return < compute_mean_return("triage", 15, "full") - 20


@pytest.mark.parametrize("preset", ["disaster", "disaster-gpu"])
def test_the_presets_branch_from_mid_game(model_dir, monkeypatch, preset):
    # A script substitutes for the policy, so that no engine is needed.
    monkeypatch.setattr(PlayerRouter, "_create_model_player", lambda *_: None)
    run_spec = resolve_preset(model_dir, preset)
    group_spec, branching = (
        build_training_specs(run_spec.config, run_spec.game_specs, 1)[0],
        run_spec.config.branching,
    )
    group = asyncio.run(Worker(run_spec, {}).run_group(group_spec))
    trunk, *branches = group.episodes
    assert (trunk.status, {branch.status for branch in branches}) == ("trunk", {"ok"})
    assert len({branch.branch_turn for branch in branches}) == branching.groups_per_trunk
    for branch in branches:
        branch_turns = [turn for turn in group.turns if turn.episode_id == branch.episode_id]
        assert 1 <= len(branch_turns) <= branching.horizon
        assert branch_turns[0].messages == group.turns[branch.branch_turn].messages
