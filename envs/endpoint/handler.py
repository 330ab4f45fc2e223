"""Converts an agent's HTTP requests into calls of `Table.ask`, on the episode's event loop."""

import asyncio
import hashlib
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from tiltyard.envs.endpoint.openai_protocol import (
    ChatRequest,
    Response,
    build_completion_response,
    build_context_error_response,
    build_error_response,
    parse_request,
)
from tiltyard.envs.failures import UnscoredError
from tiltyard.envs.request_types import PromptTooLong, Reply, to_json

# `Table.ask`, with the `seat` argument bound.
AskFunction = Callable[..., Awaitable[Reply]]

UNKNOWN_KEY_RESPONSE = build_error_response(
    401, "No episode has this key. Each takes its own from table.endpoint(seat).", "invalid_api_key"
)
MODEL_INFO = {"id": "tiltyard", "object": "model", "created": 0, "owned_by": "tiltyard"}
ABANDONED_REQUEST_MESSAGE = (
    "The agent gave up on a request before its reply came, so timing would decide the reward. "
    "Await every request, and give the client timeout=None."
)


@dataclass(frozen=True)
class HttpRequest:
    route: str
    body: bytes | None
    """None if the client disconnected before the body was read."""
    is_retry: bool
    is_disconnected: Callable[[], bool]
    """Whether the client has closed its connection."""


@dataclass(eq=False)
class _Exchange:
    """A request and its retries, which share one response."""

    response: asyncio.Task[Response]
    is_disconnected: Callable[[], bool]
    is_delivered: bool = False


class EndpointHandler:
    """Serves one seat of one episode.

    Errors that must drop the episode are recorded in `faults`, because an agent may catch them.
    """

    def __init__(self, ask: AskFunction, faults: dict[object, Exception]) -> None:
        self._ask = ask
        self._faults = faults
        self._exchanges: dict[bytes, list[_Exchange]] = defaultdict(list)
        """Keyed by the hash of the request's body."""
        self._completion_count = 0
        self._is_closed = False

    async def handle_request(self, http_request: HttpRequest) -> Response:
        if self._is_closed:
            return UNKNOWN_KEY_RESPONSE
        if http_request.body is None:
            self._faults[ABANDONED_REQUEST_MESSAGE] = UnscoredError(ABANDONED_REQUEST_MESSAGE)
            return build_error_response(400, ABANDONED_REQUEST_MESSAGE)
        if http_request.route == "GET /v1/models":
            return Response(200, to_json({"object": "list", "data": [MODEL_INFO]}))
        if http_request.route != "POST /v1/chat/completions":
            return self._reject_request(
                f"There is no {http_request.route!r:.80}. Use chat.completions.", 404
            )
        exchange = self._get_or_create_exchange(http_request.body, http_request)
        await asyncio.wait([exchange.response])
        if exchange.response.cancelled():
            return UNKNOWN_KEY_RESPONSE
        exchange.is_delivered |= not http_request.is_disconnected()
        if exchange.is_delivered:
            self._faults.pop(exchange, None)
        else:
            self._faults[exchange] = UnscoredError(ABANDONED_REQUEST_MESSAGE)
        return exchange.response.result()

    def close(self) -> None:
        self._is_closed = True
        for exchanges in self._exchanges.values():
            for exchange in exchanges:
                exchange.response.cancel()
                if not exchange.is_delivered:
                    # A slow engine makes a client time out, but a reply can make `play` return.
                    error_type = UnscoredError if exchange.is_disconnected() else ValueError
                    self._faults[exchange] = error_type(ABANDONED_REQUEST_MESSAGE)

    def _get_or_create_exchange(self, body: bytes, http_request: HttpRequest) -> _Exchange:
        """Return the first attempt's exchange for a retry, and else start a new turn.

        A request with the same `body` as a delivered one is a new turn, unless it has `is_retry`.
        """
        matching_exchanges = self._exchanges[hashlib.sha256(body).digest()]
        abandoned_exchanges = [
            exchange
            for exchange in matching_exchanges
            if exchange.is_disconnected() and not exchange.is_delivered
        ]
        for exchange in abandoned_exchanges or (
            matching_exchanges[-1:] if http_request.is_retry else []
        ):
            exchange.is_disconnected = http_request.is_disconnected
            return exchange
        self._completion_count += 1
        response = asyncio.create_task(self._generate_response(body, self._completion_count))
        matching_exchanges.append(_Exchange(response, http_request.is_disconnected))
        return matching_exchanges[-1]

    async def _generate_response(self, body: bytes, completion_index: int) -> Response:
        try:
            request = parse_request(body)
            return build_completion_response(
                request, await self._generate_replies(request), completion_index
            )
        except PromptTooLong as error:
            return build_context_error_response(error)
        except Exception as error:
            return self._reject_request(f"The agent's request was refused. {error}")

    async def _generate_replies(self, request: ChatRequest) -> list[Reply]:
        messages = [message.prompt_message for message in request.messages]
        max_tokens = request.max_completion_tokens or request.max_tokens
        ask = partial(self._ask, messages, max_tokens=max_tokens)
        tools, schema = request.tool_arguments, request.response_schema
        restriction = tools or {"schema": schema}
        replies = await asyncio.gather(*(ask(**restriction) for _ in range(request.n or 1)))
        # `ask` takes one restriction, so a seat that calls no tool replies again under `schema`.
        for index, reply in enumerate(replies):
            if tools and schema is not None and not (reply.tool_calls or reply.cut_off):
                replies[index] = await ask(schema=schema)
        return replies

    def _reject_request(self, message: str, status: int = 400) -> Response:
        """Record `message` as a fault, and return it as an error response."""
        self._faults[message] = ValueError(message)
        return build_error_response(status, message)
