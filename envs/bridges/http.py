"""The bridge to any server with `reset`, `step` and `state` over plain HTTP."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any
from weakref import WeakValueDictionary

import aiohttp

from tiltyard.envs.bridges.server_client import (
    ServerClient,
    ServerError,
    UnscoredServerError,
    report_startup_errors,
)
from tiltyard.envs.bridges.server_game import (
    EpisodeHistory,
    RemoteEpisode,
    ResetResponse,
    ServerGame,
    StepResponse,
    validate_response,
)

# Keyed by URL, because games of a mix and suites with different options share one global state.
_GLOBAL_STATE_LOCKS: WeakValueDictionary[tuple[asyncio.AbstractEventLoop, str], asyncio.Semaphore]
_GLOBAL_STATE_LOCKS = WeakValueDictionary()


class Server:
    """The `server` argument of the hooks. Requests return the JSON response, or raise."""

    def __init__(self, client: ServerClient, session: aiohttp.ClientSession) -> None:
        self.episode_id: Any = uuid.uuid4().hex
        self._client = client
        self._session = session

    async def get(self, path: str, query: Mapping[str, Any] | None = None) -> Any:
        return await self._client.send_request(self._session, "GET", path, params=query)

    async def post(self, path: str, body: Any = None) -> Any:
        return await self._client.send_request(self._session, "POST", path, json=body)


class HttpGame(ServerGame):
    """A reset/step/state server over HTTP."""

    global_state: bool = True

    @property
    def single_worker(self) -> bool:
        return self.global_state

    async def reset(self, server: Server, seed: int, task: Any) -> Any:
        """Start an episode, and return a mapping with the first `observation`."""
        body = {"episode_id": server.episode_id, "seed": seed, "task": task}
        response = await server.post("/reset", body)
        server.episode_id = _get_episode_id(response) or server.episode_id
        return response

    async def step(self, server: Server, action: Any) -> Any:
        """Send `action`, and return a mapping with `observation`, `reward` and `done`."""
        return await server.post("/step", {"episode_id": server.episode_id, "action": action})

    async def state(self, server: Server) -> Any:
        """Return the episode's state. Only a step may change it, so omit timestamps."""
        return await server.get("/state", {"episode_id": server.episode_id})

    async def snapshot(self, server: Server) -> Any:
        """Return JSON from which `restore` can recreate the current state, or None."""
        return None

    async def restore(self, server: Server, snapshot: Any) -> None:
        """Set the state of an episode that has just been reset to that of `snapshot`."""
        raise NotImplementedError("The game takes snapshots. Add a `restore` method to it.")

    @asynccontextmanager
    async def resources(self) -> AsyncIterator[ServerClient]:
        semaphore = asyncio.Semaphore(self.connections)
        if self.global_state:
            semaphore = _GLOBAL_STATE_LOCKS.setdefault(
                (asyncio.get_running_loop(), self.url), asyncio.Semaphore()
            )
        async with self._open_client(semaphore) as client:
            with report_startup_errors(), client.translate_errors("Connecting"):
                async with client.create_session() as session, session.head(self.url):
                    pass  # Any response shows that the server is reachable.
            yield client

    @asynccontextmanager
    async def _open_episode(
        self, client: ServerClient, history: EpisodeHistory
    ) -> AsyncIterator[RemoteEpisode]:
        async with client.acquire_slot(), client.create_session() as session:
            yield await client.retry_start(
                lambda: _HttpEpisode(self, client, session).start(history)
            )


class _HttpEpisode:
    """HTTP does not signal a restart, so each step first checks that the state is unchanged.

    No request is retried once the episode has started: it could reach a restarted server.
    """

    reset_response: ResetResponse

    def __init__(
        self, game: HttpGame, client: ServerClient, session: aiohttp.ClientSession
    ) -> None:
        self._game = game
        self._client = client
        self._server = Server(client, session)
        self._last_state: Any = None

    async def start(self, history: EpisodeHistory) -> "_HttpEpisode":
        """Reset the server, restore `history.snapshot` if there is one, and return `self`."""
        game, server = self._game, self._server
        response = await game.reset(server, history.seed, game.task)
        self.reset_response = validate_response(self._client, "reset", ResetResponse, response)
        if history.snapshot:
            await game.restore(server, history.snapshot["server"])
        self._last_state = await game.state(server)
        if isinstance(self._last_state, dict) and self._last_state.get("episode_id", "") is None:
            raise self._build_state_error({"episode_id": server.episode_id}, self._last_state)
        has_episode_id = _get_episode_id(self._last_state) is not None
        if game.global_state and self._last_state is not None and not has_episode_id:
            raise self._client.build_error(
                "state",
                f"{self._client.quote_value(self._last_state)} has no episode_id, so a restart of "
                "the server could go undetected. Add the last reset's episode_id to the state, or "
                "set game.options.global_state = false if the server has a state for each episode",
                UnscoredServerError,
            )
        if (
            history.snapshot
            and (state := _remove_episode_id(self._last_state)) != history.snapshot["state"]
        ):
            change = self._describe_change(history.snapshot["state"], state)
            raise self._client.build_error(
                "restore", f"the state differs from the snapshot's: {change}"
            )
        return self

    async def step(self, action: Any) -> StepResponse:
        await self.fetch_state()
        async with self._client.penalize_step_timeout():
            return await self._send_step(action)

    async def _send_step(self, action: Any) -> StepResponse:
        response = await self._game.step(self._server, action)
        step: StepResponse = validate_response(self._client, "step", StepResponse, response)
        try:
            old_state, self._last_state = self._last_state, await self._game.state(self._server)
            if _get_episode_id(old_state) != _get_episode_id(self._last_state):
                raise self._build_state_error(old_state, self._last_state)
        except ServerError as error:
            if not step.done:
                raise
            raise type(error)(
                f"{error} The state must outlive `done`, as it is read after the last step."
            ) from None
        return step

    async def fetch_state(self) -> Any:
        """Return the server's state. Raise `ServerError` if it has changed since the last step."""
        try:
            state = await self._game.state(self._server)
        except ServerError as error:  # The same request succeeded after the last action.
            raise UnscoredServerError(str(error)) from None
        if state != self._last_state:
            raise self._build_state_error(self._last_state, state)
        return state

    async def take_snapshot(self) -> Any:
        snapshot = await self._game.snapshot(self._server)
        return (
            None
            if snapshot is None
            else {"server": snapshot, "state": _remove_episode_id(self._last_state)}
        )

    def _build_state_error(self, expected: Any, actual: Any) -> Exception:
        return self._client.build_error(
            "The episode",
            f"its state changed without a step: {self._describe_change(expected, actual)}. The "
            "server was restarted, or has another client. If its state contains a timestamp, omit "
            "that in the game's `state` method",
            UnscoredServerError,
        )

    def _describe_change(self, old: Any, new: Any) -> str:
        """Return "`old` became `new`", with only the items that differ if both are dicts."""
        if isinstance(old, dict) and isinstance(new, dict):
            old, new = (
                {key: value for key, value in state.items() if (key, value) not in other.items()}
                for state, other in ((old, new), (new, old))
            )
        return f"{self._client.quote_value(old)} became {self._client.quote_value(new)}"


def _get_episode_id(response: Any) -> Any:
    return response.get("episode_id") if isinstance(response, dict) else None


def _remove_episode_id(state: Any) -> Any:
    """Return `state` without `episode_id`, which differs between a branch and its trunk."""
    if not isinstance(state, dict):
        return state
    return {key: value for key, value in state.items() if key != "episode_id"}
