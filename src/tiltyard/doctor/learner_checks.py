"""Loads the learner as a run does, and compares it with the engine and with flat sequences."""

import math
import time
from collections.abc import Sequence

import torch

from tiltyard.cluster.placement import ActorSpec
from tiltyard.doctor.engine_checks import EngineOutputs
from tiltyard.doctor.memory import format_bytes, measure_resident_bytes, release_memory
from tiltyard.doctor.reference import (
    Gradients,
    collect_gradients,
    compute_reference_gradients,
    compute_relative_errors,
    copy_trainable,
)
from tiltyard.doctor.results import Finding
from tiltyard.doctor.workloads import build_branching_samples, build_random_groups
from tiltyard.learner.credit import load_credit_rules
from tiltyard.learner.gradient import GradientAccumulator
from tiltyard.learner.learner import Learner
from tiltyard.learner.losses.ppo import Objective
from tiltyard.learner.sample import TrainingSample
from tiltyard.learner.sharding import load_causal_lm
from tiltyard.models.causal_lm import CausalLM
from tiltyard.models.device import describe_device
from tiltyard.models.layers.lora import Lora
from tiltyard.models.metadata import load_chat_template
from tiltyard.specs.run_spec import RunSpec

# For the mean log-prob mismatch and for the gradient's relative error.
FLOAT32_TOLERANCE = 1e-3
# The learner's gradient error may be this multiple of the error that its dtype gives the reference.
ROUNDING_FACTOR = 3
# An adapter may raise the mismatch by this fraction of its own effect on the log-probs.
MAX_EFFECT_FRACTION = 0.25


class LearnerChecks:
    _causal_lm: CausalLM
    _learner: Learner
    _expected_gradients: Gradients
    _rounding_errors: dict[str, float]

    def __init__(
        self, run_spec: RunSpec, actor_spec: ActorSpec, lora: Lora, engine_outputs: EngineOutputs
    ) -> None:
        self._run_spec, self._actor_spec = run_spec, actor_spec
        self._lora, self._engine_outputs = lora, engine_outputs
        self._device = torch.device("cuda" if actor_spec.resources.gpus else "cpu")
        self._base_mismatch = 0.0
        self._context_length = run_spec.config.model.context or 0
        self._chat_template = load_chat_template(run_spec)
        self._samples = build_branching_samples(self._chat_template, self._context_length)

    def compute_reference(self) -> Finding:
        self._expected_gradients, self._rounding_errors = compute_reference_gradients(
            self._run_spec.config.model, self._device, self._lora, self._samples
        )
        if not all(map(math.isfinite, self._rounding_errors.values())):
            return Finding("the gradient is not finite", has_passed=False)
        error = max(self._rounding_errors.values())
        rounding = f"; bfloat16 changes it by up to {error:.2g}" if error else ""
        return Finding(f"computed by transformers in float32{rounding}", {"rounding_error": error})

    def start_learner(self) -> Finding:
        run_spec, config = self._run_spec, self._run_spec.config
        release_memory()  # The reference's copy of the model.
        if self._actor_spec.resources.gpu_memory_fraction:
            torch.cuda.set_per_process_memory_fraction(
                float(self._actor_spec.resources.gpu_memory_fraction)
            )
            torch.cuda.reset_peak_memory_stats()
        self._causal_lm = causal_lm = load_causal_lm(config, self._device)
        rules = load_credit_rules(config, run_spec.code)
        self._learner = Learner(config, causal_lm, rules, run_spec.adapters, self._chat_template)
        hardware = describe_device(causal_lm.device, causal_lm.dtype)
        hardware["layers"] = "compiled" if causal_lm.is_compiled else "uncompiled"
        return Finding("{dtype}, on {device}, with {layers} layers".format(**hardware), hardware)

    def compare_base_logprobs(self) -> Finding:
        self._base_mismatch = self._compute_mismatch(self._engine_outputs.base_samples, None)
        return _check_mismatch(self._base_mismatch, self._max_mismatch)

    def compare_adapter_logprobs(self) -> Finding:
        samples, adapter = self._engine_outputs.adapter_samples, self._engine_outputs.adapter
        assert adapter, "The check requires 'adapter push'."
        mismatch = self._compute_mismatch(samples, self._causal_lm.load_adapter(adapter))
        effect = self._compute_mismatch(samples, None)
        limit = self._base_mismatch + MAX_EFFECT_FRACTION * effect
        return _check_mismatch(mismatch, min(self._max_mismatch, limit))

    def compare_gradients(self) -> Finding:
        lora = copy_trainable(self._lora, self._device)
        accumulator = GradientAccumulator(
            self._causal_lm, self._samples, Objective(max_ratio=1), self._learner.planner
        )
        accumulator.accumulate_gradients(lora)
        errors = compute_relative_errors(collect_gradients(lora), self._expected_gradients)
        limits = {
            kind: max(FLOAT32_TOLERANCE, ROUNDING_FACTOR * error)
            for kind, error in self._rounding_errors.items()
        }
        kind = max(
            errors, key=lambda k: math.inf if math.isnan(errors[k]) else errors[k] / limits[k]
        )
        sharing = f"{accumulator.token_count} tokens in {accumulator.tree_node_count} nodes"
        if not self._causal_lm.supports_packing:
            sharing = "this model cannot share prefixes, which is slower"
        summary = f"relative error {errors[kind]:.2g} in {kind} (limit {limits[kind]:.2g})"
        # At a limit of 1, even a gradient of zero would pass.
        if untested_kinds := [name for name, limit in limits.items() if limit >= 1]:
            summary += (
                f"; inconclusive for {', '.join(untested_kinds)}, where rounding dominates: "
                "repeat with model.dtype=float32"
            )
        return Finding(
            f"{summary}; {sharing}",
            {
                "error": errors[kind],
                "limit": limits[kind],
                "token_count": accumulator.token_count,
                "tree_node_count": accumulator.tree_node_count,
            },
            has_passed=errors[kind] <= limits[kind],
        )

    def measure_throughput(self) -> Finding:
        config, is_on_gpu = self._run_spec.config, self._device.type == "cuda"
        policy = next(iter(config.policies))
        group_count, group_size, max_length = (4, 8, 1024) if is_on_gpu else (1, 4, 128)
        length = min(max_length, self._context_length)
        groups = build_random_groups(
            policy, group_count, group_size, length, self._causal_lm.vocabulary_size
        )
        if is_on_gpu:
            self._learner.train_step(1, groups)  # Compiles for these sizes.
        start_time = time.perf_counter()
        metrics = self._learner.train_step(1, groups).metrics
        seconds = time.perf_counter() - start_time
        if metrics[f"skipped/{policy}"]:
            return Finding(
                "the gradient is not finite, so the update was skipped", has_passed=False
            )
        rate = metrics[f"nodes/{policy}"] * config.train.epochs / seconds
        memory_bytes = torch.cuda.max_memory_reserved() if is_on_gpu else measure_resident_bytes()
        return Finding(
            f"{rate:,.0f} distinct tokens a second in sequences of {length:,}, "
            f"{format_bytes(memory_bytes)} of {'GPU memory at the peak' if is_on_gpu else 'RAM'}",
            {"tokens_per_second": rate, "memory_bytes": memory_bytes},
        )

    def close(self) -> None:
        if self._actor_spec.resources.gpu_memory_fraction:
            torch.cuda.set_per_process_memory_fraction(1.0)

    @property
    def _max_mismatch(self) -> float:
        """The mismatch at which a run stops, or in float32 at most `FLOAT32_TOLERANCE`."""
        max_mismatch = self._run_spec.config.learner.max_gap
        return (
            min(max_mismatch, FLOAT32_TOLERANCE)
            if self._causal_lm.dtype == torch.float32
            else max_mismatch
        )

    def _compute_mismatch(self, samples: Sequence[TrainingSample], lora: Lora | None) -> float:
        accumulator = GradientAccumulator(
            self._causal_lm, samples, Objective(), self._learner.planner
        )
        return accumulator.compute_logprob_mismatch(lora).mean().item()


def _check_mismatch(mismatch: float, limit: float) -> Finding:
    return Finding(
        f"the engine's and the learner's differ by {mismatch:.2g} on average (limit {limit:.2g})",
        {"error": mismatch, "limit": limit},
        has_passed=mismatch <= limit,
    )
