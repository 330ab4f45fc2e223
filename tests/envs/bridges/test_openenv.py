"""Tests the OpenEnv bridge against servers built with the `openenv` package."""

import asyncio
import json
import random
import runpy
import threading
from contextlib import asynccontextmanager
from enum import StrEnum
from typing import Annotated, Literal

import aiohttp
import jsonschema
import pytest
from fastmcp import FastMCP
from openenv.core.env_server import (
    Action,
    CallToolAction,
    CallToolObservation,
    Environment,
    MCPEnvironment,
    Observation,
    State,
    create_fastapi_app,
)
from openenv.core.generic_client import GenericEnvClient
from pydantic import BaseModel, Field, create_model

from support.runs import ROOT
from support.servers import open_game, run_async, serve_app
from tiltyard import OpenEnvGame, Outcome, Request
from tiltyard.envs.bridges.openenv_actions import build_action_format
from tiltyard.envs.bridges.random_player import sample_random_reply
from tiltyard.envs.bridges.server_client import ServerError
from tiltyard.envs.failures import is_unscored_error
from tiltyard.envs.http_client import MAX_RESPONSE_BYTES
from tiltyard.envs.resources import ResourceError

EXAMPLE = runpy.run_path(ROOT / "examples/openenv/server.py")


class TextAction(Action):
    words: str


class BidAction(Action):
    amount: int = Field(ge=0, le=9)
    note: str = ""


class StepObservation(Observation):
    steps: int
    padding: str = ""


class FakeServer:
    """Serves two-step environments whose reward is their seed, and records their inputs."""

    def __init__(self, action=TextAction, capacity=1):
        self.created_count, self.open_count, self.max_open_count, self.resets, self.steps = (
            0,
            0,
            0,
            [],
            [],
        )
        server, self.step_may_return = self, threading.Event()

        class TwoStepEnvironment(Environment):
            SUPPORTS_CONCURRENT_SESSIONS = True
            # The server frees a slot before it closes the environment. With separate threads, the
            # next could be created first, and `max_open_count` would count both.
            REQUIRES_SINGLE_THREAD_EXECUTOR = True

            def __init__(self):
                server.created_count, server.open_count = (
                    server.created_count + 1,
                    server.open_count + 1,
                )
                server.max_open_count = max(server.max_open_count, server.open_count)

            def reset(self, seed=None, **task):
                server.resets.append(task)
                self.seed, self.steps = seed, 0
                return StepObservation(steps=0, metadata={"answer": "hidden"})

            def step(self, action):
                server.steps.append(action.model_dump(exclude={"metadata"}))
                self.steps += 1
                words = getattr(action, "words", "")
                if words == "hang":
                    server.step_may_return.wait(10)
                if words == "raise":
                    raise RuntimeError("The simulator broke")
                return StepObservation(
                    steps="many" if words == "invalid" else self.steps,
                    padding=" " * MAX_RESPONSE_BYTES * (words == "oversize"),
                    reward=float(words) if words in ("nan", "inf") else self.seed,
                    done=self.steps == 2,
                )

            @property
            def state(self):  # It fails before the first reset, as many do.
                return State(step_count=self.steps)

            def close(self):
                server.open_count -= 1

        self.app = create_fastapi_app(
            TwoStepEnvironment, action, StepObservation, max_concurrent_envs=capacity
        )
        self.created_count = self.open_count = self.max_open_count = 0


@asynccontextmanager
async def start_server(game=OpenEnvGame, action=TextAction, capacity=1, **options):
    server = FakeServer(action, capacity)
    async with serve_app(server.app) as url, open_game(game, url=url, **options) as runner:
        yield server, runner


async def play_and_get_reward(runner, seed, player="hi"):
    """Return the reward per step, which is the seed of the environment that gave it."""
    result, _ = await runner.play_episode(player, task={"id": 0, "seed": seed})
    return result.returns["player"] / 2


@run_async
async def test_an_episode_matches_that_of_openenvs_client():
    moves = ["heat", "cool", "cool", "cool", "heat", "heat", "heat"]
    async with (
        serve_app(EXAMPLE["app"]) as url,
        open_game(OpenEnvGame, url=url, max_turns=7) as runner,
    ):
        for seed in range(6):
            result, state = await runner.play_episode(
                lambda request: moves[request.seat_turn], task={"seed": seed}
            )
            async with GenericEnvClient(base_url=url) as client:
                expected = [await client.reset(seed=seed)]
                while not expected[-1].done and len(expected) <= len(moves):
                    expected.append(await client.step({"mode": moves[len(expected) - 1]}))
            assert [request.view for request in state.requests] == [
                step.observation for step in expected[:-1]
            ]
            assert [entry.value for entry in state.reward_entries] == [
                step.reward for step in expected[1:]
            ]
            assert result.truncated != expected[-1].done
            assert state.requests[0].choices == ("heat", "cool")


@run_async
async def test_one_text_field_is_free_text_and_hooks_get_the_task_and_the_final_state():
    class CountsSteps(OpenEnvGame):
        def outcome(self, state):
            return Outcome(metrics={"steps": state["step_count"]}, tags=self.task)

    async with start_server(CountsSteps) as (server, runner):
        result, state = await runner.play_episode(
            'a "b"', task={"id": "t", "level": "hard", "x": None}
        )
    assert (server.resets, server.steps) == ([{"level": "hard"}], [{"words": 'a "b"'}] * 2)
    assert (result.metrics, result.tags["level"]) == ({"steps": 2}, "hard")
    assert state.requests[0].messages[0]["content"] == '{"steps": 0, "padding": ""}'


@pytest.mark.parametrize("invalid", ['{"amount": ', '{"amount": 10}', '{"amount": 1e999}', "[]"])
@run_async
async def test_other_actions_are_json_and_one_that_violates_the_schema_is_illegal(invalid):
    async with start_server(action=BidAction, max_turns=2) as (server, runner):
        _, state = await runner.play_episode(
            lambda request: [invalid, '{"amount": 3}'][request.seat_turn]
        )
    assert server.steps == [{"amount": 3, "note": ""}]
    assert (state.reward_entries[0].value, state.reward_entries[0].illegal) == (-1, True)
    first_request = state.requests[0]
    assert list(first_request.schema["properties"]) == ["amount", "note"]
    assert json.dumps(first_request.schema) in first_request.messages[0]["content"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("raise", "The simulator broke"),
        ("invalid", "VALIDATION_ERROR"),
        ("oversize", "exceeds limit"),
    ],
)
@run_async
async def test_a_failure_in_the_environment_gives_no_reward_and_the_next_episode_plays(
    words, cause
):
    async with start_server() as (server, runner):
        with pytest.raises(ServerError, match=cause):
            await runner.play_episode(words)
        assert (len(server.steps), runner.last_state.reward_entries) == (1, [])
        assert await play_and_get_reward(runner, 5) == 5


@pytest.mark.parametrize(("capacity", "connections"), [(1, 8), (8, 3)])
@run_async
async def test_a_queue_shares_as_many_sockets_as_both_sides_allow(capacity, connections):
    max_sockets, at_capacity = min(capacity, connections), asyncio.Event()

    async def player(request):
        if server.open_count == max_sockets:
            at_capacity.set()
        await at_capacity.wait()
        return "hi"

    async with start_server(capacity=capacity, connections=connections) as (server, runner):
        seeds = list(range(24))
        assert (
            await asyncio.gather(*(play_and_get_reward(runner, seed, player) for seed in seeds))
            == seeds
        )
    assert (server.max_open_count, len(server.steps)) == (max_sockets, 48)
    assert server.created_count < 12


@run_async
async def test_workers_share_a_server_with_a_capacity_of_one():
    async with (
        start_server() as (server, runner),
        open_game(OpenEnvGame, **runner.options) as other_runner,
    ):
        coroutines = (
            play_and_get_reward(game_runner, seed)
            for seed, game_runner in enumerate([runner, other_runner] * 4)
        )
        assert await asyncio.gather(*coroutines) == list(range(8))
    assert server.max_open_count == 1


@run_async
async def test_a_server_that_another_client_keeps_at_capacity_times_out():
    async with serve_app(FakeServer().app) as url, GenericEnvClient(base_url=url) as client:
        await client.reset(seed=0)
        with pytest.raises(ResourceError, match=r"could start for 0\.2 s.*max_concurrent_envs"):
            async with open_game(OpenEnvGame, url=url, wait_seconds=0.2) as runner:
                await asyncio.gather(
                    runner.play_episode("hi"), asyncio.Event().wait(), return_exceptions=True
                )


@run_async
async def test_a_restart_fails_only_the_episode_in_progress():
    old_server, new_server, send_functions = FakeServer(), FakeServer(), []

    async def route_request(scope, receive, send):
        """As behind a proxy: the address stays, and the old server's sockets end."""
        if scope["type"] == "websocket":
            send_functions.append(send)
        await (new_server if old_server.steps else old_server).app(scope, receive, send)

    async def player(request):
        if request.seat_turn == 1:
            await send_functions[0]({"type": "websocket.close", "code": 1012})
        return "hi"

    async with serve_app(route_request) as url, open_game(OpenEnvGame, url=url) as runner:
        with pytest.raises(ServerError, match="socket was closed"):
            await runner.play_episode(player)
        assert await play_and_get_reward(runner, 5) == 5
    assert (len(old_server.steps), len(new_server.steps)) == (1, 2)


@run_async
async def test_pings_are_answered_while_a_reply_is_pending(monkeypatch):
    pongs, pong = asyncio.Queue(), aiohttp.ClientWebSocketResponse.pong

    async def record_pong(socket, message):
        await pong(socket, message)
        pongs.put_nowait(is_replying)

    async def player(request):
        nonlocal is_replying
        is_replying = True
        while not await pongs.get():
            pass
        is_replying = False
        return "hi"

    is_replying = False
    monkeypatch.setattr(aiohttp.ClientWebSocketResponse, "pong", record_pong)
    server_context = serve_app(FakeServer().app, ws_ping_interval=0.05)
    async with (
        server_context as url,
        open_game(OpenEnvGame, url=url) as runner,
        asyncio.timeout(120),
    ):
        assert await play_and_get_reward(runner, 5, player) == 5


class AdditionTools(MCPEnvironment):
    def __init__(self):
        tools = FastMCP("sums")

        @tools.tool
        def add(a: int, b: int) -> int:
            """Adds two numbers."""
            return a + b

        super().__init__(tools)

    def reset(self, seed=None, **task):
        return Observation(metadata={"question": "2 + 3"})

    def _step_impl(self, action, **_):
        raise NotImplementedError

    @property
    def state(self):
        return State()


@run_async
async def test_the_actions_of_an_mcp_server_are_its_tools():
    call = {"type": "call_tool", "tool_name": "add", "arguments": {"a": 2, "b": 3}}
    app = create_fastapi_app(AdditionTools, CallToolAction, CallToolObservation)
    async with serve_app(app) as url, open_game(OpenEnvGame, url=url, max_turns=2) as runner:
        _, state = await runner.play_episode(json.dumps(call))
    first_request, second_request = state.requests
    assert all(
        text in first_request.messages[0]["content"] for text in ("Adds two numbers.", "2 + 3")
    )
    assert second_request.view["result"]["data"] == 5
    is_valid = jsonschema.Draft202012Validator(first_request.schema).is_valid
    assert (is_valid(call), is_valid(call | {"arguments": {"a": 2}})) == (True, False)


class Side(StrEnum):
    LEFT = "left"
    RIGHT = "right"


class Point(BaseModel):
    x: Annotated[int, Field(gt=-3, lt=0)]
    side: Side


@pytest.mark.parametrize(
    "field_type",
    [
        Side,
        Point,
        bool,
        int | None,
        tuple[int, str],
        dict[str, int],
        Literal[1, 2],
        Annotated[float, Field(gt=0, le=0.5)],
        Annotated[int, Field(le=-20)],
        Annotated[str, Field(min_length=12, max_length=13)],
        Annotated[list[Point], Field(min_length=2)],
    ],
)
def test_the_random_player_makes_actions_that_the_server_accepts(field_type):
    model = create_model("Move", __base__=Action, move=field_type)
    action_format = build_action_format(model.model_json_schema())
    request, rng = Request("player", "player", 0, (), **action_format.restriction), random.Random(0)
    assert (request.choices is not None) == (field_type is Side)
    for _ in range(20):
        text = rng.choice(request.choices) if request.choices else sample_random_reply(request, rng)
        model.model_validate(action_format.parse_reply(text))


@run_async
async def test_a_choice_is_the_value_of_the_only_required_field_or_a_complete_action():
    choices = ["1", '{"amount": 2, "note": "b"}']
    async with start_server(action=BidAction, choices=choices) as (server, runner):
        await runner.play_episode(lambda request: choices[request.seat_turn])
    assert server.steps == [{"amount": 1, "note": ""}, {"amount": 2, "note": "b"}]


@pytest.mark.parametrize("invalid", ["10", "one", '{"sum": 1}'])
@run_async
async def test_an_invalid_choice_is_refused_at_the_start_unless_action_is_overridden(invalid):
    class CustomAction(OpenEnvGame):
        def action(self, reply, observation):
            return {"amount": 4}

    async with start_server(CustomAction, BidAction, choices=["1", invalid]) as (server, runner):
        await runner.play_episode(invalid)
        with pytest.raises(
            ResourceError, match=f"{invalid!r} is not a valid action.*complete action in JSON"
        ):
            async with open_game(OpenEnvGame, **runner.options):
                pass
    assert server.steps == [{"amount": 4, "note": ""}] * 2


@run_async
async def test_openenv_sends_a_reward_that_is_not_finite_as_null_which_counts_as_0():
    async with start_server() as (server, runner):
        result, _ = await runner.play_episode(lambda request: ["nan", "inf"][request.seat_turn])
    assert (result.returns, len(server.steps)) == ({"player": 0}, 2)


@run_async
async def test_an_action_that_hangs_its_environment_is_scored():
    def reply_and_shorten_timeout(request):
        runner.resources.connections.client.timeout_seconds = 0.1
        return "hang"

    async with start_server() as (server, runner):
        with pytest.raises(ServerError, match="no response within") as failure:
            await runner.play_episode(reply_and_shorten_timeout)
        server.step_may_return.set()
    assert not is_unscored_error(failure.value)
