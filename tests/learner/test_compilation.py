"""Compares the compiled decoder layer, traced as on a GPU, with the eager layer."""

import pytest
import torch

from support.flat import compute_relative_error, compute_tree_gradient, make_random_samples
from support.flex_on_cpu import count_graphs, use_flex_on_cpu
from support.learner_steps import LOSS_SETTINGS, make_group
from support.models import FAMILIES, create_random_lora, create_tiny_model
from tiltyard.configs.schema import Config
from tiltyard.learner.decoder import compile_layers
from tiltyard.learner.learner import Learner
from tiltyard.learner.losses.ppo import Objective
from tiltyard.models.causal_lm import CausalLM

pytestmark = pytest.mark.slow

# With no KL and no entropy term, each family traces two graphs.
OBJECTIVE = Objective(entropy=0.3, explore=0.2)
SAMPLES = make_random_samples(0, turn_count=8)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_compiled_layer_gives_the_eager_layers_gradient(family, caplog):
    causal_lm = CausalLM(create_tiny_model(family, **FAMILIES[family]))
    lora = create_random_lora(causal_lm.model, 0)
    expected = compute_tree_gradient(causal_lm, lora, SAMPLES, OBJECTIVE, 100)[1]
    with use_flex_on_cpu():
        compile_layers(causal_lm, [lora])
        assert causal_lm.is_compiled, caplog.text
        for recompute in (False, True):
            actual = compute_tree_gradient(
                causal_lm, lora, SAMPLES, OBJECTIVE, 100, None, recompute
            )[1]
            assert compute_relative_error(actual, expected) < 1e-4


def test_fifty_steps_with_varying_adapters_and_tree_sizes_and_a_kl_term_compile_three_graphs():
    config = Config.model_validate(
        {
            "game": {"name": "kuhn_poker"},
            "model": {"name": "tiny"},
            "policies": {"one": {"rank": 4, "alpha": 8}, "two": {"rank": 4, "alpha": 2}},
            "train": {"reference_every": 20, "steps": 50} | LOSS_SETTINGS,
        }
    )
    causal_lm = CausalLM(create_tiny_model())
    learner, block_counts = Learner(config, causal_lm), set()
    with use_flex_on_cpu():
        graph_count, versions = count_graphs(), []
        compile_layers(causal_lm, learner.loras.values())
        for step in range(1, 51):
            samples = make_random_samples(
                step, turn_count=4, max_segment_length=250 if step % 10 == 0 else 10
            )
            versions.append(learner.get_weights())
            groups = [make_group("one" if step % 2 else "two", samples)]
            rollout_weights = versions[step // 2] if step % 5 == 0 else None
            metrics = learner.train_step(step, groups, rollout_weights).metrics
            block_counts.add(-(-(metrics["nodes/one"] + metrics["nodes/two"]) // 128))
            if step == 1:
                assert metrics["kl/one"] == 0
        assert causal_lm.is_compiled
        assert len(block_counts) > 2
        # The layer, and the log-prob chunk with and without gradients.
        assert count_graphs() - graph_count == 3


def test_a_compiled_layer_with_a_wrong_gradient_is_rejected_by_name(caplog):
    def scale_gradient_if_compiled(module, inputs, outputs):
        return 2 * outputs - outputs.detach() if torch.compiler.is_compiling() else outputs

    causal_lm = CausalLM(create_tiny_model())
    for layer in causal_lm.layers:
        layer.mlp.register_forward_hook(scale_gradient_if_compiled)
    with use_flex_on_cpu():
        compile_layers(causal_lm, [create_random_lora(causal_lm.model, 0)])
    assert not causal_lm.is_compiled
    assert "LlamaDecoderLayer" in caplog.text
    assert "differ from the eager layer's" in caplog.text


def test_a_layer_that_cannot_be_traced_still_trains_on_flex_attention(caplog):
    causal_lm = CausalLM(create_tiny_model())
    causal_lm.layers[0].mlp.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    lora = create_random_lora(causal_lm.model, 0)
    expected = compute_tree_gradient(causal_lm, lora, SAMPLES, OBJECTIVE, 100)[1]
    with use_flex_on_cpu():
        compile_layers(causal_lm, [lora])
        actual = compute_tree_gradient(causal_lm, lora, SAMPLES, OBJECTIVE, 100)[1]
    assert not causal_lm.is_compiled
    assert "learner.compile = false" in caplog.text
    assert compute_relative_error(actual, expected) < 1e-4


def test_heads_too_wide_for_a_t4s_kernel_train_block_by_block(monkeypatch):
    causal_lm = CausalLM(create_tiny_model(head_dim=256))
    lora = create_random_lora(causal_lm.model, 0)
    expected = compute_tree_gradient(causal_lm, lora, SAMPLES, OBJECTIVE, 100)[1]
    monkeypatch.setattr("tiltyard.learner.tree_attention.get_capability", lambda _: (7, 5))
    with use_flex_on_cpu():
        graph_count = count_graphs()
        actual = compute_tree_gradient(causal_lm, lora, SAMPLES, OBJECTIVE, 100)[1]
        assert count_graphs() == graph_count
    assert compute_relative_error(actual, expected) < 1e-4
