"""Several learners on real Ray: which GPUs each sees, and which one is blamed for a hang."""

import asyncio
import os
import threading
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import ray

import tiltyard
from support.flat import make_random_samples
from support.learner_steps import make_group
from support.nodes import Cluster
from support.runs import make_config, read_log, read_run_info
from tiltyard.cluster.placement import plan_placement
from tiltyard.cluster.ray.learner_group import RayLearnerGroup
from tiltyard.cluster.ray.nodes import NodeInitializer
from tiltyard.cluster.ray.runtime import connect_to_ray, get_live_nodes
from tiltyard.configs.loading import load_config
from tiltyard.orchestrator.backend import LearnerFailedError
from tiltyard.records.arrow import PackedGroup
from tiltyard.specs.run_spec import resolve_run_spec

pytestmark = pytest.mark.ray

STALL_SECONDS = 8

# Learners load the file for its credit rule. In the first attempt, learner 1 hangs in a forward
# pass. In later ones, it runs out of memory until its micro-batch has been halved.
FAULTY_RULE = """
import time
from pathlib import Path

import torch

from tiltyard.learner import gradient
from tiltyard.learner.credit import CREDIT_RULES
from tiltyard.learner.planner import MicroBatchPlanner

MARKER = Path({marker!r})
halve_micro_batch, halved_planners = MicroBatchPlanner.halve_micro_batch, []


def halve_and_record(planner, *arguments):
    halved_planners.append(planner)
    return halve_micro_batch(planner, *arguments)


MicroBatchPlanner.halve_micro_batch = halve_and_record
compute_logprobs = gradient.compute_logprobs


def hang_once(module, inputs):
    if isinstance(module, torch.nn.Linear):
        MARKER.touch()
        time.sleep(3600)


def compute_or_fail(causal_lm, batch, needs_entropy_gradient=False, recomputed_layer_count=None):
    if recomputed_layer_count == 0 and not halved_planners:
        raise torch.OutOfMemoryError
    return compute_logprobs(causal_lm, batch, needs_entropy_gradient, recomputed_layer_count or 0)


def rule(siblings):
    if torch.distributed.get_rank() == 1 and MARKER.exists():
        gradient.compute_logprobs = compute_or_fail
    elif torch.distributed.get_rank() == 1:
        torch.nn.modules.module.register_module_forward_pre_hook(hang_once)
    return CREDIT_RULES["return"](siblings)
"""


@asynccontextmanager
async def start_learners(run_spec):
    initializer = NodeInitializer(run_spec)
    initializer.may_load.set()
    actor_spec = plan_placement(run_spec, get_live_nodes()).learners
    learners = RayLearnerGroup(actor_spec, run_spec.config, initializer)
    try:
        await learners.start_learners(None)
        yield learners
    finally:
        await learners.close()


def test_sharded_learners_restart_after_a_hang_and_after_running_out_of_memory(
    model_dir, tmp_path, caplog
):
    rule_file = tmp_path / "code/faulty.py"
    rule_file.parent.mkdir()
    rule_file.write_text(FAULTY_RULE.format(marker=str(tmp_path / "marker")))
    config = make_config(
        model_dir,
        cluster__kind="ray",
        learner={"count": 2, "shard": True, "stall_seconds": STALL_SECONDS},
        policies__main__credit=f"{rule_file}:rule",
        train__steps=1,
        train__entropy=1,
    )
    run_dir = tiltyard.train(config, run_dir=tmp_path / "run", quiet=True).run_dir
    _, after_hang, after_out_of_memory = read_run_info(run_dir)["attempts"]
    assert after_hang["reason"].startswith("Learner 1 on ")
    assert "in hang_once" in caplog.text
    assert "ran out of GPU memory" in after_out_of_memory["reason"]
    assert [(row["updates/main"], row["restarts"]) for row in read_log(run_dir)] == [(1, 2)]


def test_only_a_micro_batch_longer_than_stall_seconds_counts_as_a_hang(model_dir):
    settings = {"count": 2, "micro_batch_tokens": 1, "stall_seconds": STALL_SECONDS}
    run_spec = resolve_run_spec(load_config(make_config(model_dir, learner=settings)))
    packed_group = PackedGroup.pack(make_group("main", make_random_samples(1)))

    def delay_micro_batches(actor, seconds):
        from tiltyard.learner import gradient

        compute_logprobs = gradient.compute_logprobs
        gradient.compute_logprobs = lambda *args, **kwargs: (
            time.sleep(seconds) or compute_logprobs(*args, **kwargs)
        )

    async def take_step(learners, slow_rank, seconds):
        await learners.actors[slow_rank].handle.__ray_call__.remote(delay_micro_batches, seconds)
        await learners.add_group(packed_group)
        await learners.train_step(1, None)

    async def main():
        async with start_learners(run_spec) as learners:
            start_time = time.monotonic()
            await take_step(learners, 1, 3)
            assert time.monotonic() - start_time > STALL_SECONDS + 3
            await asyncio.sleep(STALL_SECONDS + 3)  # Idle learners make no progress either.
            assert all(actor.is_ready for actor in learners.actors)
            message = rf"^Learner 0 on \S+ made no progress for {STALL_SECONDS} s"
            with pytest.raises(LearnerFailedError, match=message):
                await asyncio.wait_for(take_step(learners, 0, 3600), 120)

    with connect_to_ray():
        asyncio.run(main())


@pytest.mark.requires("namespaces")
def test_learners_see_the_gpus_of_their_node_and_each_uses_its_own(model_dir, tmp_path):
    def fake_cuda():
        """Like CUDA, it reads the visible GPUs once, and keeps a current device for each thread."""
        import functools

        import torch

        from tiltyard.learner import distributed, learner, sharding

        get_visible_ids = functools.cache(lambda: os.environ["CUDA_VISIBLE_DEVICES"].split(","))
        thread_state = threading.local()
        fake_learner = SimpleNamespace(micro_batch_count=0, get_weights=dict)

        def load_causal_lm(config, device, distributed_context):
            assert (device.index or 0) == getattr(thread_state, "index", 0)
            torch.cuda.used_gpus = get_visible_ids(), get_visible_ids()[device.index or 0]

        torch.cuda.is_available = lambda: bool(get_visible_ids())
        torch.cuda.set_device = lambda device: setattr(thread_state, "index", device.index)
        torch.cuda.get_device_name = torch.cuda.set_per_process_memory_fraction = str
        distributed.join_process_group = lambda *_: None
        sharding.load_causal_lm = load_causal_lm
        learner.Learner = lambda *_: fake_learner

    def get_gpu_use(actor):
        import torch

        [assigned_id] = ray.get_gpu_ids()
        return ray.get_runtime_context().get_node_id(), str(assigned_id), *torch.cuda.used_gpus

    async def main():
        run_spec = resolve_run_spec(load_config(make_config(model_dir, learner__count=3)))
        async with start_learners(run_spec) as learners:
            actors = [actor.handle for actor in learners.actors]
            return await asyncio.gather(*(a.__ray_call__.remote(get_gpu_use) for a in actors))

    with Cluster(tmp_path, cpu_count=0, gpu_count=2) as cluster, cluster.connect():
        cluster.add_node(gpu_count=2)
        with ray.init(runtime_env={"worker_process_setup_hook": fake_cuda}):
            gpu_uses = asyncio.run(main())
    assert sorted(len(visible_ids) for _, _, visible_ids, _ in gpu_uses) == [1, 2, 2]
    for node_id, assigned_id, visible_ids, used_id in gpu_uses:
        assert visible_ids == sorted(use[1] for use in gpu_uses if use[0] == node_id)
        assert used_id == assigned_id
