"""WebSockets to an OpenEnv server. Each has one environment, which runs one episode at a time."""

import asyncio
import time
from contextlib import suppress
from typing import Any

import aiohttp

from tiltyard.envs.bridges.server_client import (
    ServerClient,
    ServerError,
    ServerUnavailableError,
    UnscoredServerError,
)
from tiltyard.envs.http_client import MAX_RESPONSE_BYTES

POLL_INTERVAL_SECONDS = 0.25
# Other workers may be waiting for the environment that an idle connection occupies.
IDLE_TIMEOUT_SECONDS = 0.5
CLOSE_TIMEOUT_SECONDS = 2.0


class ServerCapacityError(ServerUnavailableError):
    """The server has no free environment."""


class ServerExecutionError(ServerError):
    """An environment responded with an error."""


class Connection:
    def __init__(self, client: ServerClient, socket: aiohttp.ClientWebSocketResponse) -> None:
        self.is_reusable = True
        self._client = client
        self._socket = socket
        self._messages: asyncio.Queue[aiohttp.WSMessage] = asyncio.Queue(maxsize=1)
        self._receive_task = asyncio.create_task(self._receive_messages())

    async def _receive_messages(self) -> None:
        """aiohttp responds to pings only while receiving, and a reply may take minutes."""
        while True:
            with suppress(ConnectionError):  # From a pong. The next receive reports the close.
                await self._messages.put(await self._socket.receive())

    async def send_request(self, operation: str, data: Any = None) -> Any:
        """Send a message of type `operation`, and return the `data` of the response."""
        client, self.is_reusable = self._client, False
        with client.translate_errors(operation):
            async with asyncio.timeout(client.timeout_seconds):
                # The server's last message before closing explains more than this error does.
                with suppress(ConnectionError):
                    payload = {} if data is None else {"data": data}
                    await self._socket.send_json({"type": operation, **payload})
                message = await self._messages.get()
        if message.type is aiohttp.WSMsgType.ERROR:
            # An action can make a response exceed the size limit.
            is_protocol_error = isinstance(message.data, aiohttp.WebSocketError)
            error_type = ServerError if is_protocol_error else UnscoredServerError
            raise client.build_error(operation, client.quote_value(str(message.data)), error_type)
        if message.type is not aiohttp.WSMsgType.TEXT:
            raise client.build_error(operation, "the socket was closed", ServerUnavailableError)
        match client.parse_json(operation, message.data.encode()):
            case {"type": "error", "data": {"code": "CAPACITY_REACHED"} as error}:
                raise client.build_error(
                    "Connecting",
                    f"{client.quote_value(error.get('message'))}. Raise its max_concurrent_envs, "
                    "or stop its other clients",
                    ServerCapacityError,
                )
            case {"type": "error", "data": {"code": "EXECUTION_ERROR"} as error}:
                raise client.build_error(operation, client.quote_value(error), ServerExecutionError)
            case {"type": "observation" | "state", "data": response_data}:
                self.is_reusable = True
                return response_data
            case response:
                raise client.build_error(operation, client.quote_value(response))

    async def close(self) -> None:
        self._receive_task.cancel()
        with suppress(asyncio.QueueFull):  # Wakes a request that is still pending.
            self._messages.put_nowait(aiohttp.WSMessage(aiohttp.WSMsgType.CLOSED, None, None))
        await self._socket.close()


class ConnectionPool:
    """Grows while the server accepts connections. The semaphore of `client` bounds its size."""

    def __init__(self, client: ServerClient, session: aiohttp.ClientSession) -> None:
        self.client = client
        self._session = session
        self._idle: list[tuple[float, Connection]] = []
        """The idle connections, each with the time of its release, oldest first."""
        self._in_use: set[Connection] = set()
        self._release_event = asyncio.Event()
        # Waiters are served in FIFO order, and only the first polls a server that is at capacity.
        self._lock = asyncio.Lock()

    async def acquire(self) -> Connection:
        async with self._lock:
            start_time = time.monotonic()
            while not self._idle:
                self._release_event.clear()
                try:
                    self._idle.append((0.0, await self._connect()))
                except ServerCapacityError as error:
                    # A running episode will release its connection, so no timeout applies yet.
                    start_time = time.monotonic() if self._in_use or self._idle else start_time
                    self.client.check_wait_timeout(start_time, str(error))
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._release_event.wait(), POLL_INTERVAL_SECONDS)
            _, connection = self._idle.pop()
            self._in_use.add(connection)
            return connection

    async def release(self, connection: Connection) -> None:
        self._in_use.remove(connection)
        if connection.is_reusable:
            self._idle.append((time.monotonic(), connection))
            self._release_event.set()
        else:
            await connection.close()

    async def close_idle_connections(self) -> None:
        """Close connections that are idle for `IDLE_TIMEOUT_SECONDS`. Runs until canceled."""
        while True:
            await asyncio.sleep(IDLE_TIMEOUT_SECONDS / 2)
            while self._idle and time.monotonic() - self._idle[0][0] > IDLE_TIMEOUT_SECONDS:
                await self._idle.pop(0)[1].close()

    async def close(self) -> None:
        connections = [*self._in_use, *(connection for _, connection in self._idle)]
        await asyncio.gather(*(connection.close() for connection in connections))

    async def _connect(self) -> Connection:
        timeout = aiohttp.ClientWSTimeout(ws_receive=None, ws_close=CLOSE_TIMEOUT_SECONDS)
        with self.client.translate_errors("Connecting"):
            socket = await self._session.ws_connect(
                f"{self.client.url}/ws", max_msg_size=MAX_RESPONSE_BYTES, timeout=timeout
            )
        connection = Connection(self.client, socket)
        try:
            # The server does not acknowledge a connection, so probe it. It may have no state yet.
            with suppress(ServerExecutionError):
                await connection.send_request("state")
        except BaseException:
            await connection.close()
            raise
        return connection
