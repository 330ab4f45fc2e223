"""Agents on the `openai` client, and a remote player, through the training loop."""

import json

import pytest

import tiltyard
from support import agents
from support.runs import ROOT, find_files_containing, make_config, read_log, read_rows

pytestmark = pytest.mark.slow

KEY = "sk-test-0123456789"


def test_agents_are_trained_token_exact_beside_a_remote_judge(model_dir, tmp_path, monkeypatch):
    async def choose_heads(index, body):  # The untrained model favors tails.
        return agents.make_chat_response('{"choice": "heads"}')

    monkeypatch.setenv("JUDGE_KEY", KEY)
    with agents.run_remote_server(choose_heads) as (url, requests):
        config = make_config(
            model_dir,
            games=[
                {"name": f"{ROOT}/examples/agent/agent.py:Doors", "label": "doors"},
                {"name": f"{agents.__file__}:Caller", "label": "caller", "weight": 11},
            ],
            model__context=1024,
            players__judge="model:judge",
            models__judge={"name": "big", "url": url, "key_env": "JUDGE_KEY"},
            rollout={"group_size": 8, "max_tokens": 80, "max_staleness": 0},
            train={"steps": 8, "groups_per_step": 3, "learning_rate": 0.003},
            learner__gap_every=1,
        )
        del config["game"]
        tiltyard.train(config, run_dir=tmp_path, quiet=True)

    metrics, turns = read_log(tmp_path), read_rows(tmp_path, "turns")
    assert [episode["status"] for episode in read_rows(tmp_path, "episodes")] == ["ok"] * 8 * 3 * 8
    assert max(row["gap_max/main"] for row in metrics) < 1e-3
    assert metrics[0]["reward/caller/agent"] < 0.5
    assert metrics[-1]["reward/caller/agent"] > 0.9

    tool_turns = [turn for turn in turns if turn["tools"]]
    assert len(tool_turns) == 2 * 8
    assert {json.loads(t["tool_calls"])[0]["name"] for t in tool_turns if t["tool_calls"]} == {
        "knock"
    }
    assert all((turn["advantage"] is None) == (turn["seat"] == "judge") for turn in turns)

    assert [headers["Authorization"] for headers, _ in requests] == [f"Bearer {KEY}"] * 22 * 8
    assert find_files_containing(KEY, tmp_path) == []
