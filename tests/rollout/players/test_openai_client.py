"""Remote frozen players, against servers that the tests start."""

import asyncio
import json
import socket

import pytest
from aiohttp import web
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from pydantic import TypeAdapter

from support.agents import (
    HELLO_MESSAGES,
    SIDE_SCHEMA,
    TOSS_TOOL,
    make_chat_response,
    run_remote_server,
)
from support.playing import list_episodes, make_worker, play_first_step
from support.runs import make_config, make_run_spec
from tiltyard import InputError, PromptTooLong, Reply, Request, Table, ToolCall
from tiltyard.cluster.placement import plan_placement
from tiltyard.configs.loading import dump_config, validate_config
from tiltyard.envs.episode_state import EpisodeState
from tiltyard.envs.failures import is_unscored_error
from tiltyard.envs.http_client import MAX_RESPONSE_BYTES
from tiltyard.rollout.players.openai_client import OpenAIClient, RemoteError

KEY = "sk-test-0123456789"
SIDES = ("heads", "tails")
CALL = ToolCall("call_0_0", "toss", {"side": "heads"})
URL = "http://127.0.0.1:9/v1"


@pytest.fixture(autouse=True)
def set_key_and_disable_backoff(monkeypatch):
    monkeypatch.setenv("FAR_KEY", f"{KEY}\n")
    monkeypatch.setattr("tiltyard.rollout.players.openai_client.INITIAL_BACKOFF_SECONDS", 0)


def make_model_section(url, **settings):
    return {"name": "big", "url": url, "key_env": "FAR_KEY", "retries": 2} | settings


def make_client(url, **settings):
    return OpenAIClient(
        validate_config(make_config("m", models__far=make_model_section(url, **settings))), "far"
    )


def make_request(messages=HELLO_MESSAGES, **restriction):
    return Request("a", "a", 0, tuple(messages), **restriction)


def serve_responses(*response_factories):
    """Run a server that sends each factory's response in order, and then repeats the last."""

    async def respond(index, body):
        return response_factories[min(index, len(response_factories) - 1)]()

    return run_remote_server(respond)


def get_remote_reply(url, request=None, **settings):
    return asyncio.run(
        make_client(url, **settings).generate_reply(request or make_request(), 0.5, seed=1)
    )


def make_raw_response(content, reason):
    """Return a response whose finish `reason` the `openai` package need not know."""
    message = {"role": "assistant", "content": content}
    return web.json_response({"choices": [{"message": message, "finish_reason": reason}]})


def make_tool_call_response(name="toss", arguments='{"side": "heads"}'):
    call = {
        "id": "server_id",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }
    return make_chat_response(None, "tool_calls", tool_calls=[call])


@pytest.mark.parametrize(
    ("restriction", "host_reply", "expected"),
    [
        ({}, Reply("Hi", cut_off=True, reasoning="Hm."), None),
        ({"choices": SIDES}, Reply('{"choice": "tails"}'), Reply("tails")),
        ({"schema": SIDE_SCHEMA}, Reply('{"side": "tails"}'), None),
        ({"pattern": r"\d+"}, Reply("42"), None),
        ({"tools": (TOSS_TOOL,), "tool_choice": "required"}, Reply("", tool_calls=(CALL,)), None),
    ],
)
def test_a_reply_passes_through_the_agent_endpoint_unchanged(
    monkeypatch, restriction, host_reply, expected
):
    class Host:
        async def get_reply(self, request):
            return host_reply

    async def main():
        with episode_state.exit_stack:
            endpoint = Table(Host(), episode_state).endpoint("a")
            monkeypatch.setenv("FAR_KEY", endpoint.api_key)
            return await make_client(endpoint.base_url).generate_reply(
                make_request(**restriction), 1, seed=0
            )

    episode_state = EpisodeState(("a",))
    assert asyncio.run(main()) == (expected or host_reply)
    [received] = episode_state.requests
    assert (received.tools, received.tool_choice == "required") == (
        restriction.get("tools"),
        "tools" in restriction,
    )
    assert (received.schema is not None) == bool(restriction.keys() & {"schema", "choices"})


@pytest.mark.parametrize(
    ("restriction", "response"),
    [
        ({"choices": SIDES}, lambda: make_chat_response("heads")),
        ({"tools": (TOSS_TOOL,)}, make_tool_call_response),
    ],
)
def test_a_request_validates_against_the_openai_package_type(restriction, response):
    call = {"id": "c", "function": {"name": "toss", "arguments": {"side": "heads"}}}
    history = [*HELLO_MESSAGES, {"role": "assistant", "content": "", "tool_calls": [call]}]
    history.append({"role": "tool", "tool_call_id": "c", "content": "Up."})
    with serve_responses(response) as (url, requests):
        get_remote_reply(
            f"{url}/",
            make_request(history, **restriction),
            request_args={"reasoning_effort": "low"},
        )
    [(headers, body)] = requests
    adapter = TypeAdapter(CompletionCreateParamsNonStreaming)
    validated = adapter.validate_python(body)
    # The adapter validates lists lazily, and omits unknown keys.
    assert json.loads(json.dumps(validated, default=list)) == body
    assert (body["model"], body["temperature"], body["reasoning_effort"]) == ("big", 0.5, "low")
    assert headers["Authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize(
    ("content", "reason", "expected"),
    [
        ("<think>\nA secret.\n</think>\n\nHi.", "stop", Reply("Hi.", reasoning="A secret.")),
        ("A secret.</think>Hi.", "stop", Reply("Hi.", reasoning="A secret.")),
        ("<think>A sec", "length", Reply("", cut_off=True, reasoning="A sec")),
    ],
)
def test_reasoning_stays_out_of_the_text(content, reason, expected):
    with serve_responses(lambda: make_chat_response(content, reason)) as (url, _):
        assert get_remote_reply(url) == expected


@pytest.mark.parametrize(
    ("restriction", "make_invalid", "make_valid"),
    [
        (
            {"choices": SIDES},
            lambda: make_chat_response("heads or tails"),
            lambda: make_chat_response(" tails\n"),
        ),
        (
            {"choices": SIDES},
            lambda: make_chat_response('{"choice": "ed', "length"),
            lambda: make_chat_response("tails"),
        ),
        (
            {"choices": SIDES},
            lambda: make_chat_response('{"choice": "edge"}'),
            lambda: make_chat_response("tails"),
        ),
        (
            {"schema": SIDE_SCHEMA},
            lambda: make_chat_response('{"side": 1}'),
            lambda: make_chat_response('{"side": "heads"}'),
        ),
        (
            {"schema": {}},
            lambda: make_chat_response("[" * 100_000),
            lambda: make_chat_response("[]"),
        ),
        ({"pattern": r"\d"}, lambda: make_chat_response("12"), lambda: make_chat_response("1")),
        (
            {"tools": (TOSS_TOOL,)},
            lambda: make_tool_call_response("other"),
            make_tool_call_response,
        ),
        (
            {"tools": (TOSS_TOOL,)},
            lambda: make_tool_call_response(arguments="[]"),
            make_tool_call_response,
        ),
        (
            {"tools": (TOSS_TOOL,), "tool_choice": "required"},
            lambda: make_chat_response("No."),
            make_tool_call_response,
        ),
        ({}, make_tool_call_response, lambda: make_chat_response("Hi.")),
        ({}, lambda: make_chat_response("", "content_filter"), lambda: make_chat_response("Hi.")),
        ({}, lambda: make_raw_response(None, None), lambda: make_raw_response("Hi.", "eos_token")),
        ({}, lambda: make_raw_response("I pl", None), lambda: make_raw_response("Hi.", "STOP")),
        (
            {},
            lambda: make_raw_response("I pl", "insufficient_system_resource"),
            lambda: make_chat_response("Hi."),
        ),
        ({}, lambda: make_chat_response(None), lambda: make_raw_response(None, "max_tokens")),
        (
            {},
            lambda: make_chat_response("<think>Hm.</think>\n"),
            lambda: make_chat_response("", "length"),
        ),
        ({}, lambda: make_chat_response(None, refusal="No."), lambda: make_chat_response("Hi.")),
        ({}, lambda: web.Response(text="<html>"), lambda: make_chat_response("Hi.")),
    ],
)
def test_an_invalid_reply_is_resampled_and_never_played(restriction, make_invalid, make_valid):
    with serve_responses(make_invalid, make_valid, make_valid, make_invalid) as (url, requests):
        assert get_remote_reply(url, make_request(**restriction)) == get_remote_reply(
            url, make_request(**restriction)
        )
        with pytest.raises(RemoteError, match="no valid reply in 3 attempts"):
            get_remote_reply(url, make_request(**restriction))
    assert len({body["seed"] for _, body in requests[3:]}) == len(requests[3:]) == 3


def test_a_transient_failure_is_retried_with_the_same_request():
    busy = web.Response(status=429, headers={"Retry-After": "0"})
    with serve_responses(
        lambda: busy, lambda: web.Response(status=503), lambda: make_chat_response("Hi.")
    ) as server:
        url, requests = server
        assert get_remote_reply(url) == Reply("Hi.")
    assert [body for _, body in requests] == [requests[0][1]] * 3


@pytest.mark.parametrize(
    ("status", "attempt_count", "message"),
    [(500, 3, "status 500: <key>"), (404, 1, "404: <key>"), (307, 1, "307"), (401, 1, "key_env")],
)
def test_a_persistent_failure_names_its_cause_and_not_the_key(status, attempt_count, message):
    def make_response():
        return web.Response(status=status, text=KEY, headers={"Location": "/v1/chat/completions"})

    with (
        serve_responses(make_response) as (url, requests),
        pytest.raises(RemoteError, match=message) as caught,
    ):
        get_remote_reply(url)
    assert (len(requests), KEY in str(caught.value)) == (attempt_count, False)


def test_a_server_that_is_down_or_sends_too_much_is_a_failure():
    with socket.socket() as unlistening_socket, pytest.raises(RemoteError, match="Cannot connect"):
        unlistening_socket.bind(("127.0.0.1", 0))
        get_remote_reply(f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}/v1")
    oversized_server = serve_responses(lambda: make_chat_response("x" * MAX_RESPONSE_BYTES))
    with oversized_server as (url, _), pytest.raises(RemoteError, match="over 16 MiB"):
        get_remote_reply(url)


@pytest.mark.parametrize(
    ("message", "counts"),
    [
        ("The maximum context length is 2048 tokens, but you sent 2100 tokens.", (2100, 2048)),
        ("the request exceeds the available context size", (9, 6)),
    ],
)
def test_a_context_overflow_raises_prompt_too_long(message, counts):
    server = serve_responses(lambda: web.json_response({"error": {"message": message}}, status=400))
    with server as (url, _), pytest.raises(PromptTooLong) as caught:
        get_remote_reply(url)
    assert (caught.value.tokens, caught.value.limit) == counts


def test_a_hung_server_fails_all_queued_requests_after_one_request_has_retried():
    async def main(client):
        replies = (client.generate_reply(make_request(), 1, seed) for seed in range(50))
        return await asyncio.gather(*replies, return_exceptions=True)

    with run_remote_server(lambda *_: asyncio.Event().wait()) as (url, requests):
        errors = asyncio.run(main(make_client(url, max_requests=1, timeout_seconds=0.05)))
    assert ["within timeout_seconds (0.05)" in str(error) for error in errors] == [True] * 50
    assert len(requests) <= 3


def resolve_kuhn_run(model_dir, url, **settings):
    players = {"first": "random", "second": "model:far"}
    return make_run_spec(
        model_dir, players=players, models__far=make_model_section(url, **settings)
    )


def test_the_groups_of_a_worker_share_one_request_limit(model_dir):
    barrier, pending_indices, pending_counts = asyncio.Barrier(2), set(), []

    async def respond(index, body):
        pending_indices.add(index)
        pending_counts.append(len(pending_indices))
        if index < 2:
            await barrier.wait()
        await asyncio.sleep(0.01)
        pending_indices.remove(index)
        schema = body["response_format"]["json_schema"]["schema"]
        return make_chat_response(json.dumps({"choice": schema["properties"]["choice"]["enum"][0]}))

    with run_remote_server(respond) as (url, _):
        groups = play_first_step(resolve_kuhn_run(model_dir, url, max_requests=2, temperature=0.3))
    assert (max(pending_counts), {episode.status for episode in list_episodes(groups)}) == (
        2,
        {"ok"},
    )
    turns = [turn for group in groups for turn in group.turns if turn.seat == "second"]
    assert [(t.player, t.reply, t.temperature) for t in turns] == [
        ("model:far", turn.choices[0], 0.3) for turn in turns
    ]
    assert len(turns) == 3 * 4


def test_a_remote_failure_drops_the_episode_and_no_record_has_the_key(model_dir):
    with serve_responses(lambda: web.Response(status=403, text=f"Bad key {KEY}")) as (url, _):
        run_spec = resolve_kuhn_run(model_dir, url)
        groups = play_first_step(run_spec)
    assert [(e.status, e.returns) for e in list_episodes(groups)] == [("crash", {})] * 12
    assert "model:far at" in groups[0].episodes[0].error
    assert KEY not in repr(groups) + repr(run_spec) + dump_config(run_spec.config)


def test_a_remote_model_needs_no_engine_and_has_no_exact_probabilities(model_dir):
    run_spec = resolve_kuhn_run(model_dir, URL)
    placement_plan = plan_placement(run_spec, [{"CPU": 2, "GPU": 1}], is_training=False)
    assert (
        placement_plan.workers.model_names,
        placement_plan.workers.resources.gpus,
        placement_plan.pools,
    ) == ((), 0, {})
    assert (
        "model:far is remote"
        in asyncio.run(make_worker(run_spec).compute_exploitability("default", None)).note
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"url": f"http://me:{KEY}@127.0.0.1/v1"}, "name that in key_env"),
        ({"url": f"http://127.0.0.1/v1?key={KEY}"}, "name that in key_env"),
        ({"url": "localhost:8000"}, "base URL, such as"),
        ({"key_env": KEY}, "name of an environment variable"),
        ({"key_env": "gsk_0123456789"}, "models.far.key_env names is not set"),
        ({"workers": 2, "dtype": "float32"}, "Leave out dtype, workers"),
        ({"url": None}, "give the server's url, or leave out key_env, retries"),
        ({"request_args": {"stream": True}}, "cannot set stream"),
    ],
)
def test_an_invalid_model_section_is_rejected_without_quoting_a_key(model_dir, settings, message):
    with pytest.raises(InputError, match=message) as caught:
        resolve_kuhn_run(model_dir, **{"url": URL} | settings)
    assert "0123456789" not in str(caught.value)


@pytest.mark.parametrize("status", [401, 403])
def test_the_response_text_for_a_rejected_key_is_omitted(status):
    server = serve_responses(lambda: web.Response(status=status, text="Bad key sk-***6789"))
    with server as (url, _), pytest.raises(RemoteError, match="key_env") as caught:
        get_remote_reply(url)
    assert "***" not in str(caught.value)


def test_no_password_comes_from_netrc(tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login me password made-up\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with serve_responses(lambda: make_chat_response("Hi.")) as (url, requests):
        get_remote_reply(url)
        get_remote_reply(url, key_env=None)
    assert [headers.get("Authorization") for headers, _ in requests] == [f"Bearer {KEY}", None]


def test_the_proxy_from_the_environment_is_used_and_its_password_is_in_no_error(monkeypatch):
    with (
        serve_responses(lambda: make_chat_response("Proxy")) as (proxy, _),
        serve_responses(lambda: make_chat_response("Direct")) as (url, _),
    ):
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, proxy.removesuffix("/v1").replace("//", "//me:made-up@"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert get_remote_reply(url) == Reply("Direct")
        monkeypatch.setenv("no_proxy", "")
        assert get_remote_reply(url) == Reply("Proxy")
        with pytest.raises(RemoteError, match="404 from the proxy") as caught:
            get_remote_reply(url.replace("http", "https"))
    assert "made-up" not in str(caught.value)


@pytest.mark.parametrize(
    ("create_response", "is_unscored"),
    [
        (lambda: make_chat_response(None, refusal="No."), False),
        (lambda: make_raw_response("", "content_filter"), False),
        (lambda: web.Response(status=400, text="Flagged prompt"), False),
        (lambda: make_raw_response("Hi", "abort"), True),
        (lambda: web.Response(text="<html>"), True),
        (lambda: web.Response(status=401), True),
        (lambda: web.Response(status=404), True),
        (lambda: web.Response(status=503), True),
    ],
)
def test_a_refusal_is_scored_and_a_failure_of_the_server_is_not(create_response, is_unscored):
    with serve_responses(create_response) as (url, _), pytest.raises(RemoteError) as failure:
        get_remote_reply(url)
    assert is_unscored_error(failure.value) == is_unscored
