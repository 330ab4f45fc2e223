"""The plugin that skips tests, in sessions of its own with no programs on the PATH."""

import os
import subprocess
import sys

import pytest

from support.runs import ROOT

TEST_SOURCE = """
import os
import pytest

@pytest.mark.requires("chromium")
@pytest.mark.parametrize("index", range(2))
def test_browser(index): pass

@pytest.mark.gpu
def test_gpu():
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "3"

def test_cpu():
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
"""
FAKE_TORCH_SOURCE = """
import os

class cuda:
    is_available = lambda: os.environ["CUDA_VISIBLE_DEVICES"] != ""
"""


@pytest.fixture
def run_pytest(tmp_path):
    (tmp_path / "test_example.py").write_text(TEST_SOURCE)
    (tmp_path / "torch.py").write_text(FAKE_TORCH_SOURCE)

    def run_session(*arguments, **variables):
        environment = {
            "PATH": str(tmp_path),
            "PYTHONPATH": str(ROOT / "tests"),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "CUDA_VISIBLE_DEVICES": "3",
            "CI": "",
        }
        command = [sys.executable, "-m", "pytest", "-q", "-p", "support.requirements", *arguments]
        return subprocess.run(
            command,
            cwd=tmp_path,
            env=os.environ | environment | variables,
            capture_output=True,
            text=True,
        )

    return run_session


@pytest.mark.parametrize("arguments", [(), ("-p", "xdist", "-n", "1")], ids=["serial", "xdist"])
def test_a_run_ends_by_naming_what_it_skipped_and_how_to_get_it(run_pytest, arguments):
    result = run_pytest("--durations", "5", *arguments)
    assert result.returncode == 0, result.stdout
    *summary, totals = result.stdout.splitlines()[-5:]
    assert summary == [
        "Needs `chromium` on the PATH: `apt install chromium`.",
        "     2 in test_example.py",
        "Needs a CUDA GPU, which only `make test ARGS='-m gpu'` leaves visible.",
        "     1 in test_example.py",
    ]
    assert totals.startswith("1 passed, 3 skipped")


def test_a_test_runs_once_its_program_is_on_the_path(run_pytest, tmp_path):
    (tmp_path / "chromium").touch(mode=0o755)
    assert "3 passed, 1 deselected" in run_pytest(CI="true").stdout


def test_a_missing_requirement_fails_in_ci(run_pytest):
    result = run_pytest(CI="true")
    assert result.returncode == 1
    assert "CI allows no skipped tests. Needs `chromium`" in result.stdout
    assert "1 passed, 1 deselected, 2 errors" in result.stdout


def test_a_module_that_skips_itself_fails_in_ci(run_pytest, tmp_path):
    (tmp_path / "test_example.py").write_text("import pytest\npytest.importorskip('no_such_name')")
    result = run_pytest(CI="true")
    assert result.returncode == 2
    assert "CI allows no skipped tests. could not import 'no_such_name'" in result.stdout


@pytest.mark.parametrize("ci", ["", "true"])
def test_selecting_the_gpu_marker_leaves_cuda_visible(run_pytest, ci):
    assert "1 passed, 3 deselected" in run_pytest("-m", "gpu", CI=ci).stdout
