"""Servers on free ports of this machine, and games whose replies a test supplies."""

import asyncio
import inspect
import socket
import threading
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

import uvicorn
from aiohttp import web

from tiltyard import Reply, Table
from tiltyard.envs.episode_state import EpisodeState
from tiltyard.envs.host import SeededHost


def bind_socket():
    """Return a socket that refuses connections until a server listens on it, and its URL."""
    sock = socket.socket()
    sock.bind(("127.0.0.1", 0))
    return sock, f"http://127.0.0.1:{sock.getsockname()[1]}"


@asynccontextmanager
async def serve_app(app, **uvicorn_options):
    """Serve an aiohttp or ASGI `app`, and yield its URL."""
    sock, url = bind_socket()
    sock.listen(1024)
    if isinstance(app, web.Application):
        runner = web.AppRunner(app, shutdown_timeout=0.1, handler_cancellation=True)
        await runner.setup()
        await web.SockSite(runner, sock).start()
        try:
            yield url
        finally:
            await runner.cleanup()
    else:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, **uvicorn_options))
        task = asyncio.create_task(server.serve([sock]))
        try:
            yield url
        finally:
            server.should_exit = True
            await task


@contextmanager
def serve_in_thread(app):
    """Run `serve_app(app)` on another thread, and yield the URL."""
    loop, context = asyncio.new_event_loop(), serve_app(app)
    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
    try:
        yield asyncio.run_coroutine_threadsafe(context.__aenter__(), loop).result()
    finally:
        asyncio.run_coroutine_threadsafe(context.__aexit__(None, None, None), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


class ScriptedHost(SeededHost):
    def __init__(self, seed, player):
        super().__init__(seed)
        self._player = player

    async def get_reply(self, request):
        await asyncio.sleep(0)
        text = self._player(request) if callable(self._player) else self._player
        return Reply(await text if inspect.isawaitable(text) else text)


@dataclass
class GameRunner:
    """A game with its resources open."""

    game_class: type
    options: dict
    resources: object

    async def play_episode(self, player, seed=0, task=None, state=None):
        """Return the scored outcome and the state. `player` is text, or a function of a request."""
        self.last_state = state = state or EpisodeState(("player",))
        table = Table(ScriptedHost(seed, player), state, task, self.resources)
        return state.apply_outcome(await self.game_class(**self.options).play(table)), state


@asynccontextmanager
async def open_game(game_class, **options):
    async with game_class(**options).resources() as resources:
        yield GameRunner(game_class, options, resources)


def run_async(test):
    """Wrap the async function `test` in a synchronous test."""

    def wrapper(**fixtures):
        asyncio.run(test(**fixtures))

    wrapper.__signature__, wrapper.__name__ = inspect.signature(test), test.__name__
    return wrapper
