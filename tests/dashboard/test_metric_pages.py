import pytest

from support.dashboards import RunBuilder, make_episode
from tiltyard.analysis.charts import MAX_POINTS, group_related_names
from tiltyard.analysis.metric_docs import explain_metric
from tiltyard.analysis.run_reader import RunReader
from tiltyard.dashboard import metric_pages
from tiltyard.orchestrator.evaluation.report import (
    build_evaluation_report,
    build_evaluation_rows,
    build_suite_report,
)
from tiltyard.records.results import ExploitabilityResult
from tiltyard.records.run_directory import RunDirectory

ALL_STEPS = (0, 10**9)


def write_run(path, rows, **config):
    RunBuilder(path, **config).log_rows(*rows)
    return RunReader(path)


def test_a_long_series_is_downsampled_to_means_and_its_band_keeps_a_spike(tmp_path):
    run = write_run(
        tmp_path, ({"step": step, "reward/a": 1000 * (step == 77)} for step in range(1, 961))
    )
    [line] = metric_pages.build_overview_page(run, ALL_STEPS, None, None)["results"][0].lines
    assert (len(line.steps), line.steps[-1]) == (MAX_POINTS, 960)
    assert (max(line.values), max(line.high), max(line.low)) == (250, 1000, 0)
    [line] = metric_pages.build_overview_page(run, (76, 78), None, None)["results"][0].lines
    assert (line.steps, line.values, line.high) == ([76, 77, 78], [0, 1000, 0], None)


def test_equal_lines_are_merged_and_steps_without_drops_count_as_zero(tmp_path):
    rewards = {"reward/seer": 1, "reward/witch": 1, "reward/wolf": 0}
    run = write_run(
        tmp_path, [{"step": 1, **rewards}, {"step": 2, "dropped/crash": 3}, {"step": 3}]
    )
    [chart] = metric_pages.build_overview_page(run, ALL_STEPS, None, None)["results"]
    assert [line.label for line in chart.lines] == ["seer, witch", "wolf"]
    assert metric_pages.build_health_charts(run, ALL_STEPS)[0].lines[0].values == [0, 3, 0]


def test_a_games_metrics_that_share_a_word_share_a_chart():
    names = ["correct", "correct_easy", "days", "village_won", "wolves_won"]
    assert group_related_names(names) == {"correct": names[:2], "days": ["days"], "won": names[3:]}


def test_a_curriculums_ratings_share_a_chart(tmp_path):
    names = ("level", "rating/setter/base", "rating/solver/base")
    run = write_run(tmp_path, [{"step": 1} | {f"curriculum/{name}": 1 for name in names}])
    charts = metric_pages.build_overview_page(run, ALL_STEPS, None, None)["game"]
    assert {chart.title: [line.label for line in chart.lines] for chart in charts} == {
        "Curriculum: level": ["level"],
        "Curriculum: rating": ["setter/base", "solver/base"],
    }


def test_the_remaining_time_uses_recent_step_durations(tmp_path):
    rows = [{"step": step, "seconds/step": 100 if step <= 10 else 2} for step in range(1, 31)]
    run = write_run(tmp_path, rows, train={"steps": 100})
    assert metric_pages.get_status(run)["seconds_left"] is None
    RunDirectory(tmp_path).update_info(state="running")
    run.refresh()
    assert metric_pages.get_status(run)["seconds_left"] == 140


def test_the_first_and_last_evaluation_are_compared_by_tag_with_intervals(tmp_path):
    def make_episodes(*scores):
        return [
            make_episode(0, index, score, tags={"level": "a/low" if index < 2 else "b"})
            for index, score in enumerate(scores)
        ]

    builder, base = RunBuilder(tmp_path), make_episodes(0, 0, 0, 0)
    for step, episodes in [(9, make_episodes(1, 1, 1, 0)), (0, base)]:
        report = build_evaluation_report(
            step,
            {"default": build_suite_report(episodes, {"base": base}, ExploitabilityResult(0.5))},
        )
        builder.log_rows(*build_evaluation_rows(report), name="evals.jsonl")
    evaluation = metric_pages.build_overview_page(RunReader(tmp_path), ALL_STEPS, None, "level=b")[
        "evaluation"
    ]
    assert evaluation["tags"] == ["level=a/low", "level=b"]
    assert [chart.title for chart in evaluation["charts"]] == [
        "Exploitability",
        "Win rate by policy",
        "Reward by policy",
        "Win rate",
        "Reward",
    ]
    assert evaluation["rows"][0]["key"] == "win_rate/a"
    cells = {column["title"]: column["cells"][0] for column in evaluation["columns"]}
    assert {title: cell["mean"] for title, cell in cells.items()} == {
        "Step 0": 0,
        "Step 9": 0.5,
        "Against base": 0.5,
    }
    assert (cells["Step 9"]["high"], cells["Step 9"]["note"]) == (
        pytest.approx(0.998, abs=1e-3),
        "(2 of 4)",
    )


def test_an_evaluation_of_format_1_shows_how_many_episodes_finished(tmp_path):
    row = {"step": 0, "episodes": 200, "dropped/crash": 160, "dropped/base/crash": 9, "reward/a": 1}
    RunBuilder(tmp_path).log_rows(row, name="evals.jsonl")
    page = metric_pages.build_overview_page(RunReader(tmp_path), ALL_STEPS, None, None)
    assert page["evaluation"]["charts"][0].lines[0].notes == ["(40 of 200)"]


def test_a_policys_results_come_first_without_those_against_itself(tmp_path):
    names = ("a", "a/vs=base", "a/vs=random", "b", "b/vs=base", "b/vs=policy:b")
    row = {f"policy_reward/{name}": index for index, name in enumerate(names)}
    run = write_run(tmp_path, [{"step": 1, "reward/first": 0} | row])
    charts = metric_pages.build_overview_page(run, ALL_STEPS, None, None)["results"]
    assert [[line.label for line in chart.lines] for chart in charts] == [
        ["a", "a/vs=base", "a/vs=random", "b/vs=base"],
        ["first"],
    ]


def test_an_unknown_metric_is_shown_on_the_system_page(tmp_path):
    run = write_run(tmp_path, [{"step": 1, "novel/x": 1}])
    assert [chart.title for chart in metric_pages.build_system_page(run, ALL_STEPS)["more"]] == [
        "Novel"
    ]


def test_configs_differ_by_their_dotted_keys():
    first, second = (
        {"a": {"b": 1, "c": 2}, "d": [1]},
        {"a": {"b": 1, "c": {"start": 2**53 + 1}}, "d": [1]},
    )
    assert metric_pages.diff_configs([first, second]) == [
        {"key": "a.c", "values": ["2", None]},
        {"key": "a.c.start", "values": [None, "9007199254740993"]},
    ]


@pytest.mark.parametrize(
    ("key", "prefix"),
    [
        ("reward/poker/first", "The mean return of the role's seats."),
        ("gap_max/main", "The distance between"),
        ("exploitability", "How much a best response would gain"),
        ("curriculum/level", "Each number among the curriculum's attributes"),
        ("vs_base/reward/a", "The mean difference from that baseline"),
    ],
)
def test_a_metric_is_explained_by_the_reference_page(key, prefix):
    assert explain_metric(key).startswith(prefix)
