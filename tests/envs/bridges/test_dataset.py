import asyncio
import json
import re
import sys
import threading
import tomllib
from pathlib import Path

import pytest

from tiltyard import DatasetGame, Reply
from tiltyard.checker.runner import check_game
from tiltyard.checker.subprocess_main import CheckRequest
from tiltyard.configs.errors import InputError
from tiltyard.configs.loading import load_config, parse_overrides
from tiltyard.envs.episode_context import episode_timer
from tiltyard.envs.episode_state import EpisodeState
from tiltyard.envs.failures import UnscoredError
from tiltyard.envs.loading.registry import create_game, load_tasks
from tiltyard.envs.table import Table

ROOT = Path(__file__).parents[3]
DOC_TEXT = (ROOT / "docs/coming-from-trl.md").read_text()
ROWS = [{"prompt": f"Question {index}", "answer": index, "id": "user-id"} for index in range(30)]


def constant_reward(completions, **kwargs):
    return [1.0] * len(completions)


@pytest.fixture
def write_rows(tmp_path):
    def write_file(rows, name="rows.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(tmp_path / name)

    return write_file


def load_splits(game=DatasetGame, **options):
    game = create_game(game, {"reward_funcs": [constant_reward]} | options)
    return load_tasks(game, "train"), load_tasks(game, "eval")


def get_prompts(tasks):
    return {task["prompt"] for task in tasks}


class FixedReplyHost:
    async def get_reply(self, request):
        return Reply("Four", token_ids=(7, 2))


async def run_episode(game, runner):
    state = EpisodeState(game.roles)
    task = {"id": "train-3", "prompt": "Add", "columns": {"answer": 4}}
    return state, state.apply_outcome(await game.play(Table(FixedReplyHost(), state, task, runner)))


def play_episode(*functions, scenario=run_episode, **options):
    async def main():
        game = DatasetGame(reward_funcs=list(functions), **options)
        async with game.resources() as runner:
            return await scenario(game, runner)

    return asyncio.run(main())


def test_a_held_out_prompt_is_in_no_training_row_however_often_it_repeats(write_rows):
    respaced_rows = [row | {"prompt": row["prompt"].replace(" ", "  ")} for row in ROWS]
    train_tasks, eval_tasks = load_splits(tasks_file=write_rows(ROWS + respaced_rows))
    assert (len(train_tasks), len(eval_tasks)) == (54, 6)
    assert not {task["columns"]["answer"] for task in train_tasks} & {
        task["columns"]["answer"] for task in eval_tasks
    }


def test_held_out_prompts_depend_on_neither_row_order_nor_the_system_prompt(write_rows):
    eval_tasks = get_prompts(load_splits(tasks_file=write_rows(ROWS), eval_size=7)[1])
    other_eval_tasks = load_splits(
        tasks_file=write_rows(ROWS[::-1]), eval_size=7, system_prompt="Be brief."
    )[1]
    assert (len(eval_tasks), get_prompts(other_eval_tasks)) == (7, eval_tasks)


def test_training_rows_that_an_evaluation_file_repeats_are_excluded(write_rows, caplog):
    messages = [{"prompt": [{"role": "user", "content": "Question 3"}]}, {"prompt": "New"}]
    train_tasks, eval_tasks = load_splits(
        tasks_file=write_rows(ROWS), eval_file=write_rows(messages, "eval.jsonl")
    )
    assert {row["prompt"] for row in ROWS} - get_prompts(train_tasks) == {"Question 3"}
    assert [task["id"] for task in eval_tasks] == ["eval-1", "eval-2"]
    assert "1 training rows have an evaluation row's prompt" in caplog.text


def test_an_evaluation_row_that_includes_the_system_prompt_is_held_out_too(write_rows):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Question 3"},
    ]
    files = {
        "tasks_file": write_rows(ROWS),
        "eval_file": write_rows([{"prompt": messages}], "eval.jsonl"),
    }
    train_tasks, _ = load_splits(**files, system_prompt="Be brief.")
    assert {row["prompt"] for row in ROWS} - get_prompts(train_tasks) == {"Question 3"}


def test_a_subclass_can_supply_the_rows():
    class CustomRows(DatasetGame):
        def rows(self, split):
            return iter(ROWS[:20] if split == "train" else ROWS[20:])

    assert [len(tasks) for tasks in load_splits(CustomRows)] == [20, 10]


def test_another_column_can_be_the_prompt_and_is_passed_on_too(write_rows):
    rows = [{"question": "a", "completion": "b"}, {"question": "c", "completion": "d"}]
    for [task] in load_splits(tasks_file=write_rows(rows), prompt_column="question"):
        assert task["columns"] == {"question": task["prompt"]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"answer": 1}, "the prompt is empty"),
        ({"prompt": " "}, "the prompt is empty"),
        ({"prompt": 5}, "the prompt is 5"),
        ({"prompt": [{"role": "User", "content": "Hi"}]}, "the role 'User'"),
        ({"prompt": []}, "no messages"),
        ({"prompt": [{"from": "human", "value": "Hi"}]}, "'role' and 'content'"),
        ({"prompt": "[{'role': 'user', 'content': 'Hi'}]"}, "messages as text"),
    ],
)
def test_the_error_for_an_invalid_prompt_names_its_row(write_rows, row, message):
    with pytest.raises(InputError, match=rf"rows.jsonl, row 31 \(line 31\).*{message}"):
        load_splits(tasks_file=write_rows([*ROWS, row]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tasks_file": None}, "Set tasks_file or dataset"),
        ({"tasks_file": "missing.csv"}, "no file /.*missing.csv"),
        ({"prompt_column": "text"}, "no column 'text'.*answer.*prompt_column"),
        ({"dataset": "a/b"}, "both tasks_file and dataset"),
        ({"eval_split": "test"}, "eval_split needs game.options.dataset"),
        ({"eval_size": 30}, "30 of 30 distinct prompts"),
        ({"eval_file": "rows.jsonl"}, "Every training prompt"),
        ({"eval_file": "rows.jsonl", "eval_size": 1}, "eval_size: there are evaluation rows"),
        ({"reward_weights": [1, 2]}, "2 weights for 1 reward"),
        ({"reward_funcs": []}, "reward_funcs"),
        ({"reward_funcs": "org/reward-model"}, "Write file.py:name or module:name"),
        ({"reward_funcs": "missing.py:f"}, "no file .*missing.py"),
        ({"reward_funcs": "math:absent"}, "math has no function 'absent'"),
        (
            {"reward_funcs": [lambda solution, **_: []]},
            "'solution'.*It receives prompts.*answer, id",
        ),
        ({"reward_funcs": [lambda completions: []]}, r"add \*\*kwargs"),
    ],
)
def test_invalid_options_are_refused_before_any_episode(
    write_rows, monkeypatch, tmp_path, options, message
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        load_splits(**{"tasks_file": write_rows(ROWS)} | options)


def test_a_column_cannot_be_named_after_a_reserved_keyword(write_rows):
    with pytest.raises(InputError, match="completions is a reserved keyword"):
        load_splits(tasks_file=write_rows([row | {"completions": 1} for row in ROWS]))


def test_a_missing_datasets_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=r"tiltyard\[hub-datasets\]"):
        load_splits(dataset="a/b")


def test_a_file_of_several_functions_is_imported_once(tmp_path):
    code = "calls = []\ndef a(**_):\n    calls.append(1)\n    return [len(calls)]\nb = a"
    (tmp_path / "rewards.py").write_text(code)
    _, result = play_episode(
        f"{tmp_path}/rewards.py:a", f"{tmp_path}/rewards.py:b", f"{tmp_path}/rewards.py:a"
    )
    assert result.metrics == {"rewards/a": 1, "rewards/b": 2, "rewards/a_3": 3}


def test_rewards_are_itemized_with_what_their_functions_logged():
    def log_values(log_metric, log_extra, **kwargs):
        log_metric("count", 1), log_metric("count", 2), log_metric("undefined", float("nan"))
        log_extra("parsed", [{4}])
        return [3]

    state, result = play_episode(
        log_values, lambda **_: [None], constant_reward, reward_weights=[0.5, 9, -2]
    )
    rewards = [(entry.reason, entry.value, entry.details) for entry in state.reward_entries]
    assert rewards == [("log_values", 1.5, {"parsed": "{4}"}), ("constant_reward", -2, None)]
    assert result.metrics == {"count": 1.5, "rewards/log_values": 3, "rewards/constant_reward": 1}


def test_a_system_prompt_implies_conversational():
    received = {}
    state, _ = play_episode(
        lambda **kwargs: received.update(kwargs) or [0], system_prompt="Be brief."
    )
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Add"}]
    assert received["prompts"] == [messages] == [list(state.requests[0].messages)]
    assert received["completions"] == [[{"role": "assistant", "content": "Four"}]]


async def exit_process(**kwargs):
    sys.exit(3)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda **_: 1 / 0, "raised ZeroDivisionError"),
        (lambda **_: next(iter(())), "raised StopIteration"),
        (lambda **_: sys.exit(3), "raised SystemExit"),
        (exit_process, "exit_process raised SystemExit"),
        *(
            (lambda invalid=invalid, **_: invalid, "Return a list with a finite number")
            for invalid in (1.0, None, [], [1, 1], ["1"], [float("inf")], {0: 1})
        ),
    ],
)
def test_a_function_that_fails_is_never_a_reward(function, message):
    async def play_twice(game, runner):
        for _ in range(2):
            with pytest.raises((RuntimeError, ValueError), match=message):
                await run_episode(game, runner)

    play_episode(constant_reward, function, scenario=play_twice)


def test_a_reply_that_no_function_scores_gets_no_reward():
    with pytest.raises(UnscoredError, match="returned None for the task train-3"):
        play_episode(lambda **_: [None], lambda **_: [float("nan")])


@pytest.mark.parametrize("is_async", [False, True])
def test_a_function_that_blocks_does_not_block_the_event_loop(is_async):
    entered, released = threading.Event(), threading.Event()

    def wait_for_release(**kwargs):
        entered.set()
        return [float(released.wait(60))]

    async def wait_in_coroutine(**kwargs):
        return wait_for_release()

    async def play_and_release(game, runner):
        task = asyncio.create_task(run_episode(game, runner))
        await asyncio.to_thread(entered.wait)
        released.set()
        return await task

    _, result = play_episode(
        wait_in_coroutine if is_async else wait_for_release, scenario=play_and_release
    )
    assert result.returns == {"assistant": 1}


def test_queued_calls_pause_the_timeout_and_a_hung_call_blocks_only_its_episode():
    entered, released, calls = threading.Event(), threading.Event(), []

    class FakeTimer:
        def __init__(self):
            self.paused = asyncio.Event()
            self.pause, self.resume = self.paused.set, self.paused.clear

    def hang_once(**kwargs):
        calls.append(1)
        if len(calls) == 1:
            entered.set()
            released.wait(60)
        return [len(calls)]

    async def play_two(game, runner):
        first = asyncio.create_task(run_episode(game, runner))
        await asyncio.to_thread(entered.wait)
        episode_timer.set(timer := FakeTimer())
        second = asyncio.create_task(run_episode(game, runner))
        await timer.paused.wait()
        assert (len(calls), timer.paused.is_set()) == (1, True)
        first.cancel()
        return await second

    _, result = play_episode(hang_once, scenario=play_two)
    released.set()
    assert result.returns == {"assistant": 2}


def test_several_reward_threads_run_concurrently():
    barrier = threading.Barrier(3, timeout=60)

    async def play_three(game, runner):
        return await asyncio.gather(*(run_episode(game, runner) for _ in range(3)))

    results = play_episode(lambda **_: [barrier.wait()], scenario=play_three, reward_threads=3)
    assert {result.returns["assistant"] for _, result in results} == {0, 1, 2}


def find_code_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", DOC_TEXT, re.DOTALL)


def test_the_documented_configs_subclass_and_check_command_work(monkeypatch):
    monkeypatch.chdir(ROOT)
    example, grpo_config = find_code_blocks("toml")
    assert example == Path("examples/dataset/sums.toml").read_text()
    assert load_config("examples/dataset/sums.toml", tomllib.loads(grpo_config)).config.policies
    exec(find_code_blocks("python")[0], scope := {})
    assert [len(tasks) for tasks in load_splits(scope["Products"])] == [90, 10]
    _, _, game, *options = find_code_blocks("sh")[0].splitlines()[0].split()
    assert "dataset passed" in check_game(CheckRequest(game, parse_overrides(options), 10, 60))
