"""A run on Ray is killed, stopped or loses a learner, and ends as one in a single process does."""

import os
import signal

import psutil
import pytest

import tiltyard
from support.resume import (
    assert_same_run,
    assert_stopped_with_checkpoint,
    train_in_process,
    write_resume_config,
)
from support.runs import (
    make_config,
    read_log,
    read_run_info,
    start_command,
    wait_for_exit,
    wait_for_step,
)

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def config(model_dir, tmp_path_factory):
    return write_resume_config(model_dir, tmp_path_factory.mktemp("config"))


@pytest.fixture(scope="module")
def reference_run(config, tmp_path_factory):
    return train_in_process(config, tmp_path_factory.mktemp("reference"))


def start_on_ray(config, run_dir, *overrides, **options):
    """Start `tiltyard train`, with its output in the file `log` next to `run_dir`."""
    arguments = (config, "cluster.kind=ray", *overrides, "--run-dir", run_dir)
    return start_command("train", *arguments, log=run_dir.with_name("log"), **options)


def find_descendants(process, command_part=""):
    descendants = psutil.Process(process.pid).children(recursive=True)
    return [child for child in descendants if command_part in " ".join(child.cmdline())]


@pytest.fixture(scope="module")
def killed_run(config, tmp_path_factory):
    """Kill a run's orchestrator, and return the run directory, its actors and all its processes."""
    run_dir = tmp_path_factory.mktemp("killed") / "run"
    process = start_on_ray(config, run_dir)
    wait_for_step(process, run_dir, 7)
    actors, descendants = find_descendants(process, "Actor"), find_descendants(process)
    process.kill()
    process.wait()
    return run_dir, actors, descendants


def test_a_killed_run_leaves_no_actor_and_resumes(config, killed_run, reference_run):
    run_dir, actors, _ = killed_run
    assert len(actors) == 2
    assert not wait_for_exit(actors)
    assert_same_run(train_in_process(config, run_dir), reference_run)
    assert len(read_run_info(run_dir)["attempts"]) == 2


def test_a_run_with_two_workers_and_a_lost_learner_returns_to_its_checkpoint(
    config, reference_run, tmp_path
):
    run_dir, event_log = tmp_path / "run", tmp_path / "events"
    overrides = ("learner.count=2", "rollout.workers=2", f"game.options.event_log={event_log}")
    process = start_on_ray(config, run_dir, *overrides)
    wait_for_step(process, run_dir, 10)
    _, learner = find_descendants(process, "LearnerActor")
    learner.kill()
    assert process.wait() == 0
    assert "goes back to its last checkpoint" in (tmp_path / "log").read_text()
    first, second = read_run_info(run_dir)["attempts"]
    assert first["from_step"] == 0 < second["from_step"]
    assert read_log(run_dir)[-1]["restarts"] == 1
    assert_same_run(run_dir, reference_run)
    # Each worker enters and exits the game's resources once, over both attempts.
    assert event_log.read_text().split() == ["enter"] * 2 + ["leave"] * 2


def test_a_live_run_is_locked_listens_on_loopback_and_checkpoints_on_ctrl_c(
    config, reference_run, tmp_path
):
    run_dir = tmp_path / "run"
    default_env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    process = start_on_ray(config, run_dir, env=default_env)
    wait_for_step(process, run_dir, 5)
    process.send_signal(signal.SIGSTOP)  # The run must not finish during these checks.
    try:
        with pytest.raises(tiltyard.InputError, match="Another process is training"):
            train_in_process(config, run_dir)
        descendants = find_descendants(process)
        hosts = {
            connection.laddr.ip
            for listener in (psutil.Process(process.pid), *descendants)
            for connection in listener.net_connections()
            if connection.status == "LISTEN"
        }
        assert hosts
        assert hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
        # That server is what would query cloud metadata services.
        assert not find_descendants(process, "dashboard.py")
    finally:
        process.send_signal(signal.SIGCONT)
        os.killpg(process.pid, signal.SIGINT)  # A terminal signals the whole process group.
        process.wait()
    assert process.returncode == 128 + signal.SIGINT
    assert not wait_for_exit(descendants)
    assert_stopped_with_checkpoint(run_dir, tmp_path / "log")
    assert_same_run(train_in_process(config, run_dir), reference_run)
    assert not (run_dir / "set_aside").exists()


def test_an_evaluation_on_ray_equals_one_in_a_single_process(model_dir, tmp_path):
    config = make_config(model_dir, eval={"every": 0, "episodes": 16, "blind_groups": 4})
    tiltyard.train(config, run_dir=tmp_path, quiet=True)
    actual, expected = (
        tiltyard.evaluate(tmp_path, {"cluster.kind": kind})["suites"]["default"]
        for kind in ("ray", "process")
    )
    assert {"vs_base/reward/first", "vs_blind/reward/first"} <= actual["results"].keys()
    assert actual["results"] == expected["results"]
    assert actual["exploitability"] == pytest.approx(expected["exploitability"], abs=1e-5)


def test_a_killed_run_leaves_no_ray_process(killed_run):
    """It comes last, because Ray's agents take a minute to exit after their cluster is killed."""
    assert not wait_for_exit(killed_run[2], timeout_seconds=120)
