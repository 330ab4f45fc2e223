"""The names in stored files are released, so renaming a Python field must not change them."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.runs import ROOT
from tiltyard import InputError
from tiltyard.records.arrow import SCHEMAS
from tiltyard.records.atomic_files import write_files
from tiltyard.records.checkpoints import parse_manifest, read_latest_manifest
from tiltyard.records.episodes import Episode, Turn
from tiltyard.records.lease import CLAIMS_DIRECTORY, Claim, Lease
from tiltyard.records.run_directory import RunDirectory
from tiltyard.records.store import Store

RELEASED_RUN = ROOT / "tests/fixtures/release_805d91d/run"
MANIFEST_NAME = "checkpoints/6/manifest.json"
REWARD_FIELDS = "(seat value reason illegal details)"
EPISODE_COLUMNS = (
    "episode_id group_id step split game seed task seats(seat role player version) returns "
    f"rewards{REWARD_FIELDS} scores metrics tags truncated events(turn text to) "
    "draws(key index value) calls(key result) parent_episode_id branch_turn status error "
    "penalized_seats"
)
TURN_COLUMNS = (
    "episode_id turn seat seat_turn role player version messages(role content extra) choices "
    "pattern schema tools think reply reasoning tool_calls cut_off temperature prompt_ids "
    "choice_ids grammar reply_ids reasoning_end answer_start reasoning_stop_id reasoning_overrun "
    f"logprobs rewards{REWARD_FIELDS} advantage"
)


def format_field(field):
    """Return the name of `field`, with the nested names if it is a list of structs."""
    if pa.types.is_list(field.type) and pa.types.is_struct(field.type.value_type):
        return f"{field.name}({' '.join(map(format_field, field.type.value_type))})"
    return field.name


@pytest.mark.parametrize(
    ("record_type", "directory", "expected"),
    [(Episode, "episodes", EPISODE_COLUMNS), (Turn, "turns", TURN_COLUMNS)],
    ids=["episodes", "turns"],
)
def test_parquet_columns_have_their_released_names_and_types(record_type, directory, expected):
    schema = SCHEMAS[record_type]
    assert " ".join(map(format_field, schema)) == expected
    for field in pq.read_schema(RELEASED_RUN / directory / "000001.parquet"):
        assert schema.field(field.name).type == field.type


def test_a_released_manifest_round_trips_byte_for_byte():
    data = (RELEASED_RUN / MANIFEST_NAME).read_bytes()
    assert parse_manifest(data, "run").model_dump_json(indent=2).encode() == data


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ('"tables"', '"extra": 1, "tables"', "unknown key 'extra'"),
        ('"curricula"', '"states"', "unknown key 'progress.states'"),
        ('"members"', '"versions"', "unknown key 'progress.leagues.5.versions'"),
        ('"step": 6', '"step": "six"', r"damaged manifest.json \(progress.step: "),
        ("{", "", r"damaged manifest.json \(file: Invalid JSON"),
    ],
)
def test_an_invalid_manifest_is_reported_with_its_key(tmp_path, old_text, new_text, message):
    text = (RELEASED_RUN / MANIFEST_NAME).read_text().replace(old_text, new_text)
    write_files(tmp_path, {MANIFEST_NAME: text.encode()})
    with pytest.raises(InputError, match=message):
        read_latest_manifest(RunDirectory(tmp_path))
    with pytest.raises(InputError, match=message):
        Store(str(tmp_path)).read_manifests()


def test_a_lease_writes_its_released_keys(tmp_path):
    Lease(Store(str(tmp_path)), 60, print).release()
    [path] = (tmp_path / CLAIMS_DIRECTORY).iterdir()
    assert list(json.loads(path.read_bytes())) == ["host", "seconds", "beat"]


def test_a_claim_with_an_unknown_key_is_still_read():
    claim = Claim.model_validate_json('{"host": "a", "seconds": 5, "beat": 2, "extra": 1}')
    assert claim == Claim(host="a", duration_seconds=5, heartbeat_count=2)
