"""The temporary directories of Ray jobs, pinned revisions, and forks."""

import shutil

import pytest

import tiltyard
from support.fake_runs import WEIGHTS
from support.runs import make_config, read_log, read_run_info, write_config
from tiltyard.configs.loading import dump_config, load_config
from tiltyard.lifecycle.config_source import pin_model_revisions
from tiltyard.records.checkpoints import TrainingProgress, commit_checkpoint
from tiltyard.records.run_directory import RunDirectory


@pytest.fixture(autouse=True)
def isolate_home_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def trained_directory(model_dir, tmp_path_factory):
    """A directory with `c.toml` and its finished run, `runs/c`."""
    directory = tmp_path_factory.mktemp("trained")
    config = write_config(directory / "c.toml", make_config(model_dir, train__checkpoint_every=3))
    tiltyard.train(config, run_dir=directory / "runs/c", quiet=True)
    return directory


def test_a_run_outlives_its_job_and_the_next_job_resumes_it(
    command, model_dir, tmp_path, monkeypatch
):
    def run_job(name, *arguments):
        job_directory = tmp_path / f"session/runtime_resources/working_dir_files/_ray_pkg_{name}"
        shutil.copytree(model_dir, job_directory / "model")
        write_config(job_directory / "c.toml", make_config("model"))
        with monkeypatch.context() as patch:
            patch.chdir(job_directory)
            result = command(*arguments)
        shutil.rmtree(job_directory)
        assert result.exit_code == 0, result.output
        return result.stdout

    run_dir = tmp_path / "home/tiltyard/runs/c"
    assert str(run_dir) in run_job("a", "train", "c.toml")
    assert "Resuming from step 4" in run_job("b", "train", "c.toml", "train.steps=5")
    run_job("c", "train", "runs/c", "train.steps=6")
    run_job("d", "export", "runs/c", "out")
    assert [row["step"] for row in read_log(run_dir)] == [1, 2, 3, 4, 5, 6]
    assert [attempt["changes"] for attempt in read_run_info(run_dir)["attempts"]] == [
        *([], ["train.steps was 4 and is now 5"], ["train.steps was 5 and is now 6"])
    ]
    assert (tmp_path / "home/tiltyard/out/adapter_config.json").exists()


@pytest.mark.parametrize(
    ("overrides", "revisions"),
    [
        ({}, ("aaa", "bbb")),
        ({"model.revision": "main"}, ("aaa", "bbb")),
        ({"model.revision": "v2", "models.judge.name": "org/other"}, ("v2", None)),
    ],
)
def test_a_run_keeps_its_model_commits_unless_the_config_sets_others(
    tmp_path, overrides, revisions
):
    run, config = (
        RunDirectory(tmp_path),
        make_config("org/base", models__judge={"name": "org/judge"}),
    )
    commits = {"model.revision": "aaa", "models.judge.revision": "bbb"}
    run.config.write_text(dump_config(load_config(config, commits).config))
    run.update_info(asked_revisions={"model": "main"})
    commit_checkpoint(run, TrainingProgress(), {0: WEIGHTS}, b"")
    pinned_config = pin_model_revisions(load_config(config, overrides), run)[0].config
    assert (pinned_config.model.revision, pinned_config.models["judge"].revision) == revisions


def test_a_fork_has_its_parents_history_and_does_not_modify_the_parent(
    command, trained_directory, tmp_path
):
    shutil.copytree(trained_directory, tmp_path, dirs_exist_ok=True)
    parent, child = tmp_path / "runs/c", tmp_path / "runs/c-from-3"
    before = {path: path.read_bytes() for path in parent.rglob("*") if path.is_file()}
    for steps in (5, 6):
        result = command("train", "--from", "runs/c@3", "seed=1", f"train.steps={steps}")
        assert result.exit_code == 0, result.output
    assert [row["step"] for row in read_log(child)] == [1, 2, 3, 4, 5, 6]
    assert [attempt["from_step"] for attempt in read_run_info(child)["attempts"]] == [3, 5]
    assert read_run_info(child)["id"] != read_run_info(parent)["id"]
    assert before == {path: path.read_bytes() for path in before}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["runs/c"], "Write RUN@STEP"),
        (["runs/c@1"], "checkpoints: [3, 4]"),
        (["runs/none@1", "c.toml"], "cannot be read as a run"),
        (["runs/c@3", "--run-dir", "runs/c"], "not a fork of"),
        (["runs/c@3", "policies.main.rank=2"], "policies.main.rank was"),
    ],
)
def test_an_invalid_fork_is_rejected_with_its_cause(
    command, trained_directory, tmp_path, arguments, message
):
    shutil.copytree(trained_directory, tmp_path, dirs_exist_ok=True)
    result = command("train", "--from", *arguments)
    assert result.exit_code == 2
    assert message in result.stderr
