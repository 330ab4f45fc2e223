import asyncio
import json
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import replace
from unittest.mock import Mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from aiohttp import web

from support.playing import make_worker
from support.runs import find_files_containing, make_config, make_run_spec, write_config
from support.servers import bind_socket, open_game, run_async, serve_app
from tiltyard import HttpGame, InputError, OpenEnvGame, Outcome, PromptTooLong, RunError
from tiltyard.configs.loading import load_config
from tiltyard.envs.bridges.server_client import ServerError
from tiltyard.envs.failures import is_unscored_error
from tiltyard.envs.http_client import MAX_RESPONSE_BYTES
from tiltyard.envs.resources import ResourceError
from tiltyard.learner.credit import CREDIT_RULES
from tiltyard.learner.credit.estimator import AdvantageEstimator
from tiltyard.records.recorder import PARQUET_OPTIONS
from tiltyard.rollout.branching import BranchSpec
from tiltyard.rollout.players.model_player import SampledReply
from tiltyard.rollout.record_builder import build_episode_records
from tiltyard.specs.group_spec import build_training_specs
from tiltyard.specs.run_spec import resolve_run_spec

# The server's reward for a step of an episode that it has lost.
LOST_EPISODE_REWARD = 1000


class FakeServer:
    """Three steps, each rewarded with its action's length. Has one state, and ignores ids."""

    def __init__(self, has_episode_id=True):
        self.has_episode_id, self.calls, self.faults = has_episode_id, [], {}
        self.restart()
        self.app = web.Application()
        self.app.router.add_route("*", "/{call}", self.handle)

    def restart(self):
        self.state = {"steps": 0, "seed": None} | (
            {"episode_id": None} if self.has_episode_id else {}
        )

    def get_bodies(self, name):
        return [body for call, body, _ in self.calls if call == name]

    async def handle(self, request):
        call = request.match_info["call"]
        body = await request.json() if request.can_read_body else dict(request.query)
        self.calls.append((call, body, request))
        response = self.state if call == "state" else getattr(self, call)(body)
        if fault := self.faults.get((call, len(self.get_bodies(call)))) or self.faults.get(call):
            return await fault(request)
        return web.json_response(response)

    def reset(self, body):
        self.state = {"steps": 0, "seed": body["seed"]}
        self.state |= {"episode_id": body["episode_id"]} if self.has_episode_id else {}
        return {"observation": "Begin."}

    def step(self, body):
        self.state["steps"] += 1
        reward = LOST_EPISODE_REWARD if self.state["seed"] is None else len(body["action"])
        steps = self.state["steps"]
        return {"observation": {"steps": steps}, "reward": reward, "done": steps == 3}

    def load(self, body):
        self.state["steps"] = body["steps"]


class SnapshotGame(HttpGame):
    async def snapshot(self, server):
        return {"steps": (await self.state(server))["steps"]}

    async def restore(self, server, snapshot):
        await server.post("/load", snapshot)


@asynccontextmanager
async def start_server(game=HttpGame, has_episode_id=True, **options):
    server = FakeServer(has_episode_id)
    async with serve_app(server.app) as url, open_game(game, url=url, **options) as runner:
        yield server, runner


def respond_with(text="", **fields):
    async def fault(request):
        return web.Response(text=text, **fields)

    return fault


async def disconnect(request):
    request.transport.abort()
    return web.Response()


async def hang(request):
    await asyncio.Event().wait()


def advance_clock_per_step(seconds, server, monkeypatch):
    """Make the event loop's clock jump by `seconds` for each step that `server` receives."""
    loop = asyncio.get_running_loop()
    clock = loop.time
    monkeypatch.setattr(loop, "time", lambda: clock() + seconds * len(server.get_bodies("step")))


@run_async
async def test_an_episode_follows_the_servers_steps_and_the_prompt_includes_them_all():
    async with start_server(system_prompt="Be long.") as (server, runner):
        result, state = await runner.play_episode(lambda request: "x" * (request.seat_turn + 1))
    assert (result.returns, result.truncated) == ({"player": 6}, False)
    assert [(entry.seat_turn, entry.value) for entry in state.reward_entries] == [
        (0, 1),
        (1, 2),
        (2, 3),
    ]
    assert [body["action"] for body in server.get_bodies("step")] == ["x", "xx", "xxx"]
    assert [(message["role"], message["content"]) for message in state.requests[1].messages] == [
        ("system", "Be long."),
        ("user", "Begin."),
        ("assistant", "x"),
        ("user", '{"steps": 1}'),
    ]


@run_async
async def test_the_seed_and_the_task_reach_reset_and_a_group_shares_its_seed():
    async with start_server() as (server, runner):
        for seed in (4, 4, 5):
            await runner.play_episode("x", seed, {"id": 1, "level": "é"})
    first, same, other = resets = server.get_bodies("reset")
    assert first["seed"] == same["seed"] != other["seed"]
    assert all(0 <= body["seed"] < 2**31 for body in resets)
    assert first["task"] == {"id": 1, "level": "é"}
    assert Counter(body["episode_id"] for body in server.get_bodies("step")) == {
        body["episode_id"]: 3 for body in resets
    }


def test_tasks_come_from_files_beside_the_config(model_dir, tmp_path):
    (tmp_path / "train.csv").write_bytes(b"\xef\xbb\xbfid;level\r\na;1\r\n\r\nb;2\r\n")
    (tmp_path / "eval.jsonl").write_text('{"id": "c", "level": 3}\n')
    options = {"url": "http://127.0.0.1:1", "tasks_file": "train.csv", "eval_file": "eval.jsonl"}
    config = write_config(
        tmp_path / "run.toml", make_config(model_dir, "http", game__options=options)
    )
    run_spec = resolve_run_spec(load_config(config))
    assert run_spec.game_specs[0].tasks == [{"id": "a", "level": 1}, {"id": "b", "level": 2}]
    assert run_spec.suites["default"].game_spec.tasks == [{"id": "c", "level": 3}]
    with pytest.raises(InputError, match="set both"):
        HttpGame(**options | {"eval_file": None}).tasks("train")


@run_async
async def test_an_id_and_a_cookie_from_the_server_are_sent_back_in_that_episode_only():
    async with start_server() as (server, runner):
        reset_body = json.dumps({"observation": "", "episode_id": 7})
        server.faults["reset", 1] = respond_with(reset_body, headers={"Set-Cookie": "session=a"})
        await runner.play_episode("x")
        await runner.play_episode("x")
    steps = [
        (body["episode_id"] == 7, dict(request.cookies))
        for call, body, request in server.calls
        if call == "step"
    ]
    assert steps == [(True, {"session": "a"})] * 3 + [(False, {})] * 3


@run_async
async def test_an_illegal_reply_costs_a_turn_and_the_penalty_and_never_reaches_the_server():
    class NumericActions(HttpGame):
        def action(self, reply, observation):
            return [float(reply.text)]

        def outcome(self, state):
            return Outcome({"player": 10}, {"player": 0.5}, {"steps": state["steps"]}, {"a": "b"})

    async with start_server(NumericActions, max_turns=4, illegal_reward=-5) as (server, runner):
        result, state = await runner.play_episode(
            lambda request: ["1", "one", "nan", "2"][request.seat_turn]
        )
    assert [body["action"] for body in server.get_bodies("step")] == [[1], [2]]
    assert [(entry.value, entry.illegal) for entry in state.reward_entries[:4]] == [
        (1, False), (-5, True), (-5, True), (1, False)
    ]  # fmt: skip
    assert (result.returns, result.scores) == ({"player": 2}, {"player": 0.5})
    assert (result.metrics, result.tags, result.truncated) == ({"steps": 2}, {"a": "b"}, True)


@run_async
async def test_a_prompt_overflow_is_penalized_for_every_remaining_turn_unless_it_is_the_first():
    def overflow_at(turn):
        def player(request):
            if request.seat_turn == turn:
                raise PromptTooLong(9, 8)
            return "xxx"

        return player

    async with start_server(max_turns=10, illegal_reward=-2) as (_, runner):
        for turn in (1, 2):
            result, _ = await runner.play_episode(overflow_at(turn))
            assert result.returns == {"player": 3 * turn - 2 * (10 - turn)}
            assert result.truncated
        with pytest.raises(PromptTooLong):
            await runner.play_episode(overflow_at(0))


STEP_FAULTS = {
    "status 500, 'Oops'": respond_with("Oops", status=500),
    "status 503": respond_with(status=503),
    "status 422": respond_with(status=422),
    "status 307": respond_with(status=307, headers={"Location": "/step"}),
    "isconnected|reset by peer": disconnect,
    "not JSON": respond_with("<html>"),
    "expected value": respond_with('{"observation": 1, "reward": NaN, "done": true}'),
    "finite": respond_with('{"observation": 1, "reward": 1e999, "done": true}'),
    "reward: ": respond_with('{"observation": 1, "reward": "1", "done": true}'),
    "done: Field required": respond_with('{"observation": 1, "reward": 1}'),
    "done: Input": respond_with('{"observation": 1, "reward": 1, "done": "false"}'),
    "observation: Field required": respond_with('{"error": "no episode", "done": true}'),
    "the response: ": respond_with(),
    "recursion limit": respond_with("[" * 100_000),
    "over 16 MiB": respond_with(" " * (MAX_RESPONSE_BYTES + 1)),
}


@pytest.mark.parametrize("cause", STEP_FAULTS)
@run_async
async def test_a_step_that_fails_is_sent_once_and_gives_no_reward(cause):
    async with start_server() as (server, runner):
        server.faults["step", 1] = STEP_FAULTS[cause]
        with pytest.raises(ServerError, match=cause) as failure:
            await runner.play_episode("x")
        is_external = cause in ("status 503", "status 307", "isconnected|reset by peer")
        assert is_unscored_error(failure.value) == is_external
        assert (len(server.get_bodies("step")), runner.last_state.reward_entries) == (1, [])
        assert (await runner.play_episode("x"))[0].returns == {"player": 3}


@run_async
async def test_a_step_by_get_is_not_sent_again_either():
    class StepByGet(HttpGame):
        async def step(self, server, action):
            return await server.get("/step", {"action": action})

    async with start_server(StepByGet) as (server, runner):
        server.faults["step", 1] = disconnect
        with pytest.raises(ServerError):
            await runner.play_episode("x")
    assert len(server.get_bodies("step")) == 1


@pytest.mark.parametrize(
    ("probe_fault", "is_unscored"),
    [(respond_with(status=404), False), (respond_with(status=503), True), (disconnect, True)],
)
@run_async
async def test_a_step_that_times_out_is_sent_once_and_scored_if_the_server_is_up(
    monkeypatch, probe_fault, is_unscored
):
    async def handle_probe(request):
        return await probe_fault(request) if server.calls else web.Response()

    server = FakeServer()
    server.app.router.add_head("/", handle_probe)
    async with serve_app(server.app) as url, open_game(HttpGame, url=url) as runner:
        server.faults["step"] = hang
        advance_clock_per_step(70, server, monkeypatch)
        with pytest.raises(ServerError, match=r"no response within .* \(60\)") as failure:
            await runner.play_episode("x")
    assert (len(server.get_bodies("step")), is_unscored_error(failure.value)) == (1, is_unscored)


@run_async
async def test_a_global_state_without_an_episode_id_is_refused_before_the_first_request():
    async with start_server(has_episode_id=False) as (_, runner):
        with pytest.raises(ServerError, match="has no episode_id"):
            await runner.play_episode("x")
        assert runner.last_state.requests == []
    async with start_server(has_episode_id=False, global_state=False) as (_, runner):
        assert (await runner.play_episode("x"))[0].returns == {"player": 3}


@pytest.mark.parametrize("turn", [0, 1, 2])
@run_async
async def test_a_restart_during_a_reply_is_detected_before_any_step(turn):
    def player(request):
        if request.seat_turn == turn:
            server.restart()
        return "x"

    async with start_server() as (server, runner):
        with pytest.raises(ServerError, match="restarted") as failure:
            await runner.play_episode(player)
    assert len(server.get_bodies("step")) == len(runner.last_state.reward_entries) == turn
    assert is_unscored_error(failure.value)


@run_async
async def test_an_episode_that_the_server_forgets_during_a_reply_is_unscored():
    async with start_server() as (server, runner):
        server.faults["state", 2] = respond_with("No such episode", status=404)
        with pytest.raises(ServerError, match="No such episode") as failure:
            await runner.play_episode("x")
    assert is_unscored_error(failure.value)


@run_async
async def test_illegal_and_overlong_replies_do_not_pay_where_steps_cost_more(model_dir):
    class RefusesTails(HttpGame):
        def action(self, reply, observation):
            if reply.text == "tails":
                raise ValueError
            return reply.text

    def overflow(request):
        if request.seat_turn:
            raise PromptTooLong(9, 8)
        return "heads"

    run_spec, groups = make_run_spec(model_dir, "Faulty", game__options__fault=""), []
    [spec, *_] = build_training_specs(run_spec.config, run_spec.game_specs, 1)
    spec = replace(spec, lineup={"player": spec.lineup["solo"]})
    async with start_server(RefusesTails, max_turns=3) as (server, runner):
        server.faults["step"] = respond_with('{"observation": 1, "reward": -5, "done": false}')
        for index, player in enumerate(["heads", "tails", overflow]):
            outcome, state = await runner.play_episode(player)
            replies = {turn: SampledReply(reply) for turn, reply in state.replies.items()}
            groups.append(build_episode_records(spec, index, BranchSpec(), state, replies, outcome))
    samples = AdvantageEstimator("main", CREDIT_RULES["running_baseline"]).estimate_advantages(
        groups
    )
    assert [s.advantage for s in samples if s.turn.turn == 0] == [-15, -18, -17]


def test_a_positive_illegal_reward_is_refused():
    with pytest.raises(InputError, match=r"illegal_reward: .*less than or equal to 0"):
        HttpGame(url="http://127.0.0.1:1", illegal_reward=0.5)


@run_async
async def test_with_the_id_in_the_state_a_restart_between_any_two_requests_is_detected():
    async with start_server() as (server, runner):
        await runner.play_episode("x")
        request_count = len(server.calls)
    for request_index in range(1, request_count):
        async with start_server() as (server, runner):

            class RestartingCalls(list):
                def append(self, call, request_index=request_index, server=server):
                    if len(self) == request_index:
                        server.restart()
                    super().append(call)

            server.calls = RestartingCalls()
            with pytest.raises(ServerError, match="restarted"):
                await runner.play_episode("x")
            assert LOST_EPISODE_REWARD not in [
                credit.value for credit in runner.last_state.reward_entries
            ]


@run_async
async def test_a_reset_is_retried_while_the_server_is_unavailable_but_not_after_a_400():
    async with start_server() as (server, runner):
        server.faults = {("reset", 1): disconnect, ("reset", 2): respond_with(status=503)}
        assert (await runner.play_episode("x"))[0].returns == {"player": 3}
        server.faults["reset"] = respond_with("No such level", status=400)
        with pytest.raises(ServerError, match="No such level"):
            await runner.play_episode("x")
    assert (len(server.get_bodies("reset")), len(server.get_bodies("step"))) == (4, 3)


async def run_on_worker(model_dir, episode_count, **overrides):
    run_spec = make_run_spec(model_dir, "http", players={"player": "random"}, **overrides)
    group_specs = build_training_specs(run_spec.config, run_spec.game_specs, 1)
    worker = make_worker(run_spec)
    try:
        coroutines = (
            worker.run_group(replace(group_spec, versions={}, size=episode_count))
            for group_spec in group_specs
        )
        return [
            episode for group in await asyncio.gather(*coroutines) for episode in group.episodes
        ]
    finally:
        await worker.close()


@run_async
async def test_a_server_that_stays_unavailable_fails_all_queued_episodes_at_once(model_dir):
    server = FakeServer()
    server.faults["reset"] = respond_with(status=503)
    async with serve_app(server.app) as url:
        with pytest.raises(RunError, match=r"No episode could start for 0\.1 s.*status 503"):
            await run_on_worker(model_dir, 50, game__options={"url": url, "wait_seconds": 0.1})
    assert len(server.get_bodies("reset")) <= 3


@run_async
async def test_waiting_for_the_server_does_not_count_toward_the_episode_timeout(
    model_dir, monkeypatch
):
    advance_clock_per_step(10, server := FakeServer(), monkeypatch)
    async with serve_app(server.app) as url:
        overrides = {"game__options": {"url": url, "choices": ["x"]}}
        episodes = await run_on_worker(model_dir, 8, rollout__timeout_seconds=100, **overrides)
    assert [(episode.status, episode.returns) for episode in episodes] == [
        ("ok", {"player": 3})
    ] * 24


@run_async
async def test_games_with_different_options_are_serialized_on_one_global_state():
    async with (
        start_server() as (server, runner),
        open_game(HttpGame, **runner.options, max_turns=9) as other_runner,
    ):
        await asyncio.gather(
            *(
                game_runner.play_episode("x", seed)
                for seed in range(5)
                for game_runner in (runner, other_runner)
            )
        )
    assert [call for call, _, _ in server.calls if call != "state"] == ["reset", *["step"] * 3] * 10


def test_several_workers_are_refused_for_one_global_state(model_dir):
    options = {"url": "http://127.0.0.1:1"}
    with pytest.raises(InputError, match=r"rollout\.workers = 1"):
        make_run_spec(model_dir, "http", game__options=options, rollout__workers=2)
    make_run_spec(
        model_dir, "http", game__options=options | {"global_state": False}, rollout__workers=2
    )


@run_async
async def test_a_server_with_sessions_plays_as_many_episodes_at_once_as_allowed():
    class Stateless(HttpGame):
        async def state(self, server):
            return None

    active_tasks, active_counts, at_capacity = set(), [], asyncio.Event()

    async def player(request):
        active_tasks.add(asyncio.current_task())
        active_counts.append(len(active_tasks))
        if len(active_tasks) == 3:
            at_capacity.set()
        await at_capacity.wait()
        await asyncio.sleep(0.01)
        active_tasks.remove(asyncio.current_task())
        return "x"

    async with start_server(Stateless, global_state=False, connections=3, max_turns=1) as (
        _,
        runner,
    ):
        await asyncio.gather(*(runner.play_episode(player) for _ in range(12)))
    assert max(active_counts) == 3


@run_async
async def test_a_branch_starts_from_a_snapshot_with_no_step_sent_again():
    async with start_server(SnapshotGame) as (server, runner):
        _, trunk = await runner.play_episode("x", seed=3)
        result, branch = await runner.play_episode("xxxxx", seed=3, state=trunk.create_branch(2))
    assert [body["action"] for body in server.get_bodies("step")] == ["x", "x", "x", "xxxxx"]
    assert (result.returns, branch.requests) == ({"player": 7}, trunk.requests)


@run_async
async def test_a_snapshot_that_the_server_does_not_restore_fails_the_branch():
    async with start_server(SnapshotGame) as (server, runner):
        _, trunk = await runner.play_episode("x")
        server.load = lambda body: None
        with pytest.raises(ServerError, match=r"{'steps': 2} became {'steps': 0}"):
            await runner.play_episode("x", state=trunk.create_branch(2))
    assert len(server.get_bodies("step")) == 3


@run_async
async def test_the_key_comes_from_the_environment_and_is_in_no_error(monkeypatch):
    monkeypatch.setenv("SERVER_KEY", "made-up-key\n")
    async with start_server(key_env="SERVER_KEY") as (server, runner):
        server.faults["step"] = respond_with("Bad key: made-up-key", status=400)
        with pytest.raises(ServerError, match="Bad key: <key>"):
            await runner.play_episode("x")
        for status in (401, 403):
            server.faults["step"] = respond_with("Bad key: made-***", status=status)
            with pytest.raises(ServerError, match=f"status {status}. Check key_env") as exc_info:
                await runner.play_episode("x")
            assert "made-" not in str(exc_info.value)
    assert {request.headers["Authorization"] for _, _, request in server.calls} == {
        "Bearer made-up-key"
    }


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"url": "http://me:made-up-key@127.0.0.1"}, "key_env"),
        ({"url": "http://127.0.0.1?token=made-up-key"}, "key_env"),
        ({"url": "localhost:8000"}, "such as http://"),
        ({"url": "http://127.0.0.1:port"}, "Port"),
        ({"key_env": "made-up-key"}, "key_env names is not set"),
        ({"choices": ["a", "a"]}, "duplicates"),
        ({"timeout_seconds": float("inf")}, "finite"),
    ],
)
def test_invalid_options_are_refused_without_repeating_a_key(options, cause):
    with pytest.raises(InputError, match=cause) as exc_info:
        HttpGame(**{"url": "http://127.0.0.1"} | options)
    assert "made-up-key" not in str(exc_info.value)


@pytest.mark.parametrize("game", [HttpGame, OpenEnvGame])
@run_async
async def test_an_address_where_nothing_listens_fails_at_the_start(game):
    sock, url = bind_socket()
    with sock, pytest.raises(ResourceError, match=f"at {url} failed.*Start the server"):
        async with open_game(game, url=url):
            pass


def test_the_search_for_a_key_finds_one_that_compression_hides(tmp_path):
    parquet_path, log_path = tmp_path / "a.parquet", tmp_path / "b.log"
    errors = ["A", "Bad made-up key: made-up-key. " * 50, "z"]
    pq.write_table(pa.table({"errors": [errors]}), parquet_path, **PARQUET_OPTIONS)
    log_path.write_text("made-up-key")
    assert b"made-up-key" not in parquet_path.read_bytes()
    assert find_files_containing("made-up-key", tmp_path) == [parquet_path, log_path]
    assert find_files_containing("another-key", tmp_path) == []


@run_async
async def test_a_task_that_never_starts_while_others_do_fails_only_its_own_episode(monkeypatch):
    now, rejections = 1.0, asyncio.Queue()

    class RejectsTasks(HttpGame):
        async def reset(self, server, seed, task):
            if not task:
                return await super().reset(server, seed, task)
            try:
                return await server.post("/load", {"steps": 0})
            finally:
                rejections.put_nowait(None)

    monkeypatch.setattr("tiltyard.envs.bridges.server_client.time", Mock(monotonic=lambda: now))
    async with start_server(RejectsTasks, global_state=False) as (server, runner):
        server.load, server.faults["load"] = lambda body: None, respond_with(status=503)
        blocked_task = asyncio.create_task(runner.play_episode("x", task={"id": 1}))
        await rejections.get()
        now += 1
        await runner.play_episode("x")
        now += 300
        with pytest.raises(ServerError, match=r"though others did.*status 503"):
            await blocked_task
        assert (await runner.play_episode("x"))[0].returns == {"player": 3}


@run_async
async def test_a_server_that_frees_its_state_when_done_gets_an_explanatory_error():
    async def get_state(request):
        return web.json_response(server.state, status=404 if server.state["steps"] == 3 else 200)

    async with start_server() as (server, runner):
        server.faults["state"] = get_state
        with pytest.raises(ServerError, match=r"status 404.*must outlive `done`"):
            await runner.play_episode("x")


@run_async
async def test_think_tokens_applies_to_every_request_unless_a_hook_sets_think():
    class ShortThinking(HttpGame):
        def restriction(self, observation):
            return {"think": 2} if observation == "Begin." else {}

    async with start_server(ShortThinking, think_tokens=16) as (_, runner):
        _, state = await runner.play_episode("x")
    assert [request.think for request in state.requests] == [2, 16, 16]
