"""The memory figures of `--dry-run` and of the docs."""

import pytest
import torch

from support.runs import ROOT, make_run_spec
from tiltyard.cluster.memory_report import MemoryEstimator, describe_memory
from tiltyard.cluster.placement import plan_placement

ONE_GPU = [{"CPU": 8, "GPU": 1}]
# The GPU's gigabytes, the model's shape and name, and its quantization.
DOCUMENTED_CASES = [
    (16, "qwen2.5-1.5b", "Qwen2.5-1.5B", "none"),
    (16, "qwen2.5-3b", "Qwen2.5-3B", "nf4"),
    (24, "qwen2.5-3b", "Qwen2.5-3B", "none"),
    (24, "qwen2.5-7b", "Qwen2.5-7B", "nf4"),
    (80, "qwen2.5-7b", "Qwen2.5-7B", "none"),
]


@pytest.fixture
def create_estimator(model_dir, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from shapes import build_model

    def create(shape, nodes=ONE_GPU, **overrides):
        run_spec = make_run_spec(model_dir, model__dtype="auto", **overrides)
        meta_model = build_model(shape, torch.device("meta"), torch.float32)
        return MemoryEstimator(run_spec.config, meta_model, plan_placement(run_spec, nodes))

    return create


def test_the_page_on_one_gpu_has_the_figures_of_the_code(create_estimator):
    rows = []
    for gigabytes, shape, name, quantization in DOCUMENTED_CASES:
        estimator = create_estimator(shape, model__quantization=quantization)
        estimate = estimator.estimate_capacity(gigabytes * 1e9)
        rows.append(
            f"| {gigabytes} GB | {name} | `{quantization}` | "
            f"{estimator.weight_bytes / 1e9:.1f} GB | "
            f"{estimate.micro_batch_node_count:,} | {estimate.max_turn_token_count:,} | "
            f"{estimate.cache_token_count:,} |"
        )
    page = (ROOT / "docs/one-gpu.md").read_text()
    assert "\n".join(rows) in page, "\n".join(rows)


def test_weights_are_those_of_the_published_model_and_may_fill_the_gpu(create_estimator):
    estimator = create_estimator("qwen2.5-7b")
    assert estimator.weight_bytes == 2 * 7_615_616_512
    estimate = estimator.estimate_capacity(24e9)
    assert (estimate.max_turn_token_count, estimate.cache_token_count) == (0, 0)


def test_sharding_frees_memory(create_estimator):
    nodes = [{"CPU": 8, "GPU": 5}]
    unsharded, sharded = (
        create_estimator(
            "qwen2.5-7b", nodes, learner={"count": 4, "shard": shard}
        ).estimate_capacity(16e9)
        for shard in (False, True)
    )
    assert unsharded.max_turn_token_count == 0 < sharded.max_turn_token_count


def test_a_plan_without_gpus_has_no_table(model_dir):
    run_spec = make_run_spec(model_dir)
    assert describe_memory(run_spec.config, None, plan_placement(run_spec, [{"CPU": 2}])) == []
