"""The `tiltyard` command."""

import contextlib
import inspect
import json
import logging
import os
import random
import sys
import threading
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from tiltyard import api
from tiltyard.cli import android
from tiltyard.configs.errors import InputError
from tiltyard.configs.loading import apply_overrides, list_presets, parse_overrides
from tiltyard.console.evaluation_text import FAILURE_TEXT
from tiltyard.console.output import exit_on_error, print_message, sanitize_text
from tiltyard.console.result_tables import create_grid, print_evaluation, print_tournament
from tiltyard.envs.loading.registry import BUILT_IN_GAMES, load_built_in_game

app = typer.Typer(
    help="Train language models by self-play.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

app.add_typer(android.app, name="android")

SOURCE_METAVAR = "PRESET|FILE|RUN"
SourceArgument = Annotated[str, typer.Argument(metavar=SOURCE_METAVAR, show_default=False)]
RunArgument = Annotated[str, typer.Argument(help="A run directory, or its mirror's URI.")]
OverridesArgument = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="For example, train.steps=50.")
]
AcceptChangesOption = Annotated[
    bool,
    typer.Option("--accept-changes", help="Allow inputs or settings that differ from the run's."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
TrustOption = Annotated[
    bool, typer.Option("--trust", help="Allow the code and servers of another account's run.")
]


@app.command()
def train(
    config: Annotated[
        str | None, typer.Argument(metavar=SOURCE_METAVAR, show_default=False)
    ] = None,
    overrides: OverridesArgument = None,
    run_dir: Annotated[Path | None, typer.Option(help="Default: runs/<config's name>.")] = None,
    fork_from: Annotated[
        str | None,
        typer.Option("--from", metavar="RUN@STEP", help="Fork a new run from that checkpoint."),
    ] = None,
    accept_changes: AcceptChangesOption = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the placement and its resources, and exit.")
    ] = False,
    trust: TrustOption = False,
) -> None:
    """Train, or resume an unfinished run with the same command."""
    with exit_on_error("Stopped. The same command resumes the run."):
        if fork_from and config and "=" in config:  # With no config, this is the first override.
            overrides = [config, *(overrides or [])]
            config = None
        parsed_overrides = parse_overrides(overrides or [])
        if not dry_run:
            api.train(
                config,
                parsed_overrides,
                run_dir=run_dir,
                fork_from=fork_from,
                accept_changes=accept_changes,
                trust=trust,
            )
        elif config:
            print_message(Console(), api.dry_run(config, parsed_overrides, trust=trust))
        else:
            raise InputError("--dry-run needs a preset, a config file or a run directory.")


@app.command("eval")
def evaluate(
    config: SourceArgument,
    overrides: OverridesArgument = None,
    as_json: JsonOption = False,
    trust: TrustOption = False,
    accept_changes: AcceptChangesOption = False,
) -> None:
    """Play held-out seeds, and report with 95% intervals. A run may be given as RUN@STEP."""
    # Output from a game or from Ray must not corrupt the JSON on stdout.
    with exit_on_error(), contextlib.redirect_stdout(sys.stderr):
        report = api.evaluate(
            config, parse_overrides(overrides or []), accept_changes=accept_changes, trust=trust
        )
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_evaluation(Console(), report)
    _exit_if_failed(*report["suites"].values())


def _exit_if_failed(*reports: dict[str, Any]) -> None:
    if any(report["failed"] for report in reports):
        print_message(Console(stderr=True), f"error: {FAILURE_TEXT}; the cause is above.", "red")
        raise typer.Exit(1)


@app.command()
def check(
    game: Annotated[
        str, typer.Argument(metavar="GAME", help="A built-in name, file.py:Class or module:Class.")
    ],
    options: Annotated[
        list[str] | None, typer.Argument(metavar="[OPTION=VALUE]...", help="The game's options.")
    ] = None,
    episodes: Annotated[int, typer.Option(help="The number of seeds to play.")] = 100,
    seconds: Annotated[float, typer.Option(help="The timeout of one episode.")] = 10.0,
) -> None:
    """Test a game for leaks, unseeded randomness, races and hangs, with no model."""
    # These load numpy, which `--help` should not wait for.
    from tiltyard.checker.runner import check_game
    from tiltyard.checker.subprocess_main import CheckRequest

    with exit_on_error():
        request = CheckRequest(
            game, apply_overrides({}, parse_overrides(options or [])), episodes, seconds
        )
        print_message(Console(), check_game(request))


@app.command()
def doctor(
    config: Annotated[
        str | None, typer.Argument(metavar=SOURCE_METAVAR, show_default=False)
    ] = None,
    overrides: OverridesArgument = None,
    trust: TrustOption = False,
) -> None:
    """Check this machine's engine and learner, by default on a small random model."""
    with exit_on_error():
        if config and "=" in config and not Path(config).exists():  # The first override.
            overrides = [config, *(overrides or [])]
            config = None
        parsed_overrides = parse_overrides(overrides or [])

        from tiltyard.doctor.runner import run_checks

        console, failed_names = Console(), []
        for result in run_checks(config, parsed_overrides, trust):
            style = {"ok": "", "failed": "red", "skipped": "dim"}[result.status]
            print_message(console, f"{result.status:8}{result.name:20}{result.summary}", style)
            if result.status == "failed":
                print_message(console, f"{'':8}fix: {result.fix}")
                failed_names.append(result.name)
    print_message(
        console, f"Failed: {', '.join(failed_names)}." if failed_names else "All checks passed."
    )
    raise typer.Exit(1 if failed_names else 0)


@app.command()
def tournament(
    run: Path,
    overrides: OverridesArgument = None,
    versions: Annotated[int, typer.Option(help="The maximum number of versions.")] = 6,
    suite: Annotated[
        str | None, typer.Option(help="The suite whose game is played. Default: the first.")
    ] = None,
    as_json: JsonOption = False,
    trust: TrustOption = False,
    accept_changes: AcceptChangesOption = False,
) -> None:
    """Play a run's versions against each other, and rate them."""
    with exit_on_error(), contextlib.redirect_stdout(sys.stderr):
        parsed_overrides = parse_overrides(overrides or [])
        report = api.tournament(
            run,
            parsed_overrides,
            versions=versions,
            suite=suite,
            accept_changes=accept_changes,
            trust=trust,
        )
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_tournament(Console(), report)
    _exit_if_failed(report)


@app.command()
def play(
    config: SourceArgument,
    overrides: OverridesArgument = None,
    side: Annotated[
        str | None, typer.Option("--as", help="The role or team that you play.")
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="See every prompt and reply.")] = False,
    seed: Annotated[
        int | None, typer.Option(help="Repeats an episode. Default: a new one.")
    ] = None,
    trust: TrustOption = False,
    accept_changes: AcceptChangesOption = False,
) -> None:
    """Play or watch one episode, in this process. A run may be given as RUN@STEP."""
    with exit_on_error():
        if watch == (side is not None):
            raise InputError("Pass either --as ROLE or --watch.")
        seed = random.randrange(10**6) if seed is None else seed
        api.play(config, parse_overrides(overrides or []), side, seed, accept_changes, trust=trust)


@app.command()
def export(
    run: RunArgument,
    out: str,
    policy: Annotated[str | None, typer.Option(help="Required if the run has several.")] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Write a merged model.")] = False,
    accept_changes: AcceptChangesOption = False,
) -> None:
    """Write a run's last checkpoint, or RUN@STEP, as a PEFT adapter or a model."""
    with exit_on_error():
        directory = api.export(run, out, policy=policy, merge=merge, accept_changes=accept_changes)
        print_message(Console(), f"Wrote {directory}")


@app.command()
def dashboard(
    location: Annotated[
        str, typer.Argument(metavar="DIR", help="A run or a directory of runs, or a mirror's URI.")
    ],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free port.")] = 8787,
    host: Annotated[str, typer.Option(help="Off loopback, you need the token too.")] = "127.0.0.1",
) -> None:
    """Serve the dashboard for live or finished runs."""
    from tiltyard.dashboard.server import serve_dashboard

    with exit_on_error():
        serve_dashboard(location, host, port)


@app.command()
def report(
    run: RunArgument,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="The output directory.")] = None,
) -> None:
    """Write one HTML file and PNG plots of a run."""
    with exit_on_error():
        print_message(Console(), f"Wrote {api.report(run, out)}")


@app.command("list")
def list_built_ins() -> None:
    """List the built-in games and presets."""
    game_grid, preset_grid = create_grid("game", "scripts", ""), create_grid("preset", "")
    for name in BUILT_IN_GAMES:
        game = load_built_in_game(name)
        game_grid.add_row(
            name, ", ".join(game.scripts), (inspect.getdoc(game) or "").splitlines()[0]
        )
    for name, summary in list_presets().items():
        preset_grid.add_row(name, summary)
    Console().print(game_grid, "", preset_grid)


class _SanitizingHandler(logging.StreamHandler):  # type: ignore[type-arg]
    def format(self, record: logging.LogRecord) -> str:
        return sanitize_text(f"warning: {record.getMessage()}").plain


def main() -> None:
    logging.lastResort = _SanitizingHandler()
    try:
        app(prog_name="tiltyard")
    except SystemExit as exit_request:
        # The interpreter would wait forever for a thread that is stuck in the user's code.
        if any(
            thread.name in ("games", "learner_0", "orchestrator_0")
            for thread in threading.enumerate()
        ):
            print(end="", flush=True)
            os._exit(int(exit_request.code or 0))
        raise
