"""Games whose seats are played through the `openai` client, and a mock of a remote model."""

import asyncio
import contextlib
import json
import socket
import threading
from concurrent.futures import Future

import openai
from aiohttp import web
from openai.types.chat import ChatCompletion

from tiltyard import Game, Outcome

HELLO_MESSAGES = [{"role": "user", "content": "Hello."}]
SIDE_SCHEMA = {
    "type": "object",
    "properties": {"side": {"enum": ["heads", "tails"]}},
    "required": ["side"],
    "additionalProperties": False,
}
SIDE_RESPONSE_FORMAT = {
    "type": "json_schema",
    "json_schema": {"name": "side", "schema": SIDE_SCHEMA},
}
TOSS_TOOL = {"type": "function", "function": {"name": "toss", "parameters": SIDE_SCHEMA}}


class _Agent(Game):
    roles = ("agent",)

    def resources(self):
        return contextlib.nullcontext(openai.OpenAI(api_key="unused", max_retries=0))

    def create_client(self, table):
        return table.resources.with_options(**vars(table.endpoint("agent")))


class Caller(_Agent):
    """A synchronous agent streams a side, and wins if a judge then names the same side."""

    roles = ("agent", "judge")

    async def play(self, table):
        client = self.create_client(table)

        def run_agent():
            chunks = client.chat.completions.create(
                model="any",
                messages=HELLO_MESSAGES,
                response_format=SIDE_RESPONSE_FORMAT,
                stream=True,
                temperature=0,
            )
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

        side = json.loads(await asyncio.to_thread(run_agent))["side"]
        expected = await table.ask("judge", "Name a side.", choices=["heads", "tails"])
        return Outcome({"agent": float(side == expected.text)})


class Chatter(_Agent):
    """A synchronous agent chats for `turn_count` turns, and catches any API error."""

    turn_count: int = 3
    arguments: dict = {}

    async def play(self, table):
        client, messages = self.create_client(table), list(HELLO_MESSAGES)

        def run_agent():
            for _ in range(self.turn_count):
                try:
                    arguments = {"max_tokens": 4} | self.arguments
                    response = client.chat.completions.create(
                        model="m", messages=messages, **arguments
                    )
                except openai.APIError as error:
                    table.log(str(error.code))
                    return -1
                table.log(f"{response.usage.prompt_tokens} {response.usage.completion_tokens}")
                messages.extend([response.choices[0].message, *HELLO_MESSAGES])
            return 1

        return Outcome({"agent": await asyncio.to_thread(run_agent)})


def make_chat_response(content=None, finish_reason="stop", **message):
    """Return a response that is valid under the `openai` package's `ChatCompletion` type."""
    message = {"role": "assistant", "content": content, **message}
    choice = {"index": 0, "finish_reason": finish_reason, "message": message}
    common_fields = {"id": "c", "object": "chat.completion", "created": 1, "model": "m"}
    completion = ChatCompletion.model_validate(common_fields | {"choices": [choice]})
    return web.json_response(text=completion.model_dump_json())


@contextlib.contextmanager
def run_remote_server(respond):
    """Yield the URL and the received requests. `await respond(index, body)` handles each."""
    requests, stop_future = [], Future()
    listener = socket.create_server(("127.0.0.1", 0))

    async def handle_request(request):
        requests.append((dict(request.headers), body := await request.json()))
        return await respond(len(requests) - 1, body)

    async def serve():
        app = web.Application()
        app.router.add_post("/v1/chat/completions", handle_request)
        await (runner := web.AppRunner(app, handler_cancellation=True)).setup()
        await web.SockSite(runner, listener).start()
        await asyncio.wrap_future(stop_future)
        await runner.cleanup()

    thread = threading.Thread(target=asyncio.run, args=[serve()], daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1", requests
    finally:
        stop_future.set_result(None)
        thread.join()
