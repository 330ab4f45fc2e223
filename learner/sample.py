"""The unit of training data, between the credit rules and the micro-batches."""

from dataclasses import dataclass

from tiltyard.records.episodes import Turn


@dataclass(frozen=True)
class TrainingSample:
    turn: Turn
    advantage: float = 0.0
    weight: float = 1.0
    """Multiplies each of the turn's loss terms."""
