"""Finds the files that a run copies only if the config names them one by one."""

import os
import subprocess
from collections.abc import Set
from fnmatch import fnmatchcase
from pathlib import Path

from tiltyard.configs.credentials import contains_credential

KEY_FILE_PATTERNS = (
    *(".env", ".env.*", "*.env", ".envrc", "?netrc", ".git-credentials", ".pgpass", ".pypirc"),
    *(".npmrc", "*.pem", "*.key", "*.p12", "*.pfx", "*.jks", "*.keytab", "*.kdbx", "kubeconfig"),
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", "credentials", "credentials.*", "token"),
    *("*[_.-]credentials.*", "client_secret*.json", "service?account*.json", "token.json"),
    *("kaggle.json", "api_key", "*api[_-]key.*", "*api[_-]keys.*", "*apikey.*", "secrets.toml"),
)
KEY_DIRECTORY_NAMES = frozenset({".ssh", ".aws", ".azure", ".gnupg", ".kube", ".docker", ".git"})
# Only the start of a file is searched, since key files are small and data sets are not.
MAX_SEARCHED_BYTES = 256 << 10
GIT_TIMEOUT_SECONDS = 30


def find_private_files(
    paths: Set[Path], root: Path, entry_paths: Set[Path] = frozenset()
) -> dict[Path, str]:
    """Return the reason for each of `paths`, below `root`, that is a key file or an outward link.

    `entry_paths` are the modules that the config names, which only their contents make private.
    """
    modules = {path for path in paths - entry_paths if path.suffix == ".py"}
    ignored_modules = _find_ignored_modules(modules, root, entry_paths)
    reasons = {}
    for path in paths:
        target = path.resolve()
        if not target.is_relative_to(root):
            reasons[path] = f"it links to {target}, outside {root}"
        elif path in ignored_modules:
            reasons[path] = "git ignores it"
        elif any(_has_key_file_name(file.relative_to(root)) for file in (path, target)):
            reasons[path] = "it has the name of a key file"
        elif _has_credential(path):
            reasons[path] = "it holds a key or a password"
    return reasons


def _has_key_file_name(path: Path) -> bool:
    # A module such as credentials.py often only reads the environment.
    return path.suffix != ".py" and (
        any(fnmatchcase(path.name.lower(), pattern) for pattern in KEY_FILE_PATTERNS)
        or not KEY_DIRECTORY_NAMES.isdisjoint(path.parts)
    )


def _has_credential(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_SEARCHED_BYTES).decode(errors="replace")
    except OSError:
        return False  # Copying the file reports the error.
    return contains_credential(text, is_source_code=path.suffix == ".py")


def _find_ignored_modules(modules: Set[Path], root: Path, entry_paths: Set[Path]) -> set[Path]:
    """Return those of `modules` that git ignores, unless it ignores their whole project."""
    if not modules:
        return set()
    # Git ignores these nonexistent modules only if it ignores every module of their directory.
    directories = {root, *(path.parent for path in entry_paths)}
    probes = {directory / "_tiltyard_probe.py" for directory in directories}
    # Git refuses a path behind a link.
    targets = {path: path.resolve() for path in modules | probes}
    ignored_paths = _run_check_ignore({t for t in targets.values() if t.is_relative_to(root)}, root)
    ignored_directories = [probe.parent for probe in probes if targets[probe] in ignored_paths]
    return {
        path
        for path in modules
        if targets[path] in ignored_paths and not any(map(path.is_relative_to, ignored_directories))
    }


def _run_check_ignore(paths: Set[Path], root: Path) -> set[Path]:
    """Return those of `paths` that git ignores: none without git, or outside a repository."""
    try:
        result = subprocess.run(
            # Without the index, git starts no file system monitor and accepts submodules' paths.
            ["git", "check-ignore", "--no-index", "--stdin", "-z"],
            input=b"".join(os.fsencode(path) + b"\0" for path in paths),
            cwd=root,
            capture_output=True,
            timeout=GIT_TIMEOUT_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired):
        return set()
    return {Path(os.fsdecode(name)) for name in result.stdout.split(b"\0") if name}
