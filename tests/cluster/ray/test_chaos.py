import subprocess
import sys

import pytest

from support.runs import ROOT


@pytest.mark.ray
@pytest.mark.requires("namespaces")
def test_a_run_survives_a_kill_of_each_kind_in_mid_save():
    command = [sys.executable, ROOT / "scripts/chaos", "--kills", "4"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    for target_kind in ("worker", "learner", "node", "orchestrator"):
        assert f"1 {target_kind} in mid-save" in result.stdout
