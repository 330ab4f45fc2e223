"""Real Ray clusters of several nodes, on loopback, each node in namespaces of its own."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil

BIN_DIRECTORY = Path(sys.executable).parent
RAY_EXECUTABLE = str(BIN_DIRECTORY / "ray")
# Given 127.0.0.1, Ray would look up the machine's address with a socket toward a public address.
HEAD_IP = "127.0.0.2"

RAY_SETTINGS = {
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    # A dead node fails five checks in 2.5 s. A busy node has 20 s to respond to each.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "20000",
    "RAY_health_check_failure_threshold": "5",
    "RAY_raylet_start_wait_time_s": "300",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "300",
}
# The shell stays as process 1: it reaps orphans, and its exit ends the node's processes.
INIT_SCRIPT = (
    'while [ "$1" != -- ]; do mount -t tmpfs hidden "$1" || exit; shift; done; shift; "$@"; exit'
)


def list_logical_gpus(count):
    """Return a CUDA_VISIBLE_DEVICES in which Ray finds `count` GPUs, and CUDA finds none."""
    return ",".join(str(1000 + index) for index in range(count))


class Node:
    """`ray start` with its own address, home, temporary directory, mounts and process ids."""

    def __init__(self, ip, home, temporary_directory, arguments, hidden_directories, env):
        self.ip, self.home, self._temporary_directory = ip, home, temporary_directory
        for path in (home, temporary_directory, *hidden_directories):
            Path(path).mkdir(parents=True, exist_ok=True)
        # Without this file, Ray asks cloud metadata services who hosts it.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        command = [
            *("unshare", "--pid", "--mount-proc", "--fork", "--kill-child"),
            *("bash", "-c", INIT_SCRIPT, "node", *map(str, hidden_directories), "--"),
            *(
                RAY_EXECUTABLE,
                "start",
                "--block",
                f"--node-ip-address={ip}",
                f"--temp-dir={temporary_directory}/ray",
            ),
            *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
            *(f"--object-store-memory={200 << 20}", *arguments),
        ]
        node_env = {
            "HOME": str(home),
            "TMPDIR": str(temporary_directory),
            "PATH": f"{BIN_DIRECTORY}:{os.environ['PATH']}",
        }
        self._log = home / "ray-start.log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command,
                env=os.environ | RAY_SETTINGS | node_env | env,
                cwd=home,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def is_alive(self):
        return self._process.poll() is None

    def wait_until_ready(self):
        """Return False if the raylet timed out waiting for its agent, as happens on busy cores."""
        while "will now block" not in self._log.read_text():
            logs = self._temporary_directory.glob("ray/session_2*/logs/raylet.*")
            if any(b"WaitForDashboardAgentPorts" in log.read_bytes() for log in logs):
                return False
            if not self.is_alive:
                raise RuntimeError(f"A node did not start:\n{self._log.read_text()}")
            time.sleep(0.1)
        return True

    def find_processes(self, command_prefix=""):
        """Return the processes whose command line starts with `command_prefix`."""
        processes = []
        if self.is_alive:
            for process in psutil.Process(self._process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    if (arguments := process.cmdline()) and " ".join(arguments).startswith(
                        command_prefix
                    ):
                        processes.append(process)
        return processes

    def kill(self):
        """Kill all of the node's processes at once, as a preemption does."""
        if self.is_alive:
            # Waiting for process 1, through `unshare`, waits for everything in its namespace.
            for init in psutil.Process(self._process.pid).children() or [self._process]:
                init.kill()
        self._process.wait()

    def save_logs(self):
        for logs in self._temporary_directory.glob("ray/session_2*/logs"):
            shutil.copytree(logs, self.home / "ray-logs", dirs_exist_ok=True)


class Cluster:
    """A head node and added nodes. Each has its home and logs in `directory/node-<n>`."""

    def __init__(self, directory, cpu_count=2, gpu_count=0, has_dashboard=False, env=None):
        """`has_dashboard` starts the server for `ray job`. `env` applies to the head only."""
        if [name for name, interface in psutil.net_if_stats().items() if interface.isup] != ["lo"]:
            raise RuntimeError("Ray would listen on the network. Run under scripts/loopback-only.")
        self._directory, self.nodes = Path(directory), []
        port, client_port, dashboard_port = _find_free_ports(3)
        self.env = {
            "RAY_ADDRESS": f"{HEAD_IP}:{port}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        if has_dashboard:
            self.env["RAY_API_SERVER_ADDRESS"] = f"http://{HEAD_IP}:{dashboard_port}"
        arguments = [
            *("--head", "--no-monitor", f"--include-dashboard={has_dashboard}"),
            *(f"--port={port}", f"--ray-client-server-port={client_port}"),
            *(f"--dashboard-host={HEAD_IP}", f"--dashboard-port={dashboard_port}"),
        ]
        self._head_arguments = (cpu_count, gpu_count, arguments, [], env or {})

    def __enter__(self):
        # Not in `directory`: Ray's sockets go here, and a socket's path has at most 107 bytes.
        self._temporary_directory = Path(tempfile.mkdtemp(prefix="nodes", dir="/tmp"))
        try:
            self.head = self._start_node(*self._head_arguments)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for node in reversed(self.nodes):
            node.kill()
            node.save_logs()
        shutil.rmtree(self._temporary_directory)

    def add_node(self, cpu_count=2, gpu_count=0, hidden_directories=(), env=None):
        """Add a node with logical GPUs. `hidden_directories` and the head's look empty on it."""
        hidden_directories = [*hidden_directories, self.head.home, self._temporary_directory / "0"]
        env = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"} | (env or {})
        return self._start_node(
            cpu_count, gpu_count, [f"--address={self.env['RAY_ADDRESS']}"], hidden_directories, env
        )

    def find_processes(self, command_prefix=""):
        return [process for node in self.nodes for process in node.find_processes(command_prefix)]

    @contextmanager
    def connect(self):
        """Make `tiltyard.train` and `ray.init` in this process use the cluster."""
        from ray._raylet import AuthenticationTokenLoader

        # A process keeps the first token that it reads, which may be an earlier cluster's.
        reset_token_cache = AuthenticationTokenLoader.instance().reset_cache
        with (
            patch.dict(os.environ, self.env),
            patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        ):
            reset_token_cache()
            try:
                yield
            finally:
                reset_token_cache()

    def _start_node(self, cpu_count, gpu_count, arguments, hidden_directories, env):
        index = len(self.nodes)
        for _ in range(3):
            node = Node(
                f"127.0.0.{2 + index}",
                self._directory / f"node-{index}",
                self._temporary_directory / str(index),
                [f"--num-cpus={cpu_count}", f"--num-gpus={gpu_count}", *arguments],
                hidden_directories,
                self.env | {"CUDA_VISIBLE_DEVICES": list_logical_gpus(gpu_count)} | env,
            )
            self.nodes[index:] = [node]
            if node.wait_until_ready():
                return node
            node.kill()
            shutil.rmtree(self._temporary_directory / str(index) / "ray")
        raise RuntimeError("A node's agent was too slow to start, three times.")


def _find_free_ports(count):
    """Return `count` distinct ports. All are bound at once, or a port could repeat."""
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server((HEAD_IP, 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]
