"""Uploads a run to its mirror during training, and restores the run from the mirror."""

import contextlib
import glob
import logging
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from tiltyard.configs.errors import InputError, RunError
from tiltyard.configs.schema import Config
from tiltyard.records.atomic_files import PARTIAL_SUFFIX, remove_path
from tiltyard.records.checkpoints import Manifest, read_intact_manifests, read_latest_manifest
from tiltyard.records.lease import CLAIMS_DIRECTORY, Lease
from tiltyard.records.run_copy import download_run
from tiltyard.records.run_directory import INFO_FILE, LOG_FILES, RUN_ENTRIES, RunDirectory
from tiltyard.records.store import UPLOADS_DIRECTORY, Store, find_last_step, is_manifest

POLL_INTERVAL_SECONDS = 1.0
# A new checkpoint is uploaded without waiting for this interval.
SYNC_INTERVAL_SECONDS = 30
# Each failed sync doubles the delay before the next, up to this limit.
MAX_RETRY_DELAY_SECONDS = 60

# Inode, size and modification time: this changes whenever a file is replaced or appended to.
FileSignature = tuple[int, int, int]

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def open_mirror(
    run: RunDirectory, config: Config, print_message: Callable[[str], None]
) -> Iterator["Mirror | None"]:
    """Mirror `run` to `config.mirror` within the context. Yield None if no mirror is set.

    The caller holds the writer lock of `run`. If the mirror is ahead, it is downloaded first.
    """
    if not config.mirror:
        yield None
        return
    with contextlib.ExitStack() as exit_stack:
        with _convert_store_errors(config.mirror):
            store = Store(config.mirror)
            _validate_mirror_location(store, run)
            lease = Lease(store, config.cluster.silence_seconds, print_message)
            exit_stack.callback(lease.release)
            mirror = Mirror(run, store, lease, print_message)
        try:
            yield mirror
        except BaseException:
            try:
                mirror.close(0)
            except RunError as error:
                logger.warning(str(error))
            raise
        mirror.close(60 * config.cluster.wait_minutes)


def find_mirror_to_download(run: RunDirectory, config: Config) -> Store | None:
    """Return the mirror if `open_mirror` would replace `run` with it. This writes nothing."""
    if not config.mirror:
        return None
    with _convert_store_errors(config.mirror):
        store = Store(config.mirror)
        _validate_mirror_location(store, run)
        return store if _is_mirror_ahead(store, run) else None


class Mirror:
    """Keeps `store` in sync with `run`, on a background thread."""

    def __init__(
        self, run: RunDirectory, store: Store, lease: Lease, print_message: Callable[[str], None]
    ) -> None:
        self._run, self._store, self._lease = run, store, lease
        self.has_downloaded_run = _is_mirror_ahead(store, run)
        # Unless the mirror is ahead, the first sync replaces a damaged manifest.
        manifests = store.read_manifests(require_last=self.has_downloaded_run)
        if self.has_downloaded_run:
            print_message(f"Fetching step {manifests[-1].progress.step} from {store.uri}")
            if backup_directory := download_run(store, manifests, store.read_info(), run):
                logger.warning(
                    f"The mirror is ahead of {run.path}, whose files are now in {backup_directory}"
                )
        run.redact_info()
        store.clean_up_uploads()
        # An uncommitted file may be from an attempt that was rolled back, so it is uploaded again.
        self._committed_files = _list_manifest_files(manifests)
        self._uploaded_files: dict[str, FileSignature | None] = dict.fromkeys(
            name for name in store.list_files() if name.partition("/")[0] in RUN_ENTRIES
        )
        self._last_sync_time = time.monotonic()
        self._uncommitted_files: set[str] = set()
        """The names that this job has added to the store since it last uploaded a manifest."""
        self._delay_seconds = POLL_INTERVAL_SECONDS
        self._last_error: Exception | None = None
        self._has_lost_files = False
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_sync_loop, name="mirror", daemon=True)
        self._thread.start()

    def get_metrics(self) -> dict[str, float]:
        """Return the mirror's lag. Raise `RunError` if the lease or the run's files are lost."""
        self._lease.raise_if_lost()
        if self._has_lost_files:
            raise self._create_lost_files_error()
        return {"seconds/mirror_lag": time.monotonic() - self._last_sync_time}

    def close(self, timeout_seconds: float) -> None:
        """Stop the thread and upload the remaining files, retrying for `timeout_seconds`."""
        self._stop_event.set()
        self._thread.join()
        deadline, self._delay_seconds = time.monotonic() + timeout_seconds, POLL_INTERVAL_SECONDS
        while not self._try_sync_files():
            if time.monotonic() >= deadline:
                raise RunError(
                    f"The mirror {self._store.uri} lacks the end of the run, which is saved in "
                    f"{self._run.path}. Once the mirror is reachable, the same command uploads "
                    f"it. ({self._last_error})"
                )
            time.sleep(max(0, min(self._delay_seconds, deadline - time.monotonic())))

    def _run_sync_loop(self) -> None:
        directory, synced_steps = self._run.checkpoints, set[str]()
        with contextlib.suppress(RunError):  # `get_metrics` raises it in the training loop.
            while not self._stop_event.wait(self._delay_seconds):
                # Unlike `Path.glob`, this never raises an error, which would end the thread.
                steps = set(glob.glob("[0-9]*", root_dir=directory))  # noqa: PTH207
                is_due = (
                    steps != synced_steps
                    or time.monotonic() - self._last_sync_time > SYNC_INTERVAL_SECONDS
                )
                if is_due and self._try_sync_files():
                    synced_steps = steps

    def _try_sync_files(self) -> bool:
        """Return whether the sync succeeded. Log the start and the end of each outage."""
        self._run.check_lock()
        start_time, staging_directory = time.monotonic(), self._run.path / ".outgoing"
        try:
            self._sync_files(staging_directory)
        except RunError:
            raise
        except Exception as error:  # Not all of pyarrow's errors are an OSError.
            self._delay_seconds = min(2 * self._delay_seconds, MAX_RETRY_DELAY_SECONDS)
            if not self._last_error:
                logger.warning(
                    f"The mirror {self._store.uri} cannot be written. The run continues, and the "
                    f"upload is retried. ({error})"
                )
            self._last_error = error
            return False
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
        if self._last_error:
            logger.warning(
                f"The mirror has caught up, after {start_time - self._last_sync_time:.0f} s."
            )
        self._last_sync_time, self._last_error = start_time, None
        self._delay_seconds = POLL_INTERVAL_SECONDS
        return True

    def _sync_files(self, staging_directory: Path) -> None:
        """Upload changed files, and delete from the mirror those that the run no longer has.

        A manifest is uploaded last and deleted first, so every file that it lists exists.
        """
        with self._run.checkpoint_lock:
            listed_files = _list_manifest_files(read_intact_manifests(self._run))
            # A committed file never changes, so a local change or loss is damage.
            intact_files = listed_files & self._committed_files & self._uploaded_files.keys()
            local_files, changed_files = self._stage_files(staging_directory, intact_files)
        self._run.check_lock()
        mirror_step = find_last_step(self._uploaded_files)
        if (
            self._has_lost_files
            or find_last_step(local_files) < mirror_step
            or (mirror_step >= 0 and INFO_FILE not in local_files)
        ):
            self._has_lost_files = True
            raise self._create_lost_files_error()
        # If a manifest's upload keeps failing, the files of pruned checkpoints must not pile up.
        self._delete_files(self._uncommitted_files - local_files, local_files)
        for name in sorted(
            changed_files, key=lambda name: (is_manifest(name), name != INFO_FILE, name)
        ):
            self._lease.ensure_valid()
            if is_manifest(name):
                self._uncommitted_files.clear()  # An upload that raises may still have succeeded.
            elif name not in self._uploaded_files:
                self._uncommitted_files.add(name)
            self._store.upload(staging_directory / name, name, self._lease.ensure_valid)
            self._uploaded_files[name] = changed_files[name]
        self._committed_files = listed_files
        self._delete_files(self._uploaded_files.keys() - local_files, local_files)

    def _delete_files(self, names: set[str], local_files: set[str]) -> None:
        """Delete `names`, manifests first, and the directories that then have no file."""
        for name in sorted(names, key=lambda name: not is_manifest(name)):
            self._lease.ensure_valid()
            self._store.delete(name)
            self._uploaded_files.pop(name, None)
            self._uncommitted_files.discard(name)
            directory = str(PurePosixPath(name).parent)
            if directory != "." and not any(
                other.startswith(f"{directory}/") for other in (*local_files, *self._uploaded_files)
            ):
                self._store.delete(directory)

    def _create_lost_files_error(self) -> RunError:
        return RunError(
            f"{self._run.path} has lost files during training. The mirror keeps step "
            f"{find_last_step(self._uploaded_files)}. To resume from it, pass a new --run-dir."
        )

    def _stage_files(
        self, staging_directory: Path, intact_files: set[str]
    ) -> tuple[set[str], dict[str, FileSignature]]:
        """Return the names of all of the run's files, and the signatures of the changed ones.

        `intact_files` count as present and unchanged. Changed files are hard-linked into
        `staging_directory`, so pruning never waits for uploads.
        """
        local_files, changed_files = set(intact_files), {}
        remove_path(staging_directory)
        for path in _walk_files(self._run.path / entry for entry in RUN_ENTRIES):
            local_files.add(name := path.relative_to(self._run.path).as_posix())
            signature = _read_signature(path)
            if name not in intact_files and signature != self._uploaded_files.get(name):
                changed_files[name] = signature
                (staging_directory / name).parent.mkdir(parents=True, exist_ok=True)
                if name in LOG_FILES:
                    data = path.read_bytes()
                    (staging_directory / name).write_bytes(data[: data.rfind(b"\n") + 1])
                else:
                    os.link(path, staging_directory / name)
        return local_files, changed_files


@contextlib.contextmanager
def _convert_store_errors(uri: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"The mirror {uri} cannot be used. Check that its bucket exists, that its server is "
            f"reachable, and the credentials in the environment. ({error})"
        ) from None


def _validate_mirror_location(store: Store, run: RunDirectory) -> None:
    """Raise `InputError` if `store` is the directory of `run`, or has files but no `run.json`."""
    if store.is_at(run.path):
        raise InputError(f"The mirror is the run directory itself, {run.path}. Set another mirror.")
    entries = {name.partition("/")[0] for name in store.list_files()} - {
        CLAIMS_DIRECTORY,
        UPLOADS_DIRECTORY,
    }
    if entries and INFO_FILE not in entries:
        raise InputError(f"{store.uri} holds other files. Set mirror to a new or empty location.")


def _is_mirror_ahead(store: Store, run: RunDirectory) -> bool:
    """Return whether `store` has attempts or steps that did not come from `run`."""
    if (mirror_step := find_last_step(store.list_files("checkpoints"))) < 0:
        return False
    mirror_info, manifest = store.read_info(), read_latest_manifest(run)
    if not manifest:
        return True
    if run.read_info().get("id") != mirror_info.get("id"):
        raise InputError(
            f"{store.uri} holds another run than {run.path}. Set another mirror, or pass a new "
            "--run-dir to resume the mirror's run."
        )
    attempts, mirrored_count = run.read_info()["attempts"], len(mirror_info["attempts"])
    # The local step at the end of the last attempt that the mirror has.
    local_step: int = (
        attempts[mirrored_count]["from_step"]
        if attempts[mirrored_count:]
        else manifest.progress.step
    )
    return (
        _get_attempt_ids(attempts[:mirrored_count]) != _get_attempt_ids(mirror_info["attempts"])
        or local_step < mirror_step
    )


def _list_manifest_files(manifests: Iterable[Manifest]) -> set[str]:
    return set[str]().union(*(manifest.files for manifest in manifests))


def _get_attempt_ids(attempts: list[dict[str, Any]]) -> list[str]:
    return [attempt["id"] for attempt in attempts]


def _walk_files(paths: Iterable[Path]) -> Iterator[Path]:
    """Yield the files under `paths`. Skip partial directories, which may be renamed at any time."""
    for path in paths:
        if path.is_symlink() or path.name.endswith((PARTIAL_SUFFIX, "__pycache__")):
            continue
        if path.is_dir():
            yield from _walk_files(path.iterdir())
        elif path.is_file():
            yield path


def _read_signature(path: Path) -> FileSignature:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
