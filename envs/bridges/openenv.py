"""The bridge to any OpenEnv server, over its WebSocket. Its plain HTTP routes are stateless."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from tiltyard.envs.bridges.openenv_actions import (
    ActionFormat,
    build_action_format,
    build_tool_call_format,
    is_tool_call_schema,
)
from tiltyard.envs.bridges.openenv_connections import Connection, ConnectionPool
from tiltyard.envs.bridges.server_client import (
    ServerClient,
    ServerError,
    UnscoredServerError,
    report_startup_errors,
    run_in_background,
)
from tiltyard.envs.bridges.server_game import (
    SEAT,
    EpisodeHistory,
    RemoteEpisode,
    ResetResponse,
    ServerGame,
    StepResponse,
    validate_response,
)
from tiltyard.envs.request_types import Message, Prompt, Reply, Request, Schema, to_json
from tiltyard.envs.resources import ResourceError
from tiltyard.envs.restrictions import parse_schema, validate_reply

# The error types by which an ordinary observation of a tool call reports a server failure.
SERVER_ERROR_TYPES = ("transport_error", "timeout")


@dataclass(frozen=True)
class _OpenEnvResources:
    connections: ConnectionPool
    action_schema: Schema


@dataclass(frozen=True)
class _OpenEnvEpisode:
    """A server restart closes `connection`, so it cannot go undetected."""

    client: ServerClient
    connection: Connection
    reset_response: ResetResponse

    async def step(self, action: Any) -> StepResponse:
        async with self.client.penalize_step_timeout():
            response = await self.connection.send_request("step", action)
        step: StepResponse = validate_response(self.client, "step", StepResponse, response)
        match step.observation:
            case {"tool_name": _, "error": {"error_type": error_type} as error} if (
                error_type in SERVER_ERROR_TYPES
            ):
                # The arguments of a call can make a tool run out of time.
                error_class = ServerError if error_type == "timeout" else UnscoredServerError
                raise self.client.build_error("step", self.client.quote_value(error), error_class)
        return step

    async def fetch_state(self) -> Any:
        return await self.connection.send_request("state")

    async def take_snapshot(self) -> None:
        return None


class OpenEnvGame(ServerGame):
    """An OpenEnv server."""

    _action_format: ActionFormat
    _action_schema: Schema

    def prompt(self, observations: Sequence[Any], replies: Sequence[Message]) -> Prompt:
        visible = [_select_visible_fields(observation) for observation in observations]
        instruction = "" if self.choices else self._action_format.instruction
        first_message = f"{instruction}\n\n{to_json(visible[0])}".lstrip()
        return super().prompt([first_message, *visible[1:]], replies)

    def restriction(self, observation: Any) -> Mapping[str, Any]:
        return super().restriction(observation) if self.choices else self._action_format.restriction

    def action(self, reply: Reply, observation: Any) -> Any:
        """Return the JSON value that is sent to the server as the action for `reply`."""
        return (
            self._action_format.parse_choice if self.choices else self._action_format.parse_reply
        )(reply.text)

    def _validate_action(self, action: Any) -> Any:
        # The server uses one error code for an invalid action and for an invalid observation.
        validate_reply(
            Request(SEAT, SEAT, 0, (), schema=self._action_schema), Reply(to_json(action))
        )
        return action

    def _check_choices(self, schema: Schema) -> None:
        """Refuse a choice that violates `schema`: it would be penalized as an illegal reply."""
        self._action_schema = schema
        action_format = (
            ActionFormat({}) if is_tool_call_schema(schema) else build_action_format(schema)
        )
        for choice in self.choices or ():
            try:
                self._validate_action(action_format.parse_choice(choice))
            except ValueError as error:
                raise ResourceError(
                    f"game.options.choices: {choice!r:.80} is not a valid action of this server "
                    f"({error}). Correct it, write it as a complete action in JSON, or override "
                    "the game's `action` method. The schema is "
                    f"{to_json(action_format.schema or schema):.1000}"
                ) from None

    @asynccontextmanager
    async def resources(self) -> AsyncIterator[_OpenEnvResources]:
        async with (
            self._open_client(asyncio.Semaphore(self.connections)) as client,
            client.create_session() as session,
        ):
            with report_startup_errors():
                schemas = await client.send_request(session, "GET", "/schema")
                if not isinstance(schemas, dict) or "action" not in schemas:
                    raise client.build_error("GET /schema", "the response is not an OpenEnv schema")
            schema = parse_schema(schemas["action"], "The server's action")
            if type(self).action is OpenEnvGame.action:
                self._check_choices(schema)
            connection_pool = ConnectionPool(client, session)
            try:
                async with run_in_background(connection_pool.close_idle_connections()):
                    yield _OpenEnvResources(connection_pool, schema)
            finally:
                await connection_pool.close()

    @asynccontextmanager
    async def _open_episode(
        self, resources: _OpenEnvResources, history: EpisodeHistory
    ) -> AsyncIterator[RemoteEpisode]:
        client, self._action_schema = resources.connections.client, resources.action_schema
        async with client.acquire_slot():
            episode = await client.retry_start(lambda: self._start_episode(resources, history.seed))
            try:
                yield episode
            finally:
                await resources.connections.release(episode.connection)

    async def _start_episode(self, resources: _OpenEnvResources, seed: int) -> _OpenEnvEpisode:
        client, connection = resources.connections.client, await resources.connections.acquire()
        try:
            if is_tool_call_schema(resources.action_schema):
                # This precedes the reset, because the environment may count it as a step.
                tool_list = await connection.send_request("step", {"type": "list_tools"})
                self._action_format = build_tool_call_format(tool_list["observation"]["tools"])
            else:
                self._action_format = build_action_format(resources.action_schema)
            fields = {
                name: value
                for name, value in (self.task or {}).items()
                if name != "id" and value is not None
            }
            response = await connection.send_request("reset", {"seed": seed} | fields)
            return _OpenEnvEpisode(
                client, connection, validate_response(client, "reset", ResetResponse, response)
            )
        except BaseException:
            await resources.connections.release(connection)
            raise


def _select_visible_fields(observation: dict[str, Any]) -> Any:
    """Return `observation` without `metadata`, which may leak the solution.

    If there is no other field, as in a tool server's first observation, return `metadata`.
    """
    fields = {key: value for key, value in observation.items() if key != "metadata"}
    return fields or observation.get("metadata", {})
