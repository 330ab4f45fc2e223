"""One version of a policy's LoRA weights, in PEFT's layout."""

import json
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from tiltyard.records.atomic_files import write_files

ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
PEFT_KEY_PREFIX = "base_model.model."

Matrix = NDArray[np.float32]
Shape = tuple[int, int]


@dataclass(frozen=True)
class Adapter:
    base_model: str
    alpha: float
    layers: dict[str, tuple[Matrix, Matrix]]
    """The matrices A [rank, in] and B [out, rank], by the layer's name in the base model."""

    @property
    def rank(self) -> int:
        return len(next(iter(self.layers.values()))[0])

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the hundreds of matrices as one buffer, because Ray has a cost per buffer."""
        shapes = {name: (a.shape, b.shape) for name, (a, b) in self.layers.items()}
        values = np.concatenate([m.ravel() for pair in self.layers.values() for m in pair])
        return _unpickle_adapter, (self.base_model, self.alpha, shapes, values)

    def save(self, directory: Path) -> None:
        config: dict[str, Any] = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self.base_model,
            "r": self.rank,
            "lora_alpha": self.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": list(self.layers),
        }
        tensors = {
            f"{PEFT_KEY_PREFIX}{name}.lora_{letter}.weight": matrix
            for name, pair in self.layers.items()
            for letter, matrix in zip("AB", pair, strict=True)
        }
        files = {
            ADAPTER_CONFIG_FILE: json.dumps(config, indent=2).encode(),
            ADAPTER_WEIGHTS_FILE: safetensors.numpy.save(tensors, metadata={"format": "pt"}),
        }
        write_files(directory, files)

    @classmethod
    def load(cls, directory: Path) -> "Adapter":
        """Read an adapter that `save` wrote to `directory`."""
        config = json.loads((directory / ADAPTER_CONFIG_FILE).read_bytes())
        tensors = safetensors.numpy.load_file(directory / ADAPTER_WEIGHTS_FILE)
        layers = {
            name: (
                tensors[f"{PEFT_KEY_PREFIX}{name}.lora_A.weight"],
                tensors[f"{PEFT_KEY_PREFIX}{name}.lora_B.weight"],
            )
            for name in config["target_modules"]
        }
        return cls(config["base_model_name_or_path"], config["lora_alpha"], layers)


def _unpickle_adapter(
    base_model: str, alpha: float, shapes: dict[str, tuple[Shape, Shape]], values: Matrix
) -> Adapter:
    end_offsets = accumulate(rows * columns for pair in shapes.values() for rows, columns in pair)
    slices = (values[start:end] for start, end in pairwise([0, *end_offsets]))
    layers = {
        name: (next(slices).reshape(a_shape), next(slices).reshape(b_shape))
        for name, (a_shape, b_shape) in shapes.items()
    }
    return Adapter(base_model, alpha, layers)


# The adapters of one version, by policy name.
Weights = dict[str, Adapter]
