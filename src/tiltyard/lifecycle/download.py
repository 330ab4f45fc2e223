"""Resolves `RUN@STEP`, and downloads from a mirror the files that are needed to play a version."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tiltyard.configs.errors import InputError
from tiltyard.lifecycle.config_source import ConfigSource
from tiltyard.records.integrity import retry_if_pruned, select_manifest
from tiltyard.records.paths import is_uri, redact_uri, resolve_existing_path, split_step
from tiltyard.records.run_directory import INFO_FILE, RunDirectory


@contextmanager
def open_version[Source: ConfigSource](
    source: Source,
) -> Iterator[tuple[Source | str | Path, int | None]]:
    """Yield `source` without its `@STEP`, and that step or None.

    For a URI, yield a temporary run directory with the weights of that step, or of the last.
    """
    location, step = split_step(source) if isinstance(source, str | Path) else ("", None)
    if is_uri(location):
        with download_temporarily(location, step) as run:
            yield run.path, step
    elif step is None or resolve_existing_path(str(source)).exists():  # A name may end in @1.
        yield source, None
    else:
        run = RunDirectory(resolve_existing_path(location))
        run.read_info()  # Only a run has steps.
        yield run.path, step


@contextmanager
def download_temporarily(location: str, step: int | None = None) -> Iterator[RunDirectory]:
    """Yield a temporary run with the inputs of `location`, and the weights of `step` or the last.

    `location` is a URI or an absolute path.
    """
    with tempfile.TemporaryDirectory(prefix="tiltyard-") as temporary_directory:
        run = RunDirectory(Path(temporary_directory).resolve())
        _download_version(location, step, run.path)
        yield run


def _download_version(uri: str, step: int | None, directory: Path) -> None:
    from tiltyard.records.run_copy import download_weights
    from tiltyard.records.store import Store

    def download() -> None:
        # If no manifest is intact, the second call raises the error of the last.
        if not (manifests := store.read_manifests(step is None) or store.read_manifests()):
            raise InputError(f"{location} has no checkpoint yet. Try again once the run has one.")
        version = manifests[-1].progress.step if step is None else step
        download_weights(store, select_manifest(manifests, version, location), version, directory)

    location = redact_uri(uri)
    try:
        store = Store(uri)
        if INFO_FILE not in store.list_files():
            raise InputError(f"{location} holds no run: it has no {INFO_FILE}. Check the URI.")
        store.read_info()  # This refuses a newer format.
        retry_if_pruned(download, lambda: store.list_files("checkpoints"))
    except OSError as error:
        raise InputError(
            f"{location} cannot be read as a run. Check the URI, and the credentials in the "
            f"environment. ({error})"
        ) from None
