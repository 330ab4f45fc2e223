"""A game's resources in a worker, and in `tiltyard play`."""

import asyncio
from dataclasses import replace

import pytest

from support.playing import make_worker
from support.runs import make_run_spec
from tiltyard import RunError
from tiltyard.console.interactive_play import play_episode
from tiltyard.envs import resources
from tiltyard.specs.group_spec import build_fixed_specs


def play_suites(run_spec):
    """Open a worker, play every suite and close the worker. Return the episodes' statuses."""

    async def main():
        worker = make_worker(run_spec)
        await worker.open()
        group_specs = [
            spec
            for suite in run_spec.suites.values()
            for spec in build_fixed_specs(suite.game_spec, "e", "eval", 2)
        ]
        groups = await asyncio.gather(
            *(worker.run_group(replace(spec, size=2)) for spec in group_specs)
        )
        await worker.close()
        return [episode.status for group in groups for episode in group.episodes]

    return asyncio.run(main())


def test_resources_are_entered_once_per_set_of_options_and_exited_on_close(model_dir, tmp_path):
    first_log, second_log = tmp_path / "one", tmp_path / "two"
    suites = {
        "same": {"players": {"guesser": "random"}},
        "other": {"options": {"event_log": str(second_log)}},
    }
    run_spec = make_run_spec(
        model_dir, "Ladder", game__options__event_log=str(first_log), eval__suites=suites
    )
    assert play_suites(run_spec) == ["ok"] * 12
    assert first_log.read_text() == second_log.read_text() == "enter\nleave\n"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("fail to enter", r"(?s)Ladder.resources\(\) failed.*ConnectionError: nobody is home"),
        ("never enter", r"not ready within rollout.timeout_seconds \(1\)"),
    ],
)
def test_a_failure_to_enter_ends_the_run_and_exits_the_other_resources(
    model_dir, tmp_path, fault, message
):
    run_spec = make_run_spec(
        model_dir,
        "Ladder",
        game__options__event_log=str(tmp_path / "event_log"),
        eval__suites__bad={"options": {"fault": fault}},
        rollout__timeout_seconds=1,
    )
    with pytest.raises(RunError, match=message):
        play_suites(run_spec)
    assert (tmp_path / "event_log").read_text() == "enter\nleave\n"


@pytest.mark.parametrize(
    ("fault", "warning"), [("fail to leave", "nobody is home"), ("never leave", "took over 0.1 s")]
)
def test_a_failure_to_exit_is_a_warning(model_dir, monkeypatch, caplog, fault, warning):
    monkeypatch.setattr(resources, "EXIT_TIMEOUT_SECONDS", 0.1)
    assert play_suites(make_run_spec(model_dir, "Ladder", game__options__fault=fault)) == ["ok"] * 4
    assert warning in caplog.text


def test_a_failure_in_mid_group_is_no_reward_even_if_the_game_scores_it(model_dir):
    with pytest.raises(RunError, match="the connection was lost"):
        play_suites(make_run_spec(model_dir, "BrokenConnection"))


def test_the_enumeration_gets_the_resources(model_dir):
    worker = make_worker(
        make_run_spec(model_dir, "ResourceStake", players={"even": "random", "odd": "random"})
    )
    assert asyncio.run(worker.compute_exploitability("default", None)).value == pytest.approx(3 / 4)


def test_play_enters_and_exits_the_resources_or_reports_the_failure(model_dir, tmp_path, capsys):
    def watch_episode(**options):
        play_episode(make_run_spec(model_dir, "Ladder", game__options=options), None, {}, None, 0)

    watch_episode(event_log=str(tmp_path / "event_log"))
    assert "Returns: caller" in capsys.readouterr().out
    assert (tmp_path / "event_log").read_text() == "enter\nleave\n"
    with pytest.raises(RunError, match="nobody is home"):
        watch_episode(fault="fail to enter")
