"""Two policies, a mix of games, suites and a user's own rule, through the training loop."""

import numpy as np
import pytest

import tiltyard
from support.runs import GAMES_FILE, make_config, read_log, read_rows
from tiltyard.records.run_directory import RunDirectory

pytestmark = pytest.mark.slow


def test_one_policy_learns_a_mix_and_beats_the_base_and_the_blind_player(model_dir, tmp_path):
    config = make_config(
        model_dir,
        games=[
            {"name": f"{GAMES_FILE}:Echo", "label": "same"},
            {
                "name": f"{GAMES_FILE}:Echo",
                "label": "other",
                "options": {"opposite": True},
                "weight": 2,
            },
        ],
        rollout__group_size=8,
        train={"steps": 60, "groups_per_step": 12, "learning_rate": 0.001},
        train__entropy={"start": 0.5, "end": 0},
        eval={"every": 60, "episodes": 150},
        eval__suites__random={"game": "other", "players": {"solo": "random"}, "episodes": 20},
    )
    del config["game"]
    result = tiltyard.train(config, run_dir=tmp_path, quiet=True)
    final_evaluations = {row["suite"]: row for row in result.evaluations if row["step"] == 60}
    assert (
        final_evaluations["random"]["episodes"],
        "vs_base/reward/solo" in final_evaluations["random"],
    ) == (20, False)
    for suite in (final_evaluations["same"], final_evaluations["other"]):
        assert suite["reward/solo"] > 0.95
        assert suite["vs_base/reward/solo/low"] > 0
        assert suite["vs_blind/reward/solo/low"] > 0
        # The blind player finds the constant reply that wins three times in four, and no more.
        assert suite["tag/side=heads/blind/reward/solo"] == 1
        assert suite["tag/side=tails/blind/reward/solo"] == 0
    final_metrics = read_log(tmp_path)[-1]
    assert (final_metrics["turns/same/solo"], final_metrics["turns/other/solo"]) == (4 * 8, 8 * 8)
    assert min(final_metrics["reward/same/solo"], final_metrics["reward/other/solo"]) > 0.9


def test_two_policies_each_learn_by_their_own_rule_from_their_own_seats(
    model_dir, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rules.py").write_text(
        "def zeros(siblings):\n    return [[0] * len(e.turns) for e in siblings.episodes]\n"
    )
    config = make_config(
        model_dir,
        players={"first": "policy:trained", "second": "policy:frozen"},
        policies={"trained": {"rank": 2}, "frozen": {"credit": "rules.py:zeros"}},
        branching={"kind": "nested", "continuations": 2},
    )
    run_dir = tiltyard.train(config, quiet=True).run_dir
    weights = RunDirectory(run_dir).load_weights(["trained", "frozen"], 4)
    has_changed = {
        name: any(np.any(b) for _, b in adapter.layers.values())
        for name, adapter in weights.items()
    }
    assert has_changed == {"trained": True, "frozen": False}
    assert (weights["trained"].rank, weights["frozen"].rank) == (2, 16)
    assert {t["advantage"] for t in read_rows(run_dir, "turns") if t["seat"] == "second"} == {0}
    assert [row["episodes"] for row in read_log(run_dir)] == [3 * 4 * 2] * 4
    assert (run_dir / "code/rules.py").exists()
    with pytest.raises(tiltyard.InputError, match="several policies"):
        tiltyard.export(run_dir, "out")


def test_the_disaster_preset_trains_on_branches_and_evaluates_full_games(model_dir, tmp_path):
    overrides = {"model.name": str(model_dir), "model.context": 1024, "engine.kind": "local"}
    overrides |= {"train.steps": 2, "train.groups_per_step": 8, "eval.episodes": 4}
    overrides |= {"eval.baselines": [], "cluster.kind": "process"}
    run_dir = tiltyard.train("disaster", overrides, run_dir=tmp_path, quiet=True).run_dir
    trunks = {e["episode_id"] for e in read_rows(run_dir, "episodes") if e["status"] == "trunk"}
    assert (len(trunks), [row["updates/main"] for row in read_log(run_dir)]) == (4, [1, 1])
    for turn in read_rows(run_dir, "turns"):
        assert (turn["advantage"] is None) == (turn["episode_id"] in trunks)
    assert {e["parent_episode_id"] for e in read_rows(run_dir, "episodes")} == {None, *trunks}
    held_out = read_rows(run_dir, "episodes", "eval")
    assert {(e["parent_episode_id"], e["truncated"]) for e in held_out} == {(None, False)}
