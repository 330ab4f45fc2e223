"""The subprocess that uploads a run directory to wandb as it grows. It exits when stdin closes."""

import contextlib
import hashlib
import itertools
import json
import math
import os
import re
import sys
import threading
import time
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import wandb
from filelock import FileLock

from tiltyard.configs.credentials import redact_credentials
from tiltyard.configs.loading import load_config
from tiltyard.configs.schema import Config
from tiltyard.console.output import sanitize_text
from tiltyard.records.atomic_files import write_file_atomically
from tiltyard.records.checkpoints import Manifest, read_latest_manifest
from tiltyard.records.episodes import OK
from tiltyard.records.run_directory import LOG_FILES, RunDirectory
from tiltyard.tracking.launch import FINISH_TIMEOUT_SECONDS, WANDB_DIRECTORY

POLL_SECONDS = 2
SAMPLE_EPISODES = 8
# A prompt repeats the turns before it, so only its tail is uploaded.
MAX_PROMPT_LENGTH = 1000
SAMPLE_COLUMNS = ["step", "episode_id", "game", "players", "returns", "tags"]
OMITTED_TEXT = "(omitted without wandb.transcripts)"
# Each row carries digests of its log under this key, and wandb's summary keeps the last value.
DIGEST_KEYS = {log_name: f"_sent_{Path(log_name).stem}" for log_name in LOG_FILES}


class SyncState:
    """A file of the keys that were sent, each with its index in wandb's history, or -1."""

    def __init__(self, path: Path, received_count: float) -> None:
        """Entries at a history index of `received_count` or more were lost, and count as unsent."""
        self._path = path
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        received_lines = [line for line in lines if int(line.split()[1]) < received_count]
        write_file_atomically(path, "".join(f"{line}\n" for line in received_lines).encode())
        self.keys = {line.split()[0] for line in received_lines}

    def mark_sent(self, key: str, history_index: int = -1) -> None:
        self.keys.add(key)
        with self._path.open("a") as file:
            file.write(f"{key} {history_index}\n")


class Uploader:
    """Uploads the rows, samples and adapters that wandb lacks.

    A row is identified by the digest of its log up to that row. So a step that is rolled back and
    replayed is sent again, and an evaluation that finishes late is not missed.
    """

    def __init__(self, run: RunDirectory, config: Config, wandb_run: wandb.Run) -> None:
        self._run, self._model, self._wandb_run = run, config.model, wandb_run
        self._sends_transcripts = config.wandb.transcripts
        summary: Any = wandb_run.summary
        server_row_count = summary.get("_step", -1) + 1
        self._history_indexes = itertools.count(server_row_count)
        project_digest = _compute_digest(f"{config.wandb.entity}/{config.wandb.project}".encode())
        mode, received_count = (
            ("offline", math.inf) if wandb_run.offline else ("online", server_row_count)
        )
        self._state = SyncState(
            run.path / WANDB_DIRECTORY / f"sent-{mode}-{project_digest}.txt", received_count
        )
        self._file_signatures: dict[str, tuple[int, int]] = {}
        # A new machine has no state file. The server has each log up to any digest it reports.
        self._server_digests = {
            key
            for digest_key in DIGEST_KEYS.values()
            for key in summary.get(digest_key, "").split()
        }

    def upload_pending(self) -> None:
        for log_name in LOG_FILES:
            self._upload_rows(log_name)
        with contextlib.suppress(FileNotFoundError):  # A newer checkpoint may have pruned this one.
            if manifest := read_latest_manifest(self._run):
                self._upload_samples(manifest)

    def finish(self) -> None:
        self.upload_pending()
        manifest = read_latest_manifest(self._run)
        if not (manifest and self._run.read_info()["state"] == "finished"):
            self._wandb_run.finish(exit_code=1)
            return
        step = manifest.progress.step
        for policy in manifest.policies if f"adapters/{step}" not in self._state.keys else ():
            metadata = {"step": step, "model": self._model.name, "revision": self._model.revision}
            artifact = wandb.Artifact(f"{policy}-{self._wandb_run.id}", "model", metadata=metadata)
            artifact.add_dir(str(self._run.get_adapter_path(policy, step)))
            self._wandb_run.log_artifact(artifact, aliases=[f"step-{step}"])
        self._wandb_run.finish()
        self._state.mark_sent(f"adapters/{step}")

    def _upload_rows(self, log_name: str) -> None:
        lines, attempt = (
            self._read_lines_if_changed(log_name),
            len(self._run.read_info()["attempts"]),
        )
        digests = _compute_prefix_digests(lines)
        last_server_index = max(
            (index for index, digest in enumerate(digests) if digest in self._server_digests),
            default=-1,
        )
        for index, (digest, line) in enumerate(zip(digests, lines, strict=True)):
            if digest in self._state.keys:
                continue
            if index <= last_server_index:
                self._state.mark_sent(digest)
            else:
                digest_field = {DIGEST_KEYS[log_name]: _format_digests(digests, index)}
                self._log_row(
                    digest,
                    _prefix_evaluation_keys(json.loads(line)) | {"attempt": attempt} | digest_field,
                )

    def _read_lines_if_changed(self, log_name: str) -> list[bytes]:
        path = self._run.path / log_name
        if not path.exists():
            return []
        status = path.stat()
        if self._file_signatures.get(log_name) == (
            signature := (status.st_size, status.st_mtime_ns)
        ):
            return []
        self._file_signatures[log_name] = signature
        return path.read_bytes().split(b"\n")[:-1]

    def _upload_samples(self, manifest: Manifest) -> None:
        file_name = max(
            (name for name in manifest.tables if name.startswith("turns/")), default=None
        )
        if file_name and file_name not in self._state.keys:
            wandb_table = wandb.Table(
                [*SAMPLE_COLUMNS, *(["transcript"] if self._sends_transcripts else [])],
                _build_sample_rows(self._run, Path(file_name).name, self._sends_transcripts),
            )
            self._log_row(file_name, {"step": manifest.progress.step, "samples": wandb_table})

    def _log_row(self, key: str, row: dict[str, Any]) -> None:
        self._wandb_run.log(row)
        self._state.mark_sent(key, next(self._history_indexes))


def _compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _compute_prefix_digests(lines: list[bytes]) -> list[str]:
    """Return, for each line, a digest of that line and all lines before it."""
    digests = itertools.accumulate(
        lines, lambda digest, line: _compute_digest(digest.encode() + line), initial=""
    )
    return list(digests)[1:]


def _format_digests(digests: list[str], index: int) -> str:
    """Return the digests of row `index` and of the rows 1, 2, 4, ... before it.

    A resume may roll back the latest rows, and an earlier digest then still matches.
    """
    distances = [0, *(2**power for power in range(index.bit_length()))]
    return " ".join(digests[index - distance] for distance in distances)


def _prefix_evaluation_keys(row: dict[str, Any]) -> dict[str, Any]:
    if "suite" not in row:
        return row
    results = {key: value for key, value in row.items() if key not in ("step", "suite")}
    return {"step": row["step"]} | {
        f"eval/{row['suite']}/{key}": value for key, value in results.items()
    }


def _build_sample_rows(run: RunDirectory, file_name: str, with_transcript: bool) -> list[list[Any]]:
    """Return table rows for the last finished episodes in `file_name`, one per group."""
    path = run.path / "turns" / file_name
    recorded_ids = pq.read_table(path, columns=["episode_id"])["episode_id"].unique()
    episodes = pq.read_table(
        run.path / "episodes" / file_name,
        columns=["step", "episode_id", "group_id", "game", "seats", "returns", "tags"],
        filters=[("episode_id", "in", recorded_ids), ("status", "=", OK)],
    ).to_pylist(maps_as_pydicts="strict")
    last_per_group = list({episode["group_id"]: episode for episode in episodes}.values())
    rows = []
    for episode in last_per_group[-SAMPLE_EPISODES:]:
        players = {seat["seat"]: seat["player"] for seat in episode["seats"]}
        # No cell starts with a model's text, which a spreadsheet would take for a formula.
        mappings = (players, episode["returns"], episode["tags"])
        cells = [json.dumps(mapping, ensure_ascii=False) for mapping in mappings]
        if with_transcript:
            cells.append(_read_transcript(path, episode["episode_id"]))
        identifiers = [episode[key] for key in ("step", "episode_id", "game")]
        rows.append([*identifiers, *(sanitize_text(cell).plain for cell in cells)])
    return rows


def _read_transcript(turns_path: Path, episode_id: str) -> str:
    turns = pq.read_table(
        turns_path,
        columns=["turn", "seat", "messages", "reasoning", "reply"],
        filters=[("episode_id", "=", episode_id)],
    )
    return "\n\n".join(map(_format_turn, turns.sort_by("turn").to_pylist()))


def _format_turn(turn: dict[str, Any]) -> str:
    prompt = turn["messages"][-1]["content"] if turn["messages"] else ""
    prompt_tail = f"…{prompt[-MAX_PROMPT_LENGTH:]}" if len(prompt) > MAX_PROMPT_LENGTH else prompt
    fields = {"Prompt": prompt_tail, "Private reasoning": turn["reasoning"], "Reply": turn["reply"]}
    lines = (f"{label}: {text}" for label, text in fields.items() if text is not None)
    return "\n".join([f"Turn {turn['turn']}, {turn['seat']}", *lines])


def _omit_free_text(value: Any) -> Any:
    """Replace each string in `value` that may be a prompt, such as `game.options.system_prompt`.

    A game names its own options, so a string is kept only if it is a single word of ASCII.
    """
    if isinstance(value, dict):
        return {key: _omit_free_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_omit_free_text(item) for item in value]
    return OMITTED_TEXT if isinstance(value, str) and re.search("[^!-~]", value) else value


def _init_wandb(run: RunDirectory, config: Config) -> wandb.Run:
    config_values = redact_credentials(config.model_dump(mode="json", exclude_none=True))
    wandb_run = wandb.init(
        project=config.wandb.project,
        entity=config.wandb.entity,
        mode=config.wandb.mode,
        id=run.read_info()["id"],
        resume="allow",
        name=os.environ.get("WANDB_NAME", run.path.name),
        dir=run.path,
        config=config_values if config.wandb.transcripts else _omit_free_text(config_values),
        # This process, and often this machine, is not the one that trains.
        settings=wandb.Settings(
            console="off", x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True
        ),
    )
    # wandb's own step never goes back, so it would drop replayed steps and late evaluations.
    wandb_run.define_metric("*", step_metric="step")
    return wandb_run


def _wait_for_stdin_close(stdin_closed: threading.Event) -> None:
    os.read(sys.stdin.fileno(), 1)
    stdin_closed.set()
    time.sleep(FINISH_TIMEOUT_SECONDS)
    os._exit(1)  # If the run was killed, no other process will end a hung wandb.


def sync_run(run: RunDirectory) -> None:
    stdin_closed = threading.Event()
    threading.Thread(target=_wait_for_stdin_close, args=[stdin_closed], daemon=True).start()
    config = load_config(run.config).config
    with FileLock(run.path / WANDB_DIRECTORY / ".lock"):  # A killed run may still be syncing.
        wandb_run = _init_wandb(run, config)
        if wandb_run.disabled:
            return
        location = (
            f"offline, in {run.path / WANDB_DIRECTORY}" if wandb_run.offline else wandb_run.url
        )
        with contextlib.suppress(BrokenPipeError):
            os.write(sys.stdout.fileno(), f"wandb: {location}\n".encode())
        uploader = Uploader(run, config, wandb_run)
        while True:
            is_last_upload = stdin_closed.wait(POLL_SECONDS)
            if run.read_info()["id"] != wandb_run.id:
                sys.exit(f"{run.path} now holds another run")
            if is_last_upload:
                return uploader.finish()
            uploader.upload_pending()


if __name__ == "__main__":
    sync_run(RunDirectory(Path(sys.argv[1])))
