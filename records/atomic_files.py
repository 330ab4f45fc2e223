"""Atomic, durable writes of files and directories."""

import errno
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from tiltyard.configs.errors import InputError

PARTIAL_SUFFIX = ".partial"


@contextmanager
def create_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or a new directory, and on success rename it to `path`."""
    partial_path = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_path(partial_path)
    try:
        yield partial_path
        for written_path in (*partial_path.rglob("*"), partial_path):
            fsync_path(written_path)
        partial_path.replace(path)
        fsync_path(path.parent)
    finally:
        remove_path(partial_path)


@contextmanager
def fill_directory(directory: Path) -> Iterator[Path]:
    """Yield a new temporary directory, whose entries on success appear in `directory`.

    An existing `directory` is kept, because it may be a mount point or a working directory.
    """
    if not directory.exists():
        with create_atomically(directory) as partial_path:
            partial_path.mkdir()
            yield partial_path
        return
    partial_path = directory / PARTIAL_SUFFIX
    remove_path(partial_path)
    try:
        partial_path.mkdir()
        yield partial_path
        for written_path in partial_path.rglob("*"):
            fsync_path(written_path)
        for entry in list(partial_path.iterdir()):
            entry.replace(directory / entry.name)
        fsync_path(directory)
    finally:
        remove_path(partial_path)


@contextmanager
def open_temporary_directory() -> Iterator[Path]:
    """Yield a directory in `TMPDIR`. Raise `InputError` if its disk fills within the context."""
    try:
        with tempfile.TemporaryDirectory(prefix="tiltyard-") as directory:
            yield Path(directory).resolve()
    except Exception as error:
        # The tokenizers library raises a plain `Exception`, which has only the message.
        if os.strerror(errno.ENOSPC) not in str(error):
            raise
        raise InputError(
            f"The temporary directory {tempfile.gettempdir()} has no space left. Free some, or "
            "set TMPDIR to another directory."
        ) from None


def write_file_atomically(path: Path, data: bytes) -> None:
    with create_atomically(path) as partial_path:
        partial_path.write_bytes(data)


def write_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write `files`, whose keys are paths relative to `directory`. This is not atomic."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data)


def read_files(directory: Path) -> dict[str, bytes]:
    """Return the contents of the files below `directory`, except bytecode, by relative path.

    Raise `InputError` if `directory` is or contains a symlink that leads out of it.
    """
    check_links(directory)
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


def check_links(path: Path, recursive: bool = True) -> None:
    """Raise `InputError` if `path` is a symlink, or contains one that leads out of it."""
    root, entries = path.parent.resolve() / path.name, [path]
    if recursive and not path.is_symlink():
        entries = [directory / name for directory, _, names in path.walk() for name in names]
    for link in filter(Path.is_symlink, entries):
        if not (target := Path(os.path.realpath(link))).is_relative_to(root):
            raise InputError(
                f"{link} is a symlink to {target}. Links that lead out of a run's files are not "
                "followed. Delete the link, or replace it with a copy of its target."
            )


def is_empty_directory(path: Path, ignored_names: Collection[str] = ()) -> bool:
    """Ignore `ignored_names`, interrupted writes, and the `lost+found` of a new file system."""
    return path.is_dir() and all(
        entry.name in {"lost+found", *ignored_names} or entry.name.endswith(PARTIAL_SUFFIX)
        for entry in path.iterdir()
    )


def fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_path(path: Path) -> None:
    """Delete the file or the directory tree at `path`, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
