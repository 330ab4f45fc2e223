import json
import traceback
from collections import Counter

import pytest

from support.runs import make_run_spec
from tiltyard import RunError
from tiltyard.orchestrator.health import HealthMonitor
from tiltyard.records.episodes import Episode, Group
from tiltyard.records.results import GroupSummary
from tiltyard.specs.group_spec import build_training_specs


@pytest.fixture
def check_step(model_dir):
    run_spec = make_run_spec(model_dir)
    health, [group_spec, *_] = (
        HealthMonitor(run_spec.config),
        build_training_specs(run_spec.config, run_spec.game_specs, 1),
    )

    def check_step(step, statuses=("ok",) * 4, chosen=("bet", "check"), **row):
        episodes = tuple(
            Episode("e", "g", step, "train", "game", 0, status=status) for status in statuses
        )
        offered_counts = Counter({("first", "bet"): 50, ("first", "check"): 50})
        summary = GroupSummary(
            episodes, Counter(), offered_counts, Counter(("first", choice) for choice in chosen)
        )
        metrics = {
            f"{key}/main": value for key, value in ({"skipped": 0, "signal": 1} | row).items()
        }
        health.check_step([group_spec], [summary], {"step": step, **metrics})

    return check_step


def test_a_healthy_run_logs_no_warning(check_step, caplog):
    for step in range(1, 41):
        check_step(step, gap_mean=0.01)
    assert not caplog.text


def test_a_few_drops_are_logged_once_and_many_stop_the_run(check_step, caplog):
    for step in range(1, 101):
        check_step(step, ["crash", "ok", "ok", "ok"])
    assert caplog.text.count("was dropped (crash)") == 1
    with pytest.raises(RunError, match="26 of the last 100"):
        check_step(101, ["crash", "timeout", "ok", "ok"])


def test_only_a_persistent_logprob_mismatch_stops_the_run(check_step, caplog):
    for step, mismatch in enumerate([0.5, 0.5, 0.01, 0.5, 0.5], start=1):
        check_step(step, gap_mean=mismatch)
    check_step(6)
    assert caplog.text.count("above learner.max_gap") == 1
    with pytest.raises(RunError, match=r"above learner\.max_gap"):
        check_step(7, gap_mean=0.5)


def test_a_choice_that_is_never_sampled_is_named(check_step, caplog):
    for step in range(1, 11):
        check_step(step, chosen=["bet"])
    assert "first never chose 'check' in its last 500 chances" in caplog.text


def test_a_dropped_trunk_counts_for_all_of_its_branches(model_dir):
    run_spec = make_run_spec(model_dir, branching={"kind": "mid_game", "groups_per_trunk": 3})
    trunk = Episode("e", "g", 1, "train", "game", 0, status="crash")
    group_specs, summaries = (
        build_training_specs(run_spec.config, run_spec.game_specs, 1),
        [GroupSummary.from_group(Group((trunk,), ()))],
    )
    with pytest.raises(RunError, match="84 of the last 84"):
        HealthMonitor(run_spec.config).check_step(
            group_specs * 7, summaries * 7, {"step": 1, "skipped/main": 0}
        )


def test_ten_steps_with_almost_no_signal_are_logged_once(check_step, caplog):
    for step in range(1, 10):
        check_step(step, signal=0.05)
    assert not caplog.text
    for step in range(10, 30):
        check_step(step, signal=0.05)
    assert caplog.text.count("nearly every group gave main equal rewards") == 1


@pytest.mark.parametrize(
    ("row", "expected_text"),
    [
        ({"cut_off": 0.6}, "60% of the last 50 replies of main were cut off"),
        ({"illegal": 0.6}, "60% of the last 50 turns of main as illegal"),
        ({"reasoning_overrun": 0.6}, "In 60% of its last 50 turns, main was still reasoning"),
        ({"entropy": 0.01}, "the entropy of main was 0.010 nats a choice"),
    ],
)
def test_a_finding_of_the_health_page_is_logged_once(check_step, caplog, row, expected_text):
    for step in range(1, 21):
        check_step(step, turns=10, **row)
    [message] = caplog.messages
    assert expected_text in message


def test_a_starved_learner_is_logged_once(model_dir, caplog):
    health = HealthMonitor(make_run_spec(model_dir).config)
    row = {"signal/main": 1, "seconds/waiting": 9, "seconds/step": 10}
    for step in range(1, 21):
        health.check_step([], [], {"step": step, **row})
    [message] = caplog.messages
    assert "the learner waited for groups 90% of the time" in message


def raise_value_error(message):
    raise ValueError(message)


def log_crashes(model_dir, calls):
    """Log one crashed episode for each (function, argument) pair of `calls`."""
    health = HealthMonitor(make_run_spec(model_dir).config)
    for function, argument in calls:
        try:
            function(argument)
        except Exception:
            error = traceback.format_exc()
        episode = Episode("e", "g", 1, "train", "game", 0, status="crash", error=error)
        health.log_drops(GroupSummary.from_group(Group((episode,), ())))
    return health


def test_each_distinct_error_is_logged_once_with_its_count(model_dir, caplog):
    health = log_crashes(
        model_dir,
        [
            *((int, text) for text in ("one", "it's two", "three")),
            *((json.loads, "[" * depth) for depth in (1, 2)),
            (raise_value_error, "No judge."),
            (raise_value_error, "No deck."),
        ],
    )
    assert [message.splitlines()[-1] for message in caplog.messages] == [
        "ValueError: invalid literal for int() with base 10: 'one'",
        "json.decoder.JSONDecodeError: Expecting value: line 1 column 2 (char 1)",
        "ValueError: No judge.",
        "ValueError: No deck.",
    ]
    caplog.clear()
    health.log_error_counts()
    assert caplog.messages[0].startswith("Error 1 (crash: ValueError at test_health.py:")
    assert [message.split()[-2] for message in caplog.messages] == ["3", "2", "1", "1"]


def test_replies_in_error_messages_cannot_flood_the_log(model_dir, caplog):
    calls = [(raise_value_error, "bad move " + "x" * length) for length in range(100)]
    log_crashes(model_dir, calls).log_error_counts()
    assert len(caplog.messages) == 12
    assert caplog.messages[-1].endswith("ended 95 episodes.")
