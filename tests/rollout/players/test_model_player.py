"""How tokens become a reply. test_engines.py samples such replies on both engines."""

import asyncio
import json
import pickle
from pathlib import Path

import pytest
import torch
import trl
from tokenizers import Tokenizer, decoders, models, normalizers

from support.asks import MOVE_SCHEMA, RESTRICTIONS_BY_KIND, TOOLS, assert_valid_reply, make_request
from support.flat import (
    compute_flat_gradient,
    compute_relative_error,
    compute_tree_gradient,
    create_accumulator,
    make_sample,
    make_sample_from_reply,
)
from support.models import (
    CHATML,
    CONTROL_TOKENS,
    THINK_TEMPLATE,
    create_byte_tokenizer,
    create_marker_tokenizer,
    create_random_lora,
    create_tiny_model,
    create_word_tokenizer,
    wrap_tokenizer,
)
from tiltyard import PromptTooLong
from tiltyard.envs.game_tree import NotEnumerableError
from tiltyard.envs.restrictions import call_text
from tiltyard.learner.losses.ppo import Objective
from tiltyard.models.causal_lm import CausalLM
from tiltyard.models.tokenization.chat_template import ChatTemplate
from tiltyard.records.arrow import PackedGroup
from tiltyard.records.episodes import Group, Seat
from tiltyard.rollout.engines.base import SamplingOutput
from tiltyard.rollout.engines.local.engine import LocalEngine
from tiltyard.rollout.players.model_player import ModelPlayer
from tiltyard.rollout.record_builder import build_turn

CAUSAL_LM = CausalLM(create_tiny_model())
BYTE_TEMPLATE, MARKER_TEMPLATE = (
    ChatTemplate(create_byte_tokenizer()),
    ChatTemplate(create_marker_tokenizer()),
)
with_both_templates = pytest.mark.parametrize(
    "chat_template", [BYTE_TEMPLATE, MARKER_TEMPLATE], ids=["plain text", "tokens"]
)


class ScriptedEngine:
    """Returns `texts` in order, and asserts that each matches the request's grammar."""

    def __init__(self, chat_template, *texts):
        self.texts = [
            chat_template.tokenizer.encode(text, add_special_tokens=False) for text in texts
        ]
        self.prompts = []

    async def generate(self, request, max_tokens, end_ids, seed):
        self.prompts.append(request.prompt_ids)
        ids = self.texts.pop(0)[:max_tokens]
        ids = ids[: next((index + 1 for index, token in enumerate(ids) if token in end_ids), None)]
        if request.grammar:
            assert request.grammar.create_matcher().validate_tokens(ids) == len(ids)
        return SamplingOutput(tuple(ids), (-1.0,) * len(ids))

    async def sample_choice(self, request, choice_ids, seed):
        return await self.generate(request, None, (), seed)

    async def compute_choice_probabilities(self, request, choice_ids):
        self.prompts.append(request.prompt_ids)
        return [1 / len(choice_ids)] * len(choice_ids)


def generate_scripted_reply(chat_template, *texts, **arguments):
    """Return the sampled reply for the model outputs `texts`, and the engine's last prompt."""
    engine = ScriptedEngine(chat_template, *texts)
    sampled_reply = asyncio.run(
        ModelPlayer(engine, chat_template, 4096, 300, None, 1).generate_reply(
            make_request(**arguments), 0
        )
    )
    return sampled_reply, chat_template.tokenizer.decode(engine.prompts[-1])


def sample_replies(chat_template, count=8, context=2048, **arguments):
    async def generate_replies():
        player = ModelPlayer(LocalEngine(CAUSAL_LM, 8192), chat_template, context, 150, None, 1.0)
        request = make_request(**arguments)
        return await asyncio.gather(
            *(player.generate_reply(request, seed) for seed in range(count))
        )

    return asyncio.run(generate_replies())


@with_both_templates
@pytest.mark.parametrize(
    ("reasoning_output", "max_reasoning_tokens", "reasoning", "context"),
    [
        ("King</think>Queen Jack", 30, "King", "King</think>\n\n"),
        ("King<|end|>", 30, "King", "King\n</think>\n\n"),
        ("<|end|>", 30, "", "\n</think>\n\n"),
        ("#####", 3, "###", "###\n</think>\n\n"),
    ],
    ids=["closed", "turn ended", "empty", "limit reached"],
)
def test_however_reasoning_ends_the_answer_follows_a_closed_block(
    chat_template, reasoning_output, max_reasoning_tokens, reasoning, context
):
    sampled_reply, prompt = generate_scripted_reply(
        chat_template, reasoning_output, "bet<|end|>", think=max_reasoning_tokens
    )
    reply = sampled_reply.reply
    assert (reply.text, reply.reasoning, reply.cut_off) == ("bet", reasoning, False)
    assert reply.message == {"role": "assistant", "content": "bet"}
    assert prompt.endswith("assistant\n<think>\n" + context)
    assert (
        chat_template.tokenizer.decode(sampled_reply.prompt_ids + reply.token_ids)
        == prompt + "bet<|end|>"
    )
    assert len(sampled_reply.logprobs) == len(reply.token_ids)


@pytest.mark.parametrize("create_tokenizer", [create_byte_tokenizer, create_marker_tokenizer])
def test_a_block_that_the_template_opens_is_never_text(create_tokenizer):
    chat_template = ChatTemplate(create_tokenizer(THINK_TEMPLATE))
    cut_off_reply = generate_scripted_reply(chat_template, "#########", max_tokens=5)[0].reply
    assert (cut_off_reply.text, cut_off_reply.reasoning, cut_off_reply.cut_off) == (
        "",
        "#####",
        True,
    )
    full_reply = generate_scripted_reply(chat_template, "King\n</think>\n\nbet<|end|>")[0].reply
    assert (full_reply.text, full_reply.reasoning, full_reply.cut_off) == ("bet", "King", False)
    assert generate_scripted_reply(chat_template, "#", "7<|end|>", think=1)[1].count("<think>") == 1
    for arguments in ({"pattern": r"\d"}, {"think": 0}):
        sampled_reply, prompt = generate_scripted_reply(chat_template, "7<|end|>", **arguments)
        assert prompt.endswith("<think>\n\n</think>\n\n")
        assert (sampled_reply.reply.text, sampled_reply.reply.reasoning) == ("7", None)


def test_a_block_that_the_model_opens_is_never_text():
    assert (
        generate_scripted_reply(MARKER_TEMPLATE, "<think>King</think> bet<|end|>")[0].reply.text
        == "bet"
    )
    reply = generate_scripted_reply(MARKER_TEMPLATE, "King</think>", "bet<think>Queen", think=9)[
        0
    ].reply
    assert (reply.text, reply.reasoning, reply.cut_off) == ("bet", "King\nQueen", True)


@with_both_templates
def test_reasoning_that_continues_past_its_token_limit_is_never_text(chat_template):
    reply = generate_scripted_reply(chat_template, "###", "King</think>\nbet<|end|>", think=2)[
        0
    ].reply
    assert (reply.text, reply.reasoning) == ("bet", "##\nKing")


@with_both_templates
@pytest.mark.parametrize("restriction", [{}, {"pattern": ".*"}, {"tools": TOOLS}])
def test_reasoning_that_continues_until_the_answer_is_cut_off_is_never_text(
    chat_template, restriction
):
    sampled_reply, _ = generate_scripted_reply(
        chat_template, "###", "######", think=2, max_tokens=4, **restriction
    )
    reply = sampled_reply.reply
    assert (reply.text, reply.reasoning, reply.cut_off) == ("", "##\n####", True)
    assert sampled_reply.reasoning_block.is_overrun


@with_both_templates
@pytest.mark.parametrize("reasoning_output", ["#</think>", "#<|end|>"])
def test_a_cut_off_answer_after_finished_reasoning_keeps_its_text(chat_template, reasoning_output):
    sampled_reply, _ = generate_scripted_reply(
        chat_template, reasoning_output, "######", think=20, max_tokens=4
    )
    assert (sampled_reply.reply.text, sampled_reply.reasoning_block.is_overrun) == ("####", False)


@with_both_templates
def test_reasoning_that_continues_until_a_call_is_never_text(chat_template):
    output_text = f"King\n{call_text('pass', {})}<|end|>"
    reply = generate_scripted_reply(chat_template, "###", output_text, think=2, tools=TOOLS)[
        0
    ].reply
    assert (reply.text, reply.reasoning, len(reply.tool_calls)) == ("", "##\nKing", 1)


@pytest.mark.parametrize("create_tokenizer", [create_byte_tokenizer, create_marker_tokenizer])
@pytest.mark.parametrize("think", [None, 0])
def test_only_what_follows_the_last_close_tag_is_text(create_tokenizer, think):
    chat_template = ChatTemplate(create_tokenizer(THINK_TEMPLATE))
    output_text = "King</think> Queen</think>bet<|end|>"
    reply = generate_scripted_reply(chat_template, output_text, think=think)[0].reply
    assert (reply.text, reply.reasoning) == ("bet", "King Queen")


@pytest.mark.parametrize("create_tokenizer", [create_byte_tokenizer, create_marker_tokenizer])
@pytest.mark.parametrize(
    "opening", ["<think>\n", "{% if 'first' in messages[0].content %}<think>\n{% endif %}"]
)
def test_a_block_that_the_template_opens_is_closed_before_choices(create_tokenizer, opening):
    template_text = opening.join(THINK_TEMPLATE.rsplit("<think>\n", 1))
    chat_template = ChatTemplate(create_tokenizer(template_text))
    engine, request = ScriptedEngine(chat_template, "7<|end|>"), make_request(choices=["7", "8"])
    player = ModelPlayer(engine, chat_template, 4096, 300, None, 1)
    assert asyncio.run(player.generate_reply(request, 0)).reply.text == "7"
    asyncio.run(player.compute_probabilities(request))
    sampled_prompt, scored_prompt = map(chat_template.tokenizer.decode, engine.prompts)
    assert sampled_prompt.endswith("<think>\n\n</think>\n\n")
    assert scored_prompt == sampled_prompt


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "qwen3_5_think"])
def test_a_published_template_leaves_no_block_open_before_choices(name):
    template_text = (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()
    chat_template = ChatTemplate(create_marker_tokenizer(template_text))
    _, prompt = generate_scripted_reply(chat_template, "7<|end|>", choices=["7", "8"])
    assert prompt.endswith("<think>\n\n</think>\n\n")


@pytest.mark.parametrize("restriction", [{"pattern": ".*"}, {"tools": TOOLS}])
def test_reasoning_that_is_closed_under_a_restriction_is_never_text(restriction):
    reply = generate_scripted_reply(
        BYTE_TEMPLATE, "###", "King</think>bet<|end|>", think=2, **restriction
    )[0].reply
    assert (reply.text, reply.cut_off) == ("", True)


@pytest.mark.parametrize("closed_block", ["<think>\n\n</think>\n\n", "</think>"])
def test_think_reopens_a_block_that_the_template_closed(closed_block):
    chat_template = ChatTemplate(
        create_marker_tokenizer(THINK_TEMPLATE.replace("<think>\n", closed_block))
    )
    assert generate_scripted_reply(chat_template, "King</think>", "bet", think=9)[1].endswith(
        "t\n<think>\nKing</think>\n\n"
    )
    assert generate_scripted_reply(chat_template, "bet", think=0)[1].endswith(
        "assistant\n" + closed_block
    )


@with_both_templates
def test_text_and_several_calls_are_parsed_separately(chat_template):
    move = {"move": "földi", "stake": 20, "say": "}\n"}
    output_text = (
        f"I look.\n{call_text('look', {'side': 'tails'})}\n{call_text('play', move)}<|end|>"
    )
    reply = generate_scripted_reply(chat_template, output_text, tools=TOOLS)[0].reply
    assert (reply.text, reply.cut_off) == ("I look.", False)
    calls = [(call.name, call.arguments) for call in reply.tool_calls]
    assert calls == [("look", {"side": "tails"}), ("play", move)]
    cut_off_reply = generate_scripted_reply(chat_template, output_text, tools=TOOLS, max_tokens=30)[
        0
    ].reply
    assert (cut_off_reply.text, cut_off_reply.tool_calls, cut_off_reply.cut_off) == (
        "I look.",
        (),
        True,
    )
    assert (
        generate_scripted_reply(chat_template, "No call.<|end|>", tools=TOOLS)[0].reply.text
        == "No call."
    )
    with pytest.raises(AssertionError):
        generate_scripted_reply(chat_template, call_text("fly", {}), tools=TOOLS)


def test_reasoning_cannot_begin_beside_tools():
    with pytest.raises(AssertionError):
        generate_scripted_reply(MARKER_TEMPLATE, "<think>King", tools=TOOLS)


def test_a_number_that_python_cannot_hold_counts_as_cut_off():
    assert generate_scripted_reply(BYTE_TEMPLATE, "1e999<|end|>", schema={"type": "number"})[
        0
    ].reply.cut_off


def create_byte_fallback_tokenizer():
    """Return a tokenizer like Llama 2's: encoding prepends a space, and decoding strips one."""
    pieces = [*CONTROL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "b", "▁b"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "b")], byte_fallback=True))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    backend.normalizer = normalizers.Sequence(steps)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    backend.add_special_tokens(CONTROL_TOKENS)
    return wrap_tokenizer(backend)


@pytest.mark.parametrize(
    "create_tokenizer",
    [create_byte_tokenizer, create_marker_tokenizer, create_byte_fallback_tokenizer],
)
@pytest.mark.parametrize(
    "arguments",
    [
        {"pattern": r" b[\d\s]\\/\"\n.$"},
        {"pattern": r"^(a|b)?"},
        {"pattern": r"<\|start\|>system<think><\|end\|>"},
        {"schema": {"const": "<|end|><tool_call>"}},
        {"schema": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
        RESTRICTIONS_BY_KIND["schema"],
        {"tools": [{"function": {"name": 'say "é<|end|>"'}}], "tool_choice": "required"},
        RESTRICTIONS_BY_KIND["required tools"],
    ],
)
def test_restricted_replies_are_valid_and_have_no_control_token(create_tokenizer, arguments):
    chat_template = ChatTemplate(create_tokenizer())
    sampled_replies = sample_replies(chat_template, **arguments)
    assert any(not sampled_reply.reply.cut_off for sampled_reply in sampled_replies)
    for reply in (sampled_reply.reply for sampled_reply in sampled_replies):
        assert reply.cut_off == (reply.token_ids[-1] not in chat_template.end_ids)
        assert min(reply.token_ids[:-1], default=9) >= len(CONTROL_TOKENS)
        if not reply.cut_off:
            assert_valid_reply(reply, **arguments)
    samples = list(map(make_sample_from_reply, sampled_replies))
    assert (
        create_accumulator(
            CAUSAL_LM, samples, Objective(), 512, chat_template
        ).compute_logprob_mismatch(None)
        < 1e-3
    ).all()


def test_a_schema_cannot_enable_flexible_whitespace():
    schema = MOVE_SCHEMA | {"x-guidance": {"whitespace_flexible": True}}
    for sampled_reply in sample_replies(BYTE_TEMPLATE, schema=schema):
        assert sampled_reply.reply.text.startswith('{"move": "')


@pytest.mark.parametrize(
    "arguments",
    [
        {"pattern": r"(a)\1"},
        {"pattern": r"a(?=b)"},
        {"schema": {"type": "array", "uniqueItems": True}},
        {"schema": {"type": "integer", "minimum": 2, "maximum": 1}},
        {"schema": {"$ref": "#/$defs/missing"}},
        {"tools": [{"name": "f", "parameters": {"not": {"required": ["x"]}}}]},
    ],
)
def test_an_unenforceable_restriction_is_rejected_before_sampling(arguments):
    with pytest.raises(ValueError, match=f"The ask's {next(iter(arguments))} cannot be enforced"):
        generate_scripted_reply(BYTE_TEMPLATE, **arguments)


def test_a_tokenizer_that_llguidance_cannot_read_is_named():
    with pytest.raises(ValueError, match="cannot read this model's tokenizer"):
        generate_scripted_reply(ChatTemplate(create_word_tokenizer(["a"])), pattern="a")


def test_the_reasoning_limit_counts_against_the_context():
    [sampled_reply] = sample_replies(BYTE_TEMPLATE, 1, think=4, max_tokens=4)
    token_count = len(sampled_reply.prompt_ids + sampled_reply.reply.token_ids)
    assert (
        sample_replies(BYTE_TEMPLATE, 1, token_count, think=4, max_tokens=4)[0].reply
        == sampled_reply.reply
    )
    with pytest.raises(PromptTooLong):
        sample_replies(BYTE_TEMPLATE, 1, token_count - 1, think=4, max_tokens=4)


def test_choices_after_reasoning_have_no_exact_probabilities():
    player = ModelPlayer(None, BYTE_TEMPLATE, 256, 8, None, 1.0)
    with pytest.raises(NotEnumerableError, match="reasons before it chooses"):
        asyncio.run(player.compute_probabilities(make_request(choices=["a", "b"], think=4)))


@pytest.mark.slow
@with_both_templates
def test_every_kind_of_turn_in_one_tree_gives_pefts_gradient(chat_template):
    sampled_replies = [
        reply
        for restriction in RESTRICTIONS_BY_KIND.values()
        for reply in sample_replies(chat_template, 1, max_tokens=30, **restriction)
    ]
    sampled_replies += [
        reply
        for restriction in RESTRICTIONS_BY_KIND.values()
        for reply in sample_replies(chat_template, 1, max_tokens=30, think=5, **restriction)
    ]
    sampled_replies += [
        generate_scripted_reply(chat_template, end, "bet", think=20)[0]
        for end in ("King<|end|>", "King</think>")
    ]
    samples = [
        make_sample_from_reply(sampled_reply, index % 3 - 0.7)
        for index, sampled_reply in enumerate(sampled_replies)
    ]
    objective = Objective(entropy=0.3, explore=0.2, text_entropy=0.1, kl=0.4, max_ratio=1.5)
    lora = create_random_lora(create_tiny_model(), 0)
    flat_loss, flat_gradient = compute_flat_gradient(
        create_tiny_model(), lora, samples, objective, chat_template.tokenizer
    )
    for max_node_count in (64, 10_000):
        loss, gradient = compute_tree_gradient(
            CAUSAL_LM, lora, samples, objective, max_node_count, chat_template
        )
        assert compute_relative_error(gradient, flat_gradient) < 1e-4
        assert loss == pytest.approx(flat_loss, rel=1e-4)


def test_forced_tokens_get_no_loss_term():
    [sampled_reply] = sample_replies(BYTE_TEMPLATE, 1, think=3, pattern="Player [12]")
    mismatches = create_accumulator(
        CAUSAL_LM, [make_sample_from_reply(sampled_reply)], Objective(), 64, BYTE_TEMPLATE
    ).compute_logprob_mismatch(None)
    assert (
        len(mismatches)
        == torch.tensor(sampled_reply.logprobs).count_nonzero()
        < len(sampled_reply.logprobs) - 8
    )


def test_the_learner_refuses_a_token_that_its_mask_forbids():
    invalid_sample = make_sample(
        (3, 4), BYTE_TEMPLATE.encode_choices(["x"])[0], grammar="start: /[0-9]/"
    )
    with pytest.raises(ValueError, match="same llguidance"):
        create_accumulator(CAUSAL_LM, [invalid_sample], Objective(), 64, BYTE_TEMPLATE)


def test_a_turn_and_its_chat_template_survive_serialization():
    arguments = {"tools": TOOLS, "think": 9}
    sampled_reply, _ = generate_scripted_reply(
        BYTE_TEMPLATE, "King<|end|>", call_text("pass", {}) + "<|end|>", **arguments
    )
    turn = build_turn("e", 0, Seat("a", "a", "base"), make_request(**arguments), sampled_reply, [])
    group = Group((), (turn,))
    assert PackedGroup.pack(group).unpack() == group
    assert json.loads(turn.tool_calls) == [{"id": "call_0_0", "name": "pass", "arguments": {}}]
    assert (json.loads(turn.tools), turn.reasoning) == (TOOLS, "King")
    assert pickle.loads(pickle.dumps(BYTE_TEMPLATE)).tokenizer.chat_template == CHATML
