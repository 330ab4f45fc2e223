"""A pytest plugin with the fixtures that run commands and serve S3."""

import os
from unittest.mock import patch

import pytest
from typer.testing import CliRunner

from support.s3 import S3Server
from tiltyard.cli.commands import app


@pytest.fixture
def command():
    """A function that runs the command line in this process, and returns typer's `Result`."""
    return lambda *arguments: CliRunner().invoke(
        app, list(map(str, arguments)), catch_exceptions=False
    )


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("s3"))
    with patch.dict(os.environ, server.env):
        server.start()
        yield server
    server.kill()
