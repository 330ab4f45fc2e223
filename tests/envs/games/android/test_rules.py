import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.android import play_episode
from tiltyard.configs.errors import InputError
from tiltyard.envs.failures import UnscoredError
from tiltyard.envs.games.android import Android, synthetic
from tiltyard.envs.games.android.actions import (
    ALWAYS_LEGAL_CODES,
    GROUP_BY_ACTION_TYPE,
    get_action_type,
    list_legal_codes,
)
from tiltyard.envs.games.android.parquet import write_steps
from tiltyard.envs.games.android.screens import Node, extract_elements, format_tree, parse_tree
from tiltyard.envs.games.android.steps import Step
from tiltyard.envs.request_types import MAX_CHOICES, PromptTooLong, Reply

TREE = "Notes\nName [focused field]\nBudget [hold]\nEssay [hold]"


def make_task(code, text=""):
    observation = {"goal": "Find it.", "history": ["open Notes", "wait"], "tree": TREE}
    return {"id": "1-2", **observation, "code": code, "text": text, "unscoreable": 0}


def make_step(index, code, text="", tree=TREE, split="train", shard=0):
    history = [f"tap {n}" for n in range(index)]
    return Step(split, shard, 1, index, "Find it.", history, tree, code, text)


@pytest.fixture
def load_tasks(tmp_path):
    def write_and_load(steps, split="train", **options):
        write_steps(tmp_path / "steps.parquet", steps)
        return Android(tasks_file=tmp_path / "steps.parquet", **{"quota": {}} | options).tasks(
            split
        )

    return write_and_load


@pytest.mark.parametrize(
    ("expected_action", "replies", "reward", "reason"),
    [
        (["tap Budget"], ["tap Budget"], 1, "exact"),
        (["tap Budget"], ["tap Essay"], 0.25, "right type, wrong element"),
        (["tap Budget"], ["hold Budget"], 0, "wrong type"),
        (["hold Essay"], ["hold Essay"], 1, "exact"),
        (["scroll up"], ["scroll down"], 0.25, "right type, wrong direction"),
        (["back"], ["home"], 0, "wrong type"),
        (["wait"], ["wait"], 1, "exact"),
        (["wait"], ["type"], 0, "wrong type"),
        (["type", "Große Straße"], ["type", " GROSSE  strasse\n"], 1, "exact"),
        (["type", "milk"], ["type", "milk milk"], 0.25, "right type, wrong text"),
        (["type", "milk"], ["type", ""], 0.25, "right type, wrong text"),
        (["type", "milk"], ["open"], 0, "wrong type"),
        (["open", "Maps"], ["open", "maps"], 1, "exact"),
        (["open", "Maps"], ["open", Reply("Maps", True)], 0.25, "right type, unfinished text"),
    ],
)
def test_a_reply_earns_its_reward_with_the_reason(expected_action, replies, reward, reason):
    episode_state, result = play_episode(make_task(*expected_action), *replies)
    [entry] = episode_state.reward_entries
    assert (result.returns, result.scores) == ({"agent": reward}, {"agent": reward == 1})
    assert (entry.reason, entry.illegal) == (reason, "unfinished" in reason)
    assert (entry.details["code"], entry.details["right_code"]) == (replies[0], expected_action[0])
    assert len(episode_state.requests) == len(replies)


def test_an_overlong_prompt_propagates_without_a_reward():
    with pytest.raises(PromptTooLong):
        play_episode(make_task("wait"), PromptTooLong(9, 8))
    with pytest.raises(UnscoredError, match="9 tokens"):
        play_episode(make_task("open", "Maps"), "open", PromptTooLong(9, 8))


def test_the_request_has_the_goal_history_tree_and_legal_codes():
    [request] = play_episode(make_task("wait"), "wait")[0].requests
    expected_prompt = f"Goal: Find it.\nLast actions: open Notes; wait\nScreen:\n{TREE}"
    assert request.messages[-1]["content"] == expected_prompt
    taps = ("tap Notes", "tap Name", "tap Budget", "tap Essay")
    assert request.choices == (*taps, "hold Budget", "hold Essay", "type", *ALWAYS_LEGAL_CODES)
    assert list_legal_codes("Notes") == ["tap Notes", *ALWAYS_LEGAL_CODES]
    assert list_legal_codes("") == list(ALWAYS_LEGAL_CODES)


def test_prompts_and_views_are_independent_of_the_expected_action():
    assert (
        play_episode(make_task("back"), "wait")[0].requests
        == play_episode(make_task("tap Essay"), "wait")[0].requests
    )
    first, second = (
        play_episode(make_task("type", text), "type", "x")[0].requests[1] for text in ("ab", "cde")
    )
    assert (first.messages, first.view) == (second.messages, second.view)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.text("ab2 #[],\n\r\x85\u2028") | st.just("a [hold]") | st.just("a #2")))
def test_app_text_cannot_inject_an_element_flag_or_suffix(texts):
    elements = extract_elements([Node((0, 0, 9, 9), text, is_clickable=True) for text in texts])
    assert parse_tree(format_tree(elements)) == {element.label: [] for element in elements}
    assert len({element.label for element in elements}) == len(texts)


def test_history_is_truncated_and_min_history_excludes_early_steps(load_tasks):
    steps = [make_step(index, "wait") for index in range(7)]
    assert load_tasks(steps)[6]["history"] == ["tap 2", "tap 3", "tap 4", "tap 5"]
    assert load_tasks(steps, history=0)[6]["history"] == []
    late_tasks = load_tasks(steps, history=1, min_history=5)
    assert [row["history"] for row in late_tasks] == [["tap 4"], ["tap 5"]]
    with pytest.raises(InputError, match="no scoreable step"):
        load_tasks(steps, min_history=7)


def test_unscoreable_steps_are_counted_and_excluded(load_tasks, caplog):
    long_tree = "\n".join(f"Row {n:05d}" for n in range(600))
    steps = [
        make_step(0, "tap"),
        make_step(1, "hold Notes"),
        make_step(2, "type", "milk", tree="Notes"),
        make_step(3, "type"),
        make_step(4, "unknown"),
        make_step(5, "tap Row 00500", tree=long_tree),
        make_step(6, "tap Row 00499", tree=long_tree),
        make_step(7, "wait"),
    ]
    truncated_task, complete_task = load_tasks(steps)
    assert (truncated_task["id"], complete_task["id"]) == ("1-6", "1-7")
    assert (len(truncated_task["tree"]), truncated_task["tree"][-9:]) == (4999, "Row 00499")
    assert "6 of 8 steps in the train split" in caplog.text
    assert "is not allowed on its screen (2)" in caplog.text
    assert "is past the cap on the tree (1)" in caplog.text
    assert play_episode(complete_task, "wait")[1].metrics["unscoreable"] == 0.75


def test_a_screen_of_many_elements_stays_within_the_limit_on_choices(load_tasks):
    tree = "\n".join(f"{n} [field, hold]" for n in range(2000))
    [row] = load_tasks([make_step(0, "wait", tree=tree)], tree_chars=10**6)
    assert MAX_CHOICES - 2 < len(play_episode(row, "wait")[0].requests[0].choices) <= MAX_CHOICES


def test_each_split_has_a_separate_shard_count(load_tasks):
    splits = ("train", "validation", "test")
    steps = [make_step(n, "wait", split=splits[n % 3], shard=n // 3) for n in range(9)]

    def get_task_ids(split, **options):
        return [row["id"] for row in load_tasks(steps, split, **options)]

    assert get_task_ids("train", train_shards=2, eval_shards=1) == ["1-0", "1-3"]
    assert get_task_ids("eval", train_shards=2, eval_shards=1) == ["1-2"]
    assert get_task_ids("eval", eval_split="validation") == ["1-1", "1-4", "1-7"]
    with pytest.raises(InputError, match=r"4 shards were requested, but .* has 3"):
        get_task_ids("train", train_shards=4)


@pytest.mark.parametrize("split", ["train", "eval"])
def test_the_default_quota_selects_a_largest_subset_in_its_proportions(split):
    def count_action_groups(**options):
        rows = Android(train_shards=2, eval_shards=2, **options).tasks(split)
        assert len({row["id"] for row in rows}) == len(rows)
        return Counter(GROUP_BY_ACTION_TYPE[get_action_type(row["code"])] for row in rows)

    quota = {"tap": 5, "type": 1, "scroll": 3, "wait": 2, "system": 1}
    multiplier = min(
        count_action_groups(quota={})[group] // weight for group, weight in quota.items()
    )
    assert multiplier > 5
    assert count_action_groups() == {group: weight * multiplier for group, weight in quota.items()}
    assert set(count_action_groups(quota={"tap": 1, "wait": 0})) == {"tap"}


@pytest.mark.parametrize(
    ("quota", "message"),
    [
        ({"wait": 3}, "quota.wait is 3, but the train split has 2"),
        ({"wait": 1, "type": 1}, "quota.type is 1, but the train split has 0"),
        ({"wait": 0}, "every value is 0"),
        ({"swipe": 1}, "game.options.quota.swipe"),
        ({"wait": -1}, "game.options.quota.wait"),
    ],
)
def test_a_quota_that_cannot_be_filled_is_an_error(load_tasks, quota, message):
    with pytest.raises(InputError, match=message):
        load_tasks([make_step(0, "wait"), make_step(1, "wait"), make_step(2, "type")], quota=quota)


def test_held_out_screens_share_no_app_or_item_with_training():
    names = set(" ".join(" ".join(pair) for pair in synthetic.CATALOGS.items()).split())

    def get_used_names(split):
        rows = Android(train_shards=3, eval_shards=3, quota={}).tasks(split)
        assert {get_action_type(row["code"]) for row in rows} == set(GROUP_BY_ACTION_TYPE)
        assert {row["unscoreable"] for row in rows} == {0}
        return names & set(re.findall(r"\w+", " ".join(row["goal"] + row["tree"] for row in rows)))

    train_names, held_out_names = get_used_names("train"), get_used_names("eval")
    assert train_names | held_out_names == names
    assert not train_names & held_out_names
