"""Reasoning in remote replies, in enumeration, and in a run's records and warnings."""

import asyncio
import json
import re

import pyarrow.parquet as pq
import pytest

from support import reasoning_game
from support.asks import make_request
from support.playing import make_worker
from support.runs import make_config, make_run_spec, write_config
from tiltyard import Reply
from tiltyard.rollout.players.openai_format import parse_response


@pytest.mark.parametrize(
    ("content", "finish_reason", "expected"),
    [
        ("I am the wolf, so", "length", Reply("", cut_off=True, reasoning="I am the wolf, so")),
        ("Wolf.</think>I am", "length", Reply("I am", cut_off=True, reasoning="Wolf.")),
        ("A</think>B</think>Hi.", "stop", Reply("Hi.", reasoning="A</think>B")),
    ],
)
def test_unfinished_remote_reasoning_is_never_text(content, finish_reason, expected):
    choice = {"message": {"role": "assistant", "content": content}, "finish_reason": finish_reason}
    body = json.dumps({"choices": [choice]}).encode()
    assert parse_response(make_request(think=8), body) == expected


def test_enumeration_stops_at_the_first_request_of_a_model_that_reasons(model_dir):
    run_spec = make_run_spec(model_dir, f"{reasoning_game.__file__}:CountedPennies")
    result = asyncio.run(make_worker(run_spec).compute_exploitability("default", None))
    assert "even reasons before it chooses" in result.note
    assert run_spec.code.load_game(run_spec.game_specs[0].game).play_count == 1


@pytest.mark.slow
def test_training_counts_overruns_and_each_distinct_error(model_dir, tmp_path, command):
    config = make_config(
        model_dir,
        f"{reasoning_game.__file__}:Ramble",
        rollout__max_dropped=0.9,
        train__steps=2,
        train__groups_per_step=12,
    )
    run_directory = tmp_path / "run"
    result = command("train", write_config(tmp_path / "c.toml", config), "--run-dir", run_directory)
    assert result.exit_code == 0, result.output
    output = " ".join(result.output.split())

    turns = pq.read_table(run_directory / "turns").to_pylist()
    assert [turn["reasoning_overrun"] for turn in turns] == [
        turn["reasoning_stop_id"] is None for turn in turns
    ]
    assert not any(turn["reply"] for turn in turns if turn["reasoning_overrun"] and turn["cut_off"])
    assert output.count("speaker was still reasoning") == 1
    assert output.count("replies of speaker were cut off") == 1

    errors = pq.read_table(run_directory / "episodes")["error"].drop_null().to_pylist()
    for name in ("KeyError", "ValueError"):
        assert output.count(f"{name}: ") == 1
        [count] = re.findall(rf"{name} at reasoning_game\.py:\d+\) ended (\d+) episodes", output)
        assert int(count) == sum(f"{name}: " in error for error in errors)
