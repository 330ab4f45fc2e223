"""A walk along a line, with an episode for each id. It does not depend on Tiltyard."""

import random

from aiohttp import web

routes = web.RouteTableDef()
walks = {}


@routes.post("/reset")
async def handle_reset(request: web.Request) -> web.Response:
    body = await request.json()
    goal = random.Random(body["seed"]).choice([-1, 1]) * body["task"]["distance"]
    walk = walks[body["episode_id"]] = {"at": 0, "goal": goal, "steps": 0}
    return web.json_response({"observation": walk})


@routes.post("/step")
async def handle_step(request: web.Request) -> web.Response:
    body = await request.json()
    walk = walks[body["episode_id"]]
    walk["at"] += body["action"]["move"]
    walk["steps"] += 1
    is_done = walk["at"] == walk["goal"]
    return web.json_response({"observation": walk, "reward": -0.1, "done": is_done})


@routes.get("/state")
async def handle_state(request: web.Request) -> web.Response:
    return web.json_response(walks[request.query["episode_id"]])


@routes.post("/load")
async def handle_load(request: web.Request) -> web.Response:
    body = await request.json()
    walks[body["episode_id"]] = body["walk"]
    return web.Response()


app = web.Application()
app.add_routes(routes)

if __name__ == "__main__":
    web.run_app(app, host="127.0.0.1", port=8000)
