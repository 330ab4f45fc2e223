"""The copies in an existing run from which a run spec is resolved."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class InputCopies:
    """The directories in an existing run that replace the originals."""

    tokenizer: Path | None = None
    adapters: Mapping[str, Path] = field(default_factory=dict)
    """By the directory that the config names."""
