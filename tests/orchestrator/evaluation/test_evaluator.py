"""Evaluations through the whole loop, as the terminal, the logs, the report and dashboard show."""

import json
from pathlib import Path

import pytest
from scipy.stats import ttest_1samp

import tiltyard
from support.runs import make_config, read_log, read_rows, write_config
from tiltyard.analysis.run_reader import RunReader
from tiltyard.dashboard.metric_pages import build_overview_page
from tiltyard.orchestrator.evaluation.evaluator import Evaluator

GAMES_FILE = Path(__file__).with_name("evaluated_games.py")


def make_game_config(model_dir, game, **overrides):
    defaults = {"train__steps": 1, "eval__every": 1, "eval__episodes": 20}
    return make_config(model_dir, f"{GAMES_FILE}:{game}", **defaults | overrides)


def run_command(command, name, config, directory, *arguments):
    result = command(name, write_config(directory / "run.toml", config), *arguments)
    return result.exit_code, " ".join(result.output.split())


@pytest.fixture
def evaluated_groups(monkeypatch):
    """The spec and the records of each group that an evaluation or tournament has played."""
    groups, run_groups = [], Evaluator._run_groups

    async def run_and_record(evaluator, specs):
        results = await run_groups(evaluator, specs)
        groups.extend((s, r.full_group.unpack()) for s, r in zip(specs, results, strict=True))
        return results

    monkeypatch.setattr(Evaluator, "_run_groups", run_and_record)
    return groups


@pytest.mark.slow
def test_a_mean_of_survivors_has_its_count_and_the_evaluation_fails(command, model_dir, tmp_path):
    run_dir = tmp_path / "run"
    config = make_game_config(model_dir, "Quiz", game__options__first_crash=2)
    exit_code, output = run_command(command, "train", config, tmp_path, "--run-dir", run_dir)
    row = read_log(run_dir, "evals.jsonl")[-1]
    assert f"reward/a {row['reward/a']:+.3f} (4 of 20)" in output
    assert (exit_code, "; failed: over rollout.max_dropped" in output) == (0, True)
    assert (row["failed"], row["reward/a/episodes"], row["reward/a/tasks"]) == (1, 4, 2)

    evaluation = build_overview_page(RunReader(run_dir), (0, 1), None, None)["evaluation"]
    notes = {cell["note"] for column in evaluation["columns"] for cell in column["cells"]}
    notes |= {note for chart in evaluation["charts"] for note in chart.lines[0].notes}
    assert notes == {"(4 of 20), failed"}
    page = tiltyard.report(run_dir).read_text()
    assert ("(4 of 20), failed" in page, "Failed at step 0, 1" in page) == (True, True)


@pytest.mark.parametrize(("max_dropped", "expected_exit_code"), [(0.25, 1), (0.8, 0)])
def test_eval_exits_1_past_max_dropped(
    command, model_dir, tmp_path, max_dropped, expected_exit_code
):
    config = make_game_config(
        model_dir, "Quiz", game__options__first_crash=2, rollout__max_dropped=max_dropped
    )
    exit_code, output = run_command(command, "eval", config, tmp_path)
    assert (exit_code, "4 of 20" in output) == (expected_exit_code, True)


def test_an_interval_is_over_tasks(model_dir):
    suite = tiltyard.evaluate(make_game_config(model_dir, "Quiz"))["suites"]["default"]
    result, expected = suite["results"]["game/number"], ttest_1samp(range(10), 0)
    assert (result["low"], result["high"]) == pytest.approx(expected.confidence_interval())
    assert (result["episodes"], result["tasks"], suite["task_kind"]) == (20, 10, "held_out")


@pytest.mark.parametrize(
    ("game", "train_range", "expected_numbers", "expected_text"),
    [
        ("Quiz", [0, 8], {8, 9}, "on 2 held-out tasks (8 trained tasks left out)"),
        ("Quiz", [0, 10], {*range(10)}, "on 10 training tasks (not held out)"),
        ("Levels", [0, 8], {*range(10)}, "on held-out seeds of 10 levels"),
    ],
)
def test_a_trained_task_is_left_out_or_named_as_such(
    command,
    model_dir,
    tmp_path,
    evaluated_groups,
    game,
    train_range,
    expected_numbers,
    expected_text,
):
    config = make_game_config(model_dir, game, game__options__train_range=train_range)
    exit_code, output = run_command(command, "eval", config, tmp_path)
    assert {spec.task["number"] for spec, _ in evaluated_groups} == expected_numbers
    assert (exit_code, expected_text in output) == (0, True)


def test_a_task_that_a_curriculum_generates_is_no_longer_held_out(model_dir, tmp_path):
    config = make_game_config(model_dir, "Generated", eval__baselines=["base"])
    before, after = tiltyard.train(config, run_dir=tmp_path, quiet=True).evaluations
    assert (before["tasks"], after["tasks"], after["excluded_tasks"]) == (10, 9, 1)
    assert after["vs_base/game/number"] == 0  # The baseline has played the same tasks.


def test_the_tasks_of_an_earlier_config_stay_out_after_a_resume(model_dir, tmp_path):
    config = make_game_config(model_dir, "Quiz", game__options__train_range=[10, 13])
    tiltyard.train(config, {"eval.every": 0}, run_dir=tmp_path, quiet=True)
    ranges = {"game.options.train_range": [50, 53], "game.options.eval_range": [8, 14]}
    tiltyard.train(
        tmp_path, ranges | {"train.steps": 2, "eval.every": 2}, accept_changes=True, quiet=True
    )
    tasks = [json.loads(episode["task"]) for episode in read_rows(tmp_path, "episodes", "eval")]
    assert {task["number"] for task in tasks} == {8, 9, 13}


def test_a_larger_eval_size_or_another_suite_holds_out_no_trained_prompt(
    model_dir, tmp_path, evaluated_groups
):
    run_dir, tasks_file = tmp_path / "run", tmp_path / "rows.jsonl"
    tasks_file.write_text("".join(json.dumps({"prompt": f"Say {n}."}) + "\n" for n in range(12)))
    options = {"tasks_file": str(tasks_file), "reward_funcs": f"{GAMES_FILE}:count_characters"}
    config = make_config(model_dir, "dataset", game__options=options, rollout__max_tokens=8)
    tiltyard.train(config, {"train.steps": 2}, run_dir=run_dir, quiet=True)
    trained_prompts = {json.loads(e["task"])["prompt"] for e in read_rows(run_dir, "episodes")}
    overrides = {"game.options.eval_size": 10, "eval.suites.more.options.eval_size": 11}
    for location in (run_dir, run_dir.as_uri()):
        evaluated_groups.clear()
        suites = tiltyard.evaluate(location, overrides)["suites"]
        prompts = {spec.task["prompt"] for spec, _ in evaluated_groups}
        assert prompts.isdisjoint(trained_prompts)
        assert suites["default"]["tasks"] + suites["default"]["excluded_tasks"] == 10


@pytest.mark.slow
def test_self_play_is_evaluated_with_each_side_against_the_base(
    command, model_dir, tmp_path, evaluated_groups
):
    config = make_game_config(
        model_dir,
        "Race",
        train__steps=12,
        eval={"every": 12, "episodes": 60, "baselines": ["base"]},
    )
    _, output = run_command(command, "train", config, tmp_path, "--run-dir", tmp_path / "run")
    before, after = read_log(tmp_path / "run", "evals.jsonl")
    assert len(evaluated_groups) == 60 * 5  # Two versions twice, and the baseline once.
    for role, opponent in ("ab", "ba"):
        returns = [
            group.episodes[0].returns[role]
            for spec, group in evaluated_groups
            if (spec.versions, spec.lineup[opponent].use) == ({role: 12}, "base")
        ]
        assert (len(returns), after[f"side_reward/{role}"]) == (30, sum(returns) / 30)
    # The untrained policy is the base, and plays the same seeds.
    assert before["vs_base/policy_reward/main/vs=base"] == 0
    assert after["vs_base/policy_reward/main/vs=base/low"] > 0
    assert after["policy_win_rate/main/vs=base/low"] > 0.5
    last_line = output[output.index("evaluation at step 12") :]
    mean = after["policy_reward/main/vs=base"]
    assert last_line.index(f"policy_reward/main/vs=base {mean:+.3f}") < last_line.index(" reward/a")


@pytest.mark.slow
def test_in_bfloat16_eval_differs_from_trainings_evaluation_only_by_rounding(
    model_dir, tmp_path, evaluated_groups
):
    def pop_turns():
        turns = [group.turns[0] for _, group in evaluated_groups[-8:]]
        evaluated_groups.clear()
        return turns

    config = make_game_config(
        model_dir,
        "Ramble",
        model__dtype="bfloat16",
        rollout__max_in_flight=1,
        eval__episodes=8,
        train__groups_per_step=1,
        rollout__max_staleness=0,
        eval__every=0,
    )
    tiltyard.train(config, run_dir=tmp_path, quiet=True)
    tiltyard.train(tmp_path, {"train.steps": 2, "eval.every": 2}, quiet=True)
    training_turns = pop_turns()
    # With one episode at a time, both compute the same batches, and every bit agrees.
    tiltyard.evaluate(tmp_path)
    assert pop_turns() == training_turns
    # Other batches change the log-probs by rounding, until that changes a sampled token.
    tiltyard.evaluate(tmp_path, {"rollout.max_in_flight": 8})
    for turn, expected in zip(pop_turns(), training_turns, strict=True):
        pairs = zip(turn.reply_ids, expected.reply_ids, strict=False)
        length = next((i for i, (a, b) in enumerate(pairs) if a != b), len(turn.reply_ids))
        assert turn.prompt_ids == expected.prompt_ids
        assert turn.logprobs[:length] == pytest.approx(expected.logprobs[:length], abs=0.05)
