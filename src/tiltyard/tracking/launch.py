"""Runs wandb in a subprocess, so that its failures and hangs cannot stop training."""

import contextlib
import logging
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from importlib import metadata

from tiltyard.configs.errors import InputError
from tiltyard.configs.wandb import WandbConfig
from tiltyard.records.run_directory import RunDirectory

WANDB_DIRECTORY = "wandb"
FINISH_TIMEOUT_SECONDS = 300
# After a failure or Ctrl-C, when there is no adapter to upload.
STOP_TIMEOUT_SECONDS = 20
# A shorter wait prints no message.
QUIET_WAIT_SECONDS = 10

logger = logging.getLogger(__name__)


def require_wandb(config: WandbConfig) -> None:
    """Raise `InputError` if `config` names a project and wandb is not installed."""
    try:
        if config.project:
            metadata.version("wandb")
    except metadata.PackageNotFoundError:
        raise InputError(
            "wandb.project is set, and wandb is not installed. Install tiltyard[wandb]."
        ) from None


@contextlib.contextmanager
def track_run(
    run: RunDirectory, config: WandbConfig, print_message: Callable[[str], None]
) -> Iterator[None]:
    """Sync `run` to wandb while the context is open. Its `run.json` and config must exist."""
    if not config.project or config.mode == "disabled":
        yield
        return
    sync_process = _SyncProcess(run, print_message)
    try:
        yield
    except BaseException:
        sync_process.finish(STOP_TIMEOUT_SECONDS)
        raise
    sync_process.finish(FINISH_TIMEOUT_SECONDS)


class _SyncProcess:
    def __init__(self, run: RunDirectory, print_message: Callable[[str], None]) -> None:
        self._print_message, self._log_path = (
            print_message,
            run.path / WANDB_DIRECTORY / "follower.log",
        )
        self._process: subprocess.Popen[str] | None = None
        self._has_timed_out = False
        try:
            self._log_path.parent.mkdir(exist_ok=True)
            with self._log_path.open("w") as log_file:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "tiltyard.tracking.wandb_sync", run.path],
                    stdin=subprocess.PIPE,  # It closes when this process ends, however it ends.
                    stdout=subprocess.PIPE,
                    stderr=log_file,
                    text=True,
                    start_new_session=True,  # Ctrl-C must not stop it before the last steps.
                )
        except OSError as error:
            self._log_warning(f"wandb could not start ({error})")
            return
        self._output_thread = threading.Thread(
            target=self._forward_output, args=[self._process], daemon=True
        )
        self._output_thread.start()

    def finish(self, timeout_seconds: float) -> None:
        if not (self._process and self._process.stdin):
            return
        try:
            self._process.stdin.close()
            self._output_thread.join(min(timeout_seconds, QUIET_WAIT_SECONDS))
            if self._output_thread.is_alive() and timeout_seconds > QUIET_WAIT_SECONDS:
                self._print_message(
                    f"Waiting up to {timeout_seconds:g} s for wandb. The run is saved."
                )
                self._output_thread.join(timeout_seconds - QUIET_WAIT_SECONDS)
        finally:
            if self._output_thread.is_alive():
                self._has_timed_out = True
                self._process.kill()
                self._process.wait()
                self._log_warning("wandb did not finish in time")

    def _forward_output(self, process: subprocess.Popen[str]) -> None:
        assert process.stdout
        with process.stdout:
            for line in process.stdout:
                self._print_message(line.rstrip())
        if process.wait() and not self._has_timed_out:
            cause = f"exit status {process.returncode}"
            with contextlib.suppress(OSError, IndexError):
                if process.returncode > 0:
                    cause = self._log_path.read_text(errors="replace").strip().splitlines()[-1]
            self._log_warning(f"wandb has stopped ({cause}). See {self._log_path}")

    def _log_warning(self, problem: str) -> None:
        logger.warning(f"{problem}. The run is unaffected. The same command later sends the rest.")
