"""Resolves a user's paths and URIs, also in a Ray job, whose working directory is temporary."""

import os
import re
from pathlib import Path

from tiltyard.configs.errors import InputError

# Ray unpacks a job's `--working-dir` here, under a name that changes with its contents.
JOB_DIRECTORY_PATTERN = re.compile(r"/.*/runtime_resources/working_dir_files/[^/]+")
JOB_OUTPUT_DIRECTORY = "~/tiltyard"


def resolve_persistent_path(path: str | Path) -> Path:
    """Return `path` as absolute, with `JOB_OUTPUT_DIRECTORY` replacing a Ray job's directory."""
    return _require_utf8(_resolve_outside_job(path))


def resolve_existing_path(path: str | Path) -> Path:
    """Return the persistent path of `path`, unless only this job's uploaded copy exists."""
    persistent, uploaded = _resolve_outside_job(path), Path(os.path.expanduser(path)).resolve()
    resolved = uploaded if uploaded.exists() and not persistent.exists() else persistent
    return _require_utf8(resolved) if resolved.exists() else resolved


def _resolve_outside_job(path: str | Path) -> Path:
    absolute_path = str(Path.cwd() / os.path.expanduser(path))
    if match := JOB_DIRECTORY_PATTERN.match(absolute_path):
        absolute_path = os.path.expanduser(JOB_OUTPUT_DIRECTORY) + absolute_path[match.end() :]
    return Path(absolute_path).resolve()


def _require_utf8(path: Path) -> Path:
    try:
        str(path).encode()
    except UnicodeEncodeError:
        raise InputError(
            f"The path {os.fsencode(path)!r} is not valid UTF-8, which pyarrow and safetensors "
            "require. Rename the directory, or pass another."
        ) from None
    return path


def split_step(source: str | Path) -> tuple[str, int | None]:
    """Split `RUN@STEP`. The step is None if `source` has none."""
    location, _, step = str(source).rpartition("@")
    return (location, int(step)) if location and step.isdecimal() else (str(source), None)


def is_uri(location: object) -> bool:
    return isinstance(location, str) and "://" in location


def redact_uri(uri: str) -> str:
    """Return `uri` without its user info and query, which may contain credentials."""
    scheme, separator, remainder = uri.partition("://")
    return f"{scheme}{separator}{remainder.partition('?')[0].rpartition('@')[2]}"


def redact_error(error: Exception, uri: str) -> str:
    """Return the message of `error`, with `uri` redacted wherever a library has quoted it."""
    return str(error).replace(uri, redact_uri(uri))


def relocate_job_path(path: str) -> str:
    """Return `path` with an earlier Ray job's directory replaced by this job's, or by the cwd."""
    cwd = str(Path.cwd())
    directory = match[0] if (match := JOB_DIRECTORY_PATTERN.match(cwd)) else cwd
    return JOB_DIRECTORY_PATTERN.sub(lambda _: directory, path)
