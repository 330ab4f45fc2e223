"""The chat template that nodes rebuild from `ModelMetadata`, against the model's own tokenizer."""

import json
import string

import pytest
from transformers import AutoTokenizer, LlamaTokenizer

from support.models import create_tiny_model, save_model
from support.runs import make_run_spec
from tiltyard import InputError
from tiltyard.models import metadata

MESSAGES = [{"role": "user", "content": "a b"}]


@pytest.fixture
def legacy_model_dir(tmp_path):
    """A model whose tokenizer puts a space marker after each control token, as Llama 2's does."""
    tokens = ["<unk>", "<s>", "</s>", "▁", "▁a", "▁b", *string.ascii_lowercase, *string.digits]
    tokenizer = LlamaTokenizer(
        vocab={token: index for index, token in enumerate(tokens)}, merges=[("▁", "a"), ("▁", "b")]
    )
    tokenizer.chat_template = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"
    save_model(tmp_path, create_tiny_model(), tokenizer)
    path = tmp_path / "tokenizer_config.json"
    config = json.loads(path.read_text()) | {"legacy": True}
    config.pop("add_prefix_space", None)
    path.write_text(json.dumps(config))
    return tmp_path


def test_a_legacy_llama_tokenizer_keeps_its_token_ids(legacy_model_dir):
    tokenizer = AutoTokenizer.from_pretrained(legacy_model_dir)
    assert tokenizer.apply_chat_template(MESSAGES)["input_ids"] == [1, 4, 5, 2]
    template = metadata.load_chat_template(make_run_spec(legacy_model_dir))
    assert template.encode_prompt(MESSAGES) == (1, 4, 5, 2)


def test_a_tokenizer_that_changes_when_it_is_saved_is_refused(legacy_model_dir, monkeypatch):
    save_pretrained = LlamaTokenizer.save_pretrained

    def save_without_legacy(tokenizer, directory):
        del tokenizer.init_kwargs["legacy"]
        save_pretrained(tokenizer, directory)

    monkeypatch.setattr(LlamaTokenizer, "save_pretrained", save_without_legacy)
    with pytest.raises(InputError, match="gives other token ids once it is saved"):
        make_run_spec(legacy_model_dir)
