import os
import socket
import subprocess
import sys

import pytest

PROGRAM = """
import sys
import tiltyard.models.hub
from huggingface_hub import hf_hub_download
hf_hub_download("owner/model", "config.json", cache_dir=sys.argv[1])
"""


@pytest.mark.slow
def test_a_huge_hub_timeout_does_not_overflow(tmp_path):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed_port.getsockname()[1]}",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_ETAG_TIMEOUT": str(10**9),
        }
        command = [sys.executable, "-c", PROGRAM, tmp_path]
        result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert "Connection refused" in result.stderr
    assert "OverflowError" not in result.stderr


DOWNLOAD_PROGRAM = """
import threading
from huggingface_hub.utils import are_progress_bars_disabled
from tiltyard.models.hub import _HiddenProgressBar
with _HiddenProgressBar(total=2, disable=False) as progress_bar:
    progress_bar.update(1)
print(threading.active_count(), are_progress_bars_disabled())
"""


def test_the_download_progress_bar_prints_nothing_and_starts_no_thread():
    command = [sys.executable, "-c", DOWNLOAD_PROGRAM]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("1 False\n", "")
