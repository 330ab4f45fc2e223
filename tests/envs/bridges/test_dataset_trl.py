"""Compares the dataset bridge with TRL and `datasets`."""

import json
import math
import runpy

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from trl import GRPOTrainer
from trl.rewards import think_format_reward

from support.grpo import make_grpo_config
from support.models import CHATML, create_marker_tokenizer, create_tiny_model, save_model
from support.playing import list_episodes, play_first_step
from support.runs import make_run_spec
from tiltyard import DatasetGame
from tiltyard.configs.errors import InputError
from tiltyard.envs.loading.task_files import read_task_file
from tiltyard.models.causal_lm import CausalLM
from tiltyard.rollout.engines.base import SamplingOutput
from tiltyard.rollout.engines.local.engine import LocalEngine

REWARDS_SOURCE = """
import json
import numpy as np
from trl.rewards import get_soft_overlong_punishment

def spy(trainer_state, log_metric, log_extra, **columns):
    state = [trainer_state.global_step, trainer_state.max_steps]
    with open(LOG, "a") as log:
        for values in zip(*columns.values(), strict=True):
            print(json.dumps([dict(zip(columns, values)), state], sort_keys=True), file=log)
    return np.array([len(str(completion)) for completion in columns["completions"]])

class Judge:
    async def __call__(self, answer, **kwargs):
        return [None if n % 2 else n for n in answer]

judge, overlong = Judge(), get_soft_overlong_punishment(30, 25)
"""
REPLIES = ["<think> so\n</think>\n\n 4 ", "<think>never closed", " plain", "a<think>b</think>c"]
FUNCTION_NAMES, WEIGHTS = ("spy", "judge", "overlong"), [0.1, 2.0, 0.5, 3.0]


@pytest.fixture(autouse=True)
def disable_hub_access(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")


class FixedReplyEngine(LocalEngine):
    def __init__(self, tokenizer):
        super().__init__(CausalLM(create_tiny_model()), 1024)
        self.remaining_replies = [
            (*tokenizer.encode(text), tokenizer.eos_token_id) for text in REPLIES
        ] * 3

    async def generate(self, *arguments):
        token_ids = self.remaining_replies.pop()
        return SamplingOutput(token_ids, (0.0,) * len(token_ids))


def compute_trl_rewards(directory, functions, weights, rows, turns, tokenizer):
    """Return TRL's advantages, mean reward and prompt ids for `turns`."""
    arguments = make_grpo_config(
        directory, len(turns), reward_weights=weights, scale_rewards="none"
    )
    trainer = GRPOTrainer(
        model=create_tiny_model(),
        reward_funcs=functions,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        rollout_func=lambda *_: {
            "prompt_ids": [list(turn.prompt_ids) for turn in turns],
            "completion_ids": [list(turn.reply_ids) for turn in turns],
            "logprobs": [list(turn.logprobs) for turn in turns],
        },
    )
    trainer.state.max_steps = 4
    trainer.model.train()
    advantages = trainer._generate_and_score_completions(rows)["advantages"]
    prompt_ids = trainer._tokenize_prompts([row["prompt"] for row in rows])[0]
    return advantages.tolist(), trainer._metrics["train"]["reward"][0], prompt_ids


@pytest.mark.parametrize("conversational", [True, False])
def test_reward_arguments_and_returns_match_trl(tmp_path, conversational):
    def make_prompt(index):
        return [{"role": "user", "content": f"Task {index}"}] if conversational else f"Task {index}"

    rows = [
        {"prompt": make_prompt(index), "answer": index, "completion": "x", "id": [index]}
        for index in range(4)
    ]
    rows[0]["note"] = "only here"
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    log_path, code_path = tmp_path / "log", tmp_path / "rewards.py"
    code_path.write_text(f"LOG = {str(log_path)!r}\n{REWARDS_SOURCE}")
    function_count = 4 if conversational else 3
    names = [*(f"{code_path}:{name}" for name in FUNCTION_NAMES), "trl.rewards:think_format_reward"]
    options = {"tasks_file": str(path), "reward_funcs": names[:function_count]}
    tokenizer = create_marker_tokenizer(CHATML)
    model_directory = save_model(tmp_path / "model", create_tiny_model(), tokenizer)
    # TRL applies no template to a text prompt. The docs give this template for that case.
    template_overrides = (
        {} if conversational else {"model__chat_template": "{{ messages[0].content }}"}
    )
    options["reward_weights"] = WEIGHTS[:function_count]
    run_spec = make_run_spec(
        model_directory,
        "dataset",
        game__options=options,
        rollout__max_tokens=40,
        **template_overrides,
    )
    groups = play_first_step(run_spec, FixedReplyEngine(tokenizer))
    episodes, turns = list_episodes(groups), [turn for group in groups for turn in group.turns]
    assert [episode.error for episode in episodes] == [None] * 12
    actual_calls = sorted(log_path.read_text().splitlines())
    log_path.unlink()

    dataset = datasets.load_dataset("json", data_files=str(path), split="train")
    batch = [dataset[json.loads(episode.task)["columns"]["answer"]] for episode in episodes]
    functions = [*map(runpy.run_path(str(code_path)).get, FUNCTION_NAMES), think_format_reward][
        :function_count
    ]
    advantages, mean_reward, prompt_ids = compute_trl_rewards(
        tmp_path, functions, WEIGHTS[:function_count], batch, turns, tokenizer
    )
    assert actual_calls == sorted(log_path.read_text().splitlines())
    assert [list(turn.prompt_ids) for turn in turns] == prompt_ids
    returns = torch.tensor([episode.returns["assistant"] for episode in episodes]).view(3, 4)
    centered = returns - returns.mean(dim=1, keepdim=True)
    assert centered.flatten().tolist() == pytest.approx(advantages, abs=1e-5)
    assert math.isclose(returns.mean(), mean_reward, abs_tol=1e-5)
    if conversational:
        assert sum(episode.metrics["rewards/think_format_reward"] for episode in episodes) == 3


def test_csv_column_types_match_the_datasets_library(tmp_path):
    text = "prompt,n,share,hard,mixed\na,1,2,True,1\nb,-20,5e-01,false,x\nc,3,,TRUE,\n"
    (path := tmp_path / "a.csv").write_text(text)
    expected = list(datasets.load_dataset("csv", data_files=str(path), split="train"))
    assert json.dumps([row.values for row in read_task_file(path, "prompt")]) == json.dumps(
        expected
    )


def test_splits_are_loaded_with_the_datasets_library(tmp_path):
    def make_messages(index):
        return [
            {"role": "user", "content": f"Task {index}", **({"name": "A"} if index == 0 else {})}
        ]

    (directory := tmp_path / "set").mkdir()
    for split, indices in {"train": range(6), "test": (0, 9)}.items():
        rows = [{"prompt": make_messages(index), "answer": index} for index in indices]
        pq.write_table(pa.Table.from_pylist(rows), directory / f"{split}.parquet")
    options = {"dataset": str(directory), "reward_funcs": "trl.rewards:think_format_reward"}
    game = DatasetGame(**options, train_split="train[:4]", eval_split="test")
    assert [task["prompt"] for task in game.tasks("train")] == [
        make_messages(1),
        make_messages(2),
        make_messages(3),
    ]
    assert [task["prompt"] for task in game.tasks("eval")] == [make_messages(0), make_messages(9)]
    with pytest.raises(InputError, match=r"'validation' of .* cannot be loaded.*test"):
        DatasetGame(**options, eval_split="validation").tasks("eval")
