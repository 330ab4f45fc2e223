"""One TextArena environment, isolated from the others in its process."""

import ast
import copy
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np

from tiltyard.configs.errors import InputError

# TextArena declares no player counts. 2 is first, as some multiplayer games also start with 1.
CANDIDATE_PLAYER_COUNTS = (2, 1, *range(3, 16))
UNSAFE_CALLS = {"eval", "exec", "os.system", "os.popen", "subprocess", "sympify", "sympy.sympify"}
# Their judge or host is a remote model. A jury ignores its errors, so an outage scores as a draw.
REMOTE_MODEL_GAMES = ("Debate", "GuessWho", "ScenarioPlanning", "TwentyQuestions")


class SeededEnv:
    """TextArena uses the global generators, so each call swaps in this episode's RNG states."""

    def __init__(self, env_id: str, make_args: Mapping[str, Any], seed: int) -> None:
        import textarena

        self._seed = seed
        self._rng_states = random.Random(seed).getstate(), np.random.RandomState(seed).get_state()
        self._is_move_invalid = False
        # Copied below, because a game may mutate a list that the registry passes to every episode.
        default_args = textarena.envs.registration.ENV_REGISTRY[env_id].kwargs
        with self._use_episode_rngs():
            self._env = textarena.make(env_id, **copy.deepcopy({**default_args, **make_args}))
        self.unwrapped = self._env
        while isinstance(self.unwrapped, textarena.Wrapper):
            self.unwrapped = self.unwrapped.env
        if self.unwrapped is self._env or not self._env.is_wrapped_with(
            textarena.ObservationWrapper
        ):
            self._env = textarena.wrappers.LLMObservationWrapper(self._env)

    def reset(self, player_count: int) -> None:
        with self._use_episode_rngs():
            self._env.reset(num_players=player_count, seed=self._seed)
        set_invalid_move = self.unwrapped.state.set_invalid_move

        # The return value of TextArena's step() does not indicate whether the move was valid.
        def record_invalid_move(*args: Any, **kwargs: Any) -> Any:
            self._is_move_invalid = True
            return set_invalid_move(*args, **kwargs)

        self.unwrapped.state.set_invalid_move = record_invalid_move

    def get_observation(self) -> tuple[int, str]:
        """Return the current player's index and observation."""
        with self._use_episode_rngs():
            player, observation = self._env.get_observation()
        return player, observation

    def step(self, action: str) -> tuple[bool, bool]:
        """Return whether the game has ended, and whether `action` was invalid."""
        self._is_move_invalid = False
        with self._use_episode_rngs():
            is_done, _ = self._env.step(action=action)
        return bool(is_done), self._is_move_invalid

    def close(self) -> tuple[Any, dict[int, dict[str, Any]]]:
        """Return the rewards and TextArena's game info, both by player index."""
        with self._use_episode_rngs():
            rewards, game_info = self._env.close()
        return rewards, game_info

    @contextmanager
    def _use_episode_rngs(self) -> Iterator[None]:
        outer_states = _swap_rng_states(self._rng_states)
        try:
            yield
        finally:
            self._rng_states = _swap_rng_states(outer_states)


def _swap_rng_states(states: tuple[Any, Any]) -> tuple[Any, Any]:
    """Set Python's and numpy's global generators to `states`, and return their previous states."""
    previous_states = random.getstate(), np.random.get_state()
    random.setstate(states[0])
    np.random.set_state(states[1])
    return previous_states


def resolve_player_count(env_id: str, make_args: Mapping[str, Any], num_players: int | None) -> int:
    """Return `num_players`, or by default the first candidate count that the game starts with.

    This starts the game, so that its errors are reported before a model loads.
    """
    env = _create_env(env_id, make_args)
    _check_for_unsafe_calls(env_id, type(env.unwrapped))
    errors = []
    for player_count in [num_players] if num_players else CANDIDATE_PLAYER_COUNTS:
        try:
            env.reset(player_count)
        except Exception as error:
            errors.append(f"{type(error).__name__}: {error}")
        else:
            return player_count
    if num_players:
        raise InputError(
            f"game.options.num_players: {env_id} does not start with {num_players}. Set another "
            f"number, or remove the option. TextArena's error: {errors[0]}"
        )
    error_text = " ".join(dict.fromkeys(errors[:2]))
    raise InputError(
        f"game.options.id: {env_id} does not start with any number of players up to "
        f"{CANDIDATE_PLAYER_COUNTS[-1]}. Check its make_args, or choose another game. TextArena's "
        f"error: {error_text}"
    )


def _create_env(env_id: str, make_args: Mapping[str, Any]) -> SeededEnv:
    try:
        from textarena.envs.registration import ENV_REGISTRY
    except ImportError:
        raise InputError(
            "The textarena game needs TextArena. Run: pip install 'tiltyard[textarena]'"
        ) from None
    if env_id not in ENV_REGISTRY:
        similar = ", ".join(get_close_matches(env_id, ENV_REGISTRY, n=3, cutoff=0))
        raise InputError(f"game.options.id: TextArena has no {env_id!r}. Similar ids: {similar}.")
    if env_id.partition("-")[0] in REMOTE_MODEL_GAMES:
        raise InputError(
            f"game.options.id: {env_id} calls a remote model with OPENROUTER_API_KEY, so its "
            "episodes cannot be reproduced. Choose another game."
        )
    try:
        return SeededEnv(env_id, make_args, seed=0)
    except Exception as error:
        raise InputError(
            f"game.options.id: TextArena cannot make {env_id}. Supply what it lacks, or correct "
            f"game.options.make_args. TextArena's error: {type(error).__name__}: {error}"
        ) from None


def _check_for_unsafe_calls(env_id: str, env_class: type) -> None:
    """Refuse a game whose source has any of `UNSAFE_CALLS`: games run outside the sandbox."""
    package = env_class.__module__
    if package.startswith("textarena.envs."):
        package = ".".join(package.split(".")[:3])
    modules = [
        module for name, module in list(sys.modules.items()) if f"{name}.".startswith(f"{package}.")
    ]
    for path in filter(None, (getattr(module, "__file__", None) for module in modules)):
        for node in ast.walk(ast.parse(Path(path).read_bytes())):
            callee = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
            if {callee, callee.partition(".")[0]} & UNSAFE_CALLS:
                raise InputError(
                    f"game.options.id: {env_id} calls {callee} in {path}, and so may run a "
                    "player's text as code. Choose another game."
                )
