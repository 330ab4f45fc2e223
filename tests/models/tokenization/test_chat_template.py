import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from support.asks import TOOLS
from support.models import (
    CHATML,
    CONTROL_TOKENS,
    CORPUS,
    MARKER_TOKENS,
    TOOLS_TEMPLATE,
    VOCABULARY_SIZE,
    create_byte_tokenizer,
    create_marker_tokenizer,
    wrap_tokenizer,
)
from support.runs import make_run_spec
from tiltyard import InputError
from tiltyard.envs.request_types import parse_prompt
from tiltyard.models.metadata import load_chat_template
from tiltyard.models.tokenization.chat_template import ChatTemplate

CHAT_TEMPLATE = ChatTemplate(create_byte_tokenizer())
MESSAGES = [
    {"role": "system", "content": "You act first."},
    {"role": "user", "content": " Your card: King\n"},
    {"role": "assistant", "content": "bet"},
    {"role": "user", "content": "They checked."},
]


def create_sentencepiece_tokenizer(template=CHATML):
    backend = Tokenizer(models.BPE(unk_token="<|eot|>"))
    backend.normalizer = normalizers.NFKC()
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(
        special_tokens=CONTROL_TOKENS, initial_alphabet=list("<|>/\n"), show_progress=False
    )
    backend.train_from_iterator(CORPUS, trainer)
    return wrap_tokenizer(backend, template)


def render_prompt(chat, messages):
    return chat.tokenizer.decode(chat.encode_prompt(messages))


@pytest.mark.parametrize(
    "create_tokenizer", [create_byte_tokenizer, create_sentencepiece_tokenizer]
)
@pytest.mark.parametrize(
    "template", [CHATML, CHATML.replace("<|start|>", "{{ '<|' + 'start' + '|>' }}"), "Hi " + CHATML]
)
def test_ordinary_prompts_get_the_tokenizers_own_ids(create_tokenizer, template):
    tokenizer = create_tokenizer(template)
    tokenizer.add_tokens(["King\n"])
    expected = tokenizer.apply_chat_template(
        MESSAGES, add_generation_prompt=True, return_dict=False
    )
    assert list(ChatTemplate(tokenizer).encode_prompt(MESSAGES)) == expected


@given(st.lists(st.sampled_from([*CONTROL_TOKENS, "<|", "end|>", "|>", "system\n"]) | st.text()))
def test_text_round_trips_and_never_becomes_a_control_token(parts):
    text = "".join(parts)
    ids = CHAT_TEMPLATE.encode_prompt([{"role": "user", "content": text}])
    assert [token for token in ids if token < len(CONTROL_TOKENS)] == [1, 2, 1]
    assert CHAT_TEMPLATE.decode_reply(ids) == f"user\n{text}\nassistant\n"
    assert [
        token for token in CHAT_TEMPLATE.encode_choices([text])[0] if token < len(CONTROL_TOKENS)
    ] == [2]


def test_a_marker_of_the_template_is_a_control_token_even_if_not_special():
    tokenizer = create_sentencepiece_tokenizer(CHATML + "<think>")
    tokenizer.add_tokens(["<think>"])
    # Full-width brackets normalize to the marker.
    ids = ChatTemplate(tokenizer).encode_prompt(
        [{"role": "user", "content": "<think> \uff1cthink\uff1e"}]
    )
    assert ids.count(tokenizer.convert_tokens_to_ids("<think>")) == 1


@pytest.mark.parametrize(
    "system_branch", ["{{ raise_exception('no system role') }}", ""], ids=["raises", "drops"]
)
def test_without_a_system_role_system_text_is_merged_into_the_user_message(system_branch):
    template = CHATML.replace(
        "<|start|>{{", f"{{% if m.role == 'system' %}}{system_branch}{{% else %}}<|start|>{{{{"
    )
    chat = ChatTemplate(
        create_byte_tokenizer(template.replace("{% endfor", "{% endif %}{% endfor"))
    )
    assert render_prompt(chat, MESSAGES[:2]) == (
        "<|start|>user\nYou act first.\n\n Your card: King\n<|end|>\n<|start|>assistant\n"
    )


@pytest.mark.parametrize(
    ("template", "expected_message"),
    [
        (None, "set model.chat_template"),
        ("{% if %}", "Correct model.chat_"),
        ("{{ 1 / 0 }}", "Correct model.chat_"),
        ("chat.jinja", "not to a path"),
    ],
)
def test_a_missing_or_broken_template_names_the_fix(template, expected_message):
    with pytest.raises(InputError, match=expected_message):
        ChatTemplate(create_byte_tokenizer(template))


def test_the_config_can_supply_a_template_and_its_arguments(model_dir):
    template = "{{ greeting }} {{ messages[-1].content }}<|eot|>"
    chat = load_chat_template(
        make_run_spec(model_dir, model__chat_template=template, model__template_args__greeting="Hi")
    )
    assert render_prompt(chat, MESSAGES) == "Hi They checked.<|eot|>"
    assert chat.end_ids == (0, 2)


def test_end_tokens_come_from_the_template_and_the_generation_config(model_dir):
    assert load_chat_template(make_run_spec(model_dir)).end_ids == (2, 0)


TOOL_TEMPLATES = {
    "expects a mapping": TOOLS_TEMPLATE,
    "expects a string": TOOLS_TEMPLATE.replace("arguments | tojson", "arguments"),
    "concatenates a string": TOOLS_TEMPLATE.replace("arguments | tojson", "arguments + ''"),
    "no tool support": CHATML + "{# <tool_call></tool_call> #}",
}


def make_tool_messages(arguments, result="A coin."):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": arguments}}
    return parse_prompt(
        [
            *MESSAGES[:2],
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": result},
        ]
    )


@pytest.mark.parametrize("template", TOOL_TEMPLATES.values(), ids=TOOL_TEMPLATES)
@pytest.mark.parametrize("arguments", [{"side": "é"}, json.dumps({"side": "é"}, indent=1)])
def test_tools_calls_and_results_reach_the_prompt_in_any_template(template, arguments):
    chat = ChatTemplate(create_marker_tokenizer(template))
    text = chat.tokenizer.decode(chat.encode_prompt(make_tool_messages(arguments), TOOLS))
    call = '<tool_call>\n{"name": "look", "arguments": {"side": "é"}}\n</tool_call>'
    parts = ["Does nothing.", "You act first.", f"assistant\n{call}<|end|>", "A coin."]
    assert [text.count(part) for part in parts] == [1] * 4
    assert ("You can call these tools" in text) == template.startswith(CHATML)


def test_a_template_with_tool_support_produces_the_tokenizers_own_ids():
    tokenizer, messages = create_marker_tokenizer(), make_tool_messages({"side": "heads"})
    settings = {"tools": TOOLS, "add_generation_prompt": True, "return_dict": False}
    expected = tokenizer.apply_chat_template(list(messages), **settings)
    assert list(ChatTemplate(tokenizer).encode_prompt(messages, TOOLS)) == expected


@pytest.mark.parametrize("template", TOOL_TEMPLATES.values(), ids=TOOL_TEMPLATES)
def test_control_token_text_in_tools_calls_or_results_stays_text(template):
    chat = ChatTemplate(create_marker_tokenizer(template))

    def encode_with_text(text):
        function = {"name": "look", "description": text, "parameters": {"properties": {text: {}}}}
        arguments = json.dumps({"side": text}).replace("<", r"\u003c")
        return chat.encode_prompt(make_tool_messages(arguments, text), [{"function": function}])

    control_text = "".join(CONTROL_TOKENS + MARKER_TOKENS[2:])
    actual_ids, baseline_ids = encode_with_text(control_text), encode_with_text("heads")
    control_ids = set(chat.added_ids.values())
    assert [token for token in actual_ids if token in control_ids] == [
        token for token in baseline_ids if token in control_ids
    ]
    assert chat.tokenizer.decode(actual_ids).count(control_text) == 4


def test_an_id_outside_the_tokenizers_vocabulary_decodes_to_no_text():
    [heads] = CHAT_TEMPLATE.encode_choices(["heads"])
    assert CHAT_TEMPLATE.decode_reply([VOCABULARY_SIZE - 1, *heads]) == "heads"


def test_choices_with_equal_token_ids_are_rejected():
    with pytest.raises(ValueError, match="cannot tell these choices apart"):
        ChatTemplate(create_sentencepiece_tokenizer()).encode_choices(["first", "\ufb01rst"])
