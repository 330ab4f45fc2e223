"""Changed settings, edits inside a run, a changed local model, and a run's copies of adapters."""

import asyncio
import hashlib
import json
import pickle
import shutil
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model
from safetensors.numpy import load_file, save_file
from transformers import AutoTokenizer

import tiltyard
from support.models import CHATML, create_tiny_model
from support.runs import load_run_spec, make_config, read_rows, read_run_info, write_config
from tiltyard.analysis.run_reader import RunReader
from tiltyard.cluster.services import WorkerService
from tiltyard.configs.changes import ConfigChange
from tiltyard.lifecycle.config_source import load_saved_config
from tiltyard.lifecycle.saved_inputs import hash_format_1_adapters
from tiltyard.records.run_directory import RunDirectory

GAME_SOURCE = """
from tiltyard import Game, Outcome

STAKE = 1

class Guess(Game):
    roles = ("hider", "seeker")

    async def play(self, table):
        hidden = await table.ask("hider", "Hide.", choices=["a", "b"])
        sought = await table.ask("seeker", "Seek.", choices=["a", "b"])
        payoff = STAKE if hidden.text == sought.text else -STAKE
        return Outcome({"seeker": payoff, "hider": -payoff})
"""
RUN = Path("runs/c")
RESUME = ("train", "c.toml", "train.steps=2")
RUN_COMMANDS = [
    ("train", RUN, "train.steps=2", "--trust"),  # Each test edits a copy of the run.
    RESUME,
    ("train", "--from", f"{RUN}@1", "train.steps=2", "--trust"),
    ("eval", RUN),
    ("play", RUN, "--watch"),
    ("tournament", RUN),
    ("export", RUN, "out"),
]


def save_adapter(directory, alpha=4):
    config = LoraConfig(r=2, lora_alpha=alpha, init_lora_weights=False, target_modules=["q_proj"])
    get_peft_model(create_tiny_model(), config).save_pretrained(
        directory, save_embedding_layers=False
    )


def change_one_weight(path):
    tensors = {name: tensor.copy() for name, tensor in load_file(path).items()}
    tensors[max(tensors)].flat[0] += 1
    save_file(tensors, path, metadata={"format": "pt"})


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.fixture(scope="module")
def trained_projects(model_dir, tmp_path_factory):
    """A directory with `plain` and `adapters`, each a project with a mirrored run of one step."""
    root = tmp_path_factory.mktemp("projects")
    project = root / "project"
    adapter_keys = {"policies__main__start": "start", "players__hider": "adapter:rival"}
    for name, overrides in {"plain": {}, "adapters": adapter_keys}.items():
        shutil.copytree(model_dir, project / "model")
        (project / "guess.py").write_text(GAME_SOURCE)
        save_adapter(project / "start")
        save_adapter(project / "rival", alpha=8)
        config = make_config(
            "model", "guess.py:Guess", mirror=str(project / "mirror"), train__steps=1, **overrides
        )
        tiltyard.train(write_config(project / "c.toml", config), run_dir=project / RUN, quiet=True)
        project.rename(root / name)
    return root


@pytest.fixture(autouse=True)
def project(request, trained_projects, monkeypatch):
    """A copy of one project, at the path where it was trained, as the working directory."""
    directory = trained_projects / "project"
    shutil.rmtree(directory, ignore_errors=True)
    shutil.copytree(trained_projects / getattr(request, "param", "plain"), directory)
    monkeypatch.chdir(directory)
    return directory


with_adapters = pytest.mark.parametrize("project", ["adapters"], indirect=True)


@pytest.fixture
def expect_success(command):
    def run_command(*arguments):
        result = command(*arguments)
        assert result.exit_code == 0, result.output
        return result.output

    return run_command


@pytest.fixture
def expect_refusal(command, project):
    """A function that returns the error of a command, which must exit with 2 and write nothing."""

    def run_command(*arguments):
        before, result = read_tree(project), command(*arguments)
        assert result.exit_code == 2, result.output
        after = read_tree(project)
        changed_paths = {path for path in before | after if before.get(path) != after.get(path)}
        assert not [p for p in changed_paths if not {"__pycache__", ".lock"} & set(p.parts)]
        return result.stderr

    return run_command


def test_another_setting_needs_acceptance_unless_the_command_names_the_run(
    expect_refusal, expect_success, project
):
    error = expect_refusal(*RESUME, "train.learning_rate=1e-3", "--run-dir", RUN)
    assert "train.learning_rate was 0.003 and is now 0.001" in error
    assert f"--from {project / RUN}@1, or start a new run with --run-dir" in error
    expect_success("train", RUN, "train.steps=2", "train.learning_rate=1e-3")
    assert "was 0.001 and is now 0.003" in expect_refusal("train", "c.toml", "train.steps=3")
    expect_success("train", "c.toml", "train.steps=3", "--accept-changes")


@pytest.mark.parametrize(
    ("change", "is_harmless"),
    [
        (ConfigChange("rollout.workers", 1, 8), True),
        (ConfigChange("train.keep_checkpoints", 2, 9), True),
        (ConfigChange("train.keep_checkpoints", 9, 2), False),
        (ConfigChange("rollout.temperature", 1, 2), False),
        (ConfigChange("policies.main.credit", "return", "grpo"), False),
        (ConfigChange("train.key_of_a_later_release", 0, 1), False),
    ],
)
def test_only_listed_keys_are_harmless(change, is_harmless):
    assert change.is_harmless == is_harmless


@pytest.mark.parametrize("source", ["c.toml", RUN])
@pytest.mark.parametrize("override", ["train.learning_rate=1e-3", "seed=1"])
def test_a_new_directory_does_not_adopt_the_mirror_with_other_settings(
    expect_refusal, project, source, override
):
    error = expect_refusal("train", source, "train.steps=2", override, "--run-dir", "runs/new")
    assert f"error: {project / 'mirror'} " in error
    assert "give the new run another mirror" in error


def test_a_stale_directory_does_not_revert_the_mirrors_settings(expect_refusal, expect_success):
    expect_success(*RESUME, "train.entropy=0.5", "--run-dir", "runs/new", "--accept-changes")
    assert "entropy was 0.5 and is now 0" in expect_refusal("train", RUN, "train.steps=3")


def test_a_fork_does_not_adopt_its_parents_mirror(expect_refusal):
    assert "Give the fork another mirror" in expect_refusal(*RESUME, "--from", f"{RUN}@1")


def test_the_same_job_resumes_from_the_mirror_on_other_hardware(expect_success):
    shutil.rmtree(RUN)
    expect_success(*RESUME, "engine.cache_tokens=4096", "learner.micro_batch_tokens=512")
    assert [attempt["from_step"] for attempt in read_run_info(RUN)["attempts"]] == [0, 1]


@pytest.mark.parametrize("arguments", RUN_COMMANDS, ids=lambda a: f"{a[0]} {a[1]}")
def test_each_command_names_an_edit_inside_the_run_and_a_changed_model(expect_refusal, arguments):
    replace_text(RUN / "code/guess.py", "STAKE = 1", "STAKE = ")
    replace_text(RUN / "tokenizer/chat_template.jinja", "assistant", "model")
    error = expect_refusal(*arguments)
    assert "code/guess.py has changed" in error
    assert "tokenizer/chat_template.jinja has changed" in error

    replace_text(RUN / "config.toml", "alpha = 32.0", "alpha = 128.0")
    change_one_weight("model/model.safetensors")
    error = expect_refusal(*arguments, "--accept-changes")
    assert "in config.toml, policies.main.alpha was 32.0 and is now 128.0" in error
    assert "model/model.safetensors has changed" in error


def test_a_worker_refuses_a_model_that_differs_from_the_orchestrators():
    run_spec = load_run_spec("c.toml")
    change_one_weight("model/model.safetensors")
    with pytest.raises(tiltyard.InputError, match=r"model\.safetensors differs from the file"):
        asyncio.run(WorkerService().initialize(pickle.loads(pickle.dumps(run_spec)), None))


def test_an_accepted_edit_is_trained_on_and_recorded(expect_success, caplog):
    replace_text(RUN / "code/guess.py", "STAKE = 1", "STAKE = 7")
    replace_text(RUN / "config.toml", "steps = 1\n", "steps = 2\n")
    expect_success("export", RUN, "out", "--accept-changes")
    assert "code/guess.py has changed" in caplog.text
    expect_success("train", RUN, "--accept-changes", "--trust")
    info = read_run_info(RUN)
    assert info["attempts"][1]["changes"] == [
        "guess.py has changed",
        "train.steps was 1 and is now 2",
    ]
    assert abs(read_rows(RUN, "episodes")[-1]["returns"]["hider"]) == 7
    expected = hashlib.sha256((RUN / "code/guess.py").read_bytes()).hexdigest()
    assert info["file_digests"]["code"] == {"guess.py": expected}


def test_files_that_are_no_input_are_ignored(expect_success, caplog):
    for path in (RUN / "code/game.log", RUN / "code/.guess.py.swp", Path("model/README.md")):
        path.write_text("text")
    expect_success("export", RUN, "out")
    assert "changed" not in caplog.text


def test_a_truncated_config_is_named_and_can_be_restored(expect_refusal, expect_success):
    Path("guess.py").unlink()
    text = (RUN / "config.toml").read_text()
    (RUN / "config.toml").write_text(text[: text.index("[train]")])
    assert "config.toml is missing or truncated" in expect_refusal("train", RUN)
    expect_success("train", RUN, "--accept-changes")
    assert (RUN / "config.toml").read_text() == text


def test_deleting_the_last_section_of_the_config_is_an_edit():
    run = RunDirectory(RUN.resolve())
    text = run.config.read_text()
    run.update_info(config=f'{text}project = "p"\n')
    run.config.write_text(text[: text.index("[wandb]")])
    assert load_saved_config(run).config.wandb.project is None


@pytest.mark.parametrize("size", [None, 0, 100], ids=["deleted", "emptied", "truncated"])
def test_no_flag_accepts_a_damaged_tokenizer(expect_refusal, size):
    path = RUN / "tokenizer/tokenizer.json"
    if size is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:size])
    for arguments in (("export", RUN, "out"), RESUME):
        error = expect_refusal(*arguments, "--accept-changes")
        assert "is damaged: tokenizer/tokenizer.json" in error


def test_a_resume_sets_unrecorded_files_aside(expect_success, caplog):
    (RUN / "code/notes.txt").write_text("text")
    expect_success(*RESUME)
    assert (RUN / "set_aside/1/code/notes.txt").read_text() == "text"
    assert "code/notes.txt" in caplog.text


@pytest.mark.parametrize("override", ["policies.main.rank=2", "train.entropy=0.5"])
@pytest.mark.parametrize("is_local", [True, False])
def test_a_refused_fork_writes_nothing(expect_refusal, project, is_local, override):
    parent = RUN if is_local else (project / "mirror").as_uri()
    arguments = ("--from", f"{parent}@1", override, f"mirror={project / 'other'}")
    assert override.partition("=")[0] in expect_refusal("train", "c.toml", *arguments)


def test_a_key_in_a_format_1_attempt_is_neither_shown_nor_uploaded(expect_success, project):
    convert_to_format_1({})
    info = read_run_info(RUN)
    info["attempts"][0]["changes"] = ['game.options.api_key was "made-up-1" and is now unset']
    (RUN / "run.json").write_text(json.dumps(info))
    assert RunReader(RUN).info["attempts"][0]["changes"] == [
        'game.options.api_key was "<redacted>" and is now unset'
    ]
    expect_success("train", RUN)
    assert "made-up-1" not in (project / "mirror/run.json").read_text()


def test_a_changed_chat_template_is_saved_and_can_be_removed_again(expect_success):
    template = CHATML.replace("assistant\n", "assistant\n>>>")
    assert template != CHATML
    for step, overrides in ((2, {"model.chat_template": template}), (3, {})):
        tiltyard.train("c.toml", {"train.steps": step, **overrides}, accept_changes=True)
        for directory in (RUN / "tokenizer", tiltyard.export(RUN, f"out{step}")):
            tokenizer, turn = AutoTokenizer.from_pretrained(directory), read_rows(RUN, "turns")[-1]
            assert tokenizer.chat_template == (template if overrides else CHATML)
            assert tokenizer.decode(turn["prompt_ids"]).endswith(">>>") == bool(overrides)


def test_a_resume_does_not_rewrite_unchanged_inputs(expect_success):
    before = read_run_info(RUN)["file_digests"]
    expect_success(*RESUME)
    assert read_run_info(RUN)["file_digests"] == before


@pytest.mark.slow
@with_adapters
def test_the_run_its_mirror_and_its_forks_need_no_original_adapter(expect_success, project):
    expected = tiltyard.evaluate(RUN)
    shutil.rmtree("start")
    shutil.rmtree("rival")
    expect_success("train", "--from", f"{RUN}@1", "train.steps=2")
    shutil.rmtree(RUN)
    mirror_uri = (project / "mirror").as_uri()
    assert tiltyard.evaluate(mirror_uri) == expected
    expect_success(*RESUME, "--from", f"{mirror_uri}@1", f"mirror={project / 'other'}")
    expect_success(*RESUME)
    assert read_rows(RUN, "turns") == read_rows(Path("runs/c-from-1"), "turns")
    shutil.rmtree(RUN)
    shutil.rmtree("mirror")
    assert tiltyard.evaluate("runs/c-from-1")["step"] == 2


@with_adapters
def test_an_adapter_may_move(expect_success):
    Path("start").rename("moved")
    expect_success(*RESUME, "policies.main.start=moved")
    assert read_run_info(RUN)["attempts"][1]["changes"] == ["train.steps was 1 and is now 2"]


@with_adapters
def test_a_finished_run_notices_a_changed_adapter_but_plays_its_own_copy(
    expect_refusal, expect_success, project
):
    expected = tiltyard.evaluate(RUN)
    save_adapter("rival", alpha=4096)
    assert "rival has changed" in expect_refusal("train", "c.toml")
    assert tiltyard.evaluate(RUN) == expected
    assert tiltyard.evaluate(RUN, {"players.hider": "adapter:rival"}) != expected

    expect_success(*RESUME, "--accept-changes")
    copies = {path.read_bytes() for path in RUN.glob("input_adapters/*/*.safetensors")}
    assert copies == {path.read_bytes() for path in project.glob("*/adapter_model.safetensors")}
    change_one_weight("start/adapter_model.safetensors")
    assert "start has changed" in expect_refusal(*RESUME, "--accept-changes")


def convert_to_format_1(adapter_digests):
    new_keys = {"config", "file_digests", "model_digests", "adapter_copies"}
    info = {key: value for key, value in read_run_info(RUN).items() if key not in new_keys}
    info |= {"format_version": 1, "adapters": adapter_digests}
    (RUN / "run.json").write_text(json.dumps(info))
    shutil.rmtree(RUN / "input_adapters", ignore_errors=True)
    shutil.rmtree("mirror")


def test_a_key_in_a_format_1_config_is_not_copied_to_run_json(expect_success):
    convert_to_format_1({})
    key = "sk-" + "q7Zx4Lm9Tb2Vw8Rk5Nc3" * 2
    replace_text(
        RUN / "config.toml", "[model.template_args]", f'[model.template_args]\na = "{key}"'
    )
    replace_text(RUN / "config.toml", "mirror = ", "# mirror = ")
    for arguments in (["train.steps=2"], ["train.steps=3", "model.template_args.a=1"]):
        expect_success("train", RUN, *arguments, "--accept-changes")
        assert key not in (RUN / "run.json").read_text()


def test_format_1_notices_an_edited_alpha(expect_refusal):
    convert_to_format_1({})
    replace_text(RUN / "config.toml", "alpha = 32.0", "alpha = 128.0")
    assert "alpha was 32.0 and is now 128.0" in expect_refusal("train", RUN, "train.steps=2")


@with_adapters
def test_format_1_notices_a_changed_adapter_and_otherwise_copies_it(command, expect_success):
    convert_to_format_1(hash_format_1_adapters(load_run_spec("c.toml")))
    shutil.copytree("rival", "backup")
    change_one_weight("rival/adapter_model.safetensors")
    assert "rival has changed" in command("train", RUN).stderr
    shutil.copytree("backup", "rival", dirs_exist_ok=True)
    expect_success("train", RUN)
    assert len(list(RUN.glob("input_adapters/*"))) == 2
