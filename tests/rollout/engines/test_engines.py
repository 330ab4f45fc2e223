"""One suite for both engines, with PEFT as the reference. `make test-vllm` runs it on vLLM."""

import asyncio
import math
import random
import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest
import torch
from scipy.stats import chisquare

from support.asks import RESTRICTIONS_BY_KIND, assert_valid_reply, make_request
from support.flat import (
    compute_distributions,
    compute_reference_logprobs,
    compute_turn_distributions,
    create_accumulator,
    load_peft_model,
    make_sample,
    make_sample_from_reply,
)
from support.models import (
    CHATML,
    THINK_TEMPLATE,
    VOCABULARY_SIZE,
    create_byte_tokenizer,
    create_marker_tokenizer,
    create_random_lora,
    create_tiny_model,
    save_model,
)
from support.runs import make_run_spec
from tiltyard import InputError
from tiltyard.learner.losses.ppo import Objective
from tiltyard.models.causal_lm import CausalLM
from tiltyard.models.metadata import load_chat_template
from tiltyard.models.tokenization.chat_template import ChatTemplate
from tiltyard.rollout.engines.base import SamplingRequest
from tiltyard.rollout.engines.factory import resolve_engine, start_engine
from tiltyard.rollout.engines.vllm.choice_grammar import build_choice_grammar
from tiltyard.rollout.players.model_player import ModelPlayer
from tiltyard.rollout.watchdog import WatchedLoop

MODEL = create_tiny_model()
LORAS = {
    "small": create_random_lora(MODEL, 1, rank=4, alpha=32, b_std=0.05),
    "large": create_random_lora(MODEL, 2, rank=64, alpha=32),
}
REFERENCES = {None: MODEL} | {name: load_peft_model(MODEL, lora) for name, lora in LORAS.items()}
# Longer than one of vLLM's cache blocks, so that its prefix cache is used.
PROMPT = tuple((7 * index) % 300 + 3 for index in range(150))
OVERLAPPING_CHOICES = ["Player 1", "Player 10", "Player 2", "Pläyer 骰", "", "heads"]
ADJACENT_POINT_CHOICES = ["go 1", "go 10", "go 12", "go 125", "go 2 and stay", "go 3"]
FEW_POINT_CHOICES = ["go 1", "go 10", "go 2"]
TOLERANCE = 1e-3
ENGINE_ARGS = {"max_num_seqs": 77}


@pytest.fixture(scope="module")
def run_spec(tmp_path_factory, engine_kind):
    directory = save_model(
        tmp_path_factory.mktemp("model"), create_tiny_model(), create_marker_tokenizer()
    )
    return make_run_spec(
        directory, engine={"kind": engine_kind, "args": ENGINE_ARGS}, model__context=1024
    )


@pytest.fixture(scope="module")
def chat(run_spec):
    return load_chat_template(run_spec)


@pytest.fixture(scope="module")
def run_all():
    """Return a function that runs coroutines concurrently on the engine's event loop."""
    loop = WatchedLoop()

    async def gather_results(coroutines):
        return await asyncio.gather(*coroutines)

    return lambda *coroutines: asyncio.run(loop.run_coroutine(gather_results(coroutines)))


@pytest.fixture(scope="module")
def engine(run_spec, run_all, engine_kind):
    async def start_with_adapters():
        engine = start_engine(
            run_spec.config.engine, run_spec.config.model, max_rank=64, max_adapters=3
        )
        assert type(engine).__name__.lower() == f"{engine_kind}engine"
        for name, lora in LORAS.items():
            await engine.load_adapter(name, lora.to_adapter("tiny"))
        return engine

    [engine] = run_all(start_with_adapters())
    yield engine
    run_all(engine.close())


def compute_mismatch(output, model, request, choice_ids=None):
    """Return the largest difference between the log-probs of `output` and those of `model`."""
    expected = compute_reference_logprobs(
        model, request.prompt_ids, output.token_ids, request.temperature, choice_ids
    )
    return max(
        abs(actual - reference) for actual, reference in zip(output.logprobs, expected, strict=True)
    )


def test_adapters_in_one_batch_each_match_peft_and_no_other(engine, run_all):
    requests = [SamplingRequest(PROMPT, name) for name in REFERENCES] * 2
    for _ in ("cold cache", "warm cache"):
        outputs = run_all(
            *(engine.generate(request, 8, (), seed) for seed, request in enumerate(requests))
        )
        for request, output in zip(requests, outputs, strict=True):
            for name, reference in REFERENCES.items():
                error = compute_mismatch(output, reference, request)
                assert error < TOLERANCE if name == request.adapter else error > 0.1


def test_each_loaded_version_is_served_until_it_is_unloaded(engine, run_all):
    previous_reference = MODEL
    for version in range(6):
        lora, request = (
            create_random_lora(MODEL, 10 + version),
            SamplingRequest(PROMPT, f"main@{version}"),
        )
        run_all(engine.load_adapter(request.adapter, lora.to_adapter("tiny")))
        [output] = run_all(engine.generate(request, 8, (), 0))
        assert compute_mismatch(output, previous_reference, request) > 0.1
        previous_reference = load_peft_model(MODEL, lora)
        assert compute_mismatch(output, previous_reference, request) < TOLERANCE
        run_all(engine.unload_adapter(request.adapter))
        with pytest.raises(KeyError):
            run_all(engine.generate(request, 1, (), 0))


def test_each_adapter_matches_peft_with_more_adapters_than_slots(engine, run_all):
    loras = {f"league@{version}": create_random_lora(MODEL, 20 + version) for version in range(6)}

    async def load_and_generate():
        # Each load arrives while earlier adapters are sampling, and evicts one from a full engine.
        tasks = {}
        for name, lora in loras.items():
            await engine.load_adapter(name, lora.to_adapter("tiny"))
            tasks[name] = asyncio.create_task(
                engine.generate(SamplingRequest(PROMPT, name), 60, (), 0)
            )
            await engine.generate(SamplingRequest(PROMPT), 1, (), 0)
        return {name: await task for name, task in tasks.items()}

    [first_outputs] = run_all(load_and_generate())
    later_outputs = run_all(
        *(engine.generate(SamplingRequest(PROMPT, name), 8, (), 1) for name in loras)
    )
    for (name, lora), later_output in zip(loras.items(), later_outputs, strict=True):
        reference = load_peft_model(MODEL, lora)
        assert compute_mismatch(first_outputs[name], reference, SamplingRequest(PROMPT)) < TOLERANCE
        assert compute_mismatch(later_output, reference, SamplingRequest(PROMPT)) < TOLERANCE
        run_all(engine.unload_adapter(name))


@pytest.mark.parametrize("temperature", [0.7, 1.0, 1.5])
def test_the_ratio_is_one_on_fresh_samples(engine, run_all, chat, temperature):
    request, choice_ids = (
        SamplingRequest(PROMPT, "small", temperature),
        chat.encode_choices(OVERLAPPING_CHOICES),
    )
    text_outputs = run_all(*(engine.generate(request, 12, chat.end_ids, seed) for seed in range(6)))
    choice_outputs = run_all(
        *(engine.sample_choice(request, choice_ids, seed) for seed in range(6))
    )
    samples = []
    for output, mask_choice_ids in [(output, None) for output in text_outputs] + [
        (output, choice_ids) for output in choice_outputs
    ]:
        assert compute_mismatch(output, REFERENCES["small"], request, mask_choice_ids) < TOLERANCE
        settings = {"temperature": temperature, "choice_ids": mask_choice_ids}
        samples.append(make_sample(PROMPT, output.token_ids, output.logprobs, **settings))
    accumulator = create_accumulator(CausalLM(create_tiny_model()), samples, Objective(), 200)
    assert accumulator.compute_logprob_mismatch(LORAS["small"]).max() < TOLERANCE


def test_free_text_is_sampled_from_the_full_distribution(engine, run_all):
    request = SamplingRequest(PROMPT[:5], "small", 0.7)
    outputs = run_all(*(engine.generate(request, 1, (), seed) for seed in range(600)))
    expected = (
        compute_distributions(REFERENCES["small"], request.prompt_ids, [0], 0.7)[0].detach().exp()
    )
    counts = Counter(output.token_ids[0] for output in outputs)
    # The model's top-k of 3 or top-p of 0.5 would leave the last bin empty.
    bins = expected.argsort(descending=True).split([3, 12, 45, VOCABULARY_SIZE - 60])
    observed_counts = [sum(counts[token] for token in tokens.tolist()) for tokens in bins]
    bin_probabilities = [expected[tokens].sum().item() for tokens in bins]
    assert (
        chisquare(
            observed_counts,
            [600 * probability / sum(bin_probabilities) for probability in bin_probabilities],
        ).pvalue
        > 1e-3
    )


@pytest.mark.parametrize(
    "choices", [OVERLAPPING_CHOICES, ADJACENT_POINT_CHOICES, FEW_POINT_CHOICES]
)
def test_overlapping_choices_are_sampled_with_pefts_probabilities(engine, run_all, chat, choices):
    request, choice_ids = (
        SamplingRequest(PROMPT[:9], "large", 2.0),
        chat.encode_choices(choices),
    )
    assert (build_choice_grammar(choice_ids) is None) == (choices is FEW_POINT_CHOICES)
    [probabilities] = run_all(engine.compute_choice_probabilities(request, choice_ids))
    reference = REFERENCES["large"]
    expected = [
        compute_reference_logprobs(reference, request.prompt_ids, ids, 2.0, choice_ids)
        for ids in choice_ids
    ]
    assert probabilities == pytest.approx([math.exp(sum(values)) for values in expected], abs=1e-4)
    assert sum(probabilities) == pytest.approx(1)
    outputs = run_all(*(engine.sample_choice(request, choice_ids, seed) for seed in range(400)))
    counts = Counter(output.token_ids for output in outputs)
    assert (
        chisquare(
            [counts[ids] for ids in choice_ids],
            [400 * probability for probability in probabilities],
        ).pvalue
        > 1e-3
    )
    for output in {output.token_ids: output for output in outputs}.values():
        assert compute_mismatch(output, reference, request, choice_ids) < TOLERANCE


def test_a_single_choice_has_probability_one(engine, run_all, chat):
    choice_ids = chat.encode_choices(["Player 1"])
    [output] = run_all(engine.sample_choice(SamplingRequest(PROMPT), choice_ids, 0))
    assert (output.token_ids, set(output.logprobs)) == (choice_ids[0], {0.0})


def test_a_choice_point_may_allow_the_entire_vocabulary(engine, run_all):
    choice_ids = tuple((token, 2) for token in range(3, VOCABULARY_SIZE))
    [output] = run_all(engine.sample_choice(SamplingRequest(PROMPT), choice_ids, 0))
    assert compute_mismatch(output, MODEL, SamplingRequest(PROMPT), choice_ids) < TOLERANCE


def test_any_end_token_stops_a_reply_and_is_included(engine, run_all):
    [full_output] = run_all(engine.generate(SamplingRequest(PROMPT), 10, (), 5))
    assert len(full_output.token_ids) == 10
    end_id = full_output.token_ids[4]
    [stopped_output] = run_all(
        engine.generate(SamplingRequest(PROMPT), 10, (VOCABULARY_SIZE - 1, end_id), 5)
    )
    assert (
        stopped_output.token_ids == full_output.token_ids[: full_output.token_ids.index(end_id) + 1]
    )


def test_a_reply_may_fill_the_context(engine, run_all):
    [output] = run_all(engine.generate(SamplingRequest((PROMPT * 7)[:1018]), 6, (), 0))
    assert len(output.token_ids) == 6


def test_prompts_that_exceed_one_pass_all_complete(engine, run_all):
    requests = [SamplingRequest((first_id, *(PROMPT * 6))) for first_id in range(20, 32)]
    outputs = run_all(*(engine.generate(request, 2, (), 0) for request in requests))
    for request, output in zip(requests, outputs, strict=True):
        assert compute_mismatch(output, MODEL, request) < TOLERANCE


def test_a_seeded_reply_is_independent_of_its_batch(engine, run_all):
    requests = [
        (SamplingRequest(PROMPT[: 100 + seed % 3], "small"), 8, (), seed) for seed in range(9)
    ]
    batched_ids = [
        output.token_ids for output in run_all(*(engine.generate(*request) for request in requests))
    ]
    assert batched_ids == [run_all(engine.generate(*request))[0].token_ids for request in requests]
    assert len(set(batched_ids)) == 9


def test_temperature_zero_is_greedy(engine, run_all, chat):
    request, choice_ids = (
        SamplingRequest(PROMPT, None, 0),
        chat.encode_choices(OVERLAPPING_CHOICES),
    )
    for output, mask_choice_ids in zip(
        run_all(engine.generate(request, 5, (), 0), engine.sample_choice(request, choice_ids, 0)),
        (None, choice_ids),
        strict=True,
    ):
        greedy_ids = compute_distributions(
            MODEL, PROMPT, output.token_ids, 1, mask_choice_ids
        ).argmax(-1)
        assert greedy_ids.tolist() == list(output.token_ids)


def test_canceling_a_request_does_not_affect_the_others(engine, run_all):
    async def cancel_one_request():
        canceled_task = asyncio.create_task(engine.generate(SamplingRequest(PROMPT), 100, (), 0))
        await engine.generate(SamplingRequest(PROMPT), 2, (), 1)
        canceled_task.cancel()
        return await engine.generate(SamplingRequest(PROMPT), 8, (), 2)

    assert (
        compute_mismatch(run_all(cancel_one_request())[0], MODEL, SamplingRequest(PROMPT))
        < TOLERANCE
    )


def generate_replies(engine, run_all, chat, ask_arguments, temperature=0.7, first_seed=0):
    player = ModelPlayer(engine, chat, 1024, 120, "small", temperature)
    return run_all(
        *(
            player.generate_reply(make_request(**arguments), seed)
            for seed, arguments in enumerate(ask_arguments, first_seed)
        )
    )


def assert_ratio_is_one(sampled_replies, chat):
    """Compare the log-probs with PEFT's and the learner's. A forced token has probability 1."""
    samples, sampled_count = list(map(make_sample_from_reply, sampled_replies)), 0
    for turn in (sample.turn for sample in samples):
        expected = [0.0] * len(turn.reply_ids)
        with torch.no_grad():
            for position, token, row in compute_turn_distributions(
                REFERENCES["small"], turn, chat.tokenizer
            ):
                expected[position], sampled_count = row[token].item(), sampled_count + 1
        assert turn.logprobs == pytest.approx(expected, abs=TOLERANCE)
    mismatches = create_accumulator(
        CausalLM(create_tiny_model()), samples, Objective(), 600, chat
    ).compute_logprob_mismatch(LORAS["small"])
    assert len(mismatches) == sampled_count
    assert mismatches.max() < TOLERANCE


@pytest.mark.parametrize("think", [None, 12])
@pytest.mark.parametrize("kind", RESTRICTIONS_BY_KIND)
def test_every_reply_is_valid_or_cut_off_and_its_ratio_is_one(engine, run_all, chat, kind, think):
    arguments = RESTRICTIONS_BY_KIND[kind] | {"think": think}
    sampled_replies = generate_replies(
        engine, run_all, chat, [arguments] * 6 + [arguments | {"max_tokens": 2}]
    )
    assert sampled_replies[-1].reply.cut_off == (kind != "choices")

    def is_validatable(sampled_reply):
        reply = sampled_reply.reply
        return not reply.cut_off and (bool(reply.tool_calls) or "tools" not in arguments)

    # With random weights, free text seldom ends, and seldom leads to a complete tool call.
    for first_seed in range(16, 400, 16):
        if sum(map(is_validatable, sampled_replies)) >= 2:
            break
        batch = generate_replies(engine, run_all, chat, [arguments] * 16, first_seed=first_seed)
        sampled_replies += filter(is_validatable, batch)
    assert sum(map(is_validatable, sampled_replies)) >= 2
    for reply in (sampled_reply.reply for sampled_reply in sampled_replies):
        if not reply.cut_off:
            assert_valid_reply(reply, **arguments)
        assert reply.cut_off == (reply.token_ids[-1] not in chat.end_ids)
        assert reply.reasoning is not None or not think
    assert_ratio_is_one(sampled_replies, chat)


def test_each_way_to_end_reasoning_keeps_the_ratio_at_one(engine, run_all, chat):
    sampled_replies = generate_replies(
        engine, run_all, chat, [RESTRICTIONS_BY_KIND["choices"] | {"think": 150}] * 24, 2.0
    )
    close_tag_id = chat.think_block.tag_ids[1]
    endings = {
        (
            sampled_reply.reasoning_block.stop_id is not None,
            sampled_reply.reasoning_block.token_ids[
                -sampled_reply.reasoning_block.forced_token_count - 1 :
            ][0]
            == close_tag_id,
        )
        for sampled_reply in sampled_replies
    }
    assert endings == {(True, False), (False, True), (False, False)}
    assert_ratio_is_one(sampled_replies, chat)


@pytest.mark.parametrize(
    "tokenizer",
    [create_byte_tokenizer(), create_marker_tokenizer(CHATML.replace("<|end|>", "<|eot|>"))],
    ids=["no think tokens", "turns end in another token"],
)
def test_requests_of_several_kinds_share_a_batch(engine, run_all, tokenizer):
    chat = ChatTemplate(tokenizer)
    kinds = [RESTRICTIONS_BY_KIND[kind] for kind in ("choices", "pattern", "schema")]
    ask_arguments = [kind | {"think": think} for kind in kinds for think in (None, 3, 20)]
    *sampled_replies, text_reply = generate_replies(
        engine, run_all, chat, [*ask_arguments, {"max_tokens": 30}]
    )
    for arguments, sampled_reply in zip(ask_arguments, sampled_replies, strict=True):
        assert_valid_reply(sampled_reply.reply, **arguments)
        assert sampled_reply.reply.token_ids[-1] == chat.end_ids[0]
    assert_ratio_is_one([*sampled_replies, text_reply], chat)


def test_a_patterns_mask_is_what_pythons_re_allows(engine, run_all, chat):
    tokenizer = chat.tokenizer
    token_texts = [tokenizer.decode([token]) for token in range(len(tokenizer))]
    for sampled_reply in generate_replies(engine, run_all, chat, [{"pattern": "[a-l]{2,7}"}] * 4):
        ids = sampled_reply.reply.token_ids
        rows = compute_distributions(
            REFERENCES["small"], sampled_reply.prompt_ids, ids, 0.7
        ).detach()
        for position, row in enumerate(rows):
            text = tokenizer.decode(ids[:position])
            allowed_ids = [
                index
                for index, token_text in enumerate(token_texts)
                if re.fullmatch("[a-l]{,7}", text + token_text)
            ]
            allowed_ids += [tokenizer.eos_token_id] * (len(text) >= 2)
            expected = row[ids[position]] - row[allowed_ids].logsumexp(0)
            assert sampled_reply.logprobs[position] == pytest.approx(expected.item(), abs=TOLERANCE)


def test_control_token_text_in_a_schema_stays_text(engine, run_all, chat):
    sampled_replies = generate_replies(
        engine, run_all, chat, [{"schema": {"const": "<|start|><think>"}}] * 2
    )
    for reply in (sampled_reply.reply for sampled_reply in sampled_replies):
        assert (reply.text, reply.cut_off) == ('"<|start|><think>"', False)
        assert set(reply.token_ids[:-1]).isdisjoint(chat.added_ids.values())
    assert_ratio_is_one(sampled_replies, chat)


def test_reasoning_that_is_cut_off_leaves_no_text(engine, run_all):
    [sampled_reply] = generate_replies(
        engine, run_all, ChatTemplate(create_marker_tokenizer(THINK_TEMPLATE)), [{"max_tokens": 5}]
    )
    assert (sampled_reply.reply.text, sampled_reply.reply.cut_off) == ("", True)
    assert sampled_reply.reply.reasoning


def test_the_error_names_adapter_layers_that_the_engine_cannot_match(
    engine, engine_kind, run_all, monkeypatch
):
    if engine_kind == "vllm":
        # On a GPU, rounding errors depend on the batch. This model's logits have a std of 0.8.
        compute_logits, rng = engine._request_logits, random.Random(0)

        async def compute_noisy_logits(*arguments):
            return [rng.gauss(logit, 0.05) for logit in await compute_logits(*arguments)]

        monkeypatch.setattr(engine, "_request_logits", compute_noisy_logits)
    adapter = LORAS["small"].to_adapter("tiny")
    layers = {
        f"language_model.{name}" if "v_proj" in name else name: pair
        for name, pair in adapter.layers.items()
    }
    with pytest.raises(
        InputError, match=r"language_model.model.layers.\S+.self_attn.v_proj"
    ) as error:
        run_all(engine.load_adapter("wrapped", replace(adapter, layers=layers)))
    assert "q_proj" not in str(error.value)


def test_stats_count_what_was_computed_and_what_was_cached(engine, run_all):
    request, before = SamplingRequest((5, *PROMPT)), engine.get_stats()
    for seed in range(2):
        run_all(engine.generate(request, 6, [], seed))
    run_all(asyncio.sleep(0.5))  # vLLM reports a step after returning its outputs.
    after = engine.get_stats()
    assert after.requests == 0
    assert after.prompt_tokens - before.prompt_tokens == 2 * 151
    assert 128 <= after.cached_tokens - before.cached_tokens <= 152
    assert after.sampled_tokens - before.sampled_tokens == 12


def test_args_reach_vllm_and_the_local_engine_warns_that_it_ignores_them(
    engine, run_spec, engine_kind, caplog
):
    if engine_kind == "local":
        resolve_engine(run_spec.config.engine, run_spec.config.model)
        assert "ignores engine.args (max_num_seqs)" in caplog.text
    else:
        assert engine._llm.vllm_config.scheduler_config.max_num_seqs == 77
        misspelled_config = run_spec.config.engine.model_copy(update={"args": {"max_num_seq": 1}})
        with pytest.raises(InputError, match=r"no argument 'max_num_seq'.*max_num_seqs"):
            start_engine(misspelled_config, run_spec.config.model)


# Like a user's script, it has no `if __name__ == "__main__"` guard.
RESTART_SCRIPT = """
import asyncio, gc, logging, os, signal, sys, threading, time
import psutil, torch, transformers.modeling_utils
from huggingface_hub.utils import are_progress_bars_disabled
from tiltyard.configs.schema import EngineConfig, ModelConfig
from tiltyard.models.layers.lora import Lora, get_target_shapes
from tiltyard.models.metadata import load_skeleton
from tiltyard.models.tokenization.chat_template import ChatTemplate
from tiltyard.models.tokenization.grammar import Grammar
from tiltyard.rollout.engines.base import SamplingRequest
from tiltyard.rollout.engines.factory import start_engine

def get_process_state():
    hf_logging = transformers.utils.logging
    return {
        "torch": (torch.get_num_threads(), torch.get_default_dtype()),
        "rng": hash(tuple(torch.get_rng_state().tolist())),
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "environment": dict(os.environ),
        "progress bars": (hf_logging.is_progress_bar_enabled(), hf_logging._tqdm_hook),
        "hub progress bars": are_progress_bars_disabled(),
        "logging": (hf_logging.get_verbosity(), logging.root.level, list(logging.root.handlers)),
        "threads": threading.enumerate(),
        "children": psutil.Process().children(),
    }

async def main(model_directory, engine_kind):
    model = ModelConfig(name=model_directory, dtype="float32", context=64)
    lora = Lora.initialize(get_target_shapes(load_skeleton(model), ["v_proj"]), 4, 8, 0)
    chat_template = ChatTemplate(transformers.AutoTokenizer.from_pretrained(model.name))
    request = SamplingRequest((3, 4), "a", grammar=Grammar("start: /[a-z]+/", chat_template))
    expected = get_process_state()
    for _ in range(2):
        engine = start_engine(EngineConfig(kind=engine_kind), model, max_rank=4, max_adapters=1)
        await engine.load_adapter("a", lora.to_adapter("tiny"))
        await engine.generate(request, 2, (), 0)
        await engine.close()
        if engine_kind == "vllm":
            time.sleep(0.5)  # vLLM signals its threads to exit, but does not join them.
        actual = get_process_state()
        changed = {key for key in actual if actual[key] != expected[key]}
        print("changed:", {key: actual[key] if key != "environment" else ... for key in changed})

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.slow
def test_starting_and_closing_engines_leaves_the_process_unchanged(
    model_dir, engine_kind, tmp_path
):
    (script := tmp_path / "script.py").write_text(RESTART_SCRIPT)
    command = [sys.executable, script, model_dir, engine_kind]
    result = subprocess.run(command, capture_output=True, text=True)
    assert re.findall("^changed: (.*)", result.stdout, re.MULTILINE) == ["{}"] * 2, result.stderr
    assert not re.search("Traceback|resource_tracker|Loading weights", result.stderr), result.stderr
