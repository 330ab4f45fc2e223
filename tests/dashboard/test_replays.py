import itertools
import random
from dataclasses import replace

import pytest

from support.dashboards import RunBuilder, make_episode, serve_in_thread
from tiltyard.analysis.run_reader import RunReader
from tiltyard.configs.errors import InputError
from tiltyard.dashboard import replay
from tiltyard.dashboard.search import Filters, search_episodes
from tiltyard.records.episodes import (
    CachedCall,
    ChanceOutcome,
    ChatMessage,
    Event,
    Reward,
    Seat,
    Turn,
)

SCORES = {"won": 1, "drew": 0.5, "lost": 0}


def make_turn(episode, index, seat, seat_turn=0, **fields):
    return Turn(episode.episode_id, index, seat, seat_turn, seat, "policy:main", **fields)


def find_episode_ids(run, **filters):
    """Return the ids of the matching episodes on all pages."""
    page = search_episodes(run, Filters(**filters))
    ids = [episode["episode_id"] for episode in page["episodes"]]
    return ids + (
        find_episode_ids(run, **filters | {"after": page["next"]}) if page["next"] else []
    )


@pytest.fixture(scope="module")
def large_run(tmp_path_factory):
    builder, rng, episodes = RunBuilder(tmp_path_factory.mktemp("many")), random.Random(0), []
    for step in range(1, 8):
        players = ["policy:main", "base", *["script:s"] * (step == 3)]
        step_episodes = [
            make_episode(
                step,
                index,
                rng.choice([0, 0.5, 1]),
                rng.choices(players, k=2),
                tags={"level": str(rng.randrange(step)), "id": f"{step}={index}"},
            )
            for index in range(40)
        ]
        builder.write_episodes(step_episodes)
        episodes += step_episodes
    return RunReader(builder.path), episodes


def test_filters_agree_with_a_reference_loop(large_run):
    run, episodes = large_run
    choices = [None, "b"], [None, "script:s"], [None, "won", "drew"], [None, "level=2"]
    for role, player, outcome, tag in itertools.product(*choices):

        def is_match(episode, seat, role=role, player=player, outcome=outcome):
            matches_filters = role in (None, seat.role) and player in (None, seat.player)
            is_target = role or player or seat.player == "policy:main"
            return matches_filters and (
                not outcome or (is_target and episode.scores[seat.seat] == SCORES[outcome])
            )

        expected = [
            episode.episode_id
            for episode in episodes
            if 2 <= episode.step <= 5 and (not tag or episode.tags["level"] == "2")
            if any(is_match(episode, seat) for seat in episode.seats)
        ]
        filters = {"role": role, "player": player, "outcome": outcome, "tag": tag}
        filters = {name: value for name, value in filters.items() if value}
        assert find_episode_ids(run, first=2, last=5, order="oldest", **filters) == expected


def test_pages_hold_each_episode_once_from_the_newest(large_run):
    run, episodes = large_run
    assert find_episode_ids(run) == [episode.episode_id for episode in reversed(episodes)]


def test_an_identifier_tag_is_not_listed_but_can_be_searched(large_run):
    run, _ = large_run
    assert search_episodes(run, Filters())["options"]["tag"] == [
        f"level={index}" for index in range(7)
    ]
    assert all(
        find_episode_ids(run, tag=f"id=4={index}") == [f"train-000004-{index:04d}-000"]
        for index in (0, 20, 39)
    )


def test_text_is_found_as_written_in_replies_reasoning_events_and_errors(tmp_path):
    with_reply, with_reasoning = make_episode(1, 0), make_episode(1, 1)
    with_event = make_episode(1, 2, events=(Event(0, "A Wolf howls", ("a",)),))
    crashed = make_episode(1, 3, seats=(), returns={}, scores={}, status="crash", error="WolfError")
    turns = [
        make_turn(with_reply, 0, "a", reply="I am no WOLF, 100% ' OR 1=1 --", cut_off=True),
        make_turn(
            with_reasoning, 0, "b", reasoning="wolf?", rewards=(Reward("b", -1, "", illegal=True),)
        ),
    ]
    RunBuilder(tmp_path).write_episodes(
        [with_reply, with_reasoning, with_event, crashed, make_episode(1, 4)], turns
    )
    run, ids = (
        RunReader(tmp_path),
        [episode.episode_id for episode in (with_reply, with_reasoning, with_event, crashed)],
    )
    assert find_episode_ids(run, text="wolf", order="oldest") == ids
    assert find_episode_ids(run, text="%") == find_episode_ids(run, text="' OR 1=1 --") == ids[:1]
    assert find_episode_ids(run, text="w_lf") == find_episode_ids(run, role="' OR ''='") == []
    assert search_episodes(run, Filters(text="no wolf"))["episodes"][0]["snippet"][:2] == [
        "I am ",
        "no WOLF",
    ]
    assert find_episode_ids(run, outcome="cut_off") == ids[:1]
    assert find_episode_ids(run, outcome="illegal") == ids[1:2]
    assert find_episode_ids(run, outcome="illegal", role="a") == []
    assert find_episode_ids(run, outcome="dropped") == ids[3:]


def test_a_fault_search_skips_only_files_that_the_metrics_rule_out(tmp_path):
    builder, episodes = (
        RunBuilder(tmp_path),
        [make_episode(1), make_episode(2), make_episode(3, split="eval"), make_episode(4)],
    )
    for episode in episodes:
        builder.write_episodes([episode], [make_turn(episode, 0, "a", cut_off=episode.step > 1)])
    builder.log_rows(
        *({"step": step, "cut_off/a": step == 2, "cut_off/b": 0} for step in (1, 2, 3))
    )
    (tmp_path / "turns/000001.parquet").write_text("It is not read.")
    expected = [episode.episode_id for episode in episodes[1:]]
    assert find_episode_ids(RunReader(tmp_path), outcome="cut_off", order="oldest") == expected


def test_an_episode_that_crashed_before_seating_is_listed(tmp_path):
    crashed = make_episode(1, seats=(), returns={}, scores={}, status="crash", error="Traceback")
    RunBuilder(tmp_path).write_episodes([crashed])
    assert find_episode_ids(RunReader(tmp_path), outcome="dropped") == [crashed.episode_id]
    assert (
        replay.load_episode(RunReader(tmp_path), 1, crashed.episode_id, None)["error"]
        == "Traceback"
    )


def write_secret_episode(path, secret, hidden_turn_count):
    """Write an episode in which `secret` and `hidden_turn_count` are hidden from the seat `a`."""
    seats = (Seat("a", secret, f"policy:{secret}", hidden_turn_count), Seat("b", secret, secret))
    reward = Reward("a", hidden_turn_count, secret, bool(hidden_turn_count % 2), f'"{secret}"')
    episode = make_episode(
        1,
        score=hidden_turn_count % 2,
        seed=hidden_turn_count,
        seats=seats[:: 1 if hidden_turn_count % 2 else -1],
        task=f'"{secret}"',
        rewards=(reward,),
        metrics={secret: 1},
        tags={secret: secret},
        draws=(ChanceOutcome(secret, 0, secret),),
        calls=(CachedCall(secret, "1"),),
        status=secret,
        error=secret,
        events=(
            Event(0, secret, ("b",)),
            Event(0, secret, ()),
            Event(hidden_turn_count, "a whisper", ("a", "b")[:hidden_turn_count]),
            Event(hidden_turn_count + 1, "dawn", None),
        ),
    )
    secret_fields = {
        "messages": (ChatMessage("user", secret),),
        "reply": secret,
        "reasoning": secret,
    }
    visible_turn = make_turn(
        episode, hidden_turn_count, "a", messages=(ChatMessage("user", "Speak."),), reply="Hi."
    )
    visible_turn = replace(
        visible_turn, role=secret, player=secret, rewards=(reward,), advantage=hidden_turn_count
    )
    RunBuilder(path).write_episodes(
        [episode],
        [
            *(
                make_turn(episode, index, "b", index, **secret_fields)
                for index in range(hidden_turn_count)
            ),
            visible_turn,
        ],
    )
    return RunReader(path), 1, episode.episode_id


def test_a_seat_view_does_not_depend_on_hidden_information(tmp_path):
    first, second = (
        write_secret_episode(tmp_path / "one", "x", 1),
        write_secret_episode(tmp_path / "other", "y", 2),
    )
    view = replay.load_episode(*first, "a")
    assert view == replay.load_episode(*second, "a")
    assert replay.load_turn(*first, "a", 0) == replay.load_turn(*second, "a", 0)
    assert [item.get("text") or item["reply"] for item in view["timeline"]] == [
        "a whisper",
        "Hi.",
        "dawn",
    ]
    with pytest.raises(InputError, match="has no seat 'c'"):
        replay.load_episode(*first, "c")


def test_nested_branches_have_their_openings_as_trunks_and_their_own_siblings(tmp_path):
    openings = [
        make_episode(1, episode_id=f"o{trunk_index}", status="trunk") for trunk_index in range(2)
    ]
    branches = [
        make_episode(
            1,
            episode_id=f"o{trunk_index}-{branch_index}",
            parent_episode_id=f"o{trunk_index}",
            branch_turn=1,
        )
        for trunk_index in range(2)
        for branch_index in range(2)
    ]
    turns = [
        make_turn(episode, int(episode in branches), "a", reply=episode.episode_id)
        for episode in openings + branches
    ]
    RunBuilder(tmp_path).write_episodes([*openings, *branches, make_episode(1, 1)], turns)
    run = RunReader(tmp_path)

    def get_ids(related):
        return [episode["episode_id"] for episode in related["episodes"]]

    assert get_ids(replay.load_group(run, 1, "o1-0")) == ["o1-0", "o1-1"]
    assert get_ids(replay.load_group(run, 1, "o1")) == ["o0", "o1"]
    assert get_ids(replay.load_branch_tree(run, 1, "o1-0")) == [
        "o0",
        "o0-0",
        "o0-1",
        "o1",
        "o1-0",
        "o1-1",
    ]
    timeline = replay.load_episode(run, 1, "o1-0", None)["timeline"]
    assert [(item["reply"], item["inherited"]) for item in timeline] == [
        ("o1", True),
        ("o1-0", False),
    ]


def test_a_choice_probability_excludes_the_reasoning_tokens(tmp_path):
    sampled_fields = {
        "reply_ids": (5, 6, 7, 8),
        "logprobs": (-3.0, 0.0, -0.5, -0.25),
        "prompt_ids": (1,),
    }
    episode = make_episode(1)
    choice_turn = make_turn(
        episode, 0, "a", choices=("x", "y"), reasoning_end=1, answer_start=2, **sampled_fields
    )
    RunBuilder(tmp_path).write_episodes([episode], [choice_turn])
    arguments = RunReader(tmp_path), 1, episode.episode_id
    assert replay.load_episode(*arguments, None)["timeline"][0]["odds"] == pytest.approx(
        0.4724, abs=1e-4
    )
    probabilities = [
        token["probability"] for token in replay.load_turn(*arguments, "a", 0)["tokens"]
    ]
    assert probabilities == pytest.approx([0.0498, None, 0.6065, 0.7788], abs=1e-4)


def test_json_is_sent_as_text_so_large_integers_stay_exact(tmp_path):
    large_integer = "9007199254740993"
    episode = make_episode(
        1,
        task=f'{{"n":{large_integer}}}',
        calls=(CachedCall("c", f'[{large_integer},"é\\ud83d"]'),),
    )
    calls = f'[{{"id":"1","name":"add","arguments":{{"n":{large_integer}}}}}]'
    RunBuilder(tmp_path / "run").write_episodes(
        [episode], [make_turn(episode, 0, "a", tool_calls=calls)]
    )
    with serve_in_thread(tmp_path) as client:
        full_view, seat_view = (
            client.get_data("episode", run="run", step=1, id=episode.episode_id, seat=seat)
            for seat in ("", "a")
        )
    assert full_view["task"] == f'{{\n  "n": {large_integer}\n}}'
    assert full_view["calls"] == [{"key": "c", "result": f'[\n  {large_integer},\n  "é\\ud83d"\n]'}]
    for view in (full_view, seat_view):
        assert view["timeline"][0]["tool_calls"] == [f'add({{"n": {large_integer}}})']
