"""Writes run directories with the real recorder and checkpoints, but without a model."""

import numpy as np

from tiltyard.records.adapter import Adapter
from tiltyard.records.arrow import PackedGroup
from tiltyard.records.checkpoints import (
    TrainingProgress,
    commit_checkpoint,
)
from tiltyard.records.episodes import Episode, Group, Turn
from tiltyard.records.recorder import Recorder

MATRIX = np.ones((2, 2), np.float32)
WEIGHTS = {"main": Adapter("tiny", 1.0, {"layer": (MATRIX, MATRIX)})}


def record_step(run, step, recorder=None, **metrics):
    """Write one episode, one turn and a row of `metrics` for `step`."""
    episode_id, recorder = f"train-{step}", recorder or Recorder(run)
    group = Group(
        (Episode(episode_id, "g", step, "train", "game", 0),),
        (Turn(episode_id, 0, "s", 0, "s", "p"),),
    )
    recorder.add_group(PackedGroup.pack(group), {(episode_id, 0): 0.5}, keep_turns=True)
    recorder.add_row("metrics.jsonl", {"step": step, **metrics})
    recorder.flush()


def commit_step(run, step, **metrics):
    """Record `step`, and commit its checkpoint."""
    record_step(run, step, **metrics)
    commit_checkpoint(
        run, TrainingProgress(step=step), {step - 1: WEIGHTS, step: WEIGHTS}, b"state %d" % step
    )
