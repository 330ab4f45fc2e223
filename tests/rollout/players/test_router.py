"""Fixed players: adapters that PEFT saved, and other models."""

import asyncio
import copy
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model

from support.flat import compute_reference_logprobs
from support.models import create_byte_tokenizer, create_tiny_model, save_model
from support.runs import make_run_spec
from tiltyard import InputError
from tiltyard.learner.learner import Learner
from tiltyard.lifecycle.resume import record_attempt
from tiltyard.models.causal_lm import CausalLM
from tiltyard.records.atomic_files import write_files
from tiltyard.records.checkpoints import TrainingProgress, commit_checkpoint
from tiltyard.records.run_directory import RunDirectory
from tiltyard.rollout.engines.factory import start_engines
from tiltyard.rollout.worker import Worker
from tiltyard.specs.group_spec import build_fixed_specs
from tiltyard.specs.user_code import UserCode


def save_peft_adapter(directory, model=None, **settings):
    settings = {"target_modules": ["q_proj", "up_proj"]} | settings
    config = LoraConfig(r=8, lora_alpha=4, init_lora_weights=False, **settings)
    peft_model = get_peft_model(copy.deepcopy(model or create_tiny_model()), config).eval()
    peft_model.save_pretrained(directory, save_embedding_layers=False)
    return peft_model


def play_turns(run_spec):
    async def main():
        worker = Worker(run_spec, await start_engines(run_spec, None))
        [group_spec] = build_fixed_specs(run_spec.suites["default"].game_spec, "e", "eval", 1)
        return (await worker.run_group(group_spec)).turns

    return asyncio.run(main())


def assert_sampled_by(turn, model, temperature):
    expected = compute_reference_logprobs(
        model, turn.prompt_ids, turn.reply_ids, temperature, turn.choice_ids
    )
    assert turn.logprobs == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("rslora", [False, True])
def test_an_adapter_and_another_model_each_play_as_themselves(model_dir, tmp_path, rslora):
    peft_model = save_peft_adapter(tmp_path / "adapter", use_rslora=rslora)
    other_model, tokenizer = (
        create_tiny_model("qwen3"),
        create_byte_tokenizer("{{ messages[0].content }}<|eot|>"),
    )
    save_model(tmp_path / "other", other_model, tokenizer)
    run_spec = make_run_spec(
        model_dir,
        "Talk",
        players={"caller": f"adapter:{tmp_path / 'adapter'}", "guesser": "model:big"},
        models__big={"name": str(tmp_path / "other"), "dtype": "float32", "temperature": 0.5},
    )
    caller, guesser = play_turns(run_spec)
    assert_sampled_by(caller, peft_model, 1.0)
    assert_sampled_by(guesser, other_model, 0.5)
    assert guesser.prompt_ids[-1] == 0


def test_a_policy_starts_from_an_adapter(model_dir, tmp_path):
    peft_model = save_peft_adapter(tmp_path)
    run_spec = make_run_spec(model_dir, "Talk", policies__main__start=str(tmp_path))
    assert_sampled_by(play_turns(run_spec)[0], peft_model, 1.0)
    learner = Learner(
        run_spec.config, CausalLM(create_tiny_model()), initial_adapters=run_spec.adapters
    )
    _, lora_b = learner.loras["main"].layers["model.layers.1.mlp.up_proj"]
    assert torch.equal(lora_b, peft_model.model.model.layers[1].mlp.up_proj.lora_B.default.weight)


@pytest.mark.parametrize("use", ["player", "start"])
def test_a_resume_notices_that_an_adapter_has_changed(model_dir, tmp_path, use):
    directory, run = tmp_path / "adapter", RunDirectory(tmp_path / "run")
    overrides_by_use = {"player": {"players__first": f"adapter:{directory}"}}
    overrides_by_use["start"] = {"policies__main__start": str(directory)}

    def resume_run(accept_changes=False):
        run_spec = make_run_spec(model_dir, **overrides_by_use[use])
        with run.hold_writer_lock(), record_attempt(run, run_spec, accept_changes, {}):
            commit_checkpoint(
                run, TrainingProgress(), {0: {"main": run_spec.adapters[str(directory)]}}, b""
            )

    peft_model = save_peft_adapter(directory)
    resume_run()
    resume_run()
    peft_model.model.model.layers[1].mlp.up_proj.lora_B.default.weight.data[0, 0] += 1
    peft_model.save_pretrained(directory, save_embedding_layers=False)
    fix = "Undo them" if use == "start" else "Pass --accept-changes"
    with pytest.raises(InputError, match=f"adapter has changed\n{fix}"):
        resume_run(accept_changes=use == "start")
    if use == "player":
        resume_run(accept_changes=True)
        resume_run()
    shutil.rmtree(directory)
    with pytest.raises(InputError, match="adapter holds no LoRA adapter"):
        resume_run()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "uses use_dora"),
        ({"alpha_pattern": {"q_proj": 1}}, "uses alpha_pattern"),
        ({"target_modules": ["q_proj", "lm_head"]}, "fit no linear layer.*lm_head"),
        ({"model": create_tiny_model(hidden_size=32)}, "fit no linear layer"),
    ],
)
def test_an_adapter_that_would_play_differently_is_refused(model_dir, tmp_path, settings, message):
    save_peft_adapter(tmp_path, **settings)
    with pytest.raises(InputError, match=message):
        make_run_spec(model_dir, players__first=f"adapter:{tmp_path}")


def test_two_games_cannot_have_helpers_of_one_name(tmp_path):
    files = {"game.py": b"import helper", "helper.py": b""}
    code = UserCode(tmp_path)
    for directory in "ab":
        write_files(tmp_path / directory, files)
    code.add_source("a/game.py:Game")
    with pytest.raises(InputError, match=r"a helper helper\.py"):
        code.add_source("b/game.py:Game")
