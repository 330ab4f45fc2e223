"""Tiny models with random weights, and matching tokenizers."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedTokenizerFast,
)

from tiltyard.models.layers.lora import Lora, get_target_shapes

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
THINK_TEMPLATE = CHATML.replace("assistant\n", "assistant\n<think>\n")
# Like Qwen's template, this one supports tools and omits the reasoning of earlier turns.
TOOLS_TEMPLATE = (
    "{% if tools %}<|start|>system\n{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}"
    "{% for call in m.tool_calls %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
MARKER_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CONTROL_TOKENS = ["<|eot|>", "<|start|>", "<|end|>"]
CORPUS = [
    "system user assistant Player 1 Player 2 heads tails check bet fold call",
    "Kuhn poker. You act first. They checked. Your card: Jack Queen King. Name a side.",
]
# For the game `Recall`.
RECALL_WORDS = ["say", "thing", "red", "blue", "green", "rose", "sky", "leaf", "dog", "cat", "sun"]
# More logits than the tokenizer has tokens, as in Qwen.
VOCABULARY_SIZE = 384
# The families that support packing, with the settings that distinguish each.
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "phi3": {},
    "gemma3_text": {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]},
    "mistral": {"sliding_window": 7},
    "gemma2": {"sliding_window": 7, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.5},
    "cohere": {"logit_scale": 0.5},
    "granite": {"logits_scaling": 3.0},
    "gpt2": {},
}


def wrap_tokenizer(backend, template=CHATML):
    # The pad token is the end token, as in SmolLM2.
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", pad_token="<|end|>", chat_template=template
    )


def create_byte_tokenizer(template=CHATML):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=340,
        special_tokens=CONTROL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(CORPUS, trainer)
    return wrap_tokenizer(backend, template)


def create_marker_tokenizer(template=TOOLS_TEMPLATE):
    """Return a byte tokenizer with `MARKER_TOKENS`, which as in Qwen are not special."""
    tokenizer = create_byte_tokenizer(template)
    tokenizer.add_tokens(MARKER_TOKENS)
    return tokenizer


def create_word_tokenizer(words):
    vocabulary = {
        word: index for index, word in enumerate([*CONTROL_TOKENS, "user", "assistant", *words])
    }
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<|eot|>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(CONTROL_TOKENS)
    return wrap_tokenizer(backend)


def create_tiny_model(family="llama", **settings):
    defaults = {
        "vocab_size": VOCABULARY_SIZE,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "max_position_embeddings": 1024,
        "initializer_range": 0.1,
        # If dropout were active, the sampler's and the learner's log-probs would differ.
        "attention_dropout": 0.3,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": None,
    }
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **defaults | settings)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


@torch.no_grad()
def add_large_keys(model, magnitude=256):
    """Give the first layer's queries and keys a large common component, as in Qwen2-7B.

    The component is in the dimensions that rotate slowest, so it shifts all scores about equally.
    """
    attention = model.model.layers[0].self_attn
    width = attention.head_dim
    for projection in (attention.q_proj, attention.k_proj):
        projection.weight[width // 2 - 1 :: width // 2] = 0
        projection.bias[width // 2 - 1 :: width] = magnitude
    return model


def save_model(directory, model, tokenizer):
    """Save `model` and `tokenizer`, and return `directory`."""
    # Two end tokens, and sampling settings that must never reach an engine.
    model.generation_config = GenerationConfig(
        do_sample=True, top_k=3, top_p=0.5, repetition_penalty=1.5, eos_token_id=[2, 0]
    )
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def create_random_lora(model, seed, rank=4, alpha=8.0, b_std=0.1):
    """Return an adapter with a nonzero B, so that it changes the logits and A has a gradient."""
    return Lora.initialize(get_target_shapes(model), rank, alpha, seed, b_std)
