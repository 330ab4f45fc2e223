"""No host tensor reaches an operation on the model's device, in the code that only a GPU runs.

The model is on the CPU, in place of a GPU. A tensor that Tiltyard creates with no device, on
"cpu" by name or from NumPy is a `HostTensor` until it is copied to a `torch.device`.
"""

import asyncio
import inspect
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_leaves, tree_map_only

import tiltyard
from support.flat import make_random_samples, make_sample
from support.flex_on_cpu import use_flex_on_cpu
from support.models import FAMILIES, create_byte_tokenizer, create_random_lora, create_tiny_model
from support.runs import make_run_spec
from support.triton_on_cpu import interpret_kernel
from tiltyard.learner import decoder, tree_attention
from tiltyard.learner.learner import Learner
from tiltyard.models.causal_lm import CausalLM
from tiltyard.models.kernels import paged_attention
from tiltyard.models.tokenization.chat_template import ChatTemplate
from tiltyard.models.tokenization.grammar import Grammar
from tiltyard.records.episodes import Episode, Group, Seat
from tiltyard.rollout.engines.base import SamplingRequest
from tiltyard.rollout.engines.local import engine as local_engine
from tiltyard.rollout.engines.local.engine import LocalEngine
from tiltyard.rollout.engines.local.paged_model_runner import PagedModelRunner

SOURCE_DIRECTORY = str(Path(tiltyard.__file__).parent)
FACTORY_NAMES = {function.__name__ for function in _device_constructors()} | {"from_numpy"}


class HostTensor(torch.Tensor):
    mismatches = []

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        operands = tree_leaves((args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
            if function is torch.Tensor.copy_:
                return result
            if any(type(x) in (torch.Tensor, torch.nn.Parameter) for x in operands):
                cls.record_mismatch(function.__name__)
            elif not any(isinstance(x, torch.device) for x in operands):
                return tree_map_only(torch.Tensor, lambda x: x.as_subclass(cls), result)
            return tree_map_only(cls, lambda x: x.as_subclass(torch.Tensor), result)

    @classmethod
    def record_mismatch(cls, operation):
        caller = next(x for x in inspect.stack(0) if x.filename.startswith(SOURCE_DIRECTORY))
        cls.mismatches.append(f"{operation} at {caller.filename}:{caller.lineno}")


@pytest.fixture
def track_host_tensors(monkeypatch):
    """Return a function that starts tracking, and returns the list that receives the mismatches.

    `faulty_function` injects a fault: it creates its tensors as if it passed no device.
    """

    def create_tensor(factory, faulty_function, *args, **kwargs):
        caller, tensor = inspect.currentframe().f_back.f_code, factory(*args, **kwargs)
        has_device = isinstance(kwargs.get("device"), torch.device)
        is_on_device = has_device and caller.co_qualname != faulty_function
        if is_on_device or not caller.co_filename.startswith(SOURCE_DIRECTORY):
            return tensor
        return tensor.as_subclass(HostTensor)

    def start_tracking(faulty_function=None):
        for name in FACTORY_NAMES & vars(torch).keys():
            factory = partial(create_tensor, getattr(torch, name), faulty_function)
            monkeypatch.setattr(torch, name, factory)
        monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: tensor.as_subclass(HostTensor))
        monkeypatch.setattr(HostTensor, "mismatches", [])
        return HostTensor.mismatches

    return start_tracking


def attend_densely(query, key, value, *, block_mask, scale, **_):
    """Replaces `flex_attention`, which traces its mask function even when it is not compiled."""
    if any(isinstance(x, HostTensor) for x in block_mask.as_tuple()):
        HostTensor.record_mismatch("flex_attention")
    nodes = torch.arange(query.shape[2])
    visible = block_mask.mask_mod(0, 0, nodes[:, None], nodes)
    return scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=True)


@pytest.fixture(scope="module")
def grammar():
    return Grammar("start: /[a-z]{30,}/", ChatTemplate(create_byte_tokenizer()))


@pytest.fixture
def run_learner(model_dir, grammar, monkeypatch):
    """Return a function that probes a model and takes two steps, with every term of the loss."""
    weights = {f"train__{name}": 0.1 for name in ("kl", "entropy", "explore", "text_entropy")}
    config = make_run_spec(model_dir, learner__gradient_checkpointing=True, **weights).config
    seats, episodes, turns = (Seat("s", "s", "policy:main", 0),), [], []
    constrained = make_sample((3, 4), grammar.chat.tokenizer.encode("bet"), grammar=grammar.source)
    for index, sample in enumerate([constrained, *make_random_samples(1, turn_count=6)]):
        episodes.append(Episode(str(index), "g", 1, "train", "g", 0, None, seats, {"s": index}))
        turns.append(replace(sample.turn, episode_id=str(index)))
    groups = [Group(tuple(episodes), tuple(turns))]

    def run(is_compiled):
        causal_lm = CausalLM(create_tiny_model("gemma3_text", **FAMILIES["gemma3_text"]))
        learner = Learner(config, causal_lm, chat_template=grammar.chat)
        if is_compiled:
            decoder.compile_layers(causal_lm, learner.loras.values())
        assert (causal_lm.supports_packing, causal_lm.is_compiled) == (True, is_compiled)
        assert learner.train_step(1, groups, learner.get_weights()).update_count
        learner.restore_state(learner.get_weights(), learner.get_optimizer_state())
        assert learner.train_step(2, groups).update_count

    monkeypatch.setattr(tree_attention, "flex_attention", attend_densely)
    decoder._get_scalar.cache_clear()
    with use_flex_on_cpu(), torch.compiler.set_stance("force_eager"):
        yield run
    decoder._get_scalar.cache_clear()


class InterpretedKernel:
    def __init__(self, function):
        self._function = function

    def __getitem__(self, grid):
        return partial(self._launch, grid)

    def _launch(self, grid, *args, **kwargs):
        if any(isinstance(x, HostTensor) for x in args):
            HostTensor.record_mismatch(self._function.__name__)
        args = tree_map_only(HostTensor, lambda x: x.as_subclass(torch.Tensor), args)
        interpret_kernel(self._function, grid, *args, **kwargs)


@pytest.fixture
def run_engine(grammar, monkeypatch):
    """Return a function that prefills, decodes as for a CUDA graph, and scores choices."""

    def create_model_runner(causal_lm, capacity):
        runner = PagedModelRunner(causal_lm, capacity)
        runner.uses_graphs = True
        forward = runner._forward_packed = Mock(wraps=runner._forward_packed)

        @contextmanager
        def capture_graph(graph, **_):
            yield
            graph.replay.side_effect = partial(forward, *forward.call_args.args)

        monkeypatch.setattr(torch.cuda, "graph", capture_graph)
        return runner

    async def run():
        model = create_tiny_model(num_hidden_layers=1)
        engine = LocalEngine(CausalLM(model), 256)
        try:
            for seed, name in enumerate(("first", "second")):
                await engine.load_adapter(name, create_random_lora(model, seed).to_adapter("tiny"))
                await engine.generate(
                    SamplingRequest((3, 4, 5), name, grammar=grammar), 2, (), seed
                )
            await engine.compute_next_logits((3, 4), None, (5, 6))
        finally:
            await engine.close()
        graph.replay.assert_called_once()

    graph = Mock()
    monkeypatch.setattr(local_engine, "_create_model_runner", create_model_runner)
    kernel = InterpretedKernel(paged_attention.attend_kernel)
    monkeypatch.setattr(paged_attention, "attend_kernel", kernel)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    for name in ("current_stream", "stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: nullcontext())
    return lambda: asyncio.run(run())


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_learner_keeps_host_tensors_off_the_device(
    run_learner, track_host_tensors, is_compiled
):
    mismatches = track_host_tensors()
    run_learner(is_compiled)
    assert mismatches == []


def test_the_engine_keeps_host_tensors_off_the_device(run_engine, track_host_tensors):
    mismatches = track_host_tensors()
    run_engine()
    assert mismatches == []


@pytest.mark.parametrize(
    "faulty_function",
    [
        "CausalLM._verify_forward_pass",
        "_get_scalar",
        "FlexTreeAttention._build_mask",
        "_build_micro_batch",
    ],
)
def test_a_missing_device_in_the_learner_is_detected(
    run_learner, track_host_tensors, faulty_function
):
    mismatches = track_host_tensors(faulty_function)
    run_learner(is_compiled=True)
    assert mismatches


@pytest.mark.parametrize(
    "faulty_function", ["PagedModelRunner.__init__", "PagedModelRunner._run_eagerly"]
)
def test_a_missing_device_in_the_engine_is_detected(
    run_engine, track_host_tensors, faulty_function
):
    mismatches = track_host_tensors(faulty_function)
    run_engine()
    assert any(mismatch.startswith("attend_kernel") for mismatch in mismatches)
