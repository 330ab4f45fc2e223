"""What accompanies each call to a worker. Imports no torch, so the orchestrator can build it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tiltyard.rollout.engines.base import Sampler


@dataclass(frozen=True)
class CallContext:
    attempt: int = 0
    blocklist: Mapping[str, str] = field(default_factory=dict)
    """The error text, by the label of each task that blocked or killed an earlier worker."""
    pool_engines: Mapping[str, Sampler] = field(default_factory=dict)
    """By model name, for the models of which the worker has no engine."""


EMPTY_CONTEXT = CallContext()
