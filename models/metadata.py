"""Reads everything about a model but its weights, so that errors appear before those load."""

import tiltyard.models.preload  # noqa: F401

# isort: split
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from tiltyard.configs.errors import InputError
from tiltyard.configs.schema import BASE_MODEL, ModelConfig, get_model_section
from tiltyard.models.hub import fetch_model
from tiltyard.models.layers.lora import get_target_shapes
from tiltyard.models.peft_files import read_peft_adapter
from tiltyard.models.tokenization.chat_template import ChatTemplate
from tiltyard.records.atomic_files import open_temporary_directory, read_files, write_files
from tiltyard.specs.model_revision import create_model_not_found_error
from tiltyard.specs.run_spec import Files, ModelMetadata, RunSpec

DEFAULT_CONTEXT = 32_768
PROBE_MESSAGES = [{"role": "user", "content": "a b  It's 12345 über\tcamelCase.\n\n- 你好!"}]


def read_model_metadata(run_spec: RunSpec) -> dict[str, ModelMetadata]:
    """Return each model's metadata by its name, for `RunSpec.with_metadata`.

    Raises `InputError` if a model, its chat template, a policy's targets or an adapter is unusable.
    """
    metadata = {}
    for name in run_spec.model_names:
        model, is_base = run_spec.config.get_model_config(name), name == BASE_MODEL
        if Path(model.name).is_absolute():
            fetch_model(model)  # Explains that the directory is missing from this node.
        skeleton = load_skeleton(model, get_model_section(name))
        context = resolve_context(model, skeleton)
        for policy in run_spec.config.policies.values() if is_base else ():
            get_target_shapes(skeleton, policy.targets)
        adapters = {
            directory: read_peft_adapter(directory, files, skeleton)
            for directory, files in run_spec.adapter_files.items()
            if is_base
        }
        tokenizer = _load_tokenizer(model, run_spec.tokenizer_files if is_base else {})
        template = ChatTemplate(tokenizer, _read_end_ids(model, skeleton), model.template_args)
        metadata[name] = ModelMetadata(
            context, _save_tokenizer(model, template), template.end_ids, adapters
        )
    return metadata


def load_chat_template(run_spec: RunSpec, model_name: str = BASE_MODEL) -> ChatTemplate:
    """Build the chat template from `run_spec.metadata`, so that all nodes tokenize alike."""
    model, metadata = run_spec.config.get_model_config(model_name), run_spec.metadata[model_name]
    tokenizer = _load_tokenizer(model, metadata.tokenizer_files)
    return ChatTemplate(tokenizer, metadata.end_ids, model.template_args)


def load_skeleton(model: ModelConfig, config_section: str = "model") -> Any:
    """Return the transformers model on the meta device, where its weights take no memory."""
    try:
        config = AutoConfig.from_pretrained(
            model.name, revision=model.revision, trust_remote_code=False
        )
        with torch.device("meta"):
            skeleton = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise create_model_not_found_error(model, config_section, error) from None
    directory = Path(model.name)
    if directory.is_dir() and not any([*directory.glob("*.safetensors"), *directory.glob("*.bin")]):
        raise InputError(
            f"{config_section}.name: {directory} holds no weights. Save the whole model there."
        )
    return skeleton


def resolve_context(model: ModelConfig, skeleton: Any) -> int:
    """Return `model.context` if it is set, else the model's limit up to `DEFAULT_CONTEXT`."""
    config = skeleton.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length, every position's encoding depends on the longest sequence in the pass.
        limit = rope["original_max_position_embeddings"]
    if model.context and limit and model.context > limit:
        raise InputError(f"model.context is {model.context}. Lower it to the model's {limit}.")
    return model.context or min(limit or DEFAULT_CONTEXT, DEFAULT_CONTEXT)


def _load_tokenizer(model: ModelConfig, files: Files) -> Any:
    """Return the tokenizer in `files`, or the model's own if `files` is empty."""
    with open_temporary_directory() as directory:
        write_files(directory, files)
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                directory if files else model.name, revision=model.revision, trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            raise InputError(
                f"model.name: {model.name} has no tokenizer that loads. Save one beside the model. "
                f"({str(error).splitlines()[0]})"
            ) from None
    tokenizer.chat_template = model.chat_template or tokenizer.chat_template
    return tokenizer


def _save_tokenizer(model: ModelConfig, template: ChatTemplate) -> Files:
    """Return the tokenizer's files, or raise `InputError` if they would tokenize differently."""
    tokenizer = template.tokenizer
    if hasattr(tokenizer, "legacy"):  # transformers does not save it, though it changes token ids.
        tokenizer.init_kwargs["legacy"] = tokenizer.legacy
    with open_temporary_directory() as directory:
        tokenizer.save_pretrained(directory)
        files = read_files(directory)
    reloaded = ChatTemplate(_load_tokenizer(model, files), template.end_ids, model.template_args)
    if reloaded.encode_prompt(PROBE_MESSAGES) != template.encode_prompt(PROBE_MESSAGES):
        raise InputError(
            f"The tokenizer of {model.name} gives other token ids once it is saved and loaded "
            "again, so the run could not keep it. Save the model and tokenizer with this version "
            "of transformers, and set model.name to that directory."
        )
    return files


def _read_end_ids(model: ModelConfig, skeleton: Any) -> list[int]:
    """Return the generation config's end tokens.

    Its other settings, such as top-k or penalties, would make the sampler differ from the learner.
    """
    try:
        revision = model.revision or "main"
        end_ids = GenerationConfig.from_pretrained(model.name, revision=revision).eos_token_id
    except OSError:
        end_ids = skeleton.generation_config.eos_token_id
    return [end_ids] if isinstance(end_ids, int) else end_ids or []
