"""A real S3 server on loopback: SeaweedFS, which `make test` installs if it can."""

import os
import socket
import subprocess
import time
from contextlib import ExitStack

from pyarrow import fs

from support.requirements import WEED_PATH, require

SECRET_KEY = "a-secret-that-no-run-may-record"
SERVICES = ("master", "volume", "filer", "s3")


class S3Server:
    def __init__(self, directory):
        require("seaweedfs")
        self._directory = directory
        with ExitStack() as exit_stack:
            flags = [f"-{name}.port{kind}" for name in SERVICES for kind in ("", ".grpc")]
            listeners = [
                exit_stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in flags
            ]
            self._ports = {
                flag: listener.getsockname()[1]
                for flag, listener in zip(flags, listeners, strict=True)
            }
        self._endpoint = f"http://127.0.0.1:{self._ports['-s3.port']}"
        self.env = {
            "AWS_ACCESS_KEY_ID": "tests",
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_ENDPOINT_URL": self._endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def get_uri(self, name):
        # Without a region, pyarrow queries Amazon for the bucket's region.
        return f"s3://runs/{name}?region=us-east-1"

    def start(self):
        """Start the server, with the data of any earlier start, and wait until it is writable."""
        command = [
            *(
                WEED_PATH,
                "server",
                "-s3",
                f"-dir={self._directory}",
                "-ip=127.0.0.1",
                "-ip.bind=127.0.0.1",
            ),
            *("-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=100"),
            *("-s3.port.iceberg=0", "-master.raftHashicorp", "-master.electionTimeout=1s"),
            *(f"{flag}={port}" for flag, port in self._ports.items()),
        ]
        with (self._directory / "log").open("a") as log:
            self._process = subprocess.Popen(
                command, env=os.environ | self.env, stdout=log, stderr=log
            )
        filesystem = fs.S3FileSystem(
            access_key="tests",
            secret_key=SECRET_KEY,
            region="us-east-1",
            endpoint_override=self._endpoint,
            allow_bucket_creation=True,
        )
        while True:
            assert self._process.poll() is None, (self._directory / "log").read_text()
            try:
                filesystem.create_dir("runs")
                with filesystem.open_output_stream("runs/ready") as stream:
                    stream.write(b"?" * 100_000)
                return
            except OSError:
                time.sleep(0.2)

    def kill(self):
        self._process.kill()
        self._process.wait()
