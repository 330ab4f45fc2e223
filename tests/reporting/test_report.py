import base64
import json
import statistics
from html.parser import HTMLParser

import pytest
from matplotlib.figure import Figure

import tiltyard
from support.dashboards import RunBuilder
from support.runs import make_config
from tiltyard.configs.loading import dump_config, load_config
from tiltyard.orchestrator.evaluation.report import (
    build_evaluation_report,
    build_evaluation_rows,
    build_suite_report,
)
from tiltyard.records.checkpoints import begin_attempt
from tiltyard.records.episodes import Episode, Seat
from tiltyard.records.recorder import Recorder
from tiltyard.records.results import ExploitabilityResult
from tiltyard.records.run_directory import RunDirectory

INJECTION_TEXT = "</td><script>alert(1)</script><img src=//x>{{7*7}}$\\nope$\x1b[2J/../=1+1'--狼"


class ReportPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(path.read_text())
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += f" {data}"

    def decode_images(self):
        sources = [attributes["src"] for _, attributes in self.elements if "src" in attributes]
        return sorted(
            base64.b64decode(source.removeprefix("data:image/png;base64,")) for source in sources
        )


@pytest.fixture
def figures(monkeypatch):
    """The axes of each saved figure, by figure title and then by axes title."""
    axes_by_figure, save_figure = {}, Figure.savefig

    def capture_figure(figure, *arguments, **options):
        axes_by_figure[figure.get_suptitle()] = {
            axes.get_title("left"): axes for axes in figure.axes
        }
        save_figure(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", capture_figure)
    return axes_by_figure


def write_run(directory, metrics=(), evaluations=None, **info):
    """Write a run. `evaluations` maps a step to the tags and return of each episode."""
    run = RunDirectory(directory)
    begin_attempt(run)
    run.update_info(**{"state": "finished"} | info)
    run.config.write_text(dump_config(load_config(make_config("tiny")).config))
    for step, row in enumerate(metrics, start=1):
        Recorder(run).add_row("metrics.jsonl", {"step": step, **row})
    for step, outcomes in (evaluations or {}).items():
        base = make_episodes(evaluations[min(evaluations)])
        report = build_suite_report(
            make_episodes(outcomes), {"base": base}, ExploitabilityResult(1 / (step + 2))
        )
        for row in build_evaluation_rows(build_evaluation_report(step, {"held-out": report})):
            Recorder(run).add_row("evals.jsonl", row)
    return directory


def make_episodes(outcomes):
    seats = (Seat("a", "a", "policy:main"),)
    return [
        Episode("e", "g", 0, "eval", "game", 1, seats=seats, returns={"a": reward}, tags=tags)
        for tags, reward in outcomes
    ]


def tag_by_level(easy, hard):
    return [({"level": "easy"}, reward) for reward in easy] + [
        ({"level": "a/b=c"}, reward) for reward in hard
    ]


def test_every_point_comes_from_the_records(command, tmp_path, figures):
    rewards = [step**2 % 7 for step in range(30)]
    metrics = [{"reward/a": reward, "game/lean_x": -reward, "game/lean_y": 2} for reward in rewards]
    del metrics[10]["game/lean_x"]
    # The last evaluation is not the last to finish.
    evaluations = {
        0: tag_by_level([0, 2], [1]),
        30: tag_by_level([4, 8], [5]),
        10: tag_by_level([0, 0], [0]),
    }
    directory = write_run(tmp_path / "run", metrics, evaluations)

    result = command("report", directory)
    assert result.stdout == f"Wrote {directory / 'report/report.html'}\n"
    dots, line = figures["Reward over training"]["mean return"].lines
    assert dots.get_xydata().tolist() == [
        [step, reward] for step, reward in enumerate(rewards, start=1)
    ]
    means = [statistics.fmean(rewards[max(0, end - 3) : end]) for end in range(1, 31)]
    assert line.get_ydata() == pytest.approx(means)
    x_dots, x_line, y_dots, _ = figures["The game's own metrics"]["lean"].lines
    assert list(x_dots.get_xdata()) == [*range(1, 11), *range(12, 31)]
    assert x_line.get_ydata()[10] == pytest.approx(-(rewards[9] + rewards[11]) / 2)
    assert set(y_dots.get_ydata()) == {2}
    [exploitability_line] = figures["Evaluations: held-out"]["exploitability"].lines
    assert exploitability_line.get_xydata().tolist() == [[0, 1 / 2], [10, 1 / 12], [30, 1 / 32]]

    panel = figures["Before and after by level: held-out"]["reward/a"]
    assert [label.get_text() for label in panel.get_yticklabels()] == ["a/b=c", "easy"]
    bars = [bar.lines[2][0].get_segments()[0][:, 0] for bar in panel.containers]
    t_quantile = 12.7062  # Student's, for two episodes.
    expected = [
        (1, 1),
        (5, 5),
        (1 - t_quantile, 1 + t_quantile),
        (6 - 2 * t_quantile, 6 + 2 * t_quantile),
    ]
    assert [tuple(bar) for bar in bars] == [pytest.approx(bounds, abs=1e-3) for bounds in expected]

    page = ReportPage(directory / "report/report.html")
    before, after = "1.000 (-11.706 to 13.706)", "6.000 (-19.412 to 31.412)"
    assert (
        f"easy {before} (2 of 3) {after} (2 of 3) +5.000 (-7.706 to 17.706) (2 of 3)" in page.text
    )
    assert "0.5000 at step 0 and 0.0312 at step 30" in page.text
    plots = {path.name: path.read_bytes() for path in directory.glob("report/*.png")}
    assert page.decode_images() == sorted(plots.values())
    assert plots.keys() == {
        "reward.png",
        "game.png",
        "evaluations-held-out.png",
        "before-after-held-out.png",
        "before-after-held-out-level.png",
    }


def test_the_game_is_named_and_its_metrics_are_grouped_as_in_the_dashboard(tmp_path, figures):
    row = {"step": 1, "game/village_won": 1, "game/wolves_won": 0, "game/days": 3}
    RunBuilder(tmp_path, game={"name": "/home/me/game.py:Wolves"}).log_rows(row)
    assert (
        "Game Wolves Model m State finished Step 1 of 9"
        in ReportPage(tiltyard.report(tmp_path)).text
    )
    assert figures["The game's own metrics"].keys() == {"days", "won"}


def test_sections_without_records_have_a_note_and_no_plot(tmp_path):
    RunDirectory(tmp_path).update_info(state="running")
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "reward/a": 0.')
    path = tiltyard.report(tmp_path)
    assert ReportPage(path).text.count("There are no records of this") == 3
    assert list(path.parent.iterdir()) == [path]


def test_a_single_evaluation_is_not_shown_as_a_comparison(tmp_path, figures):
    page = ReportPage(tiltyard.report(write_run(tmp_path, evaluations={0: [({}, 1), ({}, 2)]})))
    assert "only step 0 has been evaluated" in page.text
    assert "no results by tag" in page.text
    assert len(figures["Before and after: held-out"]["reward/a"].containers) == 1


def test_names_from_games_and_models_are_escaped_in_html_and_paths(tmp_path, figures):
    outcomes = [
        ({INJECTION_TEXT.replace("=", ""): INJECTION_TEXT, "../../$\\x$": "$\\y$", "x": "_"}, 1)
    ] * 2
    metrics = [{f"reward/{INJECTION_TEXT}": 1, "reward/_hidden": 2, "game/$\\z$": 3}]
    evaluations = {0: outcomes, 1: outcomes}
    directory = write_run(
        tmp_path / "run", metrics, evaluations, state="failed", error=INJECTION_TEXT
    )
    before = set(tmp_path.rglob("*"))
    path = tiltyard.report(directory, tmp_path / "out")

    page = ReportPage(path)
    assert page.text.count(INJECTION_TEXT.replace("\x1b", "\\x1b")) == 2
    assert "\x1b" not in path.read_text()
    assert not {"script", "link", "a"} & {tag for tag, _ in page.elements}
    assert page.decode_images() == sorted(plot.read_bytes() for plot in path.parent.glob("*.png"))
    assert {new_path.parent for new_path in set(tmp_path.rglob("*")) - before} == {
        tmp_path,
        path.parent,
    }
    legend = figures["Reward over training"]["mean return"].get_legend()
    assert "_hidden" in [text.get_text() for text in legend.get_texts()]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "is not a run directory"),
        ({"run.json": '{"format_ver'}, "is damaged"),
        ({"run.json": json.dumps({"format_version": 99})}, "Upgrade Tiltyard"),
        ({"run.json": json.dumps({"format_version": 1}), "report": ""}, "Name another --out"),
    ],
)
def test_an_unreadable_run_or_unwritable_output_gets_an_error_message(
    command, tmp_path, files, message
):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    result = command("report", tmp_path)
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    assert {path.name for path in tmp_path.iterdir()} == files.keys()
