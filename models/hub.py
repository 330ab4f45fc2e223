"""Downloads the files of a model's pinned commit."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import tqdm

import tiltyard.specs.model_revision  # noqa: F401  (It caps the hub's timeouts.)
from tiltyard.configs.errors import InputError
from tiltyard.configs.schema import ModelConfig

METADATA_PATTERNS = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
# In the order in which transformers and vLLM look for them.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class _HiddenProgressBar(tqdm):
    """Hides one download's progress. The hub's own switch would apply to the entire process."""

    monitor_interval = 0  # Otherwise tqdm starts a thread that never exits.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]


def fetch_model(model: ModelConfig) -> Path:
    """Return the local directory of `model`. Download missing files, in one weight format."""
    directory = Path(model.name)
    if directory.is_dir():
        return directory
    if directory.is_absolute():
        raise InputError(
            f"The model directory {directory} is not on this machine, and nodes share no files. "
            "Copy it to that path on every node, or name a model on the Hugging Face hub."
        )
    # Subdirectories hold other formats, such as ONNX.
    directory = _download_files(model, METADATA_PATTERNS, ignore_patterns=["*/*"])
    for weight_file in WEIGHT_FILES:
        index_path, file_names = directory / f"{weight_file}.index.json", [weight_file]
        if index_path.exists():
            file_names = sorted(set(json.loads(index_path.read_bytes())["weight_map"].values()))
        _download_files(model, file_names)
        if all((directory / name).exists() for name in file_names):
            return directory
    raise InputError(
        f"{model.name} at {directory.name} has no weights that this machine can download. Check "
        "that the machine reaches the hub, with HF_HUB_OFFLINE unset, and that the model has "
        "safetensors."
    )


def _download_files(
    model: ModelConfig, allow_patterns: list[str], ignore_patterns: list[str] | None = None
) -> Path:
    """Download the matching files, and return the snapshot's directory."""
    try:
        directory = snapshot_download(
            model.name,
            revision=model.revision,
            allow_patterns=allow_patterns,
            ignore_patterns=ignore_patterns,
            tqdm_class=_HiddenProgressBar,
        )
    except OSError as error:
        raise InputError(
            f"{model.name} cannot be fetched to this machine. Check its network and disk, and "
            f"HF_TOKEN for a gated model. ({str(error).splitlines()[0]})"
        ) from None
    return Path(directory)
