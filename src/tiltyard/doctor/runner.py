"""Runs the checks in order.

The engine, the reference and the learner hold the model one after another, so a config that needs
many GPUs can be checked on the GPUs of one worker.
"""

import tiltyard.models.preload  # noqa: F401

# isort: split
import os
import shutil
import subprocess
import tempfile
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch
import transformers

from tiltyard.cluster.placement import ActorSpec, plan_placement
from tiltyard.configs.errors import InputError
from tiltyard.configs.loading import LoadedConfig
from tiltyard.doctor.engine_checks import EngineChecks
from tiltyard.doctor.learner_checks import LearnerChecks
from tiltyard.doctor.memory import format_bytes, release_memory
from tiltyard.doctor.random_model import save_random_model
from tiltyard.doctor.results import Check, CheckResult, Finding
from tiltyard.learner.credit import load_credit_rules
from tiltyard.lifecycle.config_source import ConfigSource, load_config_source, pin_model_revisions
from tiltyard.lifecycle.trust import require_trust
from tiltyard.models.hub import fetch_model
from tiltyard.models.layers.lora import Lora, get_target_shapes
from tiltyard.models.metadata import load_skeleton, read_model_metadata
from tiltyard.records.run_directory import RunDirectory
from tiltyard.specs.run_spec import RunSpec, resolve_run_spec

# The standard deviation of B times `alpha / rank`. At 0, A would have no gradient.
ADAPTER_SCALE = 0.004

DRIVER_FIX = (
    "Install a CUDA build of torch, and an NVIDIA driver that supports its CUDA version. To use "
    'the CPU instead, set CUDA_VISIBLE_DEVICES="".'
)
MODEL_FIX = "Check model.name, and that the installed transformers supports its architecture."
ENGINE_FIX = 'Remove engine.args, or set engine.kind = "local" if vLLM fails. See its log above.'
ENGINE_MEMORY_FIX = (
    "Raise engine.memory or engine.gpus, lower model.context or engine.cache_tokens, or set "
    'model.quantization = "nf4".'
)
ADAPTER_FIX = (
    "The engine does not apply adapters as the learner does. Restrict policies.<name>.targets to "
    'the attention projections, or set engine.kind = "local".'
)
MISMATCH_FIX = (
    'Remove engine.args and model.quantization, or set engine.kind = "local". If the cause is '
    'rounding, set model.dtype = "float32", or raise learner.max_gap.'
)
GRADIENT_FIX = (
    'Do not train with this setup. Set model.dtype = "float32" or choose another model.name, and '
    "report this output as a bug."
)
LEARNER_MEMORY_FIX = (
    "Raise learner.memory and learner.gpus, lower learner.micro_batch_tokens, or set "
    'model.quantization = "nf4". This check runs one learner, so learner.shard does not apply.'
)


def run_checks(
    config: ConfigSource | None = None,
    overrides: Mapping[str, Any] | None = None,
    trust: bool = False,
) -> Iterator[CheckResult]:
    """Yield each check's result as it finishes. Without `config`, use a small random model.

    Raises `InputError` only if `config` or `overrides` cannot be parsed, or a run needs `trust`.
    If the `config` check fails, its result is the last. After any other failure, dependent checks
    are skipped.
    """
    with ExitStack() as exit_stack:
        if config is None:
            directory = exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="tiltyard-"))
            model_directory = Path(directory, "random-model")
            save_random_model(model_directory)
            config = {"game": {"name": "kuhn_poker"}, "model": {"name": str(model_directory)}}
        passed_names: set[str] = set()
        loaded_config, run = load_config_source(config, overrides)
        require_trust(run, trust)
        checks = _generate_checks(loaded_config, run, passed_names)
        for check in exit_stack.enter_context(closing(checks)):
            result = check.run(passed_names)
            if result.status == "ok":
                passed_names.add(check.name)
            yield result


def _generate_checks(
    loaded_config: LoadedConfig, run: RunDirectory | None, passed_names: set[str]
) -> Generator[Check]:
    """The caller runs each check, and updates `passed_names`, before it takes the next."""
    yield Check("device", _check_device, DRIVER_FIX)
    inputs = _Inputs(loaded_config, run)
    with closing(inputs):
        yield Check("config", inputs.resolve_config, MODEL_FIX)
        if "config" not in passed_names:
            return

        with closing(EngineChecks(inputs.run_spec, inputs.worker_spec, inputs.lora)) as engine:
            for name, function, fix, requires in [
                ("engine", engine.start_engine, ENGINE_FIX, ()),
                ("sampling", engine.sample_base_model, ENGINE_FIX, ("engine",)),
                ("adapter push", engine.push_adapter, ADAPTER_FIX, ("engine",)),
                ("engine throughput", engine.measure_throughput, ENGINE_FIX, ("sampling",)),
            ]:
                yield Check(name, function, fix, ENGINE_MEMORY_FIX, requires)
        release_memory()

        learner = LearnerChecks(inputs.run_spec, inputs.learner_spec, inputs.lora, engine.outputs)
        with closing(learner):
            for name, function, fix, requires in [
                ("flat gradient", learner.compute_reference, MODEL_FIX, ()),
                ("learner", learner.start_learner, MODEL_FIX, ()),
                (
                    "base log-probs",
                    learner.compare_base_logprobs,
                    MISMATCH_FIX,
                    ("sampling", "learner"),
                ),
                (
                    "adapter log-probs",
                    learner.compare_adapter_logprobs,
                    f"If the base log-probs agree: {ADAPTER_FIX}",
                    ("adapter push", "learner"),
                ),
                (
                    "tree gradient",
                    learner.compare_gradients,
                    GRADIENT_FIX,
                    ("flat gradient", "learner"),
                ),
                ("learner throughput", learner.measure_throughput, GRADIENT_FIX, ("learner",)),
            ]:
                yield Check(name, function, fix, LEARNER_MEMORY_FIX, requires)
        release_memory()


class _Inputs:
    """The values that `resolve_config` derives for the engine's and the learner's checks."""

    run_spec: RunSpec
    worker_spec: ActorSpec
    learner_spec: ActorSpec
    lora: Lora
    """A random adapter with the first policy's rank, alpha and targets."""

    def __init__(self, loaded_config: LoadedConfig, run: RunDirectory | None) -> None:
        self._loaded_config, self._run = loaded_config, run
        self._exit_stack = ExitStack()

    def resolve_config(self) -> Finding:
        run_spec = resolve_run_spec(*pin_model_revisions(self._loaded_config, self._run))
        self._exit_stack.callback(run_spec.code.close)
        load_credit_rules(run_spec.config, run_spec.code)
        self.run_spec = run_spec.with_metadata(read_model_metadata(run_spec))
        config, gpu_count = self.run_spec.config, _count_gpus()
        placement = plan_placement(self.run_spec, [{"CPU": os.cpu_count() or 1, "GPU": gpu_count}])
        assert placement.learners
        self.worker_spec, self.learner_spec = placement.workers, placement.learners
        for actor_spec in (self.worker_spec, self.learner_spec):
            if actor_spec.resources.gpus > gpu_count:
                raise InputError(
                    f"A {actor_spec.name} needs {actor_spec.config_keys[1]} = "
                    f"{actor_spec.resources.gpus:g}, but torch finds {gpu_count} GPUs here. Run "
                    "this on a machine with enough GPUs, or lower engine.gpus and learner.gpus."
                )
        fetch_model(config.model)
        skeleton, policy = load_skeleton(config.model), next(iter(config.policies.values()))
        shapes = get_target_shapes(skeleton, policy.targets)
        b_std = ADAPTER_SCALE * policy.rank / policy.alpha
        self.lora = Lora.initialize(shapes, policy.rank, policy.alpha, seed=0, b_std=b_std)
        parameter_count = skeleton.num_parameters()
        return Finding(
            f"{config.model.name}, {parameter_count / 1e6:,.1f}M parameters, "
            f"context {config.model.context:,}",
            {"model": config.model.name, "parameter_count": parameter_count},
        )

    def close(self) -> None:
        self._exit_stack.close()


def _count_gpus() -> int:
    # With a driver that is too old, `device_count` still counts the GPUs.
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _check_device() -> Finding:
    versions = {"torch": str(torch.__version__), "transformers": transformers.__version__}
    libraries = ", ".join(f"{name} {version}" for name, version in versions.items())
    if gpu_count := _count_gpus():
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        return Finding(
            f"{gpu_count} x {torch.cuda.get_device_name()}, {format_bytes(free_bytes)} free of "
            f"{format_bytes(total_bytes)}; {libraries}",
            versions | {"gpu_count": gpu_count, "free_bytes": free_bytes},
        )
    if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and shutil.which("nvidia-smi"):
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60)
        if listing.stdout.startswith("GPU "):
            gpu = listing.stdout.splitlines()[0].partition(" (UUID")[0]
            summary = f"nvidia-smi lists {gpu}, but torch finds no GPU; {libraries}"
            return Finding(summary, versions, has_passed=False)
    return Finding(f"CPU, {torch.get_num_threads()} threads; {libraries}", versions)
