import asyncio
import random
from typing import ClassVar

import pytest

from tiltyard import Game, Outcome, Reply, Table
from tiltyard.configs.errors import InputError
from tiltyard.envs.episode_state import EpisodeState


class EchoHost:
    async def get_reply(self, request):
        return Reply(request.messages[-1]["content"])

    def sample_index(self, key, call_index, weights):
        return call_index

    def create_rng(self, key):
        return random.Random(key)


def make_table(*roles):
    state = EpisodeState(roles)
    return Table(EchoHost(), state), state


def test_a_return_is_the_sum_of_turn_and_outcome_rewards():
    table, state = make_table("a", "b")
    table.reward("a", 0.25, "before any turn")
    for _ in range(2):
        asyncio.run(table.ask("a", "Go."))
    table.reward("a", -1, "illegal", illegal=True)
    assert state.apply_outcome(Outcome({"a": 2})).returns == {"a": 1.25, "b": 0}
    assert [entry.seat_turn for entry in state.reward_entries] == [None, 1, None]


@pytest.mark.parametrize(
    ("outcome", "scores"),
    [
        (Outcome({"a": -2, "b": 2}), {"a": 0, "b": 1}),
        (Outcome(), {"a": 0.5, "b": 0.5}),
        (Outcome({"a": 1, "b": 1}), {}),
        (Outcome({"a": -2, "b": 2}, scores={"a": 1}), {"a": 1}),
    ],
)
def test_scores_default_to_the_sign_in_a_zero_sum_pair(outcome, scores):
    assert make_table("a", "b")[1].apply_outcome(outcome).scores == scores


def test_a_request_is_indexed_and_copied_before_it_is_awaited():
    table, state = make_table("a")
    messages, view = [{"role": "user", "content": "first"}], {"observations": []}
    first = table.ask("a", messages, view=view)
    messages[0]["content"] = "second"
    view["observations"].append("secret")
    assert asyncio.run(table.ask("a", messages)).text == "second"
    assert asyncio.run(first).text == "first"
    assert [(request.seat_turn, request.view) for request in state.requests] == [
        (0, {"observations": []}),
        (1, None),
    ]


def test_added_seats_replace_the_default_seat_of_their_role():
    table, state = make_table("wolf", "seer", "witch")
    table.seat("Ann", role="wolf")
    table.seat("Bob", role="wolf")
    table.reward("seer", 1)
    with pytest.raises(ValueError, match="no seat 'wolf'"):
        table.reward("wolf", 1)
    assert state.apply_outcome(Outcome()).returns == {"Ann": 0, "Bob": 0, "seer": 1}


def test_each_key_has_one_sequence_of_samples():
    table, _ = make_table("a")
    assert [table.chance(key, "xyz") for key in ("k", "k", "other")] == ["x", "y", "x"]
    assert table.rng("k").random() != table.rng("k").random()


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda table: table.ask("a", "?", choices=[]), "Pass from 1 to 1024"),
        (lambda table: table.ask("a", "?", choices=["x", "y", "x"]), r"duplicates: \['x'\]"),
        (lambda table: table.ask("a", "?", choices="xy"), "not a str"),
        (lambda table: table.ask("a", "?", choices={"x", "y"}), "fixed order"),
        (lambda table: table.ask("a", "?", choices=[1, 2]), "must all be strings"),
        (lambda table: table.ask("a", "?", max_tokens=0), "above 0"),
        (lambda table: table.ask("a", []), "no messages"),
        (lambda table: table.ask("a", [{"content": "?"}]), "'role' and 'content'"),
        (lambda table: table.ask("z", "?"), "no seat 'z'"),
        (lambda table: table.seat("z", role="z"), "no role 'z'"),
        (lambda table: table.log("psst", to=["z"]), "no seat 'z'"),
        (lambda table: table.chance("k", {"x", "y"}), "sorted"),
        (lambda table: table.chance("k", []), "needs options"),
        (lambda table: table.chance("k", "xy", [1]), "each with a weight"),
        (lambda table: table.reward("a", 1, details=object()), "JSON"),
    ],
)
def test_an_invalid_call_raises_with_the_cause(invalid_call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        invalid_call(make_table("a")[0])


class GameWithOptions(Game):
    roles: tuple = ("a",)
    stake: float = 1.0
    deck: list[int] = [1]
    table_size: ClassVar[int] = 2

    async def play(self, table):
        return Outcome()


def test_each_instance_gets_a_validated_copy_of_the_options():
    options = {"stake": "2", "deck": [5]}
    GameWithOptions(**options).deck.pop()
    GameWithOptions().deck.pop()
    assert vars(GameWithOptions(**options)) == {"stake": 2.0, "deck": [5]}
    assert GameWithOptions().deck == [1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stakes": 1}, "game.options.stakes: .*It has: stake"),
        ({"table_size": 1}, "no such option"),
        ({"stake": "high"}, "game.options.stake: .*number"),
    ],
)
def test_an_invalid_option_is_named(options, message):
    with pytest.raises(InputError, match=message):
        GameWithOptions(**options)
