"""Real placement groups on logical GPUs. CUDA's presence is faked, and the models are tiny."""

import os
import re
import sys
from contextlib import contextmanager

import pytest
import ray
from ray.util.placement_group import placement_group, placement_group_table

import tiltyard
from support.models import create_byte_tokenizer, create_tiny_model, save_model
from support.nodes import Cluster
from support.runs import make_config
from tiltyard.cluster.ray import backend

pytestmark = [pytest.mark.ray, pytest.mark.requires("namespaces")]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), cpu_count=0) as cluster, cluster.connect():
        for _ in range(2):
            cluster.add_node(gpu_count=20)
        yield cluster


@pytest.fixture(scope="module")
def model_overrides(tmp_path_factory):
    model = create_tiny_model(max_position_embeddings=32_768)
    directory = save_model(tmp_path_factory.mktemp("model"), model, create_byte_tokenizer())
    (directory / "model.safetensors").write_text("Loading this would fail.")
    return {"model.name": str(directory)}


@contextmanager
def connect_with_fake_cuda(directory):
    """Make vLLM look installed in actors, and CUDA look present in those with a Ray GPU."""
    for name in ("vllm", "vllm_bnb_plugin"):
        (directory / f"{name}.py").write_text(
            "raise ImportError('A dry run must not import this.')"
        )

    def fake_cuda():
        import torch

        import tiltyard.cluster.ray.actors
        import tiltyard.models.metadata  # noqa: F401

        sys.path.append(str(directory))
        torch.cuda.is_available = lambda: bool(os.environ.get("CUDA_VISIBLE_DEVICES"))
        torch.cuda.is_bf16_supported = lambda **_: True
        torch.cuda.get_device_name = lambda _: f"cuda[{os.environ['CUDA_VISIBLE_DEVICES']}]"

    ray.init(runtime_env={"worker_process_setup_hook": fake_cuda})
    try:
        yield
    finally:
        ray.shutdown()


def dry_run_with_fake_cuda(preset, overrides):
    """Return the GPUs per bundle of the placement groups, and the lines about checked actors."""
    existing_ids = placement_group_table().keys()
    text = tiltyard.dry_run(preset, overrides)
    groups = [group for key, group in placement_group_table().items() if key not in existing_ids]
    assert {group["state"] for group in groups} == {"REMOVED"}
    assert re.search(r"longest turn +engine cache\n +16 GB +16,384 ", text)
    bundle_gpus = [[bundle["GPU"] for bundle in group["bundles"].values()] for group in groups]
    return sorted(bundle_gpus), text.partition("Reserved and checked:\n")[2].splitlines()


def test_workers_a_pool_and_learners_are_placed_from_a_head_with_no_gpu(
    cluster, model_overrides, tmp_path
):
    overrides = model_overrides | {"models.opponent.name": model_overrides["model.name"]}
    # Each actor is a process that imports torch. test_placement.py checks the preset's own sizes.
    overrides |= {"rollout.workers": 2, "models.opponent.workers": 1, "learner.count": 2}
    with connect_with_fake_cuda(tmp_path):
        bundle_gpus, checked_lines = dry_run_with_fake_cuda("werewolf-gpu", overrides)
    assert bundle_gpus == [[1], [1], [1, 1], [2]]
    assert sum(int(line.split()[0]) for line in checked_lines) == 5
    for line in checked_lines:
        [gpu_ids] = re.findall(r"device cuda\[(.+)\], dtype bfloat16", line)
        # A learner also sees the GPU of the other learner on its node.
        assert len(gpu_ids.split(",")) == (1 if "worker" in line else 2)
        assert ("engine vllm" in line) == ("learner" not in line)


def test_courtroom_gpu_fits_one_gpu(cluster, model_overrides, tmp_path):
    with connect_with_fake_cuda(tmp_path):
        assert placement_group([{"GPU": 20}, {"GPU": 19}]).wait(60)
        bundle_gpus, checked_lines = dry_run_with_fake_cuda("courtroom-gpu", model_overrides)
    assert bundle_gpus == [[0.4], [0.6]]
    learner, worker = (
        line.partition(":")[2].replace(", engine vllm", "") for line in checked_lines
    )
    assert learner == worker


def test_a_node_whose_torch_finds_no_gpu_is_named(cluster, model_overrides):
    with pytest.raises(tiltyard.InputError, match=r"On node .*torch finds none"):
        tiltyard.dry_run("disaster-gpu", model_overrides)


def test_a_plan_that_is_too_large_names_what_is_missing(cluster, model_overrides):
    with pytest.raises(tiltyard.InputError, match=r"no room for 6 workers.*has 40 GPUs"):
        tiltyard.dry_run("disaster-gpu", model_overrides | {"rollout.workers": 45})


def test_gpus_that_another_job_holds_are_not_waited_for(cluster, model_overrides, monkeypatch):
    monkeypatch.setattr(backend, "MIN_PLACEMENT_TIMEOUT_SECONDS", 1)
    with ray.init():
        assert placement_group([{"GPU": 20}] * 2).wait(60)
        with pytest.raises(tiltyard.InputError, match="other jobs hold"):
            tiltyard.dry_run("disaster-gpu", model_overrides)


def test_training_on_more_gpus_than_the_cluster_has_is_an_error_and_not_a_hang(
    cluster, model_dir, tmp_path
):
    config = make_config(model_dir, rollout__workers=44, cluster={"kind": "ray", "wait_minutes": 0})
    with pytest.raises(tiltyard.InputError, match=r"needs 45 GPUs.*The cluster has 40 GPUs"):
        tiltyard.train(config, run_dir=tmp_path)
