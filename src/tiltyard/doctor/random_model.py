"""A small model with random weights and a byte-level tokenizer, built offline."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tiltyard.models.loader import hide_progress_bars

START_TOKEN, END_TOKEN = "<|start|>", "<|end|>"
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


@hide_progress_bars()
def save_random_model(output_directory: Path) -> None:
    """Write a two-layer Llama and its tokenizer. The weights are the same on every call."""
    tokens = [START_TOKEN, END_TOKEN, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([START_TOKEN, END_TOKEN])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END_TOKEN, chat_template=CHAT_TEMPLATE
    )
    config = AutoConfig.for_model(
        "llama",
        vocab_size=384,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        # FlexAttention needs at least 16, and all of vLLM's attention kernels support 64.
        head_dim=64,
        max_position_embeddings=2048,
        # At the default of 0.02, attention and logits are almost uniform, which hides faults.
        initializer_range=0.1,
        bos_token_id=tokens.index(START_TOKEN),
        eos_token_id=tokens.index(END_TOKEN),
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(output_directory)
    tokenizer.save_pretrained(output_directory)
