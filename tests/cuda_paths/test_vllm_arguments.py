"""The config that vLLM's CUDA wheel builds from Tiltyard's arguments, for a described GPU."""

import asyncio
from dataclasses import fields
from fnmatch import filter as filter_names

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from support.described_gpu import A100_40GB, A100_80GB, H100, RTX_4090
from support.models import create_marker_tokenizer
from support.runs import ROOT, load_run_spec
from tiltyard import InputError, RunError, api
from tiltyard.cluster.placement import plan_placement
from tiltyard.configs.engine_args import REJECTION_REASONS
from tiltyard.configs.loading import list_presets, load_config
from tiltyard.rollout.engines.factory import start_engines

QWEN_7B = {
    "model_type": "qwen2",
    "architectures": ["Qwen2ForCausalLM"],
    "hidden_size": 3584,
    "intermediate_size": 18_944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152_064,
}
MODEL_SHAPES = {
    "Qwen/Qwen2.5-7B-Instruct": QWEN_7B,
    "Qwen/Qwen2.5-Coder-7B-Instruct": QWEN_7B,
    "Qwen/Qwen2.5-3B-Instruct": QWEN_7B
    | {
        "hidden_size": 2048,
        "intermediate_size": 11_008,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "vocab_size": 151_936,
        "tie_word_embeddings": True,
    },
    "Qwen/Qwen3-30B-A3B-Instruct-2507": {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": 151_936,
    },
}
# The GPU that a preset is written for, and for each kind of engine that it starts: the memory
# fraction, the GPU count, the adapter slots, the sequences in a step and the tokens in a step.
EXPECTED_ENGINES = {
    "android-gpu": (A100_40GB, [(0.35, 1, 3, 224, 8192)]),
    "code_duel-gpu": (H100, [(0.9, 1, 6, 1024, 16_384)]),
    "courtroom-gpu": (A100_40GB, [(0.35, 1, 3, 224, 8192)]),
    "disaster-gpu": (H100, [(0.9, 1, 3, 1024, 16_384)]),
    "werewolf-gpu": (H100, [(0.9, 2, 0, 1136, 16_384), (0.9, 1, 3, 1024, 16_384)]),
}


@pytest.fixture(scope="module")
def model_directories(tmp_path_factory):
    """By hub name, a directory with that model's shape, a small tokenizer and no weights."""
    directories = {}
    for name, shape in MODEL_SHAPES.items():
        directory = tmp_path_factory.mktemp("model")
        config = AutoConfig.for_model(**shape, dtype="bfloat16", max_position_embeddings=32_768)
        config.save_pretrained(directory)
        create_marker_tokenizer().save_pretrained(directory)
        save_file({}, directory / "model.safetensors")
        directories[name] = str(directory)
    return directories


@pytest.fixture
def get_model_overrides(model_directories):
    def get_overrides(preset):
        config = load_config(preset).config
        models = {"model": config.model} | {
            f"models.{name}": model for name, model in config.models.items()
        }
        return {f"{key}.name": model_directories[model.name] for key, model in models.items()}

    return get_overrides


@pytest.fixture
def start_preset(get_model_overrides, vllm_configs):
    """Start each kind of engine as its actor does, and return vLLM's configs."""

    def start_preset_engines(preset, overrides=None):
        run_spec = load_run_spec(preset, get_model_overrides(preset) | (overrides or {}))
        placement_plan = plan_placement(run_spec, [{"CPU": 64, "GPU": 8}] * 5)
        for actor_spec in [*placement_plan.pools.values(), placement_plan.workers]:
            asyncio.run(
                start_engines(
                    run_spec,
                    actor_spec.resources.gpu_memory_fraction,
                    actor_spec.model_names,
                    actor_spec.resources.gpu_count,
                )
            )
        return vllm_configs

    return start_preset_engines


def get_resources(config):
    return config.cache_config.gpu_memory_utilization, config.parallel_config.tensor_parallel_size


def get_limits(config):
    return config.scheduler_config.max_num_seqs, config.scheduler_config.max_num_batched_tokens


@pytest.mark.parametrize("preset", [name for name in list_presets() if name.endswith("-gpu")])
def test_vllm_accepts_each_gpu_preset(machine, start_preset, preset):
    machine.gpu, expected_engines = EXPECTED_ENGINES[preset]
    preset_model = load_config(preset).config.model
    configs = start_preset(preset)
    assert [
        (
            *get_resources(config),
            config.lora_config.max_loras if config.lora_config else 0,
            *get_limits(config),
        )
        for config in configs
    ] == expected_engines
    for config in configs:
        model = config.model_config
        assert (model.dtype, model.max_model_len) == (torch.bfloat16, preset_model.context)
        assert (
            model.quantization == {"nf4": "bitsandbytes", "none": None}[preset_model.quantization]
        )
        assert model.logprobs_mode == "processed_logprobs"
        assert config.cache_config.enable_prefix_caching
        assert config.compilation_config.max_cudagraph_capture_size > 0


@pytest.mark.parametrize(
    ("gpu", "overrides", "expected_limits"),
    [
        (H100, {}, (1024, 16_384)),
        (H100, {"rollout.max_in_flight": 100}, (200, 16_384)),
        (H100, {"rollout.max_in_flight": 1}, (32, 16_384)),
        (H100, {"rollout.max_in_flight": 5000}, (1136, 16_384)),
        (H100, {"engine.memory": 0.45}, (560, 16_384)),
        (A100_80GB, {}, (1024, 8192)),
        (RTX_4090, {}, (336, 8192)),
        (H100, {"engine.args.max_num_seqs": 2000}, (2000, 16_384)),
        (H100, {"engine.args.max_num_batched_tokens": 512}, (512, 512)),
    ],
)
def test_limits_follow_the_gpu_and_max_in_flight(
    machine, start_preset, gpu, overrides, expected_limits
):
    machine.gpu = gpu
    [config] = start_preset("disaster-gpu", overrides)
    assert get_limits(config) == expected_limits


def test_a_pools_limit_counts_the_episodes_of_all_workers(start_preset):
    # 16 workers share 8 engines.
    pool_config, worker_config = start_preset("werewolf-gpu", {"rollout.max_in_flight": 100})
    assert (get_limits(pool_config)[0], get_limits(worker_config)[0]) == (400, 200)


def test_a_gpu_count_that_does_not_divide_the_heads_is_rejected(machine, start_preset):
    machine.gpu_count = 8
    with pytest.raises(InputError, match=r"vLLM refuses its settings.*engine\.gpus"):
        start_preset("disaster-gpu", {"engine.gpus": 3})


def test_each_refused_argument_exists_in_vllm(machine):
    from vllm import AsyncEngineArgs

    names = [field.name for field in fields(AsyncEngineArgs)]
    patterns = {pattern for patterns in REJECTION_REASONS for pattern in patterns.split()}
    secret_patterns = {"token", "*_key", "*_secret", "*password"}
    assert {p for p in patterns - secret_patterns if not filter_names(names, p)} == set()


@pytest.mark.parametrize(
    ("preset", "overrides", "expected_resources"),
    [
        ("disaster-gpu", {}, [(0.9, 1)]),
        ("disaster-gpu", {"engine.memory": 0.6, "engine.gpus": 2}, [(0.6, 2)]),
        ("disaster-gpu", {"engine.gpus": 0.5}, [(0.45, 1)]),
        ("courtroom-gpu", {}, [(0.35, 1)]),
        ("werewolf-gpu", {}, [(0.45, 2), (0.45, 1)]),
    ],
)
def test_play_obeys_engine_memory_and_gpus(
    get_model_overrides, vllm_configs, preset, overrides, expected_resources
):
    with pytest.raises(RunError, match="cannot sample"):
        api.play(preset, get_model_overrides(preset) | overrides, None, 0)
    assert list(map(get_resources, vllm_configs)) == expected_resources
    assert not any(config.model_config.enforce_eager for config in vllm_configs)
    assert {get_limits(config)[0] for config in vllm_configs} == {32}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"engine.gpus": 4}, r"engine\.gpus is 4, but this machine has 2 GPUs"),
        ({"engine.gpus": 0, "engine.kind": "vllm"}, r"engine\.gpus is 0.*CUDA build"),
    ],
)
def test_play_refuses_a_gpu_count_that_it_cannot_use(
    get_model_overrides, vllm_configs, overrides, message
):
    with pytest.raises(InputError, match=message):
        api.play("disaster-gpu", get_model_overrides("disaster-gpu") | overrides, None, 0)


def test_play_with_no_gpus_runs_on_the_cpu(vllm_configs, model_dir, capsys):
    api.play("kuhn_poker", {"model.name": str(model_dir), "engine.gpus": 0}, None, 0)
    assert "Returns: first" in capsys.readouterr().out
    assert vllm_configs == []


def test_the_benchmarks_obey_engine_memory_and_gpus(vllm_configs, model_directories, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import engines
    import real_games

    monkeypatch.setattr(engines, "VLLM_SETTINGS", {})
    monkeypatch.setattr(real_games, "configure_malloc", lambda: None)
    monkeypatch.setattr(real_games.StandaloneWorker, "kind", "vllm")
    model = real_games.ModelArguments(model_directories["Qwen/Qwen2.5-3B-Instruct"], "auto")
    real_games.StandaloneWorker(model)
    engines.VllmRunner(model, {"memory": 0.3, "gpus": 2})
    assert list(map(get_resources, vllm_configs)) == [(0.9, 1), (0.3, 2)]
    assert not any(config.model_config.enforce_eager for config in vllm_configs)
    assert vllm_configs[1].lora_config is None
