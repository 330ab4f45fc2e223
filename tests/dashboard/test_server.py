import os
import shutil
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import psutil
import pytest

from support.dashboards import RunBuilder, make_episode, serve_in_subprocess, serve_in_thread
from tiltyard.analysis.catalog import Catalog
from tiltyard.analysis.run_reader import RunReader
from tiltyard.configs.errors import InputError
from tiltyard.dashboard.routes import ROUTES
from tiltyard.dashboard.server import serve_dashboard
from tiltyard.records.store import Store


@pytest.fixture
def client(tmp_path):
    for name in ("served/run", "outside"):
        RunBuilder(tmp_path / name).write_episodes([make_episode(1)]).log_rows(
            {"step": 1, f"reward/{name}": 1}
        )
    with serve_in_thread(tmp_path / "served") as client:
        yield client


@pytest.mark.slow
def test_the_default_host_is_loopback_and_needs_no_token(tmp_path):
    with serve_in_subprocess(tmp_path) as client:
        sockets = (
            connection
            for connection in psutil.net_connections()
            if connection.status == psutil.CONN_LISTEN
        )
        assert [
            connection.laddr.ip for connection in sockets if connection.laddr.port == client.port
        ] == ["127.0.0.1"]
        assert client.get_data("runs")["runs"] == []


@pytest.mark.slow
def test_any_other_host_requires_the_printed_token(tmp_path):
    with serve_in_subprocess(tmp_path, "--host", "0.0.0.0") as client:
        token = urlsplit(client.url).query
        for path in ("/", "/app.js", "/api/runs", "/?token=", "/?token=%C3%A9", f"/?{token}x"):
            assert client.get(path).status == 401
        redirect = client.get(f"/?{token}")
        cookie = redirect.headers["Set-Cookie"]
        assert (redirect.status, redirect.headers["Location"]) == (303, "./")
        assert "HttpOnly" in cookie
        cookie = cookie.partition(";")[0]
        assert client.get("/api/runs", Cookie=cookie).status == 200
        assert client.get("/api/runs", Cookie=cookie[:-1]).status == 401
        assert client.get("/api/runs", Cookie=cookie, Host="other.invalid").status == 403
        assert client.get(f"/api/runs?{token}", Host=socket.gethostname()).status == 200


def test_only_loopback_host_names_are_accepted(client):
    for name in ("localhost:9000", "LOCALHOST", "127.0.0.1:1", "[::1]:9000"):
        assert client.get("/api/runs", Host=name).status == 200
    for name in ("other.invalid", "localhost.other.invalid", "127.0.0.1.other.invalid", "a:b"):
        assert client.get("/api/runs", Host=name).status == 403
        assert client.get("/", Host=name).status == 403


def test_the_content_security_policy_forbids_external_and_inline_scripts(client):
    policy = client.get("/").headers["Content-Security-Policy"]
    assert "default-src 'none'; script-src 'self';" in policy


def test_no_path_or_run_name_escapes_the_root(client, tmp_path):
    for path in (
        "/../server.py",
        "/..%2fserver.py",
        "/%2e%2e/runs.py",
        f"/{tmp_path}/outside/run.json",
    ):
        assert client.get(path).status == 404
    for name in (
        "../outside",
        "run/../../outside",
        tmp_path / "outside",
        f"file://{tmp_path}/outside",
    ):
        assert "There is no run" in client.get_json("status", run=name)["problem"]


def test_no_symlink_escapes_the_root(client, tmp_path):
    served, outside = tmp_path / "served", tmp_path / "outside"
    (served / "linked").symlink_to(outside)
    (served / "latest").symlink_to(served / "run")
    (served / "loop").symlink_to(served / "loop")
    for run, name in [("a", "episodes"), ("b", "episodes/000001.parquet"), ("c", "metrics.jsonl")]:
        RunBuilder(served / run)
        (served / run / name).parent.mkdir(exist_ok=True)
        (served / run / name).symlink_to(outside / name)
    steps = {run["name"]: run["step"] for run in client.get_data("runs")["runs"]}
    assert steps == {"run": 1, "latest": 1, "a": 0, "b": 0, "c": 0}
    for run in "abc":
        assert client.get_data("replays", run=run)["episodes"] == []
        assert client.get_data("overview", run=run)["results"] == []


@pytest.mark.parametrize("first_route", ["runs", "status"])
def test_a_run_replaced_by_an_escaping_symlink_is_not_found(client, tmp_path, first_route):
    client.get_data(first_route, run="run")
    shutil.rmtree(tmp_path / "served/run")
    (tmp_path / "served/run").symlink_to(tmp_path / "outside")
    assert "There is no run" in client.get_json("status", run="run")["problem"]


def test_a_retargeted_symlink_shows_its_new_run(client, tmp_path):
    RunBuilder(tmp_path / "served/next").log_rows({"step": 7})
    for target, step in [("run", 1), ("next", 7)]:
        (tmp_path / "served/latest").unlink(missing_ok=True)
        (tmp_path / "served/latest").symlink_to(target)
        assert client.get_data("status", run="latest")["step"] == step


def test_names_that_are_not_utf8_are_skipped(client, tmp_path):
    for directory in ("served", "served/run", "served/run/episodes"):
        (tmp_path / directory / os.fsdecode(b"caf\xe9.txt")).touch()
    assert [run["step"] for run in client.get_data("runs")["runs"]] == [1]
    assert len(client.get_data("replays", run="run")["episodes"]) == 1
    assert "run.json" in Store(str(tmp_path / "served/run")).list_files()


@pytest.mark.parametrize("reader_class", [Catalog, RunReader])
@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("foo://AK:SECRET@bucket/x", "foo://bucket/x"),
        ("file://{0}?secret_key=SECRET", "file://{0}"),
    ],
)
def test_an_error_names_a_uri_without_its_keys(tmp_path, reader_class, uri, expected):
    with pytest.raises(InputError) as raised:
        reader_class(uri.format(tmp_path / "none"))
    assert str(raised.value).startswith(f"{expected.format(tmp_path / 'none')} ")
    assert "SECRET" not in str(raised.value)


def test_a_run_at_a_uri_that_is_damaged_is_named_without_its_keys(tmp_path):
    RunBuilder(tmp_path).write_episodes([make_episode(1)])
    run = RunReader(f"file://{tmp_path}?secret_key=SECRET")
    (tmp_path / "run.json").write_text("{")
    for operation in (lambda: run.query("FROM nothing"), run.refresh):
        with pytest.raises(InputError, match=r"^file://[^?]*(/run.json was| cannot be read)"):
            operation()


def test_a_run_without_records_has_every_page(client, tmp_path):
    (tmp_path / "served/new").mkdir()
    (tmp_path / "served/new/run.json").write_text('{"format_version": 1}')
    bodies = {route: client.get_json(route, run="new", runs=["new", "run"]) for route in ROUTES}
    problems = {route: body["problem"] for route, body in bodies.items() if "problem" in body}
    assert problems.keys() == {"episode", "turn", "group", "tree", "twins"}
    assert all("episode" in problem for problem in problems.values())


def test_an_unreadable_or_deleted_run_gets_a_message_and_affects_no_other(client, tmp_path):
    RunBuilder(tmp_path / "served/other")
    assert client.get_data("status", run="other")["state"] == "finished"
    (tmp_path / "served/other/run.json").write_text('{"format_version": 99}')
    assert "Upgrade Tiltyard" in client.get_json("overview", run="other")["problem"]
    states = {run["name"]: run["state"] for run in client.get_data("runs")["runs"]}
    assert states == {"run": "finished", "other": "unreadable"}
    shutil.rmtree(tmp_path / "served/other")
    assert "not a run directory" in client.get_json("overview", run="other")["problem"]


@pytest.mark.parametrize(
    "values",
    [{"first": "x"}, {"last": 10**30}, {"outcome": "1 OR 1"}, {"after": "1-1; --"}, {"tag": "a"}],
)
def test_an_invalid_query_parameter_is_named(client, values):
    [name] = values
    assert f"wrong value for {name}" in client.get_json("replays", run="run", **values)["problem"]


def test_a_missing_directory_and_an_occupied_port_are_input_errors(tmp_path):
    with pytest.raises(InputError, match="is not a directory"):
        serve_dashboard(str(tmp_path / "nothing"), "127.0.0.1", 0)
    with (
        socket.create_server(("127.0.0.1", 0)) as occupied_socket,
        pytest.raises(InputError, match="--port"),
    ):
        serve_dashboard(str(tmp_path), "127.0.0.1", occupied_socket.getsockname()[1])


@pytest.mark.slow
def test_the_server_imports_neither_torch_nor_ray():
    code = "import sys, tiltyard.dashboard.server; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "ray", "transformers"} & {*modules}
