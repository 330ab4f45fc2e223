"""Times a full on-policy step (sample, score, update) against TRL's GRPOTrainer.

scripts/loopback-only .venv/bin/python benchmarks/against_trl.py [shared] [unshared]

On a GPU, add `--device cuda --shape qwen3-0.6b` for a model with random weights.
"""

import json
import os
import queue
import random
import re
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fixed_prompts import compute_reward
from harness import (
    ALPHA,
    RANK,
    RunnerProcess,
    Timing,
    create_parser,
    print_ratios,
    run_rounds,
    wait_for_enter,
)
from workloads import build_shared_turns, build_unshared_turns, count_tokens

import tiltyard
from tiltyard.configs.loading import parse_overrides

GROUP_SIZE, LEARNING_RATE = 8, 1e-5
GROUP_COUNT = {"cpu": 4, "cuda": 16}
# The step count of a Tiltyard run, and its first timed step. On a GPU, the first two compile.
TILTYARD_STEPS = {"cpu": (2, 2), "cuda": (7, 3)}
RAW_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
WORKLOADS = {"shared": build_shared_turns, "unshared": build_unshared_turns}
# On a CPU, the fastest sizes measured; on a GPU, about 10,000 tokens. `--trl` tries others.
TRL_BATCH_SIZE = {"cpu": {"shared": 1, "unshared": 8}, "cuda": {"shared": 16, "unshared": 64}}


@dataclass(frozen=True)
class StepSpec:
    model_directory: Path
    device: str
    dtype: str
    prompts: list[str]
    reply_length: int


class TiltyardRunner:
    """The full product: orchestrator, worker and learner on Ray, with the records written."""

    def __init__(self, spec: StepSpec) -> None:
        game = f"{Path(__file__).with_name('fixed_prompts.py')}:FixedPrompts"
        step_count, self._first_timed_step = TILTYARD_STEPS[spec.device]
        self._config = {
            "game": {"name": game, "options": {"prompts": spec.prompts}},
            "model": {"name": str(spec.model_directory), "dtype": spec.dtype, "context": 1024},
            "policies": {"main": {"rank": RANK, "alpha": ALPHA}},
            "engine": {"kind": "local"},
            "rollout": {
                "group_size": GROUP_SIZE,
                "max_tokens": spec.reply_length,
                "max_staleness": 0,
            },
            "train": {
                "steps": step_count,
                "groups_per_step": len(spec.prompts),
                "learning_rate": LEARNING_RATE,
            },
            "eval": {"every": 0},
        }

    def time_step(self, overrides: dict[str, Any] | None = None) -> Timing:
        """Return the mean timed step of a new run. An idle Ray cluster would slow TRL down."""
        with tempfile.TemporaryDirectory() as directory:
            tiltyard.train(self._config, overrides, run_dir=directory, quiet=True)
            lines = Path(directory, "metrics.jsonl").read_text().splitlines()
        rows = list(map(json.loads, lines[self._first_timed_step - 1 :]))
        keys = [key for key in rows[0] if key.startswith("seconds/")]
        seconds = {key: statistics.mean(row[key] for row in rows if key in row) for key in keys}
        print("  Tiltyard:", {key: round(value, 2) for key, value in seconds.items()}, flush=True)
        # No term needs a reply's last token as an input.
        return Timing(seconds["seconds/step"], rows[-1]["tokens/main"] + rows[-1]["episodes"])


class TrlRunner:
    """One trainer, which is paused between steps. Its first step is timed too."""

    def __init__(self, spec: StepSpec, settings: dict[str, Any]) -> None:
        from datasets import Dataset
        from peft import LoraConfig
        from transformers import PrinterCallback, TrainerCallback
        from trl import GRPOConfig, GRPOTrainer

        self._resume_semaphore, self._step_results = threading.Semaphore(0), queue.Queue[Any]()
        self._output_directory = tempfile.TemporaryDirectory()

        class PauseCallback(TrainerCallback):
            def on_step_end(_, *args: Any, **kwargs: Any) -> None:
                self._step_results.put(None)
                self._resume_semaphore.acquire()

            on_train_begin = on_step_end

        arguments = {
            "output_dir": self._output_directory.name,
            "use_cpu": spec.device == "cpu",
            "bf16": spec.dtype == "bfloat16",
            "model_init_kwargs": {"dtype": spec.dtype},
            "gradient_checkpointing": False,
            "num_generations": GROUP_SIZE,
            "gradient_accumulation_steps": len(spec.prompts)
            * GROUP_SIZE
            // settings["per_device_train_batch_size"],
            "max_completion_length": spec.reply_length,
            "learning_rate": LEARNING_RATE,
            "beta": 0.0,
            "max_steps": 1000,
            "logging_strategy": "no",
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }

        def train() -> None:
            self._trainer = GRPOTrainer(
                model=str(spec.model_directory),
                reward_funcs=lambda completion_ids, **_: list(map(compute_reward, completion_ids)),
                args=GRPOConfig(**arguments | settings),
                train_dataset=Dataset.from_dict({"prompt": spec.prompts}),
                peft_config=LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear"),
                callbacks=[PauseCallback()],
            )
            self._trainer.remove_callback(PrinterCallback)
            self._trainer.train()

        # One thread creates and runs the trainer, so that there is one set of OpenMP threads.
        threading.Thread(target=self._run_training, args=[train], daemon=True).start()
        self._wait_for_step()

    def time_step(self) -> Timing:
        start_token_count = self._trainer.state.num_input_tokens_seen
        start_time = time.perf_counter()
        self._resume_semaphore.release()
        self._wait_for_step()
        return Timing(
            time.perf_counter() - start_time,
            self._trainer.state.num_input_tokens_seen - start_token_count,
        )

    def _run_training(self, train: Callable[[], None]) -> None:
        try:
            train()
        except BaseException as error:
            self._step_results.put(error)

    def _wait_for_step(self) -> None:
        if error := self._step_results.get():
            raise error


def save_pretrained_model(name: str, dtype: str, directory: Path) -> tuple[str, list[str]]:
    """Save a copy of the model whose replies never end and whose template adds nothing.

    Return the dtype's name, and words of one token each.
    """
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

    from tiltyard.models.device import resolve_dtype

    torch_dtype = resolve_dtype(dtype, torch.device("cpu"))
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch_dtype)
    tokenizer.eos_token = tokenizer.pad_token = "<empty_output>"
    tokenizer.chat_template = RAW_TEMPLATE
    model.config.eos_token_id = model.config.pad_token_id = tokenizer.eos_token_id
    model.generation_config = GenerationConfig(eos_token_id=tokenizer.eos_token_id)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    words = sorted(f" {t[1:]}" for t in tokenizer.get_vocab() if re.fullmatch("Ġ[a-z]{3,}", t))
    single_token_words = [word for word in words if len(tokenizer.tokenize(word)) == 1]
    return str(torch_dtype).removeprefix("torch."), single_token_words


def save_random_model(
    shape: str, dtype: str, device: str, directory: Path
) -> tuple[str, list[str]]:
    """Like `save_pretrained_model`, with random weights. The end token cannot be sampled."""
    import torch
    from shapes import build_model
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    from tiltyard.models.device import resolve_dtype

    torch_dtype = resolve_dtype(dtype, torch.device(device))
    model = build_model(shape, torch.device(device), torch_dtype)
    words = [f"w{index}" for index in range(model.config.vocab_size)]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=RAW_TEMPLATE)
    tokenizer.add_special_tokens({"eos_token": "<end>", "pad_token": "<end>"})
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(torch_dtype).removeprefix("torch."), [f" {word}" for word in words]


def compare_steps(name: str, spec: StepSpec, arguments: Any) -> list[list[Timing]]:
    """Return TRL's timings and Tiltyard's."""
    settings = {"per_device_train_batch_size": TRL_BATCH_SIZE[spec.device][name]}
    settings |= parse_overrides(arguments.trl)
    with (
        RunnerProcess(TrlRunner, spec, settings, is_baseline=True) as trl,
        RunnerProcess(TiltyardRunner, spec) as runner,
    ):
        if spec.device == "cuda":
            # Fills the cache of compiled kernels, in little memory.
            runner.call_method("time_step", {"learner.micro_batch_tokens": 2048, "train.steps": 3})
        wait_for_enter(arguments.pause)
        if spec.device == "cuda":
            trl.call_method("time_step")
        return run_rounds(
            arguments.rounds,
            partial(trl.measure_method, "time_step"),
            partial(runner.measure_method, "time_step"),
        )


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--trl", nargs="*", default=[], metavar="KEY=VALUE", help="for GRPOConfig")
    parser.add_argument("--device", choices=GROUP_COUNT, default="cpu")
    parser.add_argument("--shape", help="one of shapes.py, with random weights, for --model")
    parser.add_argument("--pause", action="store_true", help="wait for Enter before timing")
    arguments = parser.parse_args()
    device = arguments.device
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as directory:
        if arguments.shape:
            dtype, words = save_random_model(
                arguments.shape, arguments.dtype, device, Path(directory)
            )
        else:
            dtype, words = save_pretrained_model(arguments.model, arguments.dtype, Path(directory))
        for name in arguments.workloads:
            sample = partial(random.Random(0).choices, words)
            turns = WORKLOADS[name](lambda n, f=sample: tuple(f(k=n)), GROUP_COUNT[device])
            prompts = list(dict.fromkeys("".join(prompt) for prompt, _ in turns))
            spec = StepSpec(Path(directory), device, dtype, prompts, len(turns[0][1]))
            timings = compare_steps(name, spec, arguments)
            print_ratios(f"A step of {name} in {dtype}, TRL / Tiltyard", *timings)
            token_count = count_tokens(turns)
            if actual_counts := {
                timing.unit_count for runner_timings in timings for timing in runner_timings
            } - {token_count}:
                raise SystemExit(f"A step had {actual_counts} tokens instead of {token_count}.")


if __name__ == "__main__":
    main()
