"""Fixtures for vLLM's CUDA wheel.

vLLM patches torch and transformers for the entire process. So only fixtures and tests import it,
and their files, `test_vllm_*.py`, must sort after all others in this directory.
"""

import pytest
import torch

from support.described_gpu import Machine, import_vllm
from tiltyard.rollout.engines import factory


@pytest.fixture(scope="session")
def vllm_machine(tmp_path_factory):
    machine = Machine()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path_factory.mktemp("vllm-cache")))
        import_vllm(machine, monkeypatch)
        yield machine


@pytest.fixture
def machine(vllm_machine, monkeypatch):
    """Two H100s, as both vLLM and Tiltyard see them. A test may assign other values."""
    from vllm.platforms import current_platform

    vars(vllm_machine).update(vars(Machine()))
    current_platform.get_device_capability.cache_clear()
    monkeypatch.setattr(factory, "get_default_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: vllm_machine.gpu_count)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: vllm_machine.gpu.name)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    return vllm_machine


@pytest.fixture
def vllm_configs(machine, monkeypatch):
    """The `VllmConfig` of each engine that the test starts. Using an engine raises an error."""
    from tiltyard.rollout.engines.vllm import engine as vllm_engine

    configs = []

    class RecordingEngine(vllm_engine.VllmEngine):
        def __init__(self, config):
            configs.append(config)
            self._adapters = {}

        async def load_adapter(self, name, adapter):
            pass

        async def sample_choice(self, *_):
            raise vllm_engine.EngineError("A described GPU cannot sample.")

        generate = sample_choice

        async def close(self):
            pass

    monkeypatch.setattr(vllm_engine, "VllmEngine", RecordingEngine)
    return configs
