"""`table.endpoint` against the real `openai` client, with replies from a list."""

import asyncio
import contextlib
import json
from typing import Literal
from urllib.parse import urlsplit

import aiohttp
import httpx2
import openai
import psutil
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from support.agents import HELLO_MESSAGES, SIDE_RESPONSE_FORMAT, SIDE_SCHEMA, TOSS_TOOL
from tiltyard import Outcome, PromptTooLong, Reply, Table, ToolCall
from tiltyard.envs.endpoint.openai_protocol import MAX_BODY_BYTES
from tiltyard.envs.episode_state import EpisodeState
from tiltyard.envs.failures import UnscoredError

TOOL_CALLS = tuple(
    ToolCall(f"call_0_{index}", "toss", {"side": side})
    for index, side in enumerate(["heads", "好"])
)
WAIT_TOOL = {"type": "function", "function": {"name": "wait"}}


class ScriptedHost:
    """Returns `replies` in order, while `reply_gate` is set."""

    def __init__(self, *replies):
        self.replies = replies or [Reply(f"reply {index}") for index in range(9)]
        self.state = EpisodeState(("a", "b"))
        self.table = Table(self, self.state)
        self.requests = self.state.requests
        self.request_event, self.reply_gate = asyncio.Event(), asyncio.Event()
        self.reply_gate.set()

    async def get_reply(self, request):
        self.request_event.set()
        await self.reply_gate.wait()
        if isinstance(reply := self.replies[request.seat_turn], Exception):
            raise reply
        return reply

    def run_agent(self, agent, **options):
        """Return the result of `agent`. Raise if the episode would be dropped."""

        async def run_episode():
            with self.state.exit_stack:
                self.endpoint = self.table.endpoint("a", **options)
                async with openai.AsyncOpenAI(**vars(self.endpoint)) as client:
                    return await agent(client)

        result = asyncio.run(run_episode())
        self.state.apply_outcome(Outcome())
        return result

    def create_completion(self, **arguments):
        return self.run_agent(lambda client: create_completion(client, **arguments))


def create_completion(client, **arguments):
    return client.chat.completions.create(**{"model": "m", "messages": HELLO_MESSAGES} | arguments)


def test_a_response_is_valid_under_the_openai_package_s_type():
    host = ScriptedHost(
        Reply("", token_ids=(1, 2), reasoning="Hm.", tool_calls=TOOL_CALLS, prompt_tokens=7)
    )
    raw_response = host.run_agent(
        lambda client: create_completion(client.with_raw_response, tools=[TOSS_TOOL]), think=5
    )
    response = ChatCompletion.model_validate_json(raw_response.text, strict=True)
    [choice] = response.choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert choice.message.reasoning_content == "Hm."
    calls = [(call.id, json.loads(call.function.arguments)) for call in choice.message.tool_calls]
    assert calls == [(call.id, call.arguments) for call in TOOL_CALLS]
    assert (response.usage.prompt_tokens, response.usage.total_tokens) == (7, 9)
    assert [(request.seat, request.tools, request.think) for request in host.requests] == [
        ("a", (TOSS_TOOL,), 5)
    ]


def test_the_client_reassembles_a_stream_into_the_reply():
    text = "one\n\ndata: [DONE]\n\n\u2028two"

    async def call_endpoint(client):
        arguments = {"tools": [TOSS_TOOL], "stream_options": {"include_usage": True}}
        raw_response = await create_completion(client.with_raw_response, stream=True, **arguments)
        await raw_response.http_response.aread()
        async with client.chat.completions.stream(
            model="m", messages=HELLO_MESSAGES, **arguments
        ) as stream:
            return raw_response.text.splitlines()[::2], await stream.get_final_completion()

    lines, response = ScriptedHost(
        *[Reply(text, token_ids=(1,), tool_calls=TOOL_CALLS)] * 2
    ).run_agent(call_endpoint)
    assert lines.pop() == "data: [DONE]"
    assert all(ChatCompletionChunk.model_validate_json(line[6:], strict=True) for line in lines)
    [choice] = response.choices
    assert (choice.message.content, choice.finish_reason) == (text, "tool_calls")
    arguments = [json.loads(call.function.arguments) for call in choice.message.tool_calls]
    assert (arguments, response.usage.completion_tokens) == (
        [call.arguments for call in TOOL_CALLS],
        1,
    )


def test_a_conversation_with_calls_and_parts_becomes_text_chat_messages():
    async def call_endpoint(client):
        parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief."}]
        messages = [{"role": "developer", "content": parts}, *HELLO_MESSAGES]
        message = (
            (await create_completion(client, messages=messages, tools=[TOSS_TOOL]))
            .choices[0]
            .message
        )
        await create_completion(
            client, messages=[*messages, message.model_dump(), TOOL_CALLS[0].result("Up.")]
        )

    host = ScriptedHost(first := Reply("", tool_calls=TOOL_CALLS[:1]), Reply("Done."))
    host.run_agent(call_endpoint)
    system = {"role": "system", "content": "Be\nbrief."}
    assert host.requests[1].messages == (
        system,
        *HELLO_MESSAGES,
        first.message,
        TOOL_CALLS[0].result("Up."),
    )


def test_parse_returns_a_pydantic_model_or_raises_if_the_reply_was_cut_off():
    class Toss(pydantic.BaseModel):
        side: Literal["heads", "tails"]

    async def call_endpoint(client):
        arguments = {"model": "m", "messages": HELLO_MESSAGES, "response_format": Toss}
        response = await client.chat.completions.parse(**arguments)
        with pytest.raises(openai.LengthFinishReasonError):
            await client.chat.completions.parse(**arguments)
        return response.choices[0].message.parsed

    host = ScriptedHost(Reply('{"side": "tails"}'), Reply('{"si', cut_off=True))
    assert host.run_agent(call_endpoint) == Toss(side="tails")
    assert host.requests[0].schema["properties"]["side"]["enum"] == ["heads", "tails"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"temperature": 0, "top_p": 0.1, "seed": 3, "presence_penalty": 1, "logit_bias": {}}, {}),
        ({"max_tokens": 9}, {"max_tokens": 9}),
        ({"max_completion_tokens": 8}, {"max_tokens": 8}),
        ({"response_format": SIDE_RESPONSE_FORMAT}, {"schema": SIDE_SCHEMA}),
        ({"response_format": {"type": "json_object"}}, {"schema": {"type": "object"}}),
        ({"response_format": {"type": "text"}, "tools": []}, {}),
        ({"tools": [TOSS_TOOL], "tool_choice": "none"}, {}),
        (
            {"tools": [TOSS_TOOL, WAIT_TOOL], "tool_choice": WAIT_TOOL},
            {"tools": (WAIT_TOOL,), "tool_choice": "required"},
        ),
    ],
)
def test_an_http_request_becomes_the_request_that_a_game_would_make(arguments, expected):
    (host := ScriptedHost()).create_completion(**arguments)
    expected_request = type(host.requests[0])("a", "a", 0, tuple(HELLO_MESSAGES), **expected)
    assert host.requests == [expected_request]


def test_each_of_n_choices_is_a_turn():
    choices = (host := ScriptedHost()).create_completion(n=3).choices
    assert [(choice.index, choice.message.content) for choice in choices] == [
        (index, f"reply {index}") for index in range(3)
    ]
    assert len(host.state.replies) == 3


def test_stop_and_single_calls_truncate_the_response_but_not_the_turn():
    host = ScriptedHost(reply := Reply("Act: go\nSee: a wall END", cut_off=True))
    [choice] = host.create_completion(stop=["END", "\nSee:"]).choices
    assert (choice.message.content, choice.finish_reason) == ("Act: go", "stop")
    assert host.state.replies["a", 0] == reply
    response = ScriptedHost(Reply("", tool_calls=TOOL_CALLS)).create_completion(
        tools=[TOSS_TOOL], parallel_tool_calls=False
    )
    assert [call.id for call in response.choices[0].message.tool_calls] == ["call_0_0"]


def test_with_tools_and_a_format_a_seat_that_calls_no_tool_replies_again_in_the_format():
    host = ScriptedHost(
        Reply("", tool_calls=TOOL_CALLS), Reply("Heads, I think."), Reply('{"side": "heads"}')
    )

    async def call_endpoint(client):
        return [
            await create_completion(client, tools=[TOSS_TOOL], response_format=SIDE_RESPONSE_FORMAT)
            for _ in range(2)
        ]

    assert [response.choices[0].message.content for response in host.run_agent(call_endpoint)] == [
        None,
        '{"side": "heads"}',
    ]
    assert [request.schema for request in host.requests] == [None, None, SIDE_SCHEMA]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("content", ["Hello.", "x" * MAX_BODY_BYTES], ids=["tokens", "bytes"])
def test_a_prompt_that_is_too_long_does_not_drop_the_episode(stream, content):
    async def call_endpoint(client):
        with pytest.raises(
            openai.BadRequestError, match="maximum context length"
        ) as exception_info:
            await create_completion(
                client, messages=[{"role": "user", "content": content}], stream=stream
            )
        return exception_info.value.code

    assert (
        ScriptedHost(PromptTooLong(300, 200)).run_agent(call_endpoint) == "context_length_exceeded"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"logprobs": True}, "does not support logprobs"),
        ({"logit_bias": {"7": 100}}, "does not support logit_bias"),
        ({"n": 129}, "n: .*128"),
        ({"messages": []}, "no messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        ({"tools": [TOSS_TOOL], "tool_choice": WAIT_TOOL}, "not among the tools"),
        ({"tools": [TOSS_TOOL, TOSS_TOOL]}, "duplicates"),
        ({"metadata": json.loads("[" * 250 + "]" * 250)}, "recursion limit"),
    ],
)
def test_a_rejected_request_drops_the_episode_even_if_the_agent_continues(arguments, message):
    async def call_endpoint(client):
        with pytest.raises(openai.BadRequestError, match=message):
            await create_completion(client, **arguments)
        await create_completion(client)

    with pytest.raises(ValueError, match=message):
        (host := ScriptedHost()).run_agent(call_endpoint)
    assert len(host.requests) == 1


def test_models_are_listed_and_other_routes_name_the_one_to_use():
    async def call_endpoint(client):
        assert [model.id async for model in client.models.list()] == ["tiltyard"]
        with pytest.raises(openai.NotFoundError):
            await client.responses.create(model="m", input="Hello.")

    with pytest.raises(ValueError, match=r"POST /v1/responses.*Use chat\.completions"):
        ScriptedHost().run_agent(call_endpoint)


def test_a_retry_after_a_timeout_is_the_same_turn():
    host, retry_counts = ScriptedHost(), []
    host.reply_gate.clear()

    class TimeoutOnceClient(openai.DefaultAsyncHttpxClient):
        async def send(self, request, **options):
            retry_counts.append(request.headers["x-stainless-retry-count"])
            send_task = asyncio.create_task(super().send(request, **options))
            if len(retry_counts) > 1:
                return await send_task
            await host.request_event.wait()
            send_task.cancel()
            await asyncio.wait([send_task])
            host.reply_gate.set()
            raise httpx2.ReadTimeout("No reply yet.")

    async def call_endpoint(client):
        async with client.with_options(http_client=TimeoutOnceClient()) as client:
            return [(await create_completion(client)).choices[0].message.content for _ in range(2)]

    assert host.run_agent(call_endpoint) == ["reply 0", "reply 1"]
    assert (retry_counts, len(host.requests)) == (["0", "1", "0"], 2)


def test_a_retry_after_a_lost_response_gets_that_response():
    async def call_endpoint(client):
        await create_completion(client)
        return await create_completion(client, extra_headers={"X-Stainless-Retry-Count": "1"})

    assert (host := ScriptedHost()).run_agent(call_endpoint).choices[0].message.content == "reply 0"
    assert len(host.requests) == 1


@pytest.mark.parametrize("is_resent", [False, True])
def test_abandoning_a_request_drops_the_episode_unless_it_is_resent(is_resent):
    host = ScriptedHost()
    host.reply_gate.clear()

    async def call_endpoint(client):
        first = asyncio.create_task(create_completion(client))
        await host.request_event.wait()
        first.cancel()
        await asyncio.wait([first])
        await client.models.list()  # After this, the server has detected the disconnect.
        host.reply_gate.set()
        if is_resent:
            return (await create_completion(client)).choices[0].message.content

    with contextlib.nullcontext() if is_resent else pytest.raises(UnscoredError, match="gave up"):
        assert host.run_agent(call_endpoint) == "reply 0"
    assert len(host.requests) == 1


def test_a_key_plays_one_seat_on_loopback_and_expires_with_its_episode():
    host = ScriptedHost()

    async def call_endpoint(client):
        other_endpoint = host.table.endpoint("b")
        assert (other_endpoint, other_endpoint.base_url) == (
            host.table.endpoint("b"),
            host.endpoint.base_url,
        )
        assert other_endpoint.api_key not in (host.endpoint.api_key + repr(other_endpoint))
        await create_completion(client.with_options(api_key=other_endpoint.api_key))
        with pytest.raises(openai.AuthenticationError):
            await create_completion(client.with_options(api_key="sk-wrong"))
        async with aiohttp.request(
            "POST", f"{other_endpoint.base_url}/chat/completions"
        ) as keyless_response:
            assert keyless_response.status == 401
        with pytest.raises(ValueError, match="no seat 'c'"):
            host.table.endpoint("c")

    host.run_agent(call_endpoint)
    with (
        openai.OpenAI(**vars(host.endpoint)) as expired_client,
        pytest.raises(openai.AuthenticationError),
    ):
        create_completion(expired_client)
    assert [request.seat for request in host.requests] == ["b"]
    port = urlsplit(host.endpoint.base_url).port
    bound_addresses = {
        connection.laddr.ip
        for connection in psutil.Process().net_connections()
        if connection.laddr.port == port
    }
    assert bound_addresses == {"127.0.0.1"}


def test_a_request_that_is_pending_when_the_episode_ends_gets_a_401():
    host = ScriptedHost()
    host.reply_gate.clear()

    async def call_endpoint(client):
        pending_request = asyncio.create_task(create_completion(client))
        await host.request_event.wait()
        host.state.exit_stack.close()
        with pytest.raises(openai.AuthenticationError):
            await pending_request

    with pytest.raises(ValueError, match="gave up"):
        host.run_agent(call_endpoint)
