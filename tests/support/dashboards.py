"""Dashboard servers for tests, and small runs written through the real recorder."""

import asyncio
import json
import re
import subprocess
import threading
from contextlib import contextmanager
from http.client import HTTPConnection
from urllib.parse import urlencode, urlsplit

import tomli_w
from aiohttp import web

from support.runs import TILTYARD_COMMAND
from tiltyard.analysis.catalog import Catalog
from tiltyard.dashboard.auth import AccessPolicy
from tiltyard.dashboard.server import create_application
from tiltyard.records.arrow import PackedGroup
from tiltyard.records.episodes import Episode, Group, Seat
from tiltyard.records.recorder import Recorder
from tiltyard.records.run_directory import RunDirectory


class DashboardClient:
    def __init__(self, url):
        self.url = url
        self.port = urlsplit(url).port

    def get(self, path, **headers):
        """Send `path` without normalization, and return the response with its decoded `body`."""
        connection = HTTPConnection("127.0.0.1", self.port)
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        response.body = response.read().decode()
        connection.close()
        return response

    def get_json(self, route, **parameters):
        return json.loads(self.get(f"/api/{route}?{urlencode(parameters, doseq=True)}").body)

    def get_data(self, route, **parameters):
        body = self.get_json(route, **parameters)
        assert "problem" not in body
        return body["data"]


@contextmanager
def serve_in_subprocess(*arguments, **options):
    arguments = [*TILTYARD_COMMAND, "dashboard", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield DashboardClient(re.findall(r"http\S+", process.stdout.readline())[0])
        finally:
            process.terminate()


@contextmanager
def serve_in_thread(location):
    """Yield a client of a server on a thread, which avoids the command's import time."""
    loop = asyncio.new_event_loop()
    runner = web.AppRunner(
        create_application(Catalog(str(location)), AccessPolicy.from_host("127.0.0.1"))
    )
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield DashboardClient(f"http://127.0.0.1:{runner.addresses[0][1]}/")
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())
        loop.close()


class RunBuilder:
    def __init__(self, path, **config):
        self.path, run = path, RunDirectory(path)
        run.update_info(id="id", state="finished", attempts=[])
        defaults = {"game": {"name": "g"}, "model": {"name": "m"}, "train": {"steps": 9}}
        run.config.write_text(tomli_w.dumps(defaults | config))
        self._recorder = Recorder(run)

    def write_episodes(self, episodes, turns=()):
        self._recorder.add_group(PackedGroup.pack(Group(tuple(episodes), tuple(turns))), {}, True)
        self._recorder.flush()
        return self

    def log_rows(self, *rows, name="metrics.jsonl"):
        for row in rows:
            self._recorder.add_row(name, row)
        return self


def make_episode(
    step, group_index=0, score=1.0, players=("policy:main", "base"), version=None, **fields
):
    """Return a two-player episode. `score` is that of seat `a`; `version`, a league member's."""
    seats = tuple(
        Seat(name, name, player, version if player.startswith("league:") else None)
        for name, player in zip("ab", players, strict=True)
    )
    defaults = {
        "episode_id": f"train-{step:06d}-{group_index:04d}-000",
        "group_id": f"train-{step:06d}-{group_index:04d}",
        "seats": seats,
        "scores": {"a": score, "b": 1 - score},
        "returns": {"a": 2 * score - 1, "b": 1 - 2 * score},
    }
    return Episode(**{"step": step, "split": "train", "game": "g", "seed": 0} | defaults | fields)
