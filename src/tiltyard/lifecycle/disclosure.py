"""Keeps keys out of what a run records, and lists the files that it copies."""

import logging
from typing import TYPE_CHECKING

from tiltyard.configs.credentials import find_credentials
from tiltyard.configs.errors import InputError
from tiltyard.lifecycle.config_source import read_trained_config
from tiltyard.lifecycle.saved_inputs import hash_files, read_file_digests
from tiltyard.records.atomic_files import read_files
from tiltyard.records.checkpoints import list_checkpoint_steps
from tiltyard.records.run_directory import RunDirectory
from tiltyard.specs.private_files import find_private_files

if TYPE_CHECKING:
    from tiltyard.specs.run_spec import RunSpec

MAX_LISTED_FILES = 100

logger = logging.getLogger(__name__)


def reject_private_inputs(
    run_spec: "RunSpec", run: RunDirectory | None, is_new_fork: bool = False
) -> None:
    """Raise `InputError` if training would put a key or a private file into a run or a mirror.

    What `run` has recorded already gets only a warning, so that a run of format 1 resumes. With
    `is_new_fork`, `run` is the parent.
    """
    recorded_credentials, recorded_digests = {}, {}
    if run and run.exists and list_checkpoint_steps(run):
        old_config = read_trained_config(run)
        old_credentials = find_credentials(old_config.model_dump(mode="json"))
        if run_spec.config.mirror not in (None, old_config.mirror):
            _reject_new_mirror(run_spec, run, list(old_credentials))
        elif not is_new_fork:
            recorded_credentials = old_credentials
            recorded_digests = read_file_digests(run, run.code)
    credentials = find_credentials(run_spec.config.model_dump(mode="json"))
    private_files = run_spec.code.list_private_files()
    digests = hash_files({name: run_spec.code.files[name] for name in private_files})
    errors = []
    for key, value in credentials.items():
        if recorded_credentials.get(key) == value:
            logger.warning(f"The run's config.toml holds a key, in {key}. Do not share the run.")
        else:
            errors.append(
                f"{key} holds a key or a password, which would be recorded with the run. "
                f"Remove it. {_describe_alternative(key)}"
            )
    for name, reason in private_files.items():
        if recorded_digests.get(name) == digests[name]:
            logger.warning(f"The run's code/{name} may be private: {reason}. Do not share the run.")
        else:
            errors.append(
                f"{name} would be copied into the run, but {reason}. Read keys from the "
                'environment instead, as os.environ["MY_API_KEY"]. If the file may be shared, add '
                f'"{name}" to game.files: a wildcard does not allow a private file. If the game '
                "does not need it, narrow the wildcard or remove the import."
            )
    if errors:
        raise InputError("\n".join(errors))


def describe_copied_files(run_spec: "RunSpec") -> str:
    """Return a line that lists the files of the run's `code/`, or "" if it has none."""
    names = sorted(run_spec.code.files)
    return f"Files in the run's code/: {format_file_names(names)}" if names else ""


def format_file_names(names: list[str]) -> str:
    omitted_count = len(names) - MAX_LISTED_FILES
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(names[:MAX_LISTED_FILES]) + suffix


def _reject_new_mirror(run_spec: "RunSpec", run: RunDirectory, credential_keys: list[str]) -> None:
    """Raise `InputError` if `run` holds keys: uploads begin before an attempt replaces them."""
    old_paths = {
        run.code / name for name in read_files(run.code).keys() - run_spec.code.named_files
    }
    private_paths = sorted(find_private_files(old_paths, run.code))
    private_names = [path.relative_to(run.path).as_posix() for path in private_paths]
    if locations := [*credential_keys, *private_names]:
        raise InputError(
            f"The run has recorded keys, in {', '.join(locations)}, which the new mirror would "
            "receive. Remove them, and train a step with --accept-changes before you set mirror."
        )


def _describe_alternative(key: str) -> str:
    """Return how to pass the value of the dotted `key` by the environment."""
    export = "Keys come from the environment: run `export MY_API_KEY=...` on every node"
    match key.split("."):
        case ["mirror"]:
            return "For S3, export AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead."
        case ["models", name, "url" | "key_env" | "request_args", *_]:
            return f'{export}, and set models.{name}.key_env = "MY_API_KEY".'
        case keys if "options" in keys:
            return (
                f'{export}, and read os.environ["MY_API_KEY"] in the game, or for a server\'s game '
                'set key_env = "MY_API_KEY". If the value is no key, move it to a file that '
                "game.files names."
            )
    return "Keys come from the environment: for the model hub, export HF_TOKEN on every node."
