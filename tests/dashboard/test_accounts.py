"""Access by the accounts of one machine, to a dashboard that each test starts."""

import os
import re
import socket
import subprocess
from contextlib import closing
from http.client import HTTPConnection

import pytest

from support.dashboards import serve_in_thread
from support.runs import TILTYARD_COMMAND

OWNER_ID, OTHER_ID = 4001, 4002


def can_switch_accounts():
    try:
        create_socket(OTHER_ID).close()
    except OSError:
        return False
    return True


def create_socket(user_id, family=socket.AF_INET):
    """Return a socket that the kernel attributes to `user_id`."""
    client_socket = socket.socket(family)
    try:
        os.fchown(client_socket.fileno(), user_id, -1)
    except OSError:
        client_socket.close()
        raise
    return client_socket


def get_status(client_socket, address, path="/api/runs", **headers):
    with closing(HTTPConnection("localhost", address[1])) as connection:
        connection.sock = client_socket
        client_socket.connect(address)
        connection.request("GET", path, headers=headers)
        return connection.getresponse().status


requires_root = pytest.mark.skipif(not can_switch_accounts(), reason="It needs other user ids.")


@requires_root
@pytest.mark.slow
def test_another_account_needs_the_printed_token(tmp_path):
    host, family = "::1", socket.AF_INET6
    command = [*TILTYARD_COMMAND, "dashboard", tmp_path, "--port", "0", "--host", host]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = host, int(re.search(r":(\d+)/$", process.stdout.readline())[1])
            assert get_status(socket.socket(family), address) == 200
            for path in ("/", "/app.js", "/api/runs", "/api/runs?token=wrong"):
                assert get_status(create_socket(OTHER_ID, family), address, path) == 401
            token = process.stdout.readline().strip().partition("?token=")[2]
            path, cookie = f"/api/runs?token={token}", f"tiltyard-{address[1]}={token}"
            assert get_status(create_socket(OTHER_ID, family), address, path) == 200
            assert get_status(create_socket(OTHER_ID, family), address, Cookie=cookie) == 200
        finally:
            process.terminate()


@requires_root
@pytest.mark.parametrize(
    ("host", "family"), [("127.0.0.1", socket.AF_INET), ("::ffff:127.0.0.1", socket.AF_INET6)]
)
def test_only_the_owner_and_root_need_no_token(tmp_path, monkeypatch, host, family):
    monkeypatch.setattr(os, "geteuid", lambda: OWNER_ID)
    with serve_in_thread(tmp_path) as client:
        statuses = [
            get_status(create_socket(user_id, family), (host, client.port))
            for user_id in (OWNER_ID, 0, OTHER_ID)
        ]
    assert statuses == [200, 200, 401]


def test_a_socket_that_its_process_has_closed_has_no_owner():
    from tiltyard.dashboard.socket_owner import find_socket_owner

    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()) as client:
            addresses = client.getsockname(), client.getpeername()
            assert find_socket_owner(*addresses) == os.geteuid()
        assert find_socket_owner(*addresses) is None
