import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from support.models import create_byte_tokenizer, create_tiny_model, save_model
from tiltyard.doctor.runner import run_checks
from tiltyard.learner import prefix_tree
from tiltyard.learner.learner import Learner
from tiltyard.learner.tree_attention import BlockTreeAttention
from tiltyard.rollout.engines.local.engine import LocalEngine


@pytest.fixture(autouse=True)
def hide_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def get_results(config=None, overrides=None):
    return {result.name: result for result in run_checks(config, overrides)}


def get_names(results, status):
    return {name for name, result in results.items() if result.status == status}


def patch_loaded_adapter(monkeypatch, get_layer_scale):
    load_adapter = LocalEngine.load_adapter

    async def load_scaled(self, name, adapter):
        layers = {n: (a, b * get_layer_scale(n)) for n, (a, b) in adapter.layers.items()}
        await load_adapter(self, name, replace(adapter, layers=layers))

    monkeypatch.setattr(LocalEngine, "load_adapter", load_scaled)


def ignore_adapter(monkeypatch):
    patch_loaded_adapter(monkeypatch, lambda _: 0)


def halve_adapter(monkeypatch):
    patch_loaded_adapter(monkeypatch, lambda _: 0.5)


def ignore_one_adapted_projection(monkeypatch):
    patch_loaded_adapter(monkeypatch, lambda name: not name.endswith("v_proj"))


def ignore_temperature(monkeypatch):
    generate = LocalEngine.generate
    monkeypatch.setattr(
        LocalEngine,
        "generate",
        lambda self, request, *args: generate(self, replace(request, temperature=1.0), *args),
    )


def attend_to_sibling_branches(monkeypatch):
    build_tree = prefix_tree._build_tree

    def build_causal_tree(entries, node_count):
        return replace(
            build_tree(entries, node_count), subtree_ends=np.full(node_count, node_count)
        )

    monkeypatch.setattr(prefix_tree, "_build_tree", build_causal_tree)


def scale_query_gradient(monkeypatch):
    """The forward pass is unchanged, so only a gradient can show this fault."""
    attend = BlockTreeAttention.__call__

    def attend_with_wrong_gradient(self, layer, query, key, value):
        return attend(self, layer, query.detach() + 0.8 * (query - query.detach()), key, value)

    monkeypatch.setattr(BlockTreeAttention, "__call__", attend_with_wrong_gradient)


@pytest.mark.slow
def test_the_command_passes_offline_without_ray_or_duckdb(tmp_path):
    for module in ("ray", "duckdb"):
        (tmp_path / f"{module}.py").write_text("raise SystemExit('imported')")
    python_path = os.pathsep.join([str(tmp_path), *sys.path])
    process = subprocess.run(
        [sys.executable, "-m", "tiltyard", "doctor", "model.dtype=float32"],
        env=os.environ | {"PYTHONPATH": python_path, "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert "local, float32, on cpu" in process.stdout
    assert process.stdout.count("tokens a second") == process.stdout.count("GiB of RAM") == 2
    assert process.stdout.endswith("All checks passed.\n")


@pytest.mark.slow
def test_bfloat16_rounding_passes():
    results = get_results(None, {"model.dtype": "bfloat16"})
    assert get_names(results, "ok") == results.keys()
    assert results["base log-probs"].measurements["error"] > 1e-3
    gradient = results["tree gradient"].measurements
    assert gradient["error"] > 1e-3
    assert "inconclusive" not in results["tree gradient"].summary
    assert gradient["tree_node_count"] < gradient["token_count"] / 2


@pytest.mark.parametrize(
    ("inject_fault", "expected_failures"),
    [
        (ignore_adapter, {"adapter push"}),
        (halve_adapter, {"adapter log-probs"}),
        (ignore_one_adapted_projection, {"adapter log-probs"}),
        (ignore_temperature, {"base log-probs", "adapter log-probs"}),
        (attend_to_sibling_branches, {"base log-probs", "adapter log-probs", "tree gradient"}),
        (scale_query_gradient, {"tree gradient"}),
    ],
)
@pytest.mark.slow
def test_a_fault_fails_in_bfloat16(monkeypatch, inject_fault, expected_failures):
    inject_fault(monkeypatch)
    results = get_results(None, {"model.dtype": "bfloat16"})
    assert get_names(results, "failed") == expected_failures
    assert all(results[name].fix for name in expected_failures)


@pytest.mark.parametrize(
    ("family", "model_settings", "overrides"),
    [
        ("gemma2", {"sliding_window": 8, "attn_logit_softcapping": 2.0}, {"model.context": 32}),
        ("llama", {}, {"model.quantization": "nf4", "model.dtype": "bfloat16"}),
        ("qwen2", {}, {"policies.main": {"rank": 2, "targets": ["q_proj"]}, "train.kl": 0.1}),
    ],
)
@pytest.mark.slow
def test_a_configs_own_model_and_settings_pass(tmp_path, family, model_settings, overrides):
    save_model(tmp_path, create_tiny_model(family, **model_settings), create_byte_tokenizer())
    results = get_results("kuhn_poker", {"model.name": str(tmp_path)} | overrides)
    assert [result for result in results.values() if result.status != "ok"] == []
    assert results["config"].measurements["model"] == str(tmp_path)
    assert results["learner"].measurements["dtype"] == overrides.get("model.dtype", "float32")


@pytest.mark.slow
def test_a_gradient_that_rounding_dominates_is_reported_as_inconclusive(tmp_path):
    model = create_tiny_model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    attention = model.model.layers[0].self_attn
    for projection in (attention.q_proj, attention.k_proj):
        projection.bias.data[15::32] = 256
    save_model(tmp_path, model, create_byte_tokenizer())
    results = get_results("kuhn_poker", {"model.name": str(tmp_path), "model.dtype": "bfloat16"})
    assert "inconclusive for q_proj" in results["tree gradient"].summary


@pytest.mark.slow
def test_an_engine_that_cannot_start_does_not_hide_the_learners_checks(command, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(LocalEngine, "__init__", raise_out_of_memory)
    monkeypatch.setattr(Learner, "train_step", raise_out_of_memory)
    result = command("doctor", "model.dtype=float32")
    assert result.exit_code == 1
    assert "fix: Raise engine.memory" in result.output
    assert "fix: Raise learner.memory" in result.output
    assert "skipped base log-probs" in result.output
    assert "ok      tree gradient" in result.output
    assert result.output.endswith("Failed: engine, learner throughput.\n")


def test_a_gpu_that_torch_cannot_use_fails_with_the_config_that_needs_it(monkeypatch, tmp_path):
    nvidia_smi = tmp_path / "nvidia-smi"
    nvidia_smi.write_text("#!/bin/sh\necho 'GPU 0: NVIDIA L4 (UUID: GPU-1)'\n")
    nvidia_smi.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    results = get_results(None, {"engine.gpus": 1})
    assert get_names(results, "failed") == results.keys() == {"device", "config"}
    assert "NVIDIA L4" in results["device"].summary
    assert "driver" in results["device"].fix
    assert "engine.gpus = 1" in results["config"].fix


def test_an_unknown_key_is_a_usage_error(command):
    result = command("doctor", "kuhn_poker", "model.dtyp=float32")
    assert result.exit_code == 2
    assert "dtype" in result.output
