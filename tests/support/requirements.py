"""A pytest plugin for what tests need beyond Python: programs, namespaces and a GPU.

Outside CI, a test that lacks a requirement is skipped, and the run ends by naming it and how to
get it. In CI, every skip is a failure.
"""

import ctypes
import os
import shutil
import subprocess
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
import pytest

WEED_PATH = Path(__file__).parents[2] / ".seaweedfs/bin/weed"


@dataclass(frozen=True)
class Requirement:
    is_available: Callable[[], bool]
    skip_reason: str


def can_run_command(*command):
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def has_sandbox():
    # Not Tiltyard's `require_sandbox`: a bug in the sandbox must fail its tests, not skip them.
    try:
        ctypes.CDLL("libseccomp.so.2")
    except OSError:
        return False
    return can_run_command("bwrap", "--unshare-all", "--ro-bind", "/", "/", "true")


def has_namespaces():
    active_interfaces = [name for name, link in psutil.net_if_stats().items() if link.isup]
    return active_interfaces == ["lo"] and can_run_command(
        "unshare", "--pid", "--mount-proc", "--fork", "mount", "-t", "tmpfs", "probe", "/tmp"
    )


def has_gpu():
    import torch

    return torch.cuda.is_available()


REQUIREMENTS = {
    "chromium": Requirement(
        lambda: shutil.which("chromium") is not None,
        "Needs `chromium` on the PATH: `apt install chromium`.",
    ),
    "gpu": Requirement(
        has_gpu,
        "Needs a CUDA GPU, which only `make test ARGS='-m gpu'` leaves visible.",
    ),
    "namespaces": Requirement(
        has_namespaces,
        "Needs namespaces for a Ray cluster: `apt install util-linux mount iproute2`, allow user "
        "namespaces, and run under scripts/loopback-only, as `make test` does.",
    ),
    "sandbox": Requirement(
        has_sandbox,
        "Needs the sandbox: `apt install bubblewrap libseccomp2`, and allow user namespaces.",
    ),
    "seaweedfs": Requirement(
        WEED_PATH.exists,
        "Needs SeaweedFS as an S3 server: install micromamba or conda, then `make .seaweedfs`.",
    ),
}


@cache
def is_available(name):
    return REQUIREMENTS[name].is_available()


def require(name):
    """Skip the current test unless the requirement `name` is available."""
    if not is_available(name):
        pytest.skip(REQUIREMENTS[name].skip_reason)


def is_ci():
    return bool(os.environ.get("CI"))


def is_gpu_session(config):
    return config.getoption("markexpr") == "gpu"


def pytest_configure(config):
    config.addinivalue_line("markers", f"requires(*names): needs each of {list(REQUIREMENTS)}")
    config.addinivalue_line("markers", "gpu: needs CUDA, and runs only with `-m gpu`")
    # CUDA reads this variable once per process, so it cannot differ between tests.
    if not is_gpu_session(config):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_modifyitems(config, items):
    # CUDA is hidden from this session, and CI allows no skips.
    if is_ci() and not is_gpu_session(config):
        config.hook.pytest_deselected(
            items=[item for item in items if item.get_closest_marker("gpu")]
        )
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        require("gpu")
    for marker in item.iter_markers("requires"):
        for name in marker.args:
            require(name)


def get_skip_reason(report):
    return report.longrepr[2].removeprefix("Skipped: ")


def fail_skip_in_ci(report):
    if is_ci() and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"CI allows no skipped tests. {get_skip_reason(report)}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter):
    yield  # The other summaries come first.
    counts_by_reason = defaultdict(Counter)
    for report in terminalreporter.stats.get("skipped", []):
        counts_by_reason[get_skip_reason(report)][report.nodeid.partition("::")[0]] += 1
    if counts_by_reason:
        terminalreporter.section("skipped tests, and how to run them", yellow=True)
    for reason, counts_by_path in sorted(counts_by_reason.items()):
        terminalreporter.line(reason)
        for path, count in sorted(counts_by_path.items()):
            terminalreporter.line(f"{count:6} in {path}")
