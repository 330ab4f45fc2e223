"""`tiltyard android`: commands that create data for the android game."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress

from tiltyard.configs.errors import InputError
from tiltyard.console.output import exit_on_error, print_message
from tiltyard.envs.games.android import synthetic
from tiltyard.envs.games.android.steps import (
    SPLITS,
    Step,
    extract_steps,
    find_unscoreable_reason,
)
from tiltyard.records.atomic_files import create_atomically

app = typer.Typer(help="Make data for the android game.", no_args_is_help=True)


@app.command()
def convert(
    directory: Annotated[
        Path, typer.Argument(metavar="folder", help="Contains the shards and splits.json.")
    ],
    out: Annotated[Path, typer.Argument(help="The Parquet file to write.")],
) -> None:
    """Convert AndroidControl's gzipped TFRecord shards to one Parquet file of steps."""
    with exit_on_error(), _create_output(out) as temporary_path:
        from tiltyard.envs.games.android.parquet import write_steps

        counts = Counter[str]()
        write_steps(temporary_path, _convert_shards(directory, counts))
        if not any(counts[split] for split in SPLITS):
            raise InputError(
                f"splits.json names no episode of the shards in {directory}. Use the splits.json "
                "that was published with them."
            )
    console = Console()
    split_summary = ", ".join(f"{counts.pop(split, 0):,} {split}" for split in SPLITS)
    print_message(console, f"Wrote {out}. Steps: {split_summary}.")
    for label, count in counts.items():
        print_message(console, f"{label}: {count:,}")


@app.command()
def synthesize(
    out: Annotated[Path, typer.Argument(help="The directory to write.")],
    shards: Annotated[
        int,
        typer.Option(
            min=1, max=synthetic.MAX_SHARD_COUNT, help="The number of shards, of 100 episodes each."
        ),
    ] = synthetic.DEFAULT_SHARD_COUNT,
    seed: Annotated[int, typer.Option(help="Seed 0 gives the game's built-in screens.")] = 0,
) -> None:
    """Write synthetic episodes in AndroidControl's published format."""
    with exit_on_error(), _create_output(out) as temporary_path, _create_progress_bar() as progress:
        from tiltyard.envs.games.android.shards import generate_synthetic_files

        temporary_path.mkdir()
        for name, data in progress.track(generate_synthetic_files(shards, seed), shards + 1):
            (temporary_path / name).write_bytes(data)
    print_message(
        Console(), f"Wrote {shards * synthetic.EPISODES_PER_SHARD:,} synthetic episodes to {out}."
    )


def _convert_shards(directory: Path, counts: Counter[str]) -> Iterator[Step]:
    """Yield the steps in `directory`, and add to `counts` by split and by exclusion reason."""
    from tiltyard.envs.games.android.shards import SPLITS_FILE, find_shards, read_shard, read_splits

    paths, split_by_episode = find_shards(directory), read_splits(directory / SPLITS_FILE)
    episode_ids: set[int] = set()
    with _create_progress_bar() as progress:
        task_id = progress.add_task("Converting", total=sum(path.stat().st_size for path in paths))
        for shard, path in enumerate(paths):
            print_message(progress.console, f"Shard {shard + 1} of {len(paths)}: {path.name}")
            with path.open("rb") as file:
                for demonstration in read_shard(progress.wrap_file(file, task_id=task_id), path):
                    if demonstration.episode_id in episode_ids:
                        raise InputError(
                            f"{path} repeats episode {demonstration.episode_id}. Keep one copy "
                            "of each shard in the directory."
                        )
                    episode_ids.add(demonstration.episode_id)
                    if demonstration.episode_id not in split_by_episode:
                        counts["Episodes in no split, excluded"] += 1
                        continue
                    for step in extract_steps(
                        demonstration, split_by_episode[demonstration.episode_id], shard
                    ):
                        counts[step.split] += 1
                        if reason := find_unscoreable_reason(step):
                            counts[f"Unscoreable steps, whose action {reason}"] += 1
                        yield step


def _create_progress_bar() -> Progress:
    console = Console(stderr=True)
    return Progress(console=console, transient=True, disable=not console.is_terminal)


@contextmanager
def _create_output(out: Path) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `out` on success. Failures raise `InputError`."""
    # find_spec raises if the parent package is missing, so `google` is checked first.
    if not all(find_spec(name) for name in ("PIL", "google", "google.protobuf")):
        raise InputError(
            "This command needs Pillow and protobuf. Run `pip install 'tiltyard[android]'`."
        )
    try:
        if out.exists():
            raise InputError(f"{out} already exists. Remove it, or pass another output path.")
        with create_atomically(out) as temporary_path:
            yield temporary_path
    except OSError as error:
        raise InputError(f"{error}. Check the paths, and that the disk has free space.") from None
