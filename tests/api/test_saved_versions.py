"""Evaluated versions are kept, `RUN@STEP` reads them, and reading survives a live run's pruning."""

import errno
import json
import os
import pkgutil
import shutil
from unittest.mock import patch

import pytest

import tiltyard
from support.fake_runs import commit_step
from support.runs import ROOT, make_config, read_log
from tiltyard.records import integrity
from tiltyard.records.adapter import ADAPTER_WEIGHTS_FILE, Adapter
from tiltyard.records.atomic_files import read_files
from tiltyard.records.checkpoints import begin_attempt, prune_checkpoints
from tiltyard.records.recorder import Recorder
from tiltyard.records.run_directory import RunDirectory

FIXTURE = ROOT / "tests/fixtures/release_805d91d"
CONFIG = make_config(
    FIXTURE / "model",
    f"{FIXTURE}/run/code/pennies.py:Pennies",
    model__context=64,
    train={"steps": 7, "groups_per_step": 2, "learning_rate": 0.03, "entropy": 0.1},
    train__checkpoint_every=3,
    train__keep_checkpoints=1,
    eval={"every": 2, "episodes": 2, "baselines": []},
)


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("versions")
    config = CONFIG | {"mirror": f"{directory}/mirror"}
    return tiltyard.train(config, run_dir=directory / "run", quiet=True)


@pytest.fixture
def run_dir(finished_run, tmp_path):
    return shutil.copytree(finished_run.run_dir, tmp_path / "run")


def list_versions(run_dir):
    return sorted(version for version, _ in RunDirectory(run_dir).list_adapters())


def test_evaluated_versions_outlive_their_checkpoints_also_in_a_mirror_and_a_fork(
    finished_run, tmp_path
):
    run_dir = finished_run.run_dir
    assert list_versions(run_dir) == list_versions(run_dir.with_name("mirror")) == [0, 2, 4, 6, 7]
    tiltyard.train(
        None, {"train.steps": 10}, fork_from=f"{run_dir}@7", run_dir=tmp_path, quiet=True
    )
    assert list_versions(tmp_path) == [0, 2, 4, 6, 7, 8, 9, 10]


def test_eval_of_a_step_repeats_that_steps_evaluation(finished_run):
    values = {row["step"]: row["exploitability"] for row in finished_run.evaluations}
    assert values[2] != pytest.approx(values[7])
    for location in (finished_run.run_dir, finished_run.run_dir.with_name("mirror").as_uri()):
        report = tiltyard.evaluate(f"{location}@2")
        assert (report["step"], report["exploitability"]) == (2, pytest.approx(values[2]))


def test_export_and_play_take_the_weights_of_a_step(command, run_dir, tmp_path):
    expected = (run_dir / "adapters/main/2" / ADAPTER_WEIGHTS_FILE).read_bytes()
    export = tiltyard.export(f"{run_dir}@2", tmp_path / "export")
    assert (export / ADAPTER_WEIGHTS_FILE).read_bytes() == expected
    with patch("tiltyard.console.interactive_play.play_episode") as play_episode:
        assert command("play", f"{run_dir}@2", "--watch").exit_code == 0
    _, version, weights, *_ = play_episode.call_args.args
    weights["main"].save(tmp_path / "played")
    assert (version, (tmp_path / "played" / ADAPTER_WEIGHTS_FILE).read_bytes()) == (2, expected)


def test_a_directory_whose_name_ends_like_a_step_is_a_run(run_dir):
    assert tiltyard.evaluate(run_dir.rename(f"{run_dir}@2"))["step"] == 7


def test_a_step_without_weights_is_refused_with_those_that_exist(finished_run):
    with pytest.raises(tiltyard.InputError, match=r"no weights of step 3.*\[0, 2, 4, 6, 7\]"):
        tiltyard.evaluate(f"{finished_run.run_dir}@3")


def test_a_new_run_starts_from_an_evaluated_step_as_the_refused_fork_says(finished_run, tmp_path):
    source = f"{finished_run.run_dir}@2"
    with pytest.raises(tiltyard.InputError, match=f"`tiltyard export {source} DIR`"):
        tiltyard.train(fork_from=source, run_dir=tmp_path / "new")
    overrides = {"policies.main.start": str(tiltyard.export(source, tmp_path / "export"))}
    result = tiltyard.train(CONFIG, overrides | {"train.steps": 1}, run_dir=tmp_path / "new")
    expected = finished_run.evaluations[1]["exploitability"]
    assert result.evaluations[0]["exploitability"] == pytest.approx(expected)


def test_a_version_that_is_pruned_while_it_is_read_is_replaced_by_the_newer_one(
    tmp_path, monkeypatch
):
    run, load_adapter = RunDirectory(tmp_path), Adapter.load

    def prune_then_load(directory):
        if directory.name == "1":
            commit_step(run, 5)
            prune_checkpoints(run, keep_count=1)
        return load_adapter(directory)

    begin_attempt(run)
    commit_step(run, 1)
    monkeypatch.setattr(Adapter, "load", prune_then_load)
    assert integrity.load_version(run)[0] == 5


@pytest.mark.parametrize(
    ("arguments", "pruning_function"),
    [
        (["eval", "--json"], "tiltyard.specs.run_spec.resolve_run_spec"),
        (["tournament", "--json", "--versions", 2], "tiltyard.cluster.launch.launch_evaluator"),
        (["export", "out"], "tiltyard.lifecycle.export.write_export"),
    ],
)
def test_a_command_is_unaffected_if_its_versions_are_pruned_after_it_starts(
    command, run_dir, monkeypatch, arguments, pruning_function
):
    monkeypatch.chdir(run_dir.parent)
    expected = command(arguments[0], run_dir, *arguments[1:]).stdout
    shutil.rmtree("out", ignore_errors=True)
    function = pkgutil.resolve_name(pruning_function)

    def prune_then_call(*positional, **keywords):
        shutil.rmtree(run_dir / "adapters", ignore_errors=True)
        return function(*positional, **keywords)

    monkeypatch.setattr(pruning_function, prune_then_call)
    result = command(arguments[0], run_dir, *arguments[1:])
    assert (result.exit_code, result.stdout) == (0, expected)
    assert not (run_dir / "adapters").exists()


def test_export_fills_an_empty_mount_point_without_replacing_it(run_dir, tmp_path):
    (tmp_path / "mount/lost+found").mkdir(parents=True)
    inode = (tmp_path / "mount").stat().st_ino
    mount_point = tiltyard.export(run_dir, tmp_path / "mount")
    assert mount_point.stat().st_ino == inode
    assert read_files(mount_point) == read_files(tiltyard.export(run_dir, tmp_path / "new"))


def test_an_export_that_fills_the_disk_leaves_its_directory_empty(run_dir, tmp_path, monkeypatch):
    def fail_to_save(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "out").mkdir()
    monkeypatch.setattr(Adapter, "save", fail_to_save)
    with pytest.raises(tiltyard.RunError, match="No space left"):
        tiltyard.export(run_dir, tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    "name", ["tokenizer/notes.txt", "code/notes.txt", "adapters/main/7", "metrics.jsonl"]
)
def test_no_command_follows_a_link_out_of_a_run(command, run_dir, tmp_path, name):
    link, target = run_dir / name, tmp_path / "private"
    if link.exists():
        link.rename(target)
    else:
        target.write_text("private")
    link.symlink_to(target)
    for arguments in [
        ["export", run_dir, tmp_path / "out"],
        ["export", run_dir.as_uri(), tmp_path / "out"],
        ["eval", run_dir],
        ["train", "--from", f"{run_dir}@7", "--run-dir", tmp_path / "out", "--trust"],
        ["train", run_dir, "train.steps=8"],
    ]:
        result = command(*arguments)
        assert (result.exit_code, f"{link} is a symlink" in result.stderr) == (2, True), arguments
        assert not (tmp_path / "out").exists()


def test_a_report_is_not_written_through_a_link(run_dir, tmp_path):
    (run_dir / "report").symlink_to(tmp_path)
    with pytest.raises(tiltyard.InputError, match="report is a symlink"):
        tiltyard.report(run_dir)


def test_a_manifest_cannot_name_a_file_outside_its_run(run_dir):
    path = run_dir / "checkpoints/7/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"policies": ["../../other"]}))
    with pytest.raises(tiltyard.InputError, match="which is outside it"):
        tiltyard.evaluate(run_dir)


def test_a_directory_name_that_is_not_utf8_is_refused_in_one_line(command, run_dir, tmp_path):
    moved_run = run_dir.rename(tmp_path / os.fsdecode(b"caf\xe9"))
    for arguments in [
        ["train", "kuhn_poker", "--run-dir", moved_run / "new"],
        ["eval", moved_run],
        ["export", moved_run, tmp_path / "out"],
        ["report", moved_run],
    ]:
        result = command(*arguments)
        assert (result.exit_code, len(result.stderr.splitlines())) == (2, 1)
        assert r"caf\xe9" in result.stderr
        assert "not valid UTF-8" in result.stderr


def test_a_run_that_is_moved_away_writes_nothing_into_its_successor(tmp_path, monkeypatch):
    run_dir, mirror, add_row = tmp_path / "run", tmp_path / "mirror", Recorder.add_row

    def add_row_then_move(recorder, log_name, row):
        add_row(recorder, log_name, row)
        if (log_name, row["step"]) == ("metrics.jsonl", 4):
            run_dir.rename(tmp_path / "moved")
            successor = RunDirectory(run_dir)
            with successor.hold_writer_lock():
                begin_attempt(successor)
            successor_files.update(read_files(run_dir))

    successor_files = {}
    with monkeypatch.context() as context:
        context.setattr(Recorder, "add_row", add_row_then_move)
        with pytest.raises(tiltyard.RunError, match="was moved or deleted during training"):
            tiltyard.train(CONFIG, {"mirror": str(mirror)}, run_dir=run_dir, quiet=True)
    assert read_files(run_dir) == successor_files
    assert read_files(mirror).get("run.json") != successor_files["run.json"]
    tiltyard.train(tmp_path / "moved", quiet=True)
    assert [row["step"] for row in read_log(tmp_path / "moved")] == list(range(1, 8))


def test_a_metric_that_would_overflow_is_named(tmp_path):
    source = (FIXTURE / "run/code/pennies.py").read_text()
    game_path = tmp_path / "huge.py"
    game_path.write_text(source.replace("-payoff})", '-payoff}, metrics={"size": 1e308})'))
    config = CONFIG | {"game": {"name": f"{game_path}:Pennies"}}
    with pytest.raises(tiltyard.RunError, match=r"The metric size is 1e\+308"):
        tiltyard.train(config, {"eval.every": 0}, run_dir=tmp_path / "run", quiet=True)


def test_a_mirror_keeps_a_file_that_its_run_has_lost(tmp_path, caplog):
    run_dir, mirror = tmp_path / "run", tmp_path / "mirror"
    config = CONFIG | {"mirror": str(mirror)}
    tiltyard.train(config, {"train.steps": 4}, run_dir=run_dir, quiet=True)
    expected = read_files(mirror / "adapters/main/2")
    shutil.rmtree(run_dir / "adapters/main/2")
    tiltyard.train(run_dir, {"train.steps": 5}, quiet=True)
    assert "adapters/main/2/adapter_config.json is missing" in caplog.text
    assert read_files(mirror / "adapters/main/2") == expected != {}


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, "No space left on device"),
        Exception("No space left on device (os error 28)"),
    ],
)
def test_a_full_temporary_directory_is_named_in_one_line(command, run_dir, error):
    with patch("transformers.PreTrainedTokenizerBase.save_pretrained", side_effect=error):
        result = command("eval", run_dir)
    assert (result.exit_code, len(result.stderr.splitlines())) == (2, 1)
    assert "has no space left. Free some, or set TMPDIR" in result.stderr
