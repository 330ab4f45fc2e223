"""The errors of real HTTP clients, against a local server and a closed port."""

import asyncio
import errno
import subprocess
import urllib.request

import aiohttp
import httpx
import openai
import pytest
import requests
import torch
from aiohttp import web

from support.servers import bind_socket, run_async, serve_app
from tiltyard.envs.failures import UnscoredError, is_unscored_error


async def request_with_aiohttp(url, **options):
    async with aiohttp.ClientSession(raise_for_status=True, **options) as session:
        await session.get(url)


CLIENTS = {
    "aiohttp": lambda url: asyncio.run(request_with_aiohttp(url)),
    "httpx": lambda url: httpx.get(url).raise_for_status(),
    "openai": lambda url: openai.OpenAI(base_url=url, api_key="key", max_retries=0).models.list(),
    "requests": lambda url: requests.get(url).raise_for_status(),
    "urllib": urllib.request.urlopen,
}


@pytest.mark.parametrize("client", CLIENTS)
@run_async
async def test_an_outage_of_a_judge_is_unscored_and_its_refusal_is_not(client):
    async def respond(request):
        return web.Response(status=int(request.match_info["status"]))

    async def classify_request(url):
        [error] = await asyncio.gather(
            asyncio.to_thread(CLIENTS[client], url), return_exceptions=True
        )
        assert isinstance(error, Exception)
        getattr(error, "close", lambda: None)()
        return is_unscored_error(error)

    app = web.Application()
    app.router.add_get(r"/{status:\d+}{path:.*}", respond)
    async with serve_app(app) as url:
        actual = [await classify_request(f"{url}/{status}") for status in (400, 500, 429, 503)]
    assert actual == [False, False, True, True]
    closed_socket, url = bind_socket()
    with closed_socket:
        assert await classify_request(url)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (BrokenPipeError(), False),
        (MemoryError(), False),
        (torch.OutOfMemoryError(), True),
        (BlockingIOError(errno.EAGAIN, "fork"), True),
        (subprocess.TimeoutExpired("python", 1), False),
        (ExceptionGroup("", [UnscoredError(), ValueError()]), False),
        (ExceptionGroup("", [UnscoredError(), ConnectionResetError()]), True),
    ],
)
def test_an_error_that_a_reply_can_cause_is_scored(error, expected):
    assert is_unscored_error(error) == expected


@run_async
async def test_a_timeout_of_a_client_is_unscored_and_one_of_the_game_is_not():
    silent_socket, url = bind_socket()
    with silent_socket:
        silent_socket.listen()
        errors = await asyncio.gather(
            request_with_aiohttp(url, timeout=aiohttp.ClientTimeout(total=0.05)),
            asyncio.to_thread(urllib.request.urlopen, url, timeout=0.05),
            asyncio.wait_for(asyncio.Event().wait(), 0.05),
            return_exceptions=True,
        )
    assert all(isinstance(error, TimeoutError) for error in errors)
    assert [is_unscored_error(error) for error in errors] == [True, True, False]


@pytest.mark.parametrize(
    "error_type", [ValueError, KeyError, ZeroDivisionError, AttributeError, TypeError, RuntimeError]
)
def test_a_parse_error_in_the_fallback_for_an_outage_is_scored(error_type):
    error = error_type()
    error.__context__ = ConnectionError()
    assert is_unscored_error(error) == (error_type is RuntimeError)
    error.__cause__ = error.__context__
    assert is_unscored_error(error)
