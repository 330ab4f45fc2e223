"""The bridge to OpenSpiel: legal moves become choices, and chance nodes use `Table.chance`."""

import asyncio
import importlib
import math
from collections import Counter
from difflib import get_close_matches
from functools import cache
from typing import Any, Literal

from pydantic import PositiveInt

from tiltyard.configs.errors import InputError
from tiltyard.envs.bridges.limits import EpisodeLimiter, make_seat_names
from tiltyard.envs.game import Game, Outcome, ThinkTokens
from tiltyard.envs.request_types import MAX_CHOICES
from tiltyard.envs.table import Table

MAX_LISTED_MOVES = 64
# The action that OpenSpiel expects, at a simultaneous node, for a player with no legal move.
PLACEHOLDER_ACTION = 0


class OpenSpielGame(Game):
    """A turn-based or simultaneous game of OpenSpiel, by its id."""

    id: str
    rules: str = ""
    shows: Literal["auto", "information_state", "observation"] = "auto"
    think_tokens: ThinkTokens = 0
    max_turns: PositiveInt = 1000

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._game = _load_game(self.id)
        self._game_type = self._game.get_type()
        self._is_perfect_information = self._game_type.information.name == "PERFECT_INFORMATION"
        self._string_kind = _select_string_kind(
            self._game_type, self.shows, self._is_perfect_information
        )

    @property
    def roles(self) -> tuple[str, ...]:
        return make_seat_names(self._game.num_players())

    def describe(self, state: Any, player: int) -> str:
        """Return the text that `player` sees of OpenSpiel's `state`. Subclasses may reword it."""
        return str(getattr(state, f"{self._string_kind}_string")(player))

    async def play(self, table: Table) -> Outcome:
        limiter = EpisodeLimiter(table, self.max_turns, self.think_tokens)
        state = self._create_state(table)
        credited_returns = dict.fromkeys(self.roles, 0.0)
        self._resolve_chance_nodes(table, state)
        while not (state.is_terminal() or limiter.is_at_max_turns):
            await self._play_move(table, limiter, state)
            self._resolve_chance_nodes(table, state)
            if self._game_type.reward_model.name == "REWARDS":
                # state.rewards() would cover only the last of a move and its chance outcomes.
                for seat, total in zip(self.roles, state.returns(), strict=True):
                    if total != credited_returns[seat]:
                        table.reward(seat, total - credited_returns[seat], "step")
                        credited_returns[seat] = total
        returns = zip(self.roles, state.returns(), strict=True)
        final_rewards = {seat: total - credited_returns[seat] for seat, total in returns}
        return limiter.build_outcome(final_rewards, is_terminal=state.is_terminal())

    def _create_state(self, table: Table) -> Any:
        if self._game_type.chance_mode.name != "SAMPLED_STOCHASTIC":
            return self._game.new_initial_state()
        import pyspiel

        # Such a game samples from an internal generator, which all of its states share.
        seed = table.rng("openspiel").getrandbits(30)
        parameters = _add_rng_seed(pyspiel.game_parameters_from_string(self.id), seed)
        return pyspiel.load_game(parameters.pop("name"), parameters).new_initial_state()

    def _resolve_chance_nodes(self, table: Table, state: Any) -> None:
        while state.is_chance_node():
            action = table.chance("openspiel", *zip(*state.chance_outcomes(), strict=True))
            name = state.action_to_string(state.current_player(), action)
            table.log(f"Chance: {name}", to=None if self._is_perfect_information else ())
            state.apply_action(action)

    async def _play_move(self, table: Table, limiter: EpisodeLimiter, state: Any) -> None:
        is_simultaneous = state.is_simultaneous_node()
        players = range(len(self.roles)) if is_simultaneous else [state.current_player()]
        legal_moves = {player: get_legal_moves(state, player) for player in players}
        movers = [player for player in players if legal_moves[player] or not is_simultaneous]
        requests = [
            self._request_move(limiter, state, player, legal_moves[player]) for player in movers
        ]
        actions = dict.fromkeys(players, PLACEHOLDER_ACTION)
        for player, name in zip(movers, await asyncio.gather(*requests), strict=True):
            seat, actions[player] = self.roles[player], legal_moves[player][name]
            table.log(f"{seat}: {name}", to=None if self._is_perfect_information else seat)
        if is_simultaneous:
            state.apply_actions(list(actions.values()))
        else:
            state.apply_action(*actions.values())

    async def _request_move(
        self, limiter: EpisodeLimiter, state: Any, player: int, moves: dict[str, int]
    ) -> str:
        """Return the key of `moves` that `player` selects, by way of a range if there are many."""
        seat, observation, names = self.roles[player], self.describe(state, player), list(moves)
        heading = f"You are player {player} in {self._game_type.long_name}."
        text = "\n".join(line for line in (self.rules, heading, observation.rstrip()) if line)
        if len(names) > MAX_CHOICES:
            size = math.isqrt(len(names)) + 1
            chunks = [names[start : start + size] for start in range(0, len(names), size)]
            ranges = {f"{chunk[0]} to {chunk[-1]}": chunk for chunk in chunks}
            question = f"{text}\n{_format_question('range of moves', list(ranges))}"
            names = ranges[
                await limiter.request_reply(seat, question, list(ranges), {"state": observation})
            ]
        view = {"state": observation, "actions": [moves[name] for name in names]}
        return await limiter.request_reply(
            seat, f"{text}\n{_format_question('move', names)}", names, view
        )


def _format_question(noun: str, names: list[str]) -> str:
    stride = math.ceil(len(names) / MAX_LISTED_MOVES)
    qualifier = f" of {len(names)}, such as" if stride > 1 else ""
    return f"Choose a {noun}{qualifier}: {' | '.join(names[::stride])}"


def get_legal_moves(state: Any, player: int) -> dict[str, int]:
    """Return the legal actions by name. An empty or duplicate name gets ` #<action>` appended."""
    names = {
        action: state.action_to_string(player, action).strip()
        for action in state.legal_actions(player)
    }
    name_counts = Counter(names.values())
    return {
        name if name and name_counts[name] == 1 else f"{name} #{action}": action
        for action, name in names.items()
    }


def _select_string_kind(game_type: Any, shows: str, is_perfect_information: bool) -> str:
    """Resolve the option `shows` to "observation" or "information_state"."""
    # With perfect information, the information state is mostly a list of action numbers.
    preferred_kinds = ["observation", "information_state"][:: 1 if is_perfect_information else -1]
    kinds = [kind for kind in preferred_kinds if getattr(game_type, f"provides_{kind}_string")]
    # Games written in Python can have both, and declare neither.
    kinds = kinds or preferred_kinds
    if shows not in ("auto", *kinds):
        raise InputError(
            f"game.options.shows: {game_type.short_name} has no {shows} string. Write "
            f"{kinds[0]!r}, or remove the option."
        )
    return kinds[0] if shows == "auto" else shows


def _add_rng_seed(parameters: dict[str, Any], seed: int) -> dict[str, Any]:
    """Return `parameters` with `seed` as the default `rng_seed`, also of wrapped games."""
    defaults = {"rng_seed": seed} if parameters["name"] in _find_seedable_games() else {}
    return defaults | {
        name: _add_rng_seed(value, seed) if isinstance(value, dict) else value
        for name, value in parameters.items()
    }


@cache
def _find_seedable_games() -> set[str]:
    """Return the short names of the games that have an `rng_seed` parameter."""
    import pyspiel

    games = pyspiel.registered_games()
    return {game.short_name for game in games if "rng_seed" in game.parameter_specification}


@cache
def _load_game(game_id: str) -> Any:
    try:
        import pyspiel
    except ImportError:
        raise InputError(
            "The openspiel game needs OpenSpiel. Run: pip install 'tiltyard[openspiel]'"
        ) from None
    name = game_id.partition("(")[0]
    if name not in pyspiel.registered_names() or "python_" in game_id:
        importlib.import_module("open_spiel.python.games")
    if name not in pyspiel.registered_names():
        similar = ", ".join(get_close_matches(name, pyspiel.registered_names(), n=3, cutoff=0))
        raise InputError(f"game.options.id: OpenSpiel has no {name!r}. Similar ids: {similar}.")
    try:
        game = pyspiel.load_game(game_id)
    except Exception as error:
        raise InputError(
            f"game.options.id: OpenSpiel cannot load {game_id!r}. Correct or add its parameters, "
            f"as in 'kuhn_poker(players=3)'. OpenSpiel's error: {error}"
        ) from None
    if game.get_type().dynamics.name == "MEAN_FIELD":
        raise InputError(
            f"game.options.id: {name} is a mean-field game, which has a population instead of "
            "seats. Choose a turn-based or simultaneous game."
        )
    if game.get_type().action_structs_only:
        raise InputError(
            f"game.options.id: {name} does not list its legal moves. Choose a game that does."
        )
    return game
