"""A server with one global state, on a socket that outlives it, which hides its exit from clients.

usage: dying_server.py SOCKET_FD LOG STEPS. It exits after STEPS steps, in the middle of an episode.
"""

import json
import socket
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

LOST_EPISODE_REWARD = 1000
state = {"episode_id": None, "seed": None, "steps": 0}
total_steps = 0


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_json(state)
        if total_steps == int(sys.argv[3]):
            sys.exit()

    def do_POST(self):
        global total_steps
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/reset":
            state.update(episode_id=body["episode_id"], seed=body["seed"], steps=0)
            return self.send_json({"observation": "Go."})
        state["steps"], total_steps = state["steps"] + 1, total_steps + 1
        with Path(sys.argv[2]).open("a") as log:
            print(body["episode_id"], state["steps"], body["action"], file=log)
        reward = LOST_EPISODE_REWARD if state["seed"] is None else int(body["action"])
        self.send_json({"observation": "On.", "reward": reward, "done": state["steps"] == 2})

    def send_json(self, content):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


server = HTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
server.socket = socket.socket(fileno=int(sys.argv[1]))
server.serve_forever()
