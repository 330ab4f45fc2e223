"""In float32, Ray and the calling process give the same run."""

import json
import subprocess
import sys

import numpy as np
import pytest

import tiltyard
from support.runs import make_config, read_log, read_rows, write_config
from tiltyard.records.run_directory import RunDirectory

STEPS = 6
CASES = {
    "league": {
        "game": "kuhn_poker",
        "players__second": ["league:main", "policy:main"],
        "league": {"every": 1, "opponents": 2},
    },
    "branching": {"game": "Walk", "branching": {"kind": "mid_game", "groups_per_trunk": 3}},
}
# On one Ray cluster, trains each [config, run directory, steps] of its argument.
RAY_SCRIPT = """
import json, sys
import tiltyard
from tiltyard.cluster.ray.runtime import connect_to_ray

with connect_to_ray():
    for config, run_dir, steps in json.loads(sys.argv[1]):
        tiltyard.train(config, {"cluster.kind": "ray", "train.steps": steps}, run_dir=run_dir)
print(json.dumps(sorted({"torch", "transformers", "ray"} & sys.modules.keys())))
"""


@pytest.fixture(scope="module")
def trained(model_dir, tmp_path_factory):
    """The directory of all runs, and the libraries that the orchestrator on Ray imported.

    Each case has a run `<case>-process`, and a run `<case>-mixed` that changes its kind: the league
    starts on Ray and resumes in this process, and the branching run does the opposite.
    """
    root = tmp_path_factory.mktemp("runs")
    for name, case in CASES.items():
        config = make_config(model_dir, train__steps=STEPS, eval__every=2, **case)
        tiltyard.train(
            write_config(root / f"{name}.toml", config), run_dir=root / f"{name}-process"
        )
    tiltyard.train(root / "branching.toml", {"train.steps": 2}, run_dir=root / "branching-mixed")
    ray_runs = [
        [root / "league.toml", root / "league-mixed", 4],
        [root / "branching.toml", root / "branching-mixed", STEPS],
    ]
    command = [sys.executable, "-c", RAY_SCRIPT, json.dumps(ray_runs, default=str)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    tiltyard.train(root / "league.toml", run_dir=root / "league-mixed")
    return root, json.loads(result.stdout.splitlines()[-1])


@pytest.mark.ray
@pytest.mark.parametrize("name", CASES)
def test_both_kinds_give_the_same_episodes_and_weights(trained, name):
    actual_dir, expected_dir = trained[0] / f"{name}-mixed", trained[0] / f"{name}-process"
    episodes = read_rows(expected_dir, "episodes")
    assert read_rows(actual_dir, "episodes") == episodes
    if name == "league":
        seats = [seat for episode in episodes for seat in episode["seats"]]
        assert len({seat["version"] for seat in seats if seat["player"] == "league:main"}) > 2
    else:
        assert any(episode["parent_episode_id"] for episode in episodes)

    actual_turns, expected_turns = read_rows(actual_dir, "turns"), read_rows(expected_dir, "turns")
    for actual, expected in zip(actual_turns, expected_turns, strict=True):
        assert actual.pop("logprobs") == pytest.approx(expected.pop("logprobs"), abs=1e-4)
        assert actual == expected
    # On Ray, the engine's figures arrive with the next heartbeat.
    assert read_log(actual_dir)[3].keys() ^ read_log(expected_dir)[3].keys() <= {
        "cache_hits",
        "kv_use",
    }

    actual_b, expected_b = (
        np.concatenate([b.ravel() for _, b in weights["main"].layers.values()])
        for run_dir in (actual_dir, expected_dir)
        for weights in [RunDirectory(run_dir).load_weights(["main"], STEPS)]
    )
    # B starts at 0, so this compares the whole update.
    assert np.linalg.norm(actual_b - expected_b) < 1e-3 * np.linalg.norm(expected_b)


@pytest.mark.ray
def test_on_ray_the_orchestrator_imports_no_torch(trained):
    assert trained[1] == ["ray"]


@pytest.mark.slow
@pytest.mark.parametrize("override", ["game.name=kuhn", "game.options.ante=2"])
def test_a_misspelled_game_or_option_is_refused_before_torch_or_ray_loads(tmp_path, override):
    arguments = ["train", "kuhn_poker", "cluster.kind=process", override]
    command = [sys.executable, "-X", "importtime", "-m", "tiltyard", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 2
    assert modules & {"pydantic", "torch", "transformers", "ray"} == {"pydantic"}
