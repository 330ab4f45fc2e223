"""Pins a model on the Hugging Face hub to a commit."""

from pathlib import Path

from huggingface_hub import constants, is_offline_mode, resolve_revision
from huggingface_hub.errors import RevisionNotFoundError, RevisionResolutionError

from tiltyard.configs.errors import InputError
from tiltyard.configs.schema import ModelConfig

MAX_TIMEOUT_SECONDS = 24 * 60 * 60

# A huge value is the only way to turn these timeouts off, but the hub's HTTP client raises
# OverflowError above 2**31 milliseconds.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT_SECONDS)


def resolve_commit_hash(model: ModelConfig, config_section: str) -> str | None:
    """Return the commit that `model.revision` names now, or None for a local directory.

    `config_section` is the key of `model` in the config, for error messages.
    """
    if Path(model.name).is_dir():
        if model.revision:
            raise InputError(
                f"{config_section}.revision: {model.name} is a directory, which has no revisions. "
                f"Remove {config_section}.revision."
            )
        return None
    try:
        return resolve_revision(
            model.name, revision=model.revision, local_files_only=is_offline_mode()
        ).resolved
    except RevisionNotFoundError:
        raise InputError(
            f"{config_section}.revision: {model.name} has no branch, tag or commit "
            f"{model.revision!r}. Set one from its page on the hub, or remove the key."
        ) from None
    except (OSError, ValueError, RevisionResolutionError) as error:
        raise create_model_not_found_error(model, config_section, error) from None


def create_model_not_found_error(
    model: ModelConfig, config_section: str, error: Exception
) -> InputError:
    revision_clause = f" at {config_section}.revision {model.revision!r}" if model.revision else ""
    return InputError(
        f"{config_section}.name: {model.name!r} is neither a directory with a causal language "
        f"model nor one that the Hugging Face hub serves{revision_clause}. Check the name, the "
        f"network, and HF_TOKEN for a gated model. ({str(error).splitlines()[0]})"
    )
