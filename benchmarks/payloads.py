"""Measures the bytes that a synthetic step of `werewolf-gpu` transfers and stores, and their cost.

    python benchmarks/payloads.py [--played N] [key=value ...]

The real worker plays the preset's game with its options and line-up. No model runs: a stub
engine votes at random, and writes words drawn independently by Zipf's law, one token each, with
random float32 log-probs. A reply's length is uniform between `max_tokens / 4` and `max_tokens`.

Only N groups are played, and they are repeated to fill the step. Each is packed alone and fills
many Parquet pages, so the repetition saves nothing. The orchestrator runs for the full step;
the other figures are those of the played groups, scaled. Ray is not in the figures. CPU is process
time. Memory is the peak rise of the resident size in a forked process, as Linux reports it.
"""

import argparse
import asyncio
import itertools
import multiprocessing
import os
import pickle
import re
import resource
import string
import tempfile
import time
from array import array
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tiltyard.configs.loading import load_config, parse_overrides
from tiltyard.envs.games.werewolf import prompts, rules
from tiltyard.models.metadata import read_model_metadata
from tiltyard.orchestrator.metrics import compute_step_metrics
from tiltyard.records.adapter import Adapter
from tiltyard.records.arrow import PackedGroup
from tiltyard.records.episodes import Group, Turn
from tiltyard.records.prefix_encoding import encode_edges
from tiltyard.records.recorder import Recorder
from tiltyard.records.results import GroupResult
from tiltyard.records.run_directory import RECORD_DIRECTORIES, RunDirectory
from tiltyard.rollout.engines.base import Engine, EngineStats, SamplingOutput, SamplingRequest
from tiltyard.rollout.worker import Worker
from tiltyard.specs.group_spec import GroupSpec, build_training_specs
from tiltyard.specs.run_spec import RunSpec, resolve_run_spec

MB = 1e6
WORD_COUNT = 150_000
CONTROL_TOKENS = ["<|unknown|>", "<|start|>", "<|end|>", "<think>", "</think>"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# Qwen2.5-7B has 28 layers. These are the input and output widths of q, k, v, o, gate, up and down.
LAYER_COUNT = 28
LINEAR_SHAPES = [
    (3584, 3584),
    (3584, 512),
    (3584, 512),
    (3584, 3584),
    *[(3584, 18944)] * 2,
    (18944, 3584),
]


class RandomEngine(Engine):
    def __init__(self) -> None:
        # As in a real vocabulary, common words have low ids.
        self._cumulative = np.cumsum(1 / np.arange(1, WORD_COUNT + 1))

    async def generate(
        self, request: SamplingRequest, max_tokens: int, end_ids: Sequence[int], seed: int
    ) -> SamplingOutput:
        rng = np.random.default_rng(seed)
        length = rng.integers(max_tokens // 4, max_tokens) + 1
        ranks = self._cumulative.searchsorted(rng.uniform(0, self._cumulative[-1], length - 1))
        logprobs = -rng.standard_exponential(length, dtype=np.float32)
        return SamplingOutput(
            (*(ranks + len(CONTROL_TOKENS)).tolist(), end_ids[-1]), tuple(logprobs.tolist())
        )

    async def compute_next_logits(
        self, token_ids: tuple[int, ...], adapter: str | None, allowed_token_ids: tuple[int, ...]
    ) -> list[float]:
        return [0.0] * len(allowed_token_ids)

    async def load_adapter(self, name: str, adapter: Adapter) -> None: ...

    async def unload_adapter(self, name: str) -> None: ...

    def get_stats(self) -> EngineStats:
        return EngineStats()

    async def close(self) -> None: ...


def save_stub_model(directory: Path) -> None:
    """Save a tokenizer with the game's words and random ones, and weights that never run."""
    rng = np.random.default_rng(0)
    letters = rng.choice(list(string.ascii_lowercase), (2 * WORD_COUNT, 8)).tolist()
    random_words = (
        "".join(word[: min(len(str(rank)) + 1, 8)]) for rank, word in enumerate(letters)
    )
    game_texts = [prompts.RULES, *prompts.LINES.values(), *prompts.QUESTIONS.values(), *rules.NAMES]
    game_words = re.findall(r"\w+|[^\w\s]+", " ".join([*game_texts, "Yes No Nobody"]))
    words = [*CONTROL_TOKENS, *list(dict.fromkeys(random_words))[:WORD_COUNT], *game_words]
    vocabulary = {word: index for index, word in enumerate(dict.fromkeys(words))}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token=CONTROL_TOKENS[0]))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.add_special_tokens(CONTROL_TOKENS)
    PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(directory)
    sizes = {"hidden_size": 2, "intermediate_size": 2, "max_position_embeddings": 1 << 20}
    counts = {"vocab_size": len(vocabulary), "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model("llama", **sizes, **counts)
    AutoModelForCausalLM.from_config(config).save_pretrained(directory)


def play_group(run_spec: RunSpec, group_spec: GroupSpec) -> Group:
    async def main() -> Group:
        worker = Worker(run_spec, dict.fromkeys(run_spec.model_names, RandomEngine()))
        return await worker.run_group(replace(group_spec, versions={}))

    group = asyncio.run(main())
    if dropped_episodes := [episode for episode in group.episodes if episode.is_dropped]:
        raise RuntimeError(dropped_episodes[0].error)
    return group


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int


def measure_cost[Value](function: Callable[[], Value]) -> tuple[Value, Cost]:
    """Run `function` in a forked process, whose peak size starts at its current size."""

    def run_child() -> None:
        def get_peak_bytes() -> int:
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

        start_time, start_bytes = time.process_time(), get_peak_bytes()
        value = function()
        sender.send((value, Cost(time.process_time() - start_time, get_peak_bytes() - start_bytes)))

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=run_child)
    process.start()
    sender.close()
    result: tuple[Value, Cost] = receiver.recv()
    process.join()
    return result


def count_bytes(packed: PackedGroup) -> int:
    return len(packed.episodes) + len(packed.turns)


def count_tokens(turns: Sequence[Turn]) -> Counter[str]:
    edges = encode_edges(array("i", turn.prompt_ids + turn.reply_ids).tobytes() for turn in turns)
    return Counter(
        total=sum(len(turn.prompt_ids) + len(turn.reply_ids) for turn in turns),
        distinct=sum(-(-len(edge.rest) // 4) for edge in edges),
        sampled=sum(len(turn.reply_ids) for turn in turns),
        turns=len(turns),
    )


@dataclass(frozen=True)
class GroupPayload:
    pickled: bytes
    """The summary and the full group, pickled."""
    training_group: PackedGroup
    counts: Counter[str]
    max_length: int
    packing_cost: Cost


def run_worker(run_spec: RunSpec, group_spec: GroupSpec) -> GroupPayload:
    group = play_group(run_spec, group_spec)
    result, packing_cost = measure_cost(partial(GroupResult.from_group, group, is_training=True))
    summary, full_group, training_group = result.summary, result.full_group, result.training_group
    assert training_group
    counts = count_tokens(group.turns)
    counts.update(
        full=count_bytes(full_group),
        summary=len(pickle.dumps(summary)),
        learning=count_bytes(training_group),
    )
    max_length = max(len(turn.prompt_ids) + len(turn.reply_ids) for turn in group.turns)
    return GroupPayload(
        pickle.dumps((summary, full_group)), training_group, counts, max_length, packing_cost
    )


def run_orchestrator(step: Sequence[GroupPayload], run: RunDirectory) -> None:
    """Hold all of the step's groups in memory, as during training, and then record them."""
    received = [pickle.loads(group.pickled) for group in step]
    compute_step_metrics([summary for summary, _ in received])
    recorder = Recorder(run)
    for _, packed in received:
        recorder.add_group(packed, {}, keep_turns=True)
    recorder.flush()


def run_learner(groups: Sequence[PackedGroup]) -> int:
    return len([packed.unpack() for packed in groups])


def print_step_costs(directory: Path, group_count: int, overrides: Mapping[str, Any]) -> None:
    save_stub_model(directory / "model")
    names = dict.fromkeys(["model.name", "models.opponent.name"], str(directory / "model"))
    run_spec = resolve_run_spec(load_config("werewolf-gpu", {**names, **overrides}))
    run_spec = run_spec.with_metadata(read_model_metadata(run_spec))
    group_specs = build_training_specs(run_spec.config, run_spec.game_specs, 1)
    payloads = [
        measure_cost(partial(run_worker, run_spec, group_spec))[0]
        for group_spec in group_specs[:group_count]
    ]
    step = list(itertools.islice(itertools.cycle(payloads), len(group_specs)))
    counts = sum((group.counts for group in step), Counter[str]())
    run = RunDirectory(directory / "run")
    _, recording_cost = measure_cost(partial(run_orchestrator, step, run))
    stored_bytes = sum(
        path.stat().st_size for name in RECORD_DIRECTORIES for path in run.path.glob(f"{name}/*")
    )
    _, unpacking_cost = measure_cost(
        partial(run_learner, [group.training_group for group in payloads])
    )
    scale, rank = len(step) / len(payloads), run_spec.config.policies["main"].rank
    adapter_bytes = 4 * rank * LAYER_COUNT * np.sum(LINEAR_SHAPES)
    packing_bytes = max(payload.packing_cost.peak_bytes for payload in payloads)
    unpacking_bytes = unpacking_cost.peak_bytes / len(payloads)

    game_count = len(step) * run_spec.config.rollout.group_size
    print(f"Synthetic: {game_count} games in {len(step)} groups, of which {len(payloads)} differ.")
    for name, value in {
        "turns": counts["turns"],
        "mean reply, tokens": counts["sampled"] / counts["turns"],
        "mean context, tokens": counts["total"] / counts["turns"],
        "longest context, tokens": max(group.max_length for group in payloads),
        "total tokens": counts["total"],
        "distinct tokens, by group": counts["distinct"],
        "sampled tokens": counts["sampled"],
        "moved to the orchestrator, MB": counts["full"] / MB,
        "moved to each learner, MB": counts["learning"] / MB,
        "summaries, kB": counts["summary"] / 1e3,
        "stored, MB": stored_bytes / MB,
        f"adapter of Qwen2.5-7B at rank {rank}, MB": adapter_bytes / MB,
        "orchestrator: CPU s": recording_cost.seconds,
        "orchestrator: peak MB": recording_cost.peak_bytes / MB,
        "workers, packing: CPU s": sum(group.packing_cost.seconds for group in step),
        "workers, packing: peak MB for a group": packing_bytes / MB,
        "each learner, unpacking: CPU s": unpacking_cost.seconds * scale,
        "each learner, unpacking: peak MB for a group": unpacking_bytes / MB,
    }.items():
        print(f"{name:<46}{value:>14,.0f}")


def print_growth() -> None:
    """Print the bytes per distinct token for 8 transcripts, with 1 to 64 requests in each."""
    print(f"\n{'total tokens':>14}{'distinct':>10}{'ratio':>8}{'bytes moved per distinct':>26}")
    transcripts = np.random.default_rng(0).integers(WORD_COUNT, size=(8, 25_600)).tolist()
    for request_count in (1, 4, 16, 64):
        turns = tuple(
            Turn(str(n), turn, "seat", turn, "role", "base", prompt_ids=tuple(ids[:end]))
            for n, ids in enumerate(transcripts)
            for turn, end in enumerate(
                range(len(ids) // request_count, len(ids) + 1, len(ids) // request_count)
            )
        )
        counts = count_tokens(turns)
        transferred_bytes = count_bytes(PackedGroup.pack(Group((), turns)))
        total, distinct = counts["total"], counts["distinct"]
        print(
            f"{total:>14,}{distinct:>10,}{total / distinct:>8.1f}"
            f"{transferred_bytes / distinct:>26.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--played", type=int, default=2, help="how many groups differ")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with tempfile.TemporaryDirectory() as directory:
        print_step_costs(Path(directory), arguments.played, parse_overrides(arguments.overrides))
    print_growth()


if __name__ == "__main__":
    main()
