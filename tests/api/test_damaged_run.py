"""After damage to one file of a run, each command gives the intact run's result or names it."""

import itertools
import json
import os
import random
import re
import shutil

import pytest

import tiltyard
from support.runs import ROOT, make_config, read_log, read_rows
from tiltyard.analysis.health import diagnose_run
from tiltyard.analysis.run_reader import RunReader
from tiltyard.records.atomic_files import read_files
from tiltyard.records.recorder import Recorder
from tiltyard.records.run_directory import RunDirectory

FIXTURE = ROOT / "tests/fixtures/release_805d91d"
SEED = 0
# Each case runs this many of the commands that load a model. Raise it to 5 to run all.
SAMPLED_COMMAND_COUNT = 2
FILE_PATTERNS = [
    "run.json",
    "config.toml",
    "code/**/*.py",
    "tokenizer/*",
    "metrics.jsonl",
    "evals.jsonl",
    "episodes/*",
    "turns/*",
    "adapters/main/1/*",  # Only evaluated.
    "adapters/main/3/*",  # Played by the next step.
    "adapters/main/4/*.json",
    "adapters/main/4/*.safetensors",
    "checkpoints/2/*",
    "checkpoints/4/manifest.json",
    "checkpoints/4/optimizer.pt",
]
DAMAGE_KINDS = ["cut", "emptied", "deleted"]


class Weights(list):
    """Batching changes the rounding, so two trainings agree only approximately."""

    def __eq__(self, other):
        return list(self) == pytest.approx(list(other), abs=1e-4)


@pytest.fixture(scope="module")
def intact_run(tmp_path_factory):
    config = make_config(
        FIXTURE / "model",
        f"{FIXTURE}/run/code/pennies.py:Pennies",
        model__context=64,
        policies={"main": {"rank": 2, "targets": ["v_proj"]}},
        train={"steps": 4, "groups_per_step": 2, "learning_rate": 0.03, "entropy": 0.1},
        train__checkpoint_every=2,
        train__keep_checkpoints=2,
        eval={"every": 1, "episodes": 2, "baselines": []},
    )
    return tiltyard.train(config, run_dir=tmp_path_factory.mktemp("intact"), quiet=True).run_dir


@pytest.fixture
def run_dir(intact_run, tmp_path):
    return shutil.copytree(intact_run, tmp_path / "run")


def damage_file(path, kind, rng):
    data = path.read_bytes()
    if kind == "deleted":
        path.unlink()
    else:
        path.write_bytes(data[: rng.randrange(1, len(data) - 1) if kind == "cut" else 0])


def read_weights(run_dir, version):
    layers = RunDirectory(run_dir).load_weights(["main"], version)["main"].layers
    return Weights(float(value) for pair in layers.values() for m in pair for value in m.flat)


def read_training_result(run_dir):
    return (
        read_weights(run_dir, 5),
        [row["step"] for row in read_log(run_dir)],
        sorted(row["step"] for row in read_log(run_dir, "evals.jsonl")),
    )


def read_history(run_dir):
    """Return what the dashboard and the report are built from."""
    reader = RunReader(run_dir)
    counts = reader.query("SELECT count(*), (SELECT count(*) FROM turns) FROM episodes")
    return reader.config, reader.recent_rows, reader.evaluations, counts


def list_commands(run_dir):
    """Return each command's arguments, and a function from its stdout to its result.

    The resume is last, as it modifies the run.
    """
    export, fork = run_dir.with_name("export"), run_dir.with_name("fork")
    return {
        "export": (["export", run_dir, export], lambda _: read_files(export)),
        "eval": (["eval", run_dir, "--json"], json.loads),
        "play": (["play", run_dir, "--watch", "--seed", 1], str),
        "tournament": (["tournament", run_dir, "--versions", 2, "--json"], json.loads),
        "fork": (
            ["train", "--from", f"{run_dir}@4", "train.steps=5", "--run-dir", fork],
            lambda _: read_training_result(fork),
        ),
        "resume": (["train", run_dir, "train.steps=5"], lambda _: read_training_result(run_dir)),
    }


@pytest.mark.slow
def test_each_command_is_right_or_names_the_damaged_file(command, caplog, intact_run, tmp_path):
    def run_command(name):
        """Return the result, which is None if the command failed, and its messages."""
        caplog.clear()
        arguments, read_result = commands[name]
        # A copy of a run whose code differs is not trusted.
        outcome = command(*arguments, *([] if name == "export" else ["--trust"]))
        result = read_result(outcome.stdout) if outcome.exit_code == 0 else None
        return result, outcome.stderr + caplog.text

    rng, run_dir = random.Random(SEED), shutil.copytree(intact_run, tmp_path / "case/run")
    commands, expected_history = list_commands(run_dir), read_history(run_dir)
    expected = {name: run_command(name)[0] for name in commands}
    assert all(expected.values())
    failures = []
    for pattern, kind in itertools.product(FILE_PATTERNS, DAMAGE_KINDS):
        shutil.rmtree(run_dir.parent)
        shutil.copytree(intact_run, run_dir)
        path = rng.choice(sorted(run_dir.glob(pattern)))
        damage_file(path, kind, rng)
        file_name = str(path.relative_to(run_dir))
        try:
            history, messages = read_history(run_dir), str(diagnose_run(RunReader(run_dir)))
        except tiltyard.InputError as error:
            history, messages = None, str(error)
        if history != expected_history and file_name not in messages:
            failures.append((file_name, kind, "report", messages))
        sampled_names = {"export", *rng.sample(list(commands)[1:], SAMPLED_COMMAND_COUNT)}
        for name in (name for name in commands if name in sampled_names):
            result, messages = run_command(name)
            if result != expected[name] and file_name not in messages:
                failures.append((file_name, kind, name, messages))
            if result and name in ("fork", "resume"):  # A warning excuses no wrong weights.
                assert result[0] == expected[name][0], (file_name, kind, name)
    assert not failures, "\n".join(map(str, failures))


@pytest.mark.parametrize("name", ["checkpoints/4/manifest.json", "adapters/main/4/*.safetensors"])
def test_the_error_names_an_intact_checkpoint_that_works(run_dir, intact_run, tmp_path, name):
    damage_file(*run_dir.glob(name), "cut", random.Random(SEED))
    with pytest.raises(tiltyard.InputError, match="last intact checkpoint is") as error_info:
        tiltyard.export(run_dir, tmp_path / "export")
    assert not (tmp_path / "export").exists()
    source = re.search(r"checkpoint is (\S+):", str(error_info.value))[1]
    assert source == f"{run_dir}@2"
    assert tiltyard.evaluate(source)["step"] == 2
    fork = tiltyard.train(fork_from=source, run_dir=tmp_path / "fork", quiet=True).run_dir
    assert read_weights(fork, 4) == read_weights(intact_run, 4)


@pytest.mark.parametrize(("damaged_step", "intact_step"), [(2, 4), (4, 2)])
def test_a_damaged_manifest_in_a_mirror_blocks_only_its_own_step(
    run_dir, tmp_path, damaged_step, intact_step
):
    mirror, name = tmp_path / "mirror", f"checkpoints/{damaged_step}/manifest.json"
    tiltyard.train(run_dir, {"mirror": str(mirror)}, quiet=True)
    (mirror / name).write_text("{")
    export = tiltyard.export(f"{mirror.as_uri()}@{intact_step}", tmp_path / "export")
    expected = read_files(run_dir / f"adapters/main/{intact_step}")
    assert read_files(export)["adapter_model.safetensors"] == expected["adapter_model.safetensors"]
    if damaged_step == 4:
        with pytest.raises(tiltyard.InputError, match=name):
            tiltyard.train(run_dir, run_dir=tmp_path / "new", quiet=True)
    tiltyard.train(run_dir, quiet=True)
    assert (mirror / name).read_bytes() == (run_dir / name).read_bytes()


@pytest.mark.parametrize("kind", ["emptied", "deleted"])
def test_the_error_for_a_lost_run_json_gives_a_replacement_that_works(run_dir, intact_run, kind):
    damage_file(run_dir / "run.json", kind, random.Random(SEED))
    with pytest.raises(tiltyard.InputError, match="Restore") as error_info:
        tiltyard.train(run_dir)
    (run_dir / "run.json").write_text(re.search(r"\{.*\}", str(error_info.value))[0])
    assert tiltyard.export(run_dir, run_dir.with_name("export")).is_dir()
    tiltyard.train(run_dir, {"train.steps": 5}, accept_changes=True, trust=True, quiet=True)
    assert [row["step"] for row in read_log(run_dir)] == [1, 2, 3, 4, 5]
    assert read_weights(run_dir, 4) == read_weights(intact_run, 4)


def test_one_flipped_bit_in_an_adapter_is_found(run_dir, tmp_path):
    path = run_dir / "adapters/main/4/adapter_model.safetensors"
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(tiltyard.InputError, match="safetensors differs from its checksum"):
        tiltyard.export(run_dir, tmp_path / "export")


def test_a_cut_log_stops_a_resume_and_a_fork_keeps_its_complete_rows(run_dir, tmp_path, caplog):
    log_path = run_dir / "metrics.jsonl"
    log_path.write_bytes(b"".join(log_path.read_bytes().splitlines(keepends=True)[:3])[:-9])
    before = read_files(run_dir)
    with pytest.raises(tiltyard.InputError, match=r"metrics.jsonl has \d+ of its \d+ bytes"):
        tiltyard.train(run_dir, {"train.steps": 5}, quiet=True)
    assert read_files(run_dir) == before
    fork = tmp_path / "fork"
    tiltyard.train(None, {"train.steps": 5}, fork_from=f"{run_dir}@4", run_dir=fork, quiet=True)
    assert [row["step"] for row in read_log(fork)] == [1, 2, 5]
    assert "metrics.jsonl has" in caplog.text


def test_a_log_that_is_truncated_during_training_is_named(tmp_path, caplog):
    recorder = Recorder(RunDirectory(tmp_path))
    for step in (1, 2, 3):
        recorder.add_row("metrics.jsonl", {"step": step})
        if step == 2:
            os.truncate(tmp_path / "metrics.jsonl", 15)
    assert "metrics.jsonl was truncated from 24 to 15 bytes" in caplog.text
    assert read_log(tmp_path) == [{"step": 1}, {"step": 3}]


def test_a_deleted_record_file_is_named_and_its_name_is_not_reused(run_dir, caplog):
    path = max(run_dir.glob("episodes/*"))
    path.unlink()
    tiltyard.train(run_dir, {"train.steps": 5}, quiet=True)
    assert f"episodes/{path.name} is missing" in caplog.text
    assert RunReader(run_dir).find_damage() == {f"episodes/{path.name}": "is missing"}
    assert read_rows(run_dir, "episodes")[-1]["step"] == 5


@pytest.mark.parametrize("name", ["checkpoints", "checkpoints/4"])
def test_a_finished_run_without_its_checkpoint_does_not_start_again(run_dir, name):
    shutil.rmtree(run_dir / name)
    before = read_files(run_dir)
    for call in (tiltyard.train, tiltyard.evaluate):
        with pytest.raises(tiltyard.InputError, match="is damaged: checkpoints/"):
            call(run_dir)
    assert read_files(run_dir) == before


@pytest.mark.parametrize(
    "name",
    [
        "adapters/main/6/adapter_model.safetensors",
        "adapters/main/0/adapter_config.json",
        "checkpoints/6/optimizer.pt",
        "evals.jsonl",
    ],
)
def test_damage_to_a_run_of_format_1_is_named_without_checksums(tmp_path, name):
    run_dir = shutil.copytree(FIXTURE / "run", tmp_path / "run")
    config = run_dir / "config.toml"
    config.write_text(config.read_text().replace("/tmp/tiltyard-fixture", str(FIXTURE)))
    damage_file(run_dir / name, "cut", random.Random(SEED))
    with pytest.raises(tiltyard.InputError, match=f"is damaged: {name}"):
        tiltyard.train(run_dir, {"cluster.kind": "process"}, quiet=True, trust=True)
