"""The HTTP server for all of a process's endpoints. It runs on a thread, on loopback."""

import asyncio
import contextvars
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cache
from weakref import WeakSet

from aiohttp import web

from tiltyard.envs.endpoint.handler import (
    UNKNOWN_KEY_RESPONSE,
    AskFunction,
    EndpointHandler,
    HttpRequest,
)
from tiltyard.envs.endpoint.openai_protocol import MAX_BODY_BYTES, Response, build_error_response
from tiltyard.envs.request_types import Endpoint

BACKLOG = 4096
MAX_THREADS = 65_536
# Replies can make a prompt this long, so the game must score it, like any other long prompt.
BODY_TOO_LARGE_RESPONSE = build_error_response(
    400,
    f"The request is over {MAX_BODY_BYTES >> 20} MiB, and so past the maximum context length.",
    "context_length_exceeded",
)

# Maps an API key to the function that submits a request to its episode's event loop.
_dispatchers: dict[str, Callable[[HttpRequest], Future[Response]]] = {}
_loops_with_large_executor: WeakSet[asyncio.AbstractEventLoop] = WeakSet()


@contextmanager
def serve_endpoint(ask: AskFunction, faults: dict[object, Exception]) -> Iterator[Endpoint]:
    """Yield an endpoint that calls `ask` on the running loop. Its key is revoked on exit."""
    loop, context = asyncio.get_running_loop(), contextvars.copy_context()
    if loop not in _loops_with_large_executor:
        # A synchronous agent blocks a thread while it waits for its reply. That would exhaust the
        # default executor, which generating a reply also needs.
        loop.set_default_executor(ThreadPoolExecutor(MAX_THREADS))
        _loops_with_large_executor.add(loop)
    endpoint = Endpoint(_start_server(), f"sk-{secrets.token_hex(24)}")
    with closing(EndpointHandler(ask, faults)) as handler:
        # Runs in the episode's context, so that the watchdog attributes the task to the episode.
        _dispatchers[endpoint.api_key] = lambda http_request: context.run(
            asyncio.run_coroutine_threadsafe, handler.handle_request(http_request), loop
        )
        try:
            yield endpoint
        finally:
            del _dispatchers[endpoint.api_key]


@cache
def _start_server() -> str:
    """Start the server once, and return its base URL.

    The socket queues connections immediately, so the caller need not wait for the thread.
    """
    listener = socket.create_server(("127.0.0.1", 0), backlog=BACKLOG)
    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app.router.add_route("*", "/{path:.*}", _handle_request)

    def run_server() -> None:
        web.run_app(
            app, sock=listener, backlog=BACKLOG, handle_signals=False, print=None, access_log=None
        )

    threading.Thread(target=run_server, name="endpoints", daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}/v1"


async def _handle_request(request: web.Request) -> web.Response:
    response = await _dispatch_request(request)
    return web.Response(
        status=response.status, text=response.text, content_type=response.content_type
    )


async def _dispatch_request(request: web.Request) -> Response:
    api_key = request.headers.get("Authorization", "").removeprefix("Bearer ")
    if api_key not in _dispatchers:
        return UNKNOWN_KEY_RESPONSE
    try:
        body = await request.read()
    except web.HTTPRequestEntityTooLarge:
        return BODY_TOO_LARGE_RESPONSE
    except ConnectionError:
        body = None
    if (dispatch := _dispatchers.get(api_key)) is None:
        return UNKNOWN_KEY_RESPONSE
    transport = request.transport
    http_request = HttpRequest(
        route=f"{request.method} {request.path}",
        body=body,
        is_retry=request.headers.get("X-Stainless-Retry-Count", "0") != "0",
        is_disconnected=lambda: transport is None or transport.is_closing(),
    )
    return await asyncio.wrap_future(dispatch(http_request))
