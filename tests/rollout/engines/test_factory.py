import pytest

from support.runs import make_run_spec
from tiltyard import InputError
from tiltyard.rollout.engines.factory import choose_engine


@pytest.mark.parametrize(
    ("is_on_gpu", "dtype", "is_installed", "engine", "warning"),
    [
        (True, "bfloat16", True, "vllm", ""),
        (False, "bfloat16", True, "local", ""),
        (True, "bfloat16", False, "local", "not installed"),
        (True, "float32", True, "local", "no float32 LoRA kernels"),
    ],
)
def test_auto_selects_vllm_if_it_can_run(caplog, is_on_gpu, dtype, is_installed, engine, warning):
    assert choose_engine("auto", is_on_gpu, dtype, is_installed) == engine
    assert warning in caplog.text if warning else not caplog.text
    if warning:
        with pytest.raises(InputError, match=warning):
            choose_engine("vllm", is_on_gpu, dtype, is_installed)


@pytest.mark.parametrize(
    ("key", "expected_message"),
    [
        ("tensor_parallel_size", "Set engine.gpus instead"),
        ("gpu-memory-utilization", "Set engine.memory instead"),
        ("kv_cache_dtype", "differ from the learner"),
        ("hf_token", "Keys come from the environment"),
    ],
)
def test_reserved_and_secret_args_are_rejected_without_printing_their_values(
    model_dir, key, expected_message
):
    with pytest.raises(InputError, match=expected_message) as error:
        make_run_spec(model_dir, engine__args={key: "hunter2"})
    assert "hunter2" not in str(error.value)
