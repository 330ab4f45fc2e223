"""One episode on the main thread, where `breakpoint()` works: a person plays it, or watches."""

import asyncio
import random
from dataclasses import replace

from rich.console import Console

from tiltyard.cluster.process_backend import start_standalone_engines
from tiltyard.configs.errors import InputError, RunError
from tiltyard.configs.players import PlayerSpec
from tiltyard.configs.section import suggest_name
from tiltyard.console.output import print_message
from tiltyard.envs.episode_state import EpisodeState
from tiltyard.envs.game import Script
from tiltyard.envs.request_types import Request, to_json
from tiltyard.envs.scripted_players import compute_script_probabilities
from tiltyard.models.metadata import read_model_metadata
from tiltyard.records.adapter import Weights
from tiltyard.records.episodes import Episode
from tiltyard.rollout.branching import BranchSpec
from tiltyard.rollout.engines.base import EngineError
from tiltyard.rollout.episode_runner import EpisodeRunner
from tiltyard.rollout.players.model_player import SampledReply
from tiltyard.rollout.players.router import PlayerRouter
from tiltyard.rollout.worker import Worker
from tiltyard.specs.group_spec import build_fixed_specs
from tiltyard.specs.run_spec import RunSpec

PERSON = PlayerSpec.model_construct(use="person")
# A person, or a debugger, may take any time.
TIMEOUT_SECONDS = 1e9


class _ConsoleRouter(PlayerRouter):
    """Prints what the person's seats may see, or everything if the person only watches."""

    def __init__(self, router: PlayerRouter) -> None:
        super().__init__(**vars(router))
        self.state: EpisodeState
        self.console = Console()
        self.has_person_quit = False
        self._person_roles = {r for r, p in self.group_spec.lineup.items() if p is PERSON}
        self._printed_event_count = 0

    async def generate_reply(self, request: Request, seed: int) -> SampledReply:
        if not self._person_roles or request.role in self._person_roles:
            self.print_new_events()
            for message in request.messages:
                print_message(self.console, f"[{message['role']} to {request.seat}]", "bold")
                print_message(self.console, message["content"])
        sampled = await super().generate_reply(request, seed)
        if not self._person_roles:
            reply, player = sampled.reply, self.group_spec.lineup[request.role].use
            if reply.reasoning:
                print_message(self.console, f"[{request.seat} thinks] {reply.reasoning}", "dim")
            text = "\n".join([reply.text, *map(str, reply.tool_calls)])
            print_message(self.console, f"[{request.seat}, {player}] {text}", "cyan")
        return sampled

    def get_script(self, role: str) -> Script:
        return self._read_reply if role in self._person_roles else super().get_script(role)

    def print_new_events(self) -> None:
        state, roles = self.state, self._person_roles
        for _, text, seats in state.events[self._printed_event_count :]:
            if seats is None or not roles or any(state.seats[seat] in roles for seat in seats):
                print_message(self.console, text, "italic")
        self._printed_event_count = len(state.events)

    def _read_reply(self, request: Request, rng: random.Random) -> str:
        """Prompt the person until the input is a legal reply, and return that reply."""
        choices = request.choices or ()
        # If a choice is itself a number, a numbered menu would be ambiguous.
        menu_choices = () if any(choice.isdigit() for choice in choices) else choices
        menu = {str(index): choice for index, choice in enumerate(menu_choices, start=1)}
        if choices:
            print_message(
                self.console, "  ".join([f"{i}) {c}" for i, c in menu.items()] or choices)
            )
        for kind in ("pattern", "schema", "tools"):
            if (restriction := getattr(request, kind)) is not None:
                print_message(self.console, f"{kind}: {to_json(restriction)}")
        choice_by_input = menu | {c.casefold(): c for c in choices} | {c: c for c in choices}
        while True:
            try:
                line = input("> ").strip()
            except (EOFError, KeyboardInterrupt):
                self.has_person_quit = True
                raise RuntimeError("The person quit.") from None
            text = choice_by_input.get(line, choice_by_input.get(line.casefold(), line))
            try:
                compute_script_probabilities(lambda *_, text=text: text, request, rng)
            except ValueError:
                print_message(self.console, "That is not a legal reply. Try again.")
            else:
                return text


class _ConsoleWorker(Worker):
    router: _ConsoleRouter

    def _create_runner(
        self, router: PlayerRouter, index: int, branch_spec: BranchSpec
    ) -> EpisodeRunner:
        self.router = _ConsoleRouter(router)
        runner = super()._create_runner(self.router, index, branch_spec)
        self.router.state = runner.state
        return runner


def play_episode(
    run_spec: RunSpec, version: int | None, weights: Weights, side: str | None, seed: int
) -> None:
    """`side` is the role or team that the person plays, or None to watch."""
    game_spec = next(iter(run_spec.suites.values())).game_spec
    roles_by_side = {role: (role,) for role in game_spec.roles} | game_spec.sides
    if side is not None and side not in roles_by_side:
        raise InputError(f"The game has no role {side!r}. {suggest_name(side, roles_by_side)}")
    [spec] = build_fixed_specs(game_spec, "play", "eval", 1, str(seed))
    task = random.Random(seed).choice(game_spec.tasks) if game_spec.tasks else None
    lineup = spec.lineup | dict.fromkeys(roles_by_side[side] if side else (), PERSON)
    spec = replace(spec, lineup=lineup, task=task).with_version(version)
    # vLLM captures a CUDA graph for each batch size, so a low limit shortens its start.
    limits = {"workers": 1, "max_in_flight": 1, "timeout_seconds": TIMEOUT_SECONDS}
    rollout = run_spec.config.rollout.model_copy(update=limits)
    run_spec = replace(
        run_spec,
        config=run_spec.config.model_copy(update={"rollout": rollout}),
        players=frozenset(lineup.values()),
    ).with_metadata(read_model_metadata(run_spec))

    async def run_worker() -> tuple[Episode, _ConsoleRouter]:
        engines = await start_standalone_engines(run_spec)
        worker = _ConsoleWorker(run_spec, engines)
        try:
            if spec.versions:
                await worker.load_weights(version or 0, weights)
            print_message(Console(), f"{spec.label}, --seed {seed}", "bold")
            return (await worker.run_group(spec)).episodes[0], worker.router
        except EngineError as error:
            raise RunError(str(error)) from None
        finally:
            await worker.close()
            for engine in engines.values():
                await engine.close()

    # asyncio.run would intercept the first Ctrl-C, and leave the person at the prompt.
    with asyncio.Runner() as runner:
        episode, router = runner.get_loop().run_until_complete(run_worker())
    if router.has_person_quit:
        raise KeyboardInterrupt
    router.print_new_events()
    if episode.is_dropped:
        raise RunError(f"The episode was dropped ({episode.status}).\n{episode.error}")
    returns = ", ".join(f"{seat} {value:+g}" for seat, value in episode.returns.items())
    print_message(router.console, f"Returns: {returns}", "bold")
