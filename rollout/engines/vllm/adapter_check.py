"""Detects adapted layers that vLLM ignores, as it does when it cannot match a layer's name."""

import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tiltyard.records.adapter import Adapter

TokenIds = tuple[int, ...]
# Given an adapter, prompts and token ids, returns the logits of those tokens after each prompt.
LogitsFunction = Callable[[Adapter, Sequence[TokenIds], TokenIds], Awaitable[list[list[float]]]]

PROMPT_COUNT, PROMPT_LENGTH, TOKEN_COUNT = 4, 16, 256
# A probe adds this multiple of the RMS of a layer's input to its output, which saturates the layer.
PROBE_GAIN = 32.0
# Relative to the standard deviation of the logits. On a GPU, rounding errors depend on the batch,
# so an ignored probe changes the logits too: by a few percent in bfloat16. A probe that is applied
# to one projection of every layer changes them by about 1.
MIN_RELATIVE_CHANGE = 0.2


async def find_ignored_layers(
    adapter: Adapter, vocabulary_size: int, compute_logits: LogitsFunction
) -> list[str]:
    """Return the patterns of layer names, such as `layers.*.q_proj`, that change no logits."""
    names_by_pattern: dict[str, list[str]] = defaultdict(list)
    for name in adapter.layers:
        names_by_pattern[re.sub(r"\.\d+\b", ".*", name)].append(name)
    # The first and last ids are often untrained tokens with near-equal logits, so sample widely.
    rng = np.random.default_rng(0)
    token_ids = tuple(rng.permutation(vocabulary_size)[:TOKEN_COUNT].tolist())
    prompt_ids = rng.integers(vocabulary_size // 2, size=(PROMPT_COUNT, PROMPT_LENGTH))
    prompts = [tuple(row) for row in prompt_ids.tolist()]

    async def run_probe(layer_names: Sequence[str], gain: float) -> NDArray[np.float64]:
        probe = _create_probe(adapter, layer_names, gain)
        return np.array(await compute_logits(probe, prompts, token_ids))  # [prompts, tokens]

    baseline, ignored_patterns = await run_probe(list(adapter.layers), 0.0), []
    for pattern, layer_names in names_by_pattern.items():
        # The standard deviation drops the constant by which log-probs differ from logits.
        change = (await run_probe(layer_names, PROBE_GAIN) - baseline).std(axis=1)
        if (change <= MIN_RELATIVE_CHANGE * baseline.std(axis=1)).all():
            ignored_patterns.append(pattern)
    return ignored_patterns


def _create_probe(adapter: Adapter, layer_names: Sequence[str], gain: float) -> Adapter:
    """Return an adapter of the same shapes, with random weights for `layer_names` only."""
    rng, layers = np.random.default_rng(0), {}
    for name in layer_names:
        a, b = adapter.layers[name]
        layers[name] = (
            rng.standard_normal(a.shape, np.float32) / a.shape[1] ** 0.5,
            gain * rng.standard_normal(b.shape, np.float32),
        )
    return replace(adapter, alpha=adapter.rank**0.5, layers=layers)
