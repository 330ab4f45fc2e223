"""Uploads to a path, to a real S3 server, and to a stand-in for Azure's flat namespace."""

import gc
import io
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pyarrow as pa
import pytest
from fsspec.implementations.local import LocalFileSystem
from pyarrow import fs

from support.fake_runs import commit_step
from support.runs import make_config
from tiltyard import RunError
from tiltyard.configs.loading import load_config
from tiltyard.records import mirror as mirror_module
from tiltyard.records import store as store_module
from tiltyard.records.checkpoints import begin_attempt, prune_checkpoints
from tiltyard.records.mirror import open_mirror
from tiltyard.records.run_directory import RunDirectory
from tiltyard.records.store import Store


class AzureHandler(fs.FSSpecHandler):
    """As in Arrow's azurefs.cc: opening empties a blob, closing fills it, and nothing moves."""

    def move(self, source, target):
        raise pa.ArrowNotImplementedError("The account has no hierarchical namespace.")

    def open_output_stream(self, path, metadata):
        class Blob(io.BytesIO):
            def close(self):
                if not self.closed:
                    Path(path).write_bytes(self.getvalue())
                super().close()

        Path(path).write_bytes(b"")
        return pa.PythonFile(Blob(), mode="w")


@pytest.fixture(params=["path", pytest.param("s3", marks=pytest.mark.slow), "azure"])
def uri(request, tmp_path, monkeypatch):
    """The location of a mirror. On S3, a move fails as it does for an object over 5 GiB."""
    if request.param == "path":
        return f"{tmp_path}/mirror"
    if request.param == "s3":
        uri = request.getfixturevalue("s3").get_uri(tmp_path.name)
        s3, root = fs.FileSystem.from_uri(uri)
        move = Mock(side_effect=OSError("The copy source is larger than the maximum size."))
        filesystem = Mock(wraps=s3, type_name=s3.type_name, move=move)
    else:
        uri, root = "abfs://container@account/mirror", f"{tmp_path}/mirror"
        filesystem = fs.PyFileSystem(AzureHandler(LocalFileSystem()))
    factory = SimpleNamespace(from_uri=lambda _: (filesystem, root))
    monkeypatch.setattr(store_module, "fs", SimpleNamespace(**vars(fs) | {"FileSystem": factory}))
    return uri


def create_mirrored_run(directory, uri):
    config = load_config(make_config("unused", cluster__wait_minutes=0)).config
    run = RunDirectory(directory)
    begin_attempt(run)
    return run, open_mirror(run, config.model_copy(update={"mirror": uri}), lambda _: None)


def read_visible_files(uri):
    store = Store(uri)
    return {name: store.read(name) for name in store.list_files() if not name.startswith(".")}


@pytest.mark.slow
def test_a_run_is_mirrored_to_a_store_that_cannot_move_files(uri, tmp_path):
    for step in (1, 2):
        run, mirror_context = create_mirrored_run(tmp_path / "run", uri)
        with mirror_context:
            run.code.mkdir(exist_ok=True)
            (run.code / "__init__.py").touch()
            commit_step(run, step)
            prune_checkpoints(run, keep_count=1)
    [manifest], files = Store(uri).read_manifests(), read_visible_files(uri)
    assert manifest.progress.step == 2
    assert {*manifest.files, "run.json", "metrics.jsonl", "code/__init__.py"} <= files.keys()
    assert files == {name: (run.path / name).read_bytes() for name in files}
    assert Store(uri).list_files(".uploads") == set()


@pytest.mark.parametrize("error_class", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("previous_files", [{}, {"log": b"old"}])
def test_a_reader_never_gets_a_partial_file(
    uri, tmp_path, monkeypatch, previous_files, error_class
):
    def copy_half_and_fail(file, stream, _):
        stream.write(file.read(4))
        observed.append(read_visible_files(uri))
        if len(observed) == failing_copy_number:
            raise error_class
        stream.write(file.read())

    store, source, observed = Store(uri), tmp_path / "log", []
    source.write_bytes(b"new data")
    for name, data in previous_files.items():
        store.write(name, data)
    # A file that replaces another is copied twice on Azure. The last copy fails.
    failing_copy_number = 2 if previous_files and uri.startswith("abfs") else 1
    with monkeypatch.context() as patch, pytest.raises(error_class):
        patch.setattr(store_module.shutil, "copyfileobj", copy_half_and_fail)
        store.upload(source, "log", lambda: None)
    gc.collect()
    observed.append(read_visible_files(uri))
    assert all(files in (previous_files, {"log": b"new data"}) for files in observed), observed
    if uri.startswith("abfs"):
        store.clean_up_uploads()
    assert {name: store.read(name) for name in store.list_files()} == observed[-1]


def test_an_upload_that_is_canceled_before_its_commit_leaves_the_previous_file(uri, tmp_path):
    store = Store(uri)
    store.write("log", b"old")
    (tmp_path / "log").write_bytes(b"new")
    with pytest.raises(RunError):
        store.upload(tmp_path / "log", "log", Mock(side_effect=RunError("The lease is lost.")))
    gc.collect()
    assert read_visible_files(uri) == {"log": b"old"}


@pytest.mark.parametrize("error_class", [OSError, pa.ArrowNotImplementedError])
def test_retries_back_off_and_leave_no_file_of_a_pruned_checkpoint(
    tmp_path, monkeypatch, error_class
):
    class FakeStopEvent(threading.Event):
        """Commits a step in place of each wait. Uploads succeed from the tenth."""

        def wait(self, delay_seconds):
            delays.append(delay_seconds)
            adapter_counts.append(len(list(tmp_path.glob("mirror/adapters/main/*"))))
            commit_step(run, len(delays))
            prune_checkpoints(run, keep_count=1)
            return len(delays) > 10

    def upload_except_optimizer(store, source, name, before_commit):
        if name.endswith("optimizer.pt") and len(delays) < 10:
            raise error_class("The object is too large.")
        upload(store, source, name, before_commit)

    delays, adapter_counts, upload = [], [], Store.upload
    monkeypatch.setattr(Store, "upload", upload_except_optimizer)
    monkeypatch.setattr(
        mirror_module, "threading", SimpleNamespace(Event=FakeStopEvent, Thread=threading.Thread)
    )
    run, mirror_context = create_mirrored_run(tmp_path / "run", f"{tmp_path}/mirror")
    with mirror_context as mirror:
        mirror._thread.join()
    assert delays == [1, 2, 4, 8, 16, 32, 60, 60, 60, 60, 1]
    assert max(adapter_counts) == 2


def test_local_damage_to_a_committed_file_does_not_reach_the_mirror(tmp_path):
    uri = f"{tmp_path}/mirror"
    run, mirror_context = create_mirrored_run(tmp_path / "run", uri)
    with mirror_context as mirror:
        commit_step(run, 1)
        mirror.close(0)
        expected = read_visible_files(uri)
        next(run.path.glob("episodes/*.parquet")).unlink()
        next(run.path.glob("turns/*.parquet")).write_bytes(b"")
    assert read_visible_files(uri) == expected
