import os
import signal
import subprocess
import sys
import time

import pytest

import tiltyard
from support import faulty_game
from support.faulty_game import GROUPS_PER_STEP, LAST_STEP
from support.runs import make_config, start_command, wait_until, write_config
from tiltyard.analysis.health import diagnose_run
from tiltyard.analysis.run_reader import RunReader
from tiltyard.records.arrow import PackedGroup
from tiltyard.records.checkpoints import begin_attempt
from tiltyard.records.episodes import Episode, Group, Turn
from tiltyard.records.recorder import Recorder
from tiltyard.records.run_directory import RunDirectory

HOUR_SECONDS = 3600


def make_faulty_config(model_dir, **overrides):
    return make_config(
        model_dir,
        f"{faulty_game.__file__}:FaultyGame",
        players={"picker": "policy:picker", "talker": "policy:talker"},
        rollout={"group_size": 8, "max_staleness": 0},
        train__groups_per_step=GROUPS_PER_STEP,
        train__learning_rate=1e-4,
        **overrides,
    )


@pytest.mark.slow
def test_each_warning_fires_on_a_run_that_has_its_fault(model_dir, tmp_path):
    directory, log_path = tmp_path / "run", tmp_path / "log"
    settings = make_faulty_config(
        model_dir,
        game__options={"is_faulty": True, "metrics_file": str(directory / "metrics.jsonl")},
        players__picker={"use": "policy:picker", "temperature": 0.25},
        policies__picker={"learning_rate": 0.02},
        train__steps=999,
        train__checkpoint_every=LAST_STEP,
    )
    config = write_config(tmp_path / "config.toml", settings)
    process = start_command("train", config, "--run-dir", directory, log=log_path)
    try:
        wait_until(process, (directory / f"checkpoints/{LAST_STEP}").exists)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    run = RunReader(directory)
    findings = {finding.title: finding for finding in diagnose_run(run, time.time() + HOUR_SECONDS)}
    assert findings.keys() == {
        "The entropy of picker has collapsed",
        "picker never tries a legal move",
        "The groups of picker carry no signal",
        "The replies of talker are cut off",
        "talker makes illegal moves",
        "Episodes are dropped: crash",
        "The sampler and the learner disagree about talker",
        "The learner is starved",
        "The run has gone silent",
    }
    assert "silent" not in {finding.key for finding in diagnose_run(run, run.modified_time + 60)}
    dropped, untried = (
        findings["Episodes are dropped: crash"],
        findings["picker never tries a legal move"],
    )
    assert f"lost {run.metrics['dropped/crash'].values.sum():.0f}, the last at step 3" in str(
        dropped
    )
    assert "in inject_faults" in dropped.detail
    assert "ValueError: an <b>injected</b> fault" in dropped.detail
    assert untried.evidence == "picker never chose 'tails' in its last 320 chances."
    assert f"warning: {untried}" in log_path.read_text()
    assert "replies of talker were cut off" in log_path.read_text()
    assert "turns of talker as illegal" in log_path.read_text()
    assert f"To watch it: tiltyard dashboard {directory}\n" in log_path.read_text()


@pytest.mark.slow
def test_no_warning_fires_on_the_same_game_without_faults(model_dir, tmp_path):
    tiltyard.train(make_faulty_config(model_dir, train__steps=10), run_dir=tmp_path, quiet=True)
    # How long a tiny learner waits depends on the machine. Another test covers that threshold.
    assert get_finding_keys(tmp_path, time.time() + HOUR_SECONDS) - {"starved"} == set()


def get_finding_keys(directory, now=None):
    return {finding.key for finding in diagnose_run(RunReader(directory), now)}


HEALTHY_ROW = {
    "updates/main": 1,
    "skipped/main": 0,
    "signal/main": 0.11,
    "entropy/main": 0.06,
    "text_entropy/main": 0.06,
    "gap_mean/main": 0.09,
    "turns/solo": 5,
    "cut_off/solo": 0.09,
    "illegal/solo": 0.09,
    "seconds/waiting": 7,
    "seconds/step": 10,
}


def write_metrics(directory, rows):
    run = RunDirectory(directory)
    begin_attempt(run)
    recorder = Recorder(run)
    for step, row in enumerate(rows, start=1):
        recorder.add_row("metrics.jsonl", {"step": step, **HEALTHY_ROW, **row})
    return recorder


@pytest.mark.parametrize(
    ("key", "fault"),
    [
        ("entropy_collapse", {"entropy/main": 0.04}),
        ("entropy_collapse", {"text_entropy/main": 0.04}),
        ("no_signal", {"signal/main": 0.09}),
        ("cut_off", {"cut_off/solo": 0.11}),
        ("illegal", {"illegal/solo": 0.11}),
        ("reasoning_overrun", {"reasoning_overrun/solo": 0.11}),
        ("gap", {"gap_mean/main": 0.11}),
        ("not_finite", {"skipped/main": 1}),
        ("starved", {"seconds/waiting": 8}),
    ],
)
def test_a_warning_fires_just_past_its_threshold_and_clears_with_its_fault(tmp_path, key, fault):
    write_metrics(tmp_path / "faulty", [{}] * 10 + [fault] * 10)
    write_metrics(tmp_path / "recovered", [fault] * 10 + [{}] * 10)
    assert get_finding_keys(tmp_path / "faulty") == {key}
    assert get_finding_keys(tmp_path / "recovered") == set()


def test_trends_are_not_checked_before_step_ten(tmp_path):
    write_metrics(tmp_path, [{"entropy/main": 0, "signal/main": 0, "seconds/waiting": 10}] * 9)
    assert get_finding_keys(tmp_path) == set()


def test_a_run_is_stalled_after_ten_minutes_or_five_step_durations(tmp_path):
    for name, rows, timeout_seconds in [("new", [], 600), ("slow", [{"seconds/step": 1000}], 5000)]:
        write_metrics(tmp_path / name, rows)
        modified_time = RunReader(tmp_path / name).modified_time
        assert get_finding_keys(tmp_path / name, modified_time + timeout_seconds - 1) == set()
        assert get_finding_keys(tmp_path / name, modified_time + timeout_seconds + 1) == {"silent"}


def test_a_failed_run_shows_its_error(tmp_path):
    RunDirectory(tmp_path).update_info(state="failed", error="The disk is full.")
    [finding] = diagnose_run(RunReader(tmp_path), time.time() + HOUR_SECONDS)
    assert (finding.key, finding.detail) == ("failed", "The disk is full.")


def test_a_drop_in_an_evaluation_is_shown_before_and_after_its_traceback_is_on_disk(tmp_path):
    recorder = write_metrics(tmp_path, [{}])
    episode = Episode("eval-1", "g", 1, "eval", "game", 1, status="timeout", error="in wait")
    recorder.add_group(PackedGroup.pack(Group((episode,), ())), {}, keep_turns=True)
    recorder.add_row("evals.jsonl", {"step": 1, "suite": "default", "dropped/timeout": 1})
    [finding] = diagnose_run(RunReader(tmp_path))
    assert "rollout.timeout_seconds" in finding.fix
    assert "not in the records yet" in finding.detail
    recorder.flush()
    assert [finding.detail for finding in diagnose_run(RunReader(tmp_path))] == ["in wait"]


def test_each_distinct_error_is_shown(tmp_path):
    recorder = write_metrics(tmp_path, [{"dropped/crash": 3}])
    episodes = tuple(
        Episode(f"e{index}", "g", 1, "train", "game", 0, status="crash", error=error)
        for index, error in enumerate(["No judge.", "No card 1.", "No card 2."])
    )
    recorder.add_group(PackedGroup.pack(Group(episodes, ())), {}, keep_turns=True)
    recorder.flush()
    [finding] = diagnose_run(RunReader(tmp_path))
    assert finding.detail == "No card 2.\n\nNo judge."


def test_drops_of_evaluation_baselines_are_counted(tmp_path):
    drops = {"dropped/crash": 1, "dropped/base/crash": 2, "dropped/blind/timeout": 4}
    write_metrics(tmp_path, [{}]).add_row("evals.jsonl", {"step": 1, "suite": "default", **drops})
    assert {finding.title: finding.evidence for finding in diagnose_run(RunReader(tmp_path))} == {
        "Episodes are dropped: crash": "The run has lost 3, the last at step 1.",
        "Episodes are dropped: timeout": "The run has lost 4, the last at step 1.",
    }


@pytest.mark.parametrize(
    ("player", "split", "turn_count", "expected"),
    [
        ("policy:main", "train", 300, {"never_tried"}),
        ("policy:main", "train", 299, set()),
        ("policy:main", "eval", 300, set()),
        ("script:stubborn", "train", 300, set()),
    ],
)
def test_only_a_policy_in_training_must_try_every_move(
    tmp_path, player, split, turn_count, expected
):
    recorder = write_metrics(tmp_path, [{}] * 10)
    moves = {"choices": ("stay", "'); DROP TABLE turns; --"), "reply": "stay"}
    recorded_turns = tuple(
        Turn("e", turn, "solo", turn, "solo", player, **moves) for turn in range(turn_count)
    )
    group = Group((Episode("e", "g", 10, split, "game", 0),), recorded_turns)
    recorder.add_group(PackedGroup.pack(group), {}, keep_turns=True)
    recorder.flush()
    assert get_finding_keys(tmp_path) == expected


def test_diagnosing_loads_neither_torch_nor_ray():
    program = "import sys, tiltyard.analysis.health; print({'torch', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
