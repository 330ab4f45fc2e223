import json
from collections.abc import Callable
from random import Random

from openai import AsyncOpenAI

from tiltyard import Game, Outcome, Request, Table, call_text

DOORS = ["red", "green", "blue"]
DOOR = {
    "type": "object",
    "properties": {"door": {"enum": DOORS}},
    "required": ["door"],
    "additionalProperties": False,
}
KNOCK = {"type": "function", "function": {"name": "knock", "parameters": DOOR}}


async def run_agent(client: AsyncOpenAI, knock: Callable[..., str]) -> str | None:
    """Knock on one door, and return the door to open. Uses only the OpenAI client."""
    messages = [{"role": "user", "content": "A cat is behind one door. Knock, then open a door."}]
    response = await client.chat.completions.create(
        model="any", messages=messages, tools=[KNOCK], tool_choice="required"
    )
    messages.append(message := response.choices[0].message)
    for index, call in enumerate(message.tool_calls or ()):
        tool_result = "Too late." if index else knock(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": tool_result})
    response_format = {"type": "json_schema", "json_schema": {"name": "door", "schema": DOOR}}
    response = await client.chat.completions.create(
        model="any", messages=messages, response_format=response_format
    )
    [choice] = response.choices
    return None if choice.finish_reason == "length" else json.loads(choice.message.content)["door"]


def sample_reply(request: Request, rng: Random) -> str:
    door = {"door": rng.choice(DOORS)}
    return call_text("knock", door) if request.tools else json.dumps(door)


class Doors(Game):
    roles = ("seeker",)
    scripts = {"random": sample_reply}

    def resources(self) -> AsyncOpenAI:
        # A client is slow to create, so episodes share one and copy it with their own API keys.
        return AsyncOpenAI(api_key="unused", timeout=None)

    async def play(self, table: Table) -> Outcome:
        cat = table.chance("cat", DOORS)
        endpoint = table.endpoint("seeker")
        client = table.resources.with_options(base_url=endpoint.base_url, api_key=endpoint.api_key)
        opened_door = await run_agent(
            client, knock=lambda door: "Miaow." if door == cat else "Silence."
        )
        return Outcome({"seeker": float(opened_door == cat)})
