import pytest

from support.models import create_byte_tokenizer, create_tiny_model, save_model
from support.requirements import require
from support.runs import load_run_spec, make_run_spec
from tiltyard import InputError
from tiltyard.cluster.memory_report import describe_memory
from tiltyard.cluster.placement import find_resource_shortage, plan_placement
from tiltyard.configs.loading import list_presets
from tiltyard.configs.schema import BASE_MODEL
from tiltyard.models.metadata import load_skeleton

# The count and the GPUs of each kind of actor.
PRESET_ACTORS = {
    "android-gpu": {"learner": (1, 0.6), "worker": (1, 0.4)},
    "code_duel-gpu": {"learner": (1, 1), "worker": (1, 1)},
    "courtroom-gpu": {"learner": (1, 0.6), "worker": (1, 0.4)},
    "disaster-gpu": {"learner": (1, 1), "worker": (1, 1)},
    "werewolf-gpu": {"learner": (8, 1), "worker": (16, 1), "opponent engine": (8, 2)},
}


@pytest.fixture
def make_plan(model_dir):
    return lambda nodes, **overrides: plan_placement(make_run_spec(model_dir, **overrides), nodes)


def make_gpu_nodes(*counts):
    return [{"CPU": 8, "GPU": count} for count in counts]


@pytest.mark.parametrize("core_counts", [[1], [2], [1, 1], [0, 3, 2], [64]])
@pytest.mark.parametrize("workers", [1, 2, 6])
def test_the_actors_always_fit_the_cores(make_plan, core_counts, workers):
    nodes = [{"CPU": count} for count in core_counts]
    placement_plan = make_plan(nodes, rollout__workers=workers)
    assert placement_plan.total_resources["CPU"] <= sum(core_counts)
    assert find_resource_shortage(placement_plan, nodes) is None


def test_overlapping_actors_split_the_cores_and_alternating_actors_share_them(make_plan):
    overlap, alternate = (
        make_plan([{"CPU": 8}], rollout__max_staleness=staleness) for staleness in (1, 0)
    )
    assert (overlap.workers.resources.thread_count, overlap.learners.resources.thread_count) == (
        4,
        4,
    )
    assert (
        alternate.workers.resources.thread_count,
        alternate.learners.resources.thread_count,
    ) == (8, 8)


def test_on_one_gpu_the_worker_and_the_learner_each_have_a_memory_fraction(make_plan):
    placement_plan = make_plan(make_gpu_nodes(1))
    assert placement_plan.total_resources == {"GPU": 1}
    assert (
        placement_plan.workers.resources.gpu_memory_fraction
        + placement_plan.learners.resources.gpu_memory_fraction
        < 1
    )


def test_with_enough_gpus_each_actor_has_a_dedicated_gpu(make_plan):
    placement_plan = make_plan(make_gpu_nodes(0, 4), rollout__workers=3)
    assert placement_plan.workers.resources.gpus == placement_plan.learners.resources.gpus == 1


def test_a_cluster_that_has_yet_to_scale_up_is_asked_for_gpus(make_plan):
    placement_plan = make_plan([{"CPU": 2}], engine__gpus=2, rollout__workers=3)
    assert placement_plan.total_resources == {"GPU": 7}


def test_a_pool_takes_its_model_off_the_workers(make_plan, model_dir):
    pool_config = {"name": str(model_dir), "workers": 2, "engine": {"gpus": 2}}
    placement_plan = make_plan(
        make_gpu_nodes(8), players__second="model:other", models__other=pool_config
    )
    assert (placement_plan.workers.model_names, placement_plan.pools["other"].model_names) == (
        (BASE_MODEL,),
        ("other",),
    )
    assert placement_plan.total_resources == {"GPU": 6}


@pytest.mark.parametrize(
    ("nodes", "overrides", "message"),
    [
        ([2], {"rollout__workers": 4}, "no room for 3 workers. The plan needs 5 GPUs"),
        ([1, 1, 1], {"engine__gpus": 2}, "has 3 GPUs and 24 CPUs on 3 nodes, with at most 1 GPU"),
        ([1], {"engine__gpus": 0.6, "learner__gpus": 0.6}, "lower rollout.workers or engine.gpus"),
        ([2], {"engine__gpus": 0.6, "learner__gpus": 0.6, "rollout__workers": 2}, "for 1 worker."),
    ],
)
def test_what_does_not_fit_is_named(make_plan, nodes, overrides, message):
    nodes = make_gpu_nodes(*nodes)
    assert message in find_resource_shortage(make_plan(nodes, **overrides), nodes)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"engine": {"gpus": 0.4, "memory": 0.5}}, "more than its 0.4 of a GPU"),
        ({"learner": {"count": 2, "gpus": 0.5}}, "need a GPU each"),
    ],
)
def test_a_gpu_cannot_be_oversubscribed(make_plan, overrides, message):
    with pytest.raises(InputError, match=message):
        make_plan(make_gpu_nodes(4), **overrides)


@pytest.mark.parametrize("preset", [name for name in list_presets() if name.endswith("-gpu")])
def test_each_gpu_preset_fits_five_nodes_behind_a_head_with_no_gpu(tmp_path, preset):
    if preset == "code_duel-gpu":
        require("sandbox")
    model = create_tiny_model(max_position_embeddings=32_768)
    overrides = {"model.name": str(save_model(tmp_path, model, create_byte_tokenizer()))}
    if preset == "werewolf-gpu":
        overrides["models.opponent.name"] = overrides["model.name"]
    run_spec, nodes = load_run_spec(preset, overrides), make_gpu_nodes(0, 8, 8, 8, 8, 8)
    plan = plan_placement(run_spec, nodes)
    actors = {spec.name: (spec.min_count, spec.resources.gpus) for spec in plan.actor_specs}
    assert actors == PRESET_ACTORS[preset]
    assert find_resource_shortage(plan, nodes) is None
    memory_lines = describe_memory(run_spec.config, load_skeleton(run_spec.config.model), plan)
    assert memory_lines[2].split()[:3] == ["16", "GB", "16,384"]
