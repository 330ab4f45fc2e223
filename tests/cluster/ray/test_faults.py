"""Workers that block, hang or die, on one private Ray cluster."""

import asyncio
import json
import logging
from dataclasses import dataclass
from logging.handlers import BufferingHandler

import pytest
import ray

import tiltyard
from support.runs import GAMES_FILE, make_config, make_run_spec, read_log, read_rows
from tiltyard.cluster.placement import plan_placement
from tiltyard.cluster.ray import managed_actor, replica_set
from tiltyard.cluster.ray.actors import WorkerActor
from tiltyard.cluster.ray.managed_actor import (
    ActorFailedError,
    ManagedActor,
    create_placement_group,
)
from tiltyard.cluster.ray.runtime import connect_to_ray
from tiltyard.specs.group_spec import build_training_specs

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("cluster")]

# Each process costs seconds to start, so one run has all of these faults, one per step.
FAULTS = ["block once", "freeze once", "die once", "block", "die"]
GROUP_COUNT, GROUP_SIZE = 3, 8

# After "die once", the first replacement fails to import the game, and the second hangs there.
FAULTY_IMPORT = """
MARKERS = Path({marker_directory!r})
if (MARKERS / "die once").exists():
    if create_marker(MARKERS / "import error"):
        import missing_module
    if create_marker(MARKERS / "import hang"):
        time.sleep(3600)
"""


@dataclass(frozen=True)
class StepOutcome:
    faulty_task: dict
    dropped_episodes: list[dict]
    restart_count: int
    metrics: dict


@pytest.fixture(scope="module")
def cluster():
    with connect_to_ray():
        yield


@pytest.fixture(scope="module")
def log_handler():
    handler = BufferingHandler(capacity=10**6)
    logging.getLogger("tiltyard").addHandler(handler)
    yield handler
    logging.getLogger("tiltyard").removeHandler(handler)


@pytest.fixture(scope="module")
def outcomes(cluster, log_handler, model_dir, tmp_path_factory):
    """Train through `FAULTS`, and return each fault's `StepOutcome`."""
    marker_directory, game_directory, run_dir = map(
        tmp_path_factory.mktemp, ("markers", "game", "run")
    )
    (game_file := game_directory / "faulty.py").write_text(
        GAMES_FILE.read_text() + FAULTY_IMPORT.format(marker_directory=str(marker_directory))
    )
    settings = {
        "game": f"{game_file}:FaultyTasks",
        "cluster": {"kind": "ray", "silence_seconds": 5},
        # Without staleness only one step plays at a time, so that no two faults coincide.
        "rollout": {"group_size": GROUP_SIZE, "max_staleness": 0, "block_seconds": 5},
        "train": {"steps": len(FAULTS), "groups_per_step": GROUP_COUNT, "entropy": 1},
    }
    run_spec = make_run_spec(model_dir, **settings)
    tasks = {
        fault: build_training_specs(run_spec.config, run_spec.game_specs, step)[0].task
        for step, fault in enumerate(FAULTS, start=1)
    }
    options = {
        "faults_by_task": {task["id"]: fault for fault, task in tasks.items()},
        "marker_directory": str(marker_directory),
    }
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(replica_set, "RETRY_SECONDS", 0)
        monkeypatch.setattr(managed_actor, "LOAD_TIMEOUT_FACTOR", 4)
        tiltyard.train(make_config(model_dir, **settings, game__options=options), run_dir=run_dir)

    episodes, outcomes, previous_restart_count = read_rows(run_dir, "episodes"), {}, 0
    assert len({episode["episode_id"] for episode in episodes}) == len(episodes)
    assert len(episodes) == len(FAULTS) * GROUP_COUNT * GROUP_SIZE
    for fault, row in zip(FAULTS, read_log(run_dir), strict=True):
        dropped = [e for e in episodes if e["step"] == row["step"] and e["status"] != "ok"]
        restart_count = row["restarts"] - previous_restart_count
        outcomes[fault] = StepOutcome(tasks[fault], dropped, restart_count, row)
        previous_restart_count = row["restarts"]
    return outcomes


@pytest.fixture
def log_text(outcomes, log_handler):
    return "\n".join(record.getMessage() for record in log_handler.buffer)


def test_an_episode_that_blocks_the_loop_is_named_and_dropped_alone(outcomes, log_text):
    outcome = outcomes["block once"]
    [episode] = outcome.dropped_episodes
    assert episode["status"] == "blocked"
    assert "in block_event_loop" in episode["error"]
    assert f"{episode['episode_id']} blocked the event loop" in log_text
    assert (outcome.metrics["dropped/blocked"], outcome.restart_count) == (1, 1)


def test_the_episodes_of_a_frozen_worker_are_played_again(outcomes, log_text):
    outcome = outcomes["freeze once"]
    assert (outcome.dropped_episodes, outcome.restart_count) == ([], 1)
    assert "no sign of life for 5 s" in log_text


def test_a_dead_worker_is_replaced_until_a_replacement_starts(outcomes, log_text):
    outcome = outcomes["die once"]
    assert (outcome.dropped_episodes, outcome.restart_count) == ([], 3)
    for message in ("A worker died", "did not start", "missing_module", "no sign of life for 20 s"):
        assert message in log_text


@pytest.mark.parametrize(
    ("fault", "restart_count", "message"),
    [("block", 2, "in block_event_loop"), ("die", 3, "Three workers died")],
)
def test_a_task_that_always_fails_costs_its_group_and_not_the_run(
    outcomes, fault, restart_count, message
):
    outcome = outcomes[fault]
    tasks = [json.loads(episode["task"]) for episode in outcome.dropped_episodes]
    assert tasks == [outcome.faulty_task] * GROUP_SIZE
    assert message in outcome.dropped_episodes[0]["error"]
    assert outcome.restart_count == restart_count


def test_a_kill_by_rays_memory_monitor_counts_as_a_crash(model_dir):
    run_spec = make_run_spec(model_dir)
    actor_spec = plan_placement(run_spec, [{"CPU": 2}]).workers
    group = create_placement_group(actor_spec, 1)

    async def raise_out_of_memory():
        raise ray.exceptions.OutOfMemoryError("the node is low on memory")

    async def main():
        actor = ManagedActor(WorkerActor, actor_spec, run_spec.config, None, group)
        await actor.wait_unless_failed(raise_out_of_memory())

    with pytest.raises(ActorFailedError, match="low on memory") as caught:
        asyncio.run(main())
    ray.util.remove_placement_group(group)
    assert caught.value.has_crashed


def test_weights_that_break_every_replacement_end_the_run_and_are_not_checkpointed(
    model_dir, tmp_path, monkeypatch
):
    monkeypatch.setattr(replica_set, "MAX_RESTARTS", 1)
    config = make_config(model_dir, train__learning_rate=1e30, rollout__max_staleness=0)
    with pytest.raises(tiltyard.RunError, match=r"replaced 1 times.*Lower train.learning_rate"):
        tiltyard.train(config, {"cluster.kind": "ray"}, run_dir=tmp_path)
    assert ray.is_initialized()
    assert (
        tiltyard.train(
            config, {"train.learning_rate": 1e-4}, run_dir=tmp_path, accept_changes=True
        ).step
        == 4
    )
    assert [row["learning_rate/main"] for row in read_log(tmp_path)] == [1e-4] * 4
