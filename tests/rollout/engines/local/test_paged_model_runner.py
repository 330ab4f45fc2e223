"""The local engine's GPU path, with its kernel run by Triton's interpreter, against PEFT."""

import os
import subprocess
import sys

import pytest

from support.runs import ROOT

# Triton reads TRITON_INTERPRET when it is imported, so this runs in a separate process.
PROGRAM = """
import torch
from gpu_checks.engine import measure_mismatch
from support.models import FAMILIES, create_tiny_model
from tiltyard.rollout.engines.local import engine as local_engine
from tiltyard.rollout.engines.local.paged_model_runner import PagedModelRunner

local_engine._create_model_runner = PagedModelRunner
odd_head_model = create_tiny_model(
    "qwen2", num_attention_heads=6, num_key_value_heads=2, head_dim=24
)
for model in (create_tiny_model("gemma2", **FAMILIES["gemma2"]), odd_head_model):
    print(measure_mismatch(model, torch.float32, token_count=3)[1])
"""


@pytest.mark.slow
def test_paged_attention_matches_pefts_log_probs_with_windows_caps_and_odd_heads():
    pytest.importorskip("triton", reason="Triton comes with torch's CUDA build for Linux")
    paths = os.pathsep.join([str(ROOT / "tests"), *sys.path])
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": paths}
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True)
    assert [float(line) for line in output.split()] == pytest.approx([0, 0], abs=1e-5)
