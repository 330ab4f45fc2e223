"""Reads and writes a run's files on any pyarrow file system."""

import ctypes
import logging
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from pyarrow import fs

from tiltyard.configs.errors import InputError
from tiltyard.records.checkpoints import MANIFEST_FILE, Manifest, get_manifest_name, parse_manifest
from tiltyard.records.paths import redact_error, redact_uri
from tiltyard.records.run_directory import (
    INFO_FILE,
    parse_info,
)

UPLOADS_DIRECTORY = ".uploads"
CHUNK_BYTES = 8 << 20
# By pyarrow's `type_name`. These file systems rename a file atomically, without a copy.
RENAMING_FILESYSTEMS = ("local", "hdfs")
# These replace an object only when its output stream is closed.
ATOMIC_FILESYSTEMS = ("s3", "gcs")

logger = logging.getLogger(__name__)


def is_manifest(name: str) -> bool:
    return fnmatchcase(name, f"checkpoints/*/{MANIFEST_FILE}")


def find_last_step(names: Iterable[str]) -> int:
    """Return the highest step that has a manifest among the files `names`, or -1."""
    steps = (name.split("/")[1] for name in names if is_manifest(name))
    return max((int(step) for step in steps if step.isdecimal()), default=-1)


def _has_utf8_path(entry: fs.FileInfo) -> bool:
    # pyarrow lists paths that are not UTF-8, but can neither return nor open them.
    try:
        return bool(entry.path)
    except UnicodeDecodeError:
        return False


class Store:
    """The files under `uri`. Each `name` is relative to it. Every method may raise `OSError`."""

    def __init__(self, uri: str) -> None:
        self.uri = uri
        try:
            self._filesystem, root = fs.FileSystem.from_uri(uri)
        except ValueError as error:
            raise InputError(
                f"{redact_uri(uri)} is not a location that pyarrow supports. Write a URI such as "
                f"s3://bucket/run, or an absolute path. ({redact_error(error, uri)})"
            ) from None
        self._root = PurePosixPath(root)
        # Azure empties an object when its output stream is opened, and fills it when that closes.
        self._needs_backups = self._filesystem.type_name not in (
            RENAMING_FILESYSTEMS + ATOMIC_FILESYSTEMS
        )

    def is_at(self, path: Path) -> bool:
        """Return whether the store's root is the local directory `path`."""
        return self._filesystem.type_name == "local" and Path(self._root).resolve() == path

    def list_files(self, directory: str = "") -> set[str]:
        """Return the names of all files under `directory`, relative to the store's root."""
        entries = self._list_entries(directory, recursive=True)
        return {self._get_name(entry) for entry in entries if entry.is_file}

    def read(self, name: str) -> bytes:
        with self._open_input(name) as stream:
            return bytes(stream.read())

    def write(self, name: str, data: bytes) -> None:
        with self._open_output(name) as stream:
            stream.write(data)

    def upload(self, source: Path, name: str, before_commit: Callable[[], None]) -> None:
        """Copy `source` to `name`. A reader gets the previous or the new file, never a part.

        `before_commit` is called once the data is sent, and cancels the upload if it raises.
        """
        if self._filesystem.type_name in RENAMING_FILESYSTEMS:
            self._upload_with_rename(source, name, before_commit)
        elif self._needs_backups:
            self._upload_with_backup(source, name, before_commit)
        else:
            self._upload_in_place(source, name, before_commit)

    def download(self, name: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with self._open_input(name) as source, target.open("wb") as file:
            shutil.copyfileobj(source, file, CHUNK_BYTES)

    def delete(self, name: str) -> None:
        """Delete the file or the directory `name`, if it exists."""
        entry = self._filesystem.get_file_info(str(self._root / name))
        if entry.is_file:
            self._filesystem.delete_file(entry.path)
        elif entry.type != fs.FileType.NotFound:
            self._filesystem.delete_dir(entry.path)

    def clean_up_uploads(self) -> None:
        """Delete or complete what interrupted uploads have left. The caller holds the lease."""
        for backup_name in self.list_files(UPLOADS_DIRECTORY) if self._needs_backups else ():
            if self._get_size(name := backup_name.removeprefix(f"{UPLOADS_DIRECTORY}/")) == 0:
                if data := self.read(backup_name):
                    self.write(name, data)
                else:
                    self.delete(name)
        self.delete(UPLOADS_DIRECTORY)

    def read_info(self) -> dict[str, Any]:
        """Return the contents of `run.json`."""
        return parse_info(self.read(INFO_FILE), redact_uri(self.uri))

    def read_manifests(self, require_last: bool = True) -> list[Manifest]:
        """Return the intact manifests in order of increasing step, and warn of the others.

        With `require_last`, raise `InputError` if the last checkpoint's manifest is damaged.
        """
        while True:
            names = self.list_files("checkpoints")
            required_name = get_manifest_name(find_last_step(names)) if require_last else None
            manifests = []
            with suppress(FileNotFoundError):  # A live run has pruned one, so a newer one exists.
                for name in filter(is_manifest, names):
                    try:
                        manifests.append(
                            parse_manifest(self.read(name), redact_uri(self.uri), name)
                        )
                    except InputError as error:
                        if name == required_name:
                            raise
                        logger.warning(f"{name} is skipped: {error}")
                return sorted(manifests, key=lambda manifest: manifest.progress.step)

    def _list_entries(self, directory: str, recursive: bool) -> list[fs.FileInfo]:
        selector = fs.FileSelector(
            str(self._root / directory), allow_not_found=True, recursive=recursive
        )
        entries = []
        for entry in filter(_has_utf8_path, self._filesystem.get_file_info(selector)):
            if self._needs_backups and entry.is_file and not entry.size:
                with (
                    suppress(FileNotFoundError),
                    self._open_input_file(self._get_name(entry)) as file,
                ):
                    entries.append(
                        fs.FileInfo(entry.path, entry.type, mtime=entry.mtime, size=file.size())
                    )
            else:
                entries.append(entry)
        return entries

    def _get_name(self, entry: fs.FileInfo) -> str:
        return str(PurePosixPath(entry.path).relative_to(self._root))

    def _get_size(self, name: str) -> int | None:
        """Return the size of the file `name`, or None if it does not exist."""
        size: int | None = self._filesystem.get_file_info(str(self._root / name)).size
        return size

    def _open_input_file(self, name: str) -> Any:
        """Open `name` for random access, or its backup if an upload has emptied it."""
        file = self._filesystem.open_input_file(str(self._root / name))
        if not self._needs_backups or file.size():
            return file
        file.close()
        if (backup_size := self._get_size(backup_name := f"{UPLOADS_DIRECTORY}/{name}")) == 0:
            raise FileNotFoundError(str(self._root / name))
        # With no backup, `name` is an empty file, or its upload has just finished.
        return self._filesystem.open_input_file(
            str(self._root / (backup_name if backup_size else name))
        )

    @contextmanager
    def _open_input(self, name: str) -> Iterator[Any]:
        path = str(self._root / name)
        with (
            self._open_input_file(name)
            if self._needs_backups
            else self._filesystem.open_input_stream(path, compression=None)
        ) as stream:
            try:
                yield stream
            except OSError as error:
                # S3 reports an object that is deleted after it was opened as an internal failure.
                if self._filesystem.get_file_info(path).type == fs.FileType.NotFound:
                    raise FileNotFoundError(path) from error
                raise

    def _upload_with_rename(
        self, source: Path, name: str, before_commit: Callable[[], None]
    ) -> None:
        temporary_name, target = f"{UPLOADS_DIRECTORY}/{uuid.uuid4().hex}", self._root / name
        try:
            with source.open("rb") as file, self._open_output(temporary_name) as stream:
                shutil.copyfileobj(file, stream, CHUNK_BYTES)
            self._filesystem.create_dir(str(target.parent))
            before_commit()
            self._filesystem.move(str(self._root / temporary_name), str(target))
        except BaseException:
            with suppress(OSError):  # `clean_up_uploads` deletes it later.
                self.delete(temporary_name)
            raise

    def _upload_with_backup(
        self, source: Path, name: str, before_commit: Callable[[], None]
    ) -> None:
        """While `name` is empty, readers use its backup. An empty backup means a missing file."""
        backup_name = f"{UPLOADS_DIRECTORY}/{name}"
        if self._get_size(name):
            self._upload_in_place(source, backup_name, before_commit)
        elif self._get_size(backup_name) is None:
            self.write(backup_name, b"")
        self._upload_in_place(source, name, before_commit)
        self.delete(backup_name)

    def _upload_in_place(self, source: Path, name: str, before_commit: Callable[[], None]) -> None:
        with source.open("rb") as file, ThreadPoolExecutor(1) as executor:
            # On another thread, so that a KeyboardInterrupt cannot drop the stream as it opens.
            stream_future = executor.submit(self._open_output, name)
            try:
                shutil.copyfileobj(file, stream_future.result(), CHUNK_BYTES)
                before_commit()
            except BaseException:
                # pyarrow cannot abort a stream, and its destructor would commit the partial file.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(stream_future))
                raise
            stream_future.result().close()

    def _open_output(self, name: str) -> Any:
        self._filesystem.create_dir(str((self._root / name).parent))
        return self._filesystem.open_output_stream(str(self._root / name), compression=None)
