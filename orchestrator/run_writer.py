"""Writes the run directory on a background thread, in the order of the calls."""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tiltyard.configs.errors import RunError
from tiltyard.configs.schema import Config
from tiltyard.envs.seeds import create_rng
from tiltyard.records.adapter import Weights
from tiltyard.records.arrow import PackedGroup
from tiltyard.records.checkpoints import TrainingProgress, commit_checkpoint, prune_checkpoints
from tiltyard.records.recorder import Advantages, Recorder
from tiltyard.records.run_directory import RunDirectory
from tiltyard.specs.group_spec import GroupSpec


class RunWriter:
    def __init__(self, config: Config, run: RunDirectory) -> None:
        self._config, self._run, self._recorder = config, run, Recorder(run)
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="run-writer")
        self._pending_writes: deque[Future[None]] = deque()
        self._error: Exception | None = None

    def write_step(
        self,
        row: Mapping[str, Any],
        groups: Sequence[tuple[GroupSpec, PackedGroup]],
        advantages: Advantages,
    ) -> None:
        def write() -> None:
            for spec, group in groups:
                rng = create_rng(spec.sampling_seed, "record")
                self._recorder.add_group(
                    group, advantages, rng.random() < self._config.record.fraction
                )
            self._recorder.add_row("metrics.jsonl", row)
            self._recorder.check_disk_space(row["step"], self._config.train.steps)

        self._submit_write(write)

    def write_evaluation(
        self, rows: Sequence[Mapping[str, Any]], groups: Sequence[PackedGroup]
    ) -> None:
        def write() -> None:
            for group in groups:
                self._recorder.add_group(group, {}, keep_turns=True)
            for row in rows:
                self._recorder.add_row("evals.jsonl", row)

        self._submit_write(write)

    def write_weights(self, version: int, weights: Weights) -> None:
        self._submit_write(lambda: self._run.save_weights(version, weights))

    def write_checkpoint(
        self, progress: TrainingProgress, weights: Mapping[int, Weights], optimizer_state: bytes
    ) -> None:
        def write() -> None:
            self._recorder.flush()
            with self._run.checkpoint_lock:
                commit_checkpoint(self._run, progress, weights, optimizer_state)
                prune_checkpoints(self._run, self._config.train.keep_checkpoints)

        self._submit_write(write)

    async def wait_for_writes(self, max_pending_count: int = 0) -> None:
        """Wait until at most `max_pending_count` writes remain. Raise if any write has failed."""
        while len(self._pending_writes) > max_pending_count:
            await asyncio.wrap_future(self._pending_writes.popleft())
        if isinstance(self._error, OSError):
            raise RunError(
                f"Writing to {self._run.path} failed: {self._error}. Free some space or repair "
                "the disk; the same command then resumes from the last checkpoint."
            ) from self._error
        if self._error:
            raise self._error

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    def _submit_write(self, write: Callable[[], None]) -> None:
        def write_unless_failed() -> None:
            # After a failed write, a later checkpoint would commit a run with rows missing.
            if self._error is None:
                try:
                    write()
                except Exception as error:
                    self._error = error

        self._pending_writes.append(self._executor.submit(write_unless_failed))
