"""The preset through the training loop, with scripts taking turns to move the curriculum."""

import itertools
import json
from collections import Counter

import pytest

import tiltyard
from support.runs import read_log, read_rows
from tiltyard.configs.loading import load_config
from tiltyard.orchestrator.spec_builder import GroupSpecBuilder
from tiltyard.records.checkpoints import read_latest_manifest
from tiltyard.records.run_directory import RunDirectory
from tiltyard.specs.run_spec import resolve_run_spec

pytestmark = pytest.mark.slow

STEPS = 6


@pytest.mark.requires("sandbox")
def test_both_policies_train_on_nested_groups_while_ratings_and_level_move(model_dir, tmp_path):
    config = load_config("code_duel").config.model_dump(mode="json", exclude_unset=True)
    config["model"] = {"name": str(model_dir), "dtype": "float32", "context": 512}
    config["game"]["options"] |= {"window": 4, "traps": False}
    scripts = {"setter": "script:expert", "solver": "script:expert"}
    config["lineups"] = [{"players": config.pop("players")}, {"players": scripts}]
    config["rollout"] |= {"group_size": 2, "max_tokens": 40, "max_staleness": 0}
    # A random model writes no code that runs, so its rewards alone would all be equal.
    config["train"] |= {"steps": STEPS, "groups_per_step": 1, "text_entropy": 0.01}
    config |= {"cluster": {"kind": "process"}, "engine": {"kind": "local"}, "eval": {"every": 0}}
    tiltyard.train(config, run_dir=tmp_path, quiet=True)

    metrics = read_log(tmp_path)
    levels = [0, *(row["curriculum/level"] for row in metrics)]
    assert {-1, 1} <= {after - before for before, after in itertools.pairwise(levels)}
    assert [row["episodes"] for row in metrics] == [4] * STEPS
    assert not [key for row in metrics for key in row if key.startswith("dropped/")]
    for policy in ("setter", "solver"):
        assert sum(row.get(f"updates/{policy}", 0) for row in metrics) > 0

    episodes = read_rows(tmp_path, "episodes")
    openings = {e["episode_id"] for e in episodes if e["status"] == "trunk"}
    solvers = Counter(e["parent_episode_id"] for e in episodes if e["status"] == "ok")
    assert solvers == dict.fromkeys(openings, 2)
    for turn in read_rows(tmp_path, "turns"):
        assert (turn["seat"] == "setter") == (turn["episode_id"] in openings)
    difficulty_by_step = {e["step"]: json.loads(e["task"])["difficulty"] for e in episodes}
    assert [
        ("easy", "medium", "hard").index(difficulty_by_step[step + 1]) for step in range(STEPS)
    ] == levels[:-1]

    final_metrics = {
        key: value for key, value in metrics[-1].items() if key.startswith("curriculum/")
    }
    format_rating_key = "curriculum/rating/{}/{}".format
    assert (
        final_metrics[format_rating_key("solver", "script:expert")]
        > final_metrics[format_rating_key("solver", "policy:solver")]
    )
    assert format_rating_key("setter", "policy:setter") in final_metrics
    builder = GroupSpecBuilder(resolve_run_spec(load_config(config)))
    builder.restore_state(read_latest_manifest(RunDirectory(tmp_path)).progress)
    assert builder.get_metrics(STEPS) == final_metrics
