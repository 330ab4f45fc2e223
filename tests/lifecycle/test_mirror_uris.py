"""Commands that read a run at a real S3 server, after its directory was moved away."""

import json
import shutil
import tempfile
from unittest.mock import patch

import pytest

import tiltyard
from support.runs import make_config
from tiltyard.records.store import Store

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def locations(s3, model_dir, tmp_path_factory):
    """The URI of a run's mirror, and the path that its directory was moved to."""
    directory, uri = tmp_path_factory.mktemp("runs"), s3.get_uri("talk")
    # A high learning rate moves the policy far from the base model in two steps.
    config = make_config(model_dir, "Talk", mirror=uri, train__steps=2, train__learning_rate=0.1)
    tiltyard.train(config, run_dir=directory / "lost", quiet=True)
    return uri, shutil.move(directory / "lost", directory / "talk")


@pytest.fixture(autouse=True)
def check_temporary_copies_are_deleted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield
    assert not list(tmp_path.glob("tiltyard-*/run.json"))


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_export_downloads_only_the_last_version(command, locations, tmp_path):
    with patch.object(Store, "download", autospec=True, side_effect=Store.download) as download:
        assert command("export", locations[0], "remote").exit_code == 0
    assert read_files(tmp_path / "remote") == read_files(tiltyard.export(locations[1], "local"))
    names = [call.args[1] for call in download.call_args_list]
    assert "adapters/main/2/adapter_model.safetensors" in names
    assert not [name for name in names if name.endswith((".parquet", ".pt")) or "main/1" in name]


def test_play_gives_the_same_episode_as_from_the_directory(command, locations):
    remote, local = (
        command("play", location, "--watch", "--seed", 1).stdout for location in locations
    )
    assert "Give a hint" in remote
    assert remote == local


def test_eval_plays_the_last_checkpoint_and_does_not_modify_the_mirror(command, locations):
    before = Store(locations[0]).list_files()
    report = json.loads(command("eval", locations[0], "eval.episodes=5", "--json").stdout)
    assert (report["step"], report["suites"]["default"]["episodes"]) == (2, 5)
    assert "reward/guesser" in report["suites"]["default"]["results"]
    assert Store(locations[0]).list_files() == before


def test_report_is_the_same_as_from_the_directory(command, locations, tmp_path):
    assert command("report", locations[0]).exit_code == 0
    assert read_files(tmp_path / "talk-report") == read_files(tiltyard.report(locations[1]).parent)
    assert "reward.png" in read_files(tmp_path / "talk-report")


RUN_INFO = b'{"format_version": 1}'
MANIFEST = {"progress": {"step": 1}, "versions": [1], "tables": [], "log_bytes": {}}


def make_files_with_policy(policy):
    manifest = json.dumps(MANIFEST | {"policies": [policy]}).encode()
    return {"run.json": RUN_INFO, "checkpoints/1/manifest.json": manifest}


@pytest.mark.parametrize(
    ("stored_files", "message"),
    [
        ({}, "holds no run"),
        ({"run.json": RUN_INFO}, "has no checkpoint yet"),
        ({"run.json": b'{"format_version": 99}'}, "Upgrade Tiltyard"),
        ({"run.json": RUN_INFO, "checkpoints/1/manifest.json": b"{"}, "damaged manifest.json"),
        (make_files_with_policy("main"), "adapter_config.json is missing"),
        (make_files_with_policy("../../outside"), "which is outside it"),
    ],
)
def test_an_unusable_mirror_is_reported(command, s3, tmp_path, stored_files, message):
    uri = s3.get_uri(tmp_path.name)
    for name, data in stored_files.items():
        Store(uri).write(name, data)
    for arguments in [("eval", uri), ("export", uri, "out")]:
        result = command(*arguments)
        assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    assert not list(tmp_path.iterdir())


def test_a_uri_is_rejected_as_an_output_directory(command, locations, s3, tmp_path):
    for arguments in [("export", locations[1]), ("report", locations[1], "--out")]:
        assert "Name a directory on this machine" in command(*arguments, s3.get_uri("out")).stderr
    assert not (tmp_path / "s3:").exists()
