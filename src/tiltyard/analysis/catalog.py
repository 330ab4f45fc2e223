"""The runs in the served directory. A request can only name a run that was found here."""

import contextlib
import json
import math
import threading
import time
from collections import OrderedDict, deque
from typing import Any

from pyarrow import fs

from tiltyard.analysis.log_reader import Row
from tiltyard.analysis.run_reader import CONFIG_FILE, RunReader, make_unreadable_error, read_config
from tiltyard.analysis.storage import Storage
from tiltyard.configs.errors import InputError
from tiltyard.records.paths import redact_uri
from tiltyard.records.run_directory import INFO_FILE, LOG_FILES

MAX_DEPTH = 3
MAX_DIRECTORIES = 2000
MAX_OPEN_RUNS = 12
# Each refresh of a mirror costs several requests.
MIRROR_REFRESH_SECONDS = 10
TAIL_BYTES = 1 << 16


class Catalog:
    def __init__(self, location: str) -> None:
        try:
            self.root = Storage(location)
            if not self.root.exists():
                raise InputError(
                    f"{redact_uri(location)} is not a directory. Name a run or a directory of runs."
                )
        except OSError as error:
            raise make_unreadable_error(location, error) from None
        self._locations: dict[str, str] = {}
        self._open_runs: OrderedDict[str, tuple[RunReader, float]] = OrderedDict()
        self._lock = threading.Lock()
        self._listing: list[Row] = []
        self._listing_time = -math.inf

    def list_names(self) -> list[str]:
        try:
            self._locations = self._find_runs()
        except OSError as error:
            raise make_unreadable_error(self.root.uri, error) from None
        return sorted(self._locations)

    def list_runs(self) -> Row:
        """Return a summary of each run, most recently modified first."""
        if self._is_stale(self._listing_time):
            self.list_names()
            runs = [
                {"name": name, **_summarize_run(location)}
                for name, location in self._locations.items()
            ]
            self._listing = sorted(runs, key=lambda run: -run["written"])
            self._listing_time = time.monotonic()
        return {"folder": self.root.name, "runs": self._listing}

    def get_run(self, name: str) -> RunReader:
        """Return the refreshed reader of the run `name`. Raise `InputError` if there is none."""
        if name not in self._locations:
            self.list_names()
        listed_location = self._locations.get(name)
        # A symlink may have been created or retargeted since the directory was searched.
        if not (location := listed_location and self.root.resolve_symlinks(listed_location)):
            raise InputError(f"There is no run {name!r} in {self.root.name}. Pick one under Runs.")
        with self._lock:
            run, refresh_time = self._open_runs.get(location, (None, 0.0))
        if run is None:
            run, refresh_time = RunReader(location), time.monotonic()
        elif self._is_stale(refresh_time):
            run.refresh()
            refresh_time = time.monotonic()
        with self._lock:
            run = self._open_runs.pop(location, (run,))[0]
            self._open_runs[location] = run, refresh_time
            if len(self._open_runs) > MAX_OPEN_RUNS:
                self._open_runs.popitem(last=False)
        return run

    def _is_stale(self, refresh_time: float) -> bool:
        return self.root.is_local or time.monotonic() - refresh_time > MIRROR_REFRESH_SECONDS

    def _find_runs(self) -> dict[str, str]:
        """Return each run's location by its name, searching breadth-first."""
        if INFO_FILE in (root_entries := self.root.list_entries()):
            return {self.root.name: self.root.join("")}
        locations, queue = {}, deque(_list_subdirectories("", root_entries))
        for _ in range(MAX_DIRECTORIES):
            if not queue:
                break
            directory = queue.popleft()
            with contextlib.suppress(OSError):  # Such as another user's directory.
                if INFO_FILE in (entries := self.root.list_entries(directory)):
                    locations[directory] = self.root.join(directory)
                elif directory.count("/") + 1 < MAX_DEPTH:
                    queue.extend(_list_subdirectories(f"{directory}/", entries))
        return locations


def describe_run(info: Row, config: Row) -> dict[str, Any]:
    """Return the state, step count, game and model, from `run.json` and the config."""
    games = config.get("games") or [config.get("game", {})]
    return {
        "state": info.get("state", "starting"),
        "steps": config.get("train", {}).get("steps"),
        "game": ", ".join(
            game.get("label") or game.get("name", "").rpartition(":")[2] for game in games
        ),
        "model": config.get("model", {}).get("name"),
    }


def _list_subdirectories(prefix: str, entries: dict[str, fs.FileInfo]) -> list[str]:
    names = (name for name, entry in entries.items() if entry.type == fs.FileType.Directory)
    return sorted(prefix + name for name in names if not name.startswith("."))


def _summarize_run(uri: str) -> Row:
    """Return a run's summary. Reads only the log's tail, as there may be hundreds of runs."""
    try:
        storage = Storage(uri)
        entries = storage.list_entries()
        description = describe_run(
            storage.read_info(), read_config(storage) if CONFIG_FILE in entries else {}
        )
        step, last_modified = 0, entries.get(LOG_FILES[0], entries[INFO_FILE])
        if LOG_FILES[0] in entries:
            lines = storage.read_from_offset(
                LOG_FILES[0], max(0, last_modified.size - TAIL_BYTES)
            ).split(b"\n")[:-1]
            with contextlib.suppress(ValueError, LookupError, TypeError):  # Its pages show why.
                step = json.loads(lines[-1])["step"]
        return description | {"step": step, "written": last_modified.mtime_ns / 1e9}
    except (InputError, OSError, LookupError, AttributeError) as error:
        return {"state": "unreadable", "problem": str(error), "written": 0}
