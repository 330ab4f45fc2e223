"""Runs mirrored to a real S3 server."""

import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from pyarrow import fs

import tiltyard
from support.fake_runs import commit_step
from support.runs import (
    find_files_containing,
    make_config,
    read_log,
    read_rows,
    read_run_info,
    start_command,
    wait_until,
    write_config,
)
from support.s3 import SECRET_KEY
from tiltyard import InputError, RunError
from tiltyard.configs.loading import load_config
from tiltyard.orchestrator import training_loop
from tiltyard.records.checkpoints import begin_attempt, prune_checkpoints
from tiltyard.records.lease import Lease
from tiltyard.records.mirror import open_mirror
from tiltyard.records.run_directory import RUN_ENTRIES, RunDirectory
from tiltyard.records.store import Store


@pytest.fixture
def uri(s3, tmp_path):
    return s3.get_uri(tmp_path.name)


def create_mirrored_run(directory, uri, **cluster):
    directory.mkdir(exist_ok=True)
    config = load_config(make_config("unused", mirror=uri, cluster=cluster)).config
    return RunDirectory(directory), open_mirror(RunDirectory(directory), config, lambda _: None)


def read_run_files(directory):
    """Return the files under `RUN_ENTRIES`, which excludes a live mirror's staged files."""
    paths = (
        path
        for entry in RUN_ENTRIES
        for path in (directory / entry, *(directory / entry).rglob("*"))
    )
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths if path.is_file()}


def download_run_files(uri, directory):
    """Copy the mirror with pyarrow, and return its files without the lease's changing claim."""
    directory.mkdir()
    filesystem, root = fs.FileSystem.from_uri(uri)
    for entry in filesystem.get_file_info(fs.FileSelector(root)):
        if entry.base_name in RUN_ENTRIES:
            if not entry.is_file:
                (directory / entry.base_name).mkdir()
            fs.copy_files(
                entry.path, str(directory / entry.base_name), source_filesystem=filesystem
            )
    return read_run_files(directory)


def poll_until(condition):
    while not condition():
        time.sleep(0.05)


def read_last_step(uri):
    return max((manifest.progress.step for manifest in Store(uri).read_manifests()), default=0)


@pytest.mark.slow
def test_a_manifest_that_is_pruned_while_it_is_read_is_replaced_by_the_newer_one(uri, tmp_path):
    run, store, writer = RunDirectory(tmp_path), Store(uri), Store(uri)
    names = [f"checkpoints/{step}/manifest.json" for step in (1, 2)]
    begin_attempt(run)
    commit_step(run, 1)
    commit_step(run, 2)
    writer.write(names[0], (tmp_path / names[0]).read_bytes())

    def open_then_prune(*arguments, **options):
        stream = writer._filesystem.open_input_stream(*arguments, **options)
        writer.write(names[1], (tmp_path / names[1]).read_bytes())
        writer.delete(names[0])
        return stream

    store._filesystem = Mock(wraps=store._filesystem, open_input_stream=open_then_prune)
    assert [manifest.progress.step for manifest in store.read_manifests()] == [2]


@pytest.mark.slow
def test_a_run_whose_machine_is_lost_resumes_from_s3(model_dir, uri, tmp_path):
    settings = make_config(
        model_dir, "Talk", mirror=uri, train__checkpoint_every=3, cluster__silence_seconds=5
    )
    config = write_config(tmp_path / "c.toml", settings)
    run_dir = tmp_path / "run"
    process = start_command(
        "train", config, "train.steps=9999", "--run-dir", run_dir, log=tmp_path / "log"
    )
    wait_until(process, lambda: read_last_step(uri) >= 6)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    time.sleep(3)  # The server may still be processing its last request.
    step, before = read_last_step(uri), read_log(run_dir)
    shutil.rmtree(run_dir)

    tiltyard.train(config, {"train.steps": step + 4}, run_dir=run_dir, quiet=True)
    assert [attempt["from_step"] for attempt in read_run_info(run_dir)["attempts"]] == [0, step]
    assert read_log(run_dir)[:step] == before[:step]
    assert [row["step"] for row in read_log(run_dir)] == list(range(1, step + 5))
    assert all("seconds/mirror_lag" in row for row in read_log(run_dir))
    episodes = [episode["episode_id"] for episode in read_rows(run_dir, "episodes")]
    assert len(set(episodes)) == len(episodes) == 12 * (step + 4)
    assert download_run_files(uri, tmp_path / "copy") == read_run_files(run_dir)
    assert find_files_containing(SECRET_KEY, run_dir) == []


@pytest.mark.slow
def test_an_outage_delays_the_mirror_loses_nothing_and_is_reported(s3, uri, tmp_path, caplog):
    run, mirror_context = create_mirrored_run(tmp_path / "run", uri)
    with mirror_context as mirror:
        begin_attempt(run)
        commit_step(run, 1)
        poll_until(lambda: read_last_step(uri) == 1)
        s3.kill()
        outage_start = time.monotonic()
        for step in (2, 3, 4):
            commit_step(run, step)
            prune_checkpoints(run, keep_count=2)
        poll_until(lambda: "cannot be written" in caplog.text)
        outage_seconds = time.monotonic() - outage_start
        assert mirror.get_metrics()["seconds/mirror_lag"] >= outage_seconds
        s3.start()
        poll_until(lambda: "has caught up" in caplog.text)
        assert download_run_files(uri, tmp_path / "copy") == read_run_files(run.path)


@pytest.mark.slow
def test_an_outage_at_the_end_is_an_error_and_the_same_command_recovers(
    s3, uri, model_dir, tmp_path, monkeypatch
):
    run_training = training_loop.run_training

    async def train_during_outage(*arguments):
        s3.kill()
        await run_training(*arguments)

    monkeypatch.setattr(training_loop, "run_training", train_during_outage)
    config = make_config(model_dir, mirror=uri, cluster__wait_minutes=0, cluster__silence_seconds=5)
    run_dir = tmp_path / "run"
    with pytest.raises(RunError, match="lacks the end of the run"):
        tiltyard.train(config, run_dir=run_dir)
    with pytest.raises(InputError, match="cannot be used"):
        tiltyard.train(config, run_dir=run_dir)
    s3.start()
    tiltyard.train(config, run_dir=run_dir)
    assert download_run_files(uri, tmp_path / "copy") == read_run_files(run_dir)


@pytest.mark.slow
def test_the_mirror_is_kept_when_the_run_directory_disappears(uri, tmp_path):
    run, mirror_context = create_mirrored_run(tmp_path / "run", uri)
    with pytest.raises(RunError, match="The mirror keeps step 1"), mirror_context:
        begin_attempt(run)
        commit_step(run, 1)
        poll_until(lambda: read_last_step(uri) == 1)
        before = read_run_files(run.path)
        run.path.rename(tmp_path / "unmounted")
    assert download_run_files(uri, tmp_path / "copy") == before


@pytest.mark.slow
def test_a_run_directory_that_disappears_after_a_sync_is_reported(tmp_path, monkeypatch):
    run, mirror_context = create_mirrored_run(tmp_path / "run", f"{tmp_path}/mirror")
    rmdir = os.rmdir

    def unmount_then_remove(path, **options):
        if path == run.path / ".outgoing":
            run.path.rename(tmp_path / "unmounted")
        rmdir(path, **options)

    begin_attempt(run)
    commit_step(run, 1)
    monkeypatch.setattr(os, "rmdir", unmount_then_remove)
    with pytest.raises(RunError, match="The mirror keeps step 1"), mirror_context as mirror:
        mirror._thread.join()
        mirror.get_metrics()
        pytest.fail("The loop would train on without a mirror.")


def test_an_adapter_that_is_renamed_while_the_run_is_listed_causes_no_error(tmp_path, monkeypatch):
    run, mirror_context = create_mirrored_run(tmp_path / "run", f"{tmp_path}/mirror")
    partial_path, scandir = run.path / "adapters/main/.2.partial", os.scandir

    def rename_then_scan(path):
        if path == partial_path:
            partial_path.rename(run.get_adapter_path("main", 2))
        return scandir(path)

    begin_attempt(run)
    commit_step(run, 1)
    partial_path.mkdir()
    with monkeypatch.context() as patch, mirror_context as mirror:
        patch.setattr(os, "scandir", rename_then_scan)
        mirror.close(0)
    assert read_run_files(tmp_path / "mirror") == read_run_files(run.path)


def test_a_mirror_that_lacks_the_last_checkpoint_is_not_finished(model_dir, tmp_path):
    config = make_config(model_dir, mirror=f"{tmp_path}/mirror")
    tiltyard.train(config, run_dir=tmp_path / "first")
    (tmp_path / "mirror/checkpoints/4/manifest.json").unlink()
    assert read_run_info(tmp_path / "mirror")["state"] == "finished"
    tiltyard.train(config, run_dir=tmp_path / "second")
    assert [row["step"] for row in read_log(tmp_path / "second")] == [1, 2, 3, 4]


@pytest.mark.slow
def test_a_job_that_acquires_the_lease_while_another_waits_keeps_it(uri):
    store, winners, stale_claim = Store(uri), [], ".writers/00000001-stale"
    store.write(stale_claim, b'{"seconds": 5}')

    def acquire_concurrently(_):
        if not winners:
            store.delete(stale_claim)
            winners.append(Lease(Store(uri), 5, lambda _: None))

    with pytest.raises(InputError, match="is writing to"):
        Lease(store, 5, acquire_concurrently)
    winners[0].raise_if_lost()
    winners[0].release()


@pytest.mark.slow
def test_a_second_job_is_refused_while_the_first_holds_the_lease(model_dir, uri, tmp_path):
    run, first = create_mirrored_run(tmp_path / "first", uri, silence_seconds=5)
    with first:
        begin_attempt(run)
        commit_step(run, 1)
        with pytest.raises(InputError, match="is writing to"):
            tiltyard.train(make_config(model_dir, mirror=uri), run_dir=tmp_path / "second")
    assert download_run_files(uri, tmp_path / "copy") == read_run_files(run.path)


@pytest.mark.slow
def test_exactly_one_of_several_concurrent_jobs_acquires_the_lease(uri):
    barrier = threading.Barrier(6)

    def try_acquire(_):
        store = Store(uri)
        barrier.wait()
        try:
            return Lease(store, 5, lambda _: None)
        except InputError:
            return None

    with ThreadPoolExecutor(6) as executor:
        for _ in range(3):
            [winner] = filter(None, list(executor.map(try_acquire, range(6))))
            winner.release()


@pytest.mark.slow
def test_a_job_that_lost_its_lease_writes_nothing_more(uri, tmp_path, monkeypatch):
    def raise_unreachable(*_):
        raise OSError("no route")

    run, first = create_mirrored_run(tmp_path / "first", uri, silence_seconds=2)
    with pytest.raises(RunError, match="taken over"), first as mirror:
        begin_attempt(run)
        commit_step(run, 1)
        poll_until(lambda: read_last_step(uri) == 1)
        with monkeypatch.context() as patch:
            patch.setattr(mirror._store, "_open_output", raise_unreachable)
            successor, second = create_mirrored_run(tmp_path / "second", uri)
            with second:
                begin_attempt(successor)
                commit_step(successor, 2, by="the successor")
        commit_step(run, 2, by="the first")
        commit_step(run, 3)
    assert download_run_files(uri, tmp_path / "copy") == read_run_files(successor.path)


@pytest.mark.slow
def test_a_stale_run_directory_is_backed_up_and_replaced_by_the_mirror(model_dir, tmp_path):
    config, old, new = (
        make_config(model_dir, mirror=f"{tmp_path}/mirror"),
        tmp_path / "a",
        tmp_path / "b",
    )
    for run_dir, steps in [(old, 4), (new, 6), (old, 7)]:
        tiltyard.train(config, {"train.steps": steps}, run_dir=run_dir)
    assert read_log(old)[:6] == read_log(new)
    [backup_directory] = old.glob("set_aside/replaced-*")
    assert len(read_log(backup_directory)) == 4
    assert read_run_files(tmp_path / "mirror") == read_run_files(old)


def test_a_mirror_never_overwrites_other_data(model_dir, tmp_path):
    config = make_config(model_dir, mirror=f"{tmp_path}/mirror")
    tiltyard.train(config, run_dir=tmp_path / "first")
    tiltyard.train(make_config(model_dir), run_dir=tmp_path / "other")
    for mirror, message in [
        (tmp_path / "mirror", "holds another run"),
        (model_dir, "holds other files"),
        (tmp_path / "other", "the run directory itself"),
        ("s3://key:hunter2@runs/x", "environment"),
        ("nowhere://x", "not a location that pyarrow supports"),
    ]:
        with pytest.raises(InputError, match=message) as error_info:
            tiltyard.train(config, {"mirror": str(mirror)}, run_dir=tmp_path / "other")
        assert "hunter2" not in str(error_info.value)
    assert read_run_files(tmp_path / "mirror") == read_run_files(tmp_path / "first")


@pytest.mark.slow
def test_a_run_forks_from_its_mirror(model_dir, uri, tmp_path):
    tiltyard.train(
        make_config(model_dir, mirror=uri, train__checkpoint_every=3), run_dir=tmp_path / "parent"
    )
    config = make_config(model_dir, train__steps=5)
    tiltyard.train(config, fork_from=f"{uri}@3", run_dir=tmp_path / "child")
    child_rows = read_log(tmp_path / "child")
    assert child_rows[:3] == read_log(tmp_path / "parent")[:3]
    assert [row["step"] for row in child_rows] == [1, 2, 3, 4, 5]
