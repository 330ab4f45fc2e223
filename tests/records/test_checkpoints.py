import errno
import json
import os
import shutil
from types import SimpleNamespace

import pytest

from support.fake_runs import commit_step, record_step
from support.runs import read_log, read_rows
from tiltyard import InputError
from tiltyard.records import checkpoints
from tiltyard.records.atomic_files import write_files
from tiltyard.records.checkpoints import (
    begin_attempt,
    prune_checkpoints,
    read_latest_manifest,
    roll_back_run,
)
from tiltyard.records.recorder import Recorder
from tiltyard.records.run_directory import RunDirectory


@pytest.fixture
def run(tmp_path):
    return RunDirectory(tmp_path)


def list_versions(run):
    return sorted(version for version, _ in run.list_adapters())


def test_a_rollback_moves_uncommitted_data_to_set_aside(run, monkeypatch, caplog):
    commit_step(run, 1)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(
            checkpoints, "write_files", lambda *_: raise_os_error(errno.ENOSPC, "No space")
        )
        commit_step(run, 2)
    with (run.path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 3, "cut sh')

    for _ in range(2):
        roll_back_run(run, read_latest_manifest(run), attempt=1)
    assert read_log(run.path) == [{"step": 1}]
    assert [(row["episode_id"], row["advantage"]) for row in read_rows(run.path, "turns")] == [
        ("train-1", 0.5)
    ]
    assert list_versions(run) == [0, 1]
    backup_directory = run.path / "set_aside/1"
    assert caplog.text.count(f"is now in {backup_directory}") == 1
    assert read_log(backup_directory) == [{"step": 2}]
    assert [row["step"] for row in read_rows(backup_directory, "episodes")] == [2]

    commit_step(run, 2)
    assert [row["step"] for row in read_rows(run.path, "episodes")] == [1, 2]


def test_each_rollback_is_a_separate_attempt(run):
    commit_step(run, 1)
    for reason in ("first loss", "second loss"):
        record_step(run, 2)
        begin_attempt(run, reason=reason)
    assert [
        (attempt["from_step"], attempt["reason"]) for attempt in run.read_info()["attempts"]
    ] == [*((1, "first loss"), (1, "second loss"))]
    assert read_log(run.path) == [{"step": 1}]
    assert read_log(run.path / "set_aside/0") == read_log(run.path / "set_aside/1") == [{"step": 2}]


def test_a_rollback_deletes_only_the_runs_partial_files(run):
    run_files = [".run.json.partial", "turns/.000002.parquet.partial", "adapters/main/.2.partial/a"]
    other_files = ["report/.index.html.partial", "wandb/.sent-metrics.jsonl.partial"]
    commit_step(run, 1)
    write_files(run.path, dict.fromkeys(run_files + other_files, b""))
    roll_back_run(run, read_latest_manifest(run), attempt=1)
    assert [name for name in run_files + other_files if (run.path / name).exists()] == other_files


def test_a_rollback_succeeds_while_the_mirror_deletes_its_staging_directory(run, monkeypatch):
    staging_directory, scandir = run.path / ".outgoing/checkpoints", os.scandir

    def remove_then_scan(path):
        if path == staging_directory:
            staging_directory.rmdir()
        return scandir(path)

    commit_step(run, 1)
    record_step(run, 2)
    staging_directory.mkdir(parents=True)
    monkeypatch.setattr(os, "scandir", remove_then_scan)
    begin_attempt(run)
    assert read_log(run.path) == [{"step": 1}]


def raise_os_error(*arguments):
    raise OSError(*arguments)


def test_old_checkpoints_and_their_adapters_are_pruned(run):
    for step in (2, 9, 10, 20):
        commit_step(run, step)
        prune_checkpoints(run, keep_count=2)
    assert sorted(path.name for path in run.checkpoints.iterdir()) == ["10", "20"]
    assert list_versions(run) == [9, 10, 19, 20]


def test_a_disk_that_will_fill_is_reported_early_and_once(run, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    recorder = Recorder(run)
    for step, total_steps, warning_count in [(1, 10, 0), (2, 10**6, 1), (3, 10**6, 1)]:
        record_step(run, step, recorder)
        recorder.check_disk_space(step, total_steps)
        assert caplog.text.count("lower record.fraction") == warning_count


def test_a_newer_format_is_refused(run):
    (run.path / "run.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(InputError, match=r"format version 3.*up to 2.*Upgrade"):
        run.read_info()


def test_a_directory_with_other_files_is_not_modified(run):
    (run.path / "thesis.tex").touch()
    with pytest.raises(InputError, match="holds other files"), run.hold_writer_lock():
        pass
    assert [path.name for path in run.path.iterdir()] == ["thesis.tex"]


@pytest.mark.parametrize(
    ("written_files", "expected"),
    [
        ([], []),
        (["runs/other"], ["runs", "runs/other"]),
        (["runs/a/run.json"], ["runs", "runs/a", "runs/a/run.json"]),
    ],
)
def test_the_writer_lock_removes_the_empty_directories_that_it_created(
    tmp_path, written_files, expected
):
    with RunDirectory(tmp_path / "runs/a").hold_writer_lock():
        write_files(tmp_path, dict.fromkeys(written_files, b""))
    paths = (path for path in tmp_path.rglob("*") if path.name != ".lock")
    assert sorted(str(path.relative_to(tmp_path)) for path in paths) == expected
