import gzip
import json
import re
import shutil
import struct
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.playing import list_episodes, play_first_step
from support.runs import make_run_spec
from tiltyard.cli import android
from tiltyard.configs.errors import InputError
from tiltyard.envs.games.android import Android
from tiltyard.envs.games.android.published import encode_demonstration
from tiltyard.envs.games.android.shards import generate_synthetic_files, pack_shard, read_splits
from tiltyard.envs.games.android.steps import Demonstration
from tiltyard.envs.games.android.tfrecord import (
    _compute_checksum,
    frame_record,
    parse_example,
    serialize_example,
)

SHARD_NAME = "android_control-00000-of-00001"
OVERSIZED_LENGTH = struct.pack("<Q", 2**40)


def make_record(episode_id, *actions, **features):
    demonstration = Demonstration(episode_id, "Go.", [[]] * (len(actions) + 1), actions)
    return serialize_example(
        parse_example(encode_demonstration(demonstration, b"", (1, 1))) | features
    )


WAIT_RECORD = make_record(1, {"action_type": "wait"})


@pytest.fixture
def convert(command, tmp_path):
    def run_convert(shard, splits=b'{"train": [1], "test": [2]}'):
        (tmp_path / "in").mkdir(exist_ok=True)
        for name, data in ((SHARD_NAME, shard), ("splits.json", splits)):
            if data is not None:
                (tmp_path / "in" / name).write_bytes(data)
        return command("android", "convert", tmp_path / "in", tmp_path / "out.parquet")

    return run_convert


def test_synthetic_shards_convert_to_the_built_in_tasks_and_pass_the_check(command, tmp_path):
    directory, tasks_file = tmp_path / "shards", tmp_path / "steps.parquet"
    assert command("android", "synthesize", directory, "--shards", 2).exit_code == 0
    result = command("android", "convert", directory, tasks_file)
    assert result.exit_code == 0
    assert "Shard 2 of 2: android_control-00001-of-00002" in result.output
    shutil.rmtree(directory)
    for split in ("train", "eval"):
        expected_tasks = Android(train_shards=2, eval_shards=2, quota={}).tasks(split)
        assert Android(tasks_file=tasks_file, quota={}).tasks(split) == expected_tasks
    assert f"{len(expected_tasks)} test" in result.output
    result = command("check", "android", f"tasks_file={tasks_file}", "--episodes", 24)
    assert result.exit_code == 0, result.output


def test_synthetic_files_are_deterministic_per_seed():
    first, same_seed, other_seed = (dict(generate_synthetic_files(1, seed)) for seed in (0, 0, 1))
    assert first == same_seed
    assert first[SHARD_NAME] != other_seed[SHARD_NAME]


def test_a_model_plays_converted_steps_after_the_file_is_deleted(convert, tmp_path, model_dir):
    open_action = {"action_type": "open_app", "app_name": "Maps"}
    assert (
        convert(pack_shard([make_record(1, open_action), make_record(2, open_action)])).exit_code
        == 0
    )
    options = {"tasks_file": str(tmp_path / "out.parquet"), "quota": {}}
    run_spec = make_run_spec(
        model_dir, "android", game__options=options, model__context=512, rollout__group_size=16
    )
    (tmp_path / "out.parquet").unlink()
    episodes = list_episodes(play_first_step(run_spec))
    assert {episode.status for episode in episodes} == {"ok"}
    assert {episode.returns["agent"] for episode in episodes} == {0, 0.25}


def test_excluded_steps_and_episodes_are_counted(convert, tmp_path):
    missed_click = {"action_type": "click", "x": 1, "y": 1}
    result = convert(
        pack_shard(
            [make_record(1, missed_click, {"action_type": "wait"}), make_record(2), make_record(3)]
        )
    )
    assert "Steps: 2 train, 0 validation, 0 test." in result.output
    assert "Unscoreable steps, whose action touches no element: 1" in result.output
    assert "Episodes in no split, excluded: 1" in result.output
    assert pq.read_table(tmp_path / "out.parquet")["history"].to_pylist() == [[], ["tap"]]


def make_corrupt_shard():
    """Return an uncompressed gzip shard with altered data, which only gzip's CRC detects."""
    return gzip.compress(frame_record(WAIT_RECORD), compresslevel=0).replace(b"Go.", b"No.")


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        (None, "has no file like android_control-"),
        (b"", "Record 1 of .* the file is empty"),
        (frame_record(WAIT_RECORD), "Not a gzipped file"),
        (gzip.compress(b"some text, and no records"), "no TFRecord header"),
        (gzip.compress(OVERSIZED_LENGTH + _compute_checksum(OVERSIZED_LENGTH)), "over 1 GiB"),
        (pack_shard([WAIT_RECORD])[:-20], "ended before"),
        (
            gzip.compress(frame_record(WAIT_RECORD) + frame_record(WAIT_RECORD)[:-9]),
            "Record 2 of .* is truncated",
        ),
        (make_corrupt_shard(), "CRC check failed"),
        (pack_shard([b"\xff\xff"]), "not a tf.train.Example"),
        (pack_shard([make_record(1, goal=[])]), "exactly one goal"),
        (
            pack_shard([make_record(1, accessibility_trees=[b"\xff"])]),
            "not a tf.train.Example with",
        ),
        (pack_shard([make_record(1, actions=[b"{}"])]), "1 trees for 1 actions"),
        (pack_shard([make_record(1, actions=[b"[" * 10**5])]), "not a JSON object"),
        (pack_shard([WAIT_RECORD, WAIT_RECORD]), "repeats episode 1"),
        (pack_shard([make_record(3)]), "names no episode"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_shard_is_reported_and_leaves_no_output(convert, tmp_path, shard, message):
    result = convert(shard)
    assert result.exit_code == 2
    assert re.search(message, result.output)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        (None, "There is no file"),
        (b"{", "Invalid JSON"),
        (b'{"train": [1, "x"]}', "['train'][1]"),
        (b'{"training": [1]}', "has an unknown split 'training'"),
        (b'{"train": [1], "test": [1]}', "episode 1 in train and in test"),
        ('{"train": [1]}'.encode("utf-16"), "not UTF-8"),
    ],
)
def test_an_invalid_splits_file_is_reported(convert, splits, message):
    result = convert(pack_shard([WAIT_RECORD]), splits)
    assert (result.exit_code, message in result.output) == (2, True)


def test_a_splits_file_may_have_a_bom_crlf_and_non_integer_ids(tmp_path):
    text = json.dumps({"train": [1, "2"], "test": [3.0]}, indent=2)
    (tmp_path / "splits.json").write_text(f"\n{text}\n\n", "utf-8-sig", newline="\r\n")
    assert read_splits(tmp_path / "splits.json") == {1: "train", 2: "train", 3: "test"}


def test_existing_output_is_not_overwritten(convert, command, tmp_path):
    (tmp_path / "out.parquet").write_text("existing")
    assert "already exists" in convert(pack_shard([WAIT_RECORD])).output
    assert command("android", "synthesize", tmp_path).exit_code == 2
    assert (tmp_path / "out.parquet").read_text() == "existing"


def test_a_missing_library_names_its_extra(convert, monkeypatch):
    monkeypatch.setattr(android, "find_spec", lambda name: None)
    result = convert(pack_shard([WAIT_RECORD]))
    assert (result.exit_code, "tiltyard[android]" in result.output) == (2, True)


def test_the_game_and_the_cli_import_no_conversion_libraries():
    code = (
        "import sys, tiltyard.cli.android; from tiltyard.envs.games.android import Android; "
        "Android(train_shards=1).tasks('train'); "
        "assert not {'google.protobuf', 'pyarrow', 'PIL'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_tasks_file_has_a_format_version_and_a_newer_one_is_rejected(convert, tmp_path):
    convert(pack_shard([WAIT_RECORD]))
    arrow_table, key = pq.read_table(tmp_path / "out.parquet"), b"tiltyard_android_format_version"
    assert arrow_table.schema.metadata == {key: b"1"}
    pq.write_table(arrow_table.replace_schema_metadata(None), tmp_path / "unversioned")
    pq.write_table(arrow_table.replace_schema_metadata({key: b"2"}), tmp_path / "newer")
    assert len(Android(tasks_file=tmp_path / "unversioned", quota={}).tasks("train")) == 1
    with pytest.raises(InputError, match="newer format"):
        Android(tasks_file=tmp_path / "newer").tasks("train")


def test_a_malformed_tasks_file_is_rejected(convert, tmp_path):
    convert(pack_shard([WAIT_RECORD]))
    arrow_table = pq.read_table(tmp_path / "out.parquet")
    pq.write_table(arrow_table.drop_columns("tree"), tmp_path / "missing_column")
    null_goal_table = arrow_table.drop_columns("goal").append_column(
        "goal", pa.nulls(1, pa.string())
    )
    pq.write_table(
        pa.concat_tables([arrow_table, null_goal_table.select(arrow_table.column_names)]),
        tmp_path / "null_goal",
    )
    null_history = pa.array([[None]], pa.list_(pa.string()))
    pq.write_table(
        arrow_table.drop_columns("history").append_column("history", null_history),
        tmp_path / "null_history",
    )
    for name, message in {
        "null_history": "Row 1 of .* has a null in its history",
        "missing_column": "has no column 'tree'",
        "null_goal": "Row 2 of .* has no goal",
        f"in/{SHARD_NAME}": "is not a Parquet file",
        "in": "there is no file",
    }.items():
        with pytest.raises(InputError, match=message):
            Android(tasks_file=tmp_path / name).tasks("train")
