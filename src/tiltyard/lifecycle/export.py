"""Writes a trained policy as a PEFT adapter or as a merged transformers model."""

import json
import tempfile
from pathlib import Path

from safetensors import SafetensorError

from tiltyard.configs.errors import InputError, RunError
from tiltyard.configs.schema import ModelConfig
from tiltyard.lifecycle.config_source import load_saved_config
from tiltyard.records.adapter import ADAPTER_CONFIG_FILE, Adapter
from tiltyard.records.atomic_files import (
    fill_directory,
    is_empty_directory,
    read_files,
    write_files,
)
from tiltyard.records.run_directory import RunDirectory


def write_export(run: RunDirectory, adapter: Adapter, output_directory: Path, merge: bool) -> None:
    """Write the tokenizer of `run` and `adapter`, which with `merge` is merged into its base."""
    model_config = load_saved_config(run).config.model
    try:
        if output_directory.exists() and not is_empty_directory(output_directory):
            raise InputError(f"{output_directory} exists already. Pass a new or empty directory.")
        if not (tokenizer_files := read_files(run.tokenizer)):
            raise InputError(f"{run.tokenizer} is missing. Restore it from a backup or the mirror.")
        if model_config.chat_template:  # Format 1 did not update the tokenizer on a resume.
            tokenizer_files["chat_template.jinja"] = model_config.chat_template.encode()
        with fill_directory(output_directory) as partial_path:
            write_files(partial_path, tokenizer_files)
            if merge:
                _save_merged_model(model_config, adapter, partial_path)
            else:
                adapter.save(partial_path)
                peft_config = json.loads((partial_path / ADAPTER_CONFIG_FILE).read_bytes())
                (partial_path / ADAPTER_CONFIG_FILE).write_text(
                    json.dumps(peft_config | {"revision": model_config.revision}, indent=2)
                )
    except (OSError, SafetensorError) as error:
        raise RunError(f"Exporting to {output_directory} failed: {error}") from error


def _save_merged_model(model_config: ModelConfig, adapter: Adapter, output_directory: Path) -> None:
    import torch
    from peft import PeftModel

    from tiltyard.models.loader import hide_progress_bars, load_base_model

    # In bfloat16, rounding would erase most of a small update from the sum.
    base_model = load_base_model(model_config, torch.device("cpu"), torch.float32)
    if model_config.quantization != "none":
        # The adapter was trained on the 4-bit values, so it is added to those.
        base_model = base_model.dequantize()
    with tempfile.TemporaryDirectory(prefix="tiltyard-") as adapter_directory:
        adapter.save(Path(adapter_directory))
        peft_model = PeftModel.from_pretrained(base_model, adapter_directory)
    with hide_progress_bars():
        peft_model.merge_and_unload().save_pretrained(output_directory)
