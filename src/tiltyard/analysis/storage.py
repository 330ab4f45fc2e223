"""Read-only access to a directory on this machine or at a mirror's URI."""

import functools
import os
import tempfile
from pathlib import Path, PurePosixPath
from urllib.parse import quote

import pyarrow.parquet as pq
from pyarrow import fs

from tiltyard.records.atomic_files import create_atomically
from tiltyard.records.paths import resolve_existing_path
from tiltyard.records.store import Store


class Storage(Store):
    """Names are paths relative to the root. A symlink that leads outside it counts as missing."""

    def __init__(self, location: str | Path) -> None:
        super().__init__(
            str(location if "://" in str(location) else resolve_existing_path(location))
        )
        self.name = self._root.name
        self.is_local = self._filesystem.type_name == "local"

    @functools.cached_property
    def _cache_directory(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="tiltyard-")

    def list_entries(self, directory: str = "") -> dict[str, fs.FileInfo]:
        """Return the direct children of `directory` by name."""
        entries = {
            entry.base_name: entry for entry in self._list_entries(directory, recursive=False)
        }
        for name in self._list_escaping_symlinks(directory) if entries and self.is_local else ():
            entries.pop(name, None)
        return entries

    def exists(self) -> bool:
        return bool(self._filesystem.get_file_info(str(self._root)).type == fs.FileType.Directory)

    def join(self, name: str) -> str:
        """Return the path or URI of `name`."""
        if self.is_local:
            return str(self._root / name)
        address, separator, options = self.uri.partition("?")
        return f"{address.rstrip('/')}/{quote(name)}{separator}{options}"

    def resolve_symlinks(self, location: str) -> str | None:
        """Return the current target of a `location` from `join`, or None if outside the root."""
        if not self.is_local:
            return location
        real_path = os.path.realpath(location)
        return real_path if Path(real_path).is_relative_to(os.path.realpath(self._root)) else None

    def read_from_offset(self, name: str, offset: int) -> bytes:
        with self._open_input_file(name) as file:
            file.seek(min(offset, file.size()))
            return bytes(file.read())

    def read_footer(self, entry: fs.FileInfo) -> pq.FileMetaData:
        return pq.read_metadata(entry.path, filesystem=self._filesystem)

    def get_local_path(self, entry: fs.FileInfo) -> str:
        """Return a local path of `entry`. A mirror's file is downloaded on first use.

        DuckDB would need an extension to read it remotely.
        """
        if self.is_local:
            return str(entry.path)
        name = PurePosixPath(entry.path).relative_to(self._root)
        cached_path = (
            Path(self._cache_directory.name)
            / name.parent
            / f"{entry.mtime_ns}-{entry.size}-{name.name}"
        )
        if not cached_path.exists():
            with create_atomically(cached_path) as temporary_path:
                self.download(str(name), temporary_path)
        return str(cached_path)

    def _list_escaping_symlinks(self, directory: str) -> list[str]:
        with os.scandir(self._root / directory) as entries:
            return [
                entry.name
                for entry in entries
                if entry.is_symlink() and not self.resolve_symlinks(entry.path)
            ]
