"""The bridge to TextArena, which supplies the prompts, rules and rewards."""

import random
import re
from collections.abc import Mapping
from numbers import Real
from typing import Annotated, Any

from pydantic import AfterValidator, PositiveInt

from tiltyard.envs.bridges.limits import EpisodeLimiter, make_seat_names
from tiltyard.envs.bridges.textarena_env import SeededEnv, resolve_player_count
from tiltyard.envs.game import Game, Outcome, ThinkTokens
from tiltyard.envs.request_types import Request, parse_choices
from tiltyard.envs.table import Table

# A sender's tag, such as [GAME], starts a line. Any other bracketed text may be a move.
MOVE_PATTERN = re.compile(r"(?<=.)\[[^\[\]\n]+\]")
MAX_CANDIDATE_MOVES = 20
# Some games allow unlimited retries of invalid moves, so a seat could stall instead of losing.
MAX_INVALID_MOVES = 20
FORFEIT_REWARD = -1.0

_player_counts: dict[str, int] = {}


def sample_bracketed_move(request: Request, rng: random.Random) -> str:
    """Return one of the prompt's last bracketed texts: TextArena lists moves in that format."""
    candidates: list[str] = MOVE_PATTERN.findall(request.messages[-1]["content"])
    return rng.choice(candidates[-MAX_CANDIDATE_MOVES:] or ["[0]"])


class TextArenaGame(Game):
    """A game of TextArena, by its id."""

    id: str
    num_players: PositiveInt | None = None
    make_args: Mapping[str, Any] = {}
    choices: Annotated[tuple[str, ...], AfterValidator(parse_choices)] | None = None
    think_tokens: ThinkTokens = 0
    max_turns: PositiveInt = 1000

    scripts = {"random": sample_bracketed_move}

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        arguments = (self.id, self.make_args, self.num_players)
        if (cache_key := repr(arguments)) not in _player_counts:
            _player_counts[cache_key] = resolve_player_count(*arguments)
        self._seats = make_seat_names(_player_counts[cache_key])

    @property
    def roles(self) -> tuple[str, ...]:
        return self._seats

    async def play(self, table: Table) -> Outcome:
        limiter = EpisodeLimiter(table, self.max_turns, self.think_tokens)
        env = SeededEnv(self.id, self.make_args, table.rng("textarena").getrandbits(31))
        env.reset(len(self.roles))
        is_done, invalid_counts = False, dict.fromkeys(self.roles, 0)
        while not (is_done or limiter.is_at_max_turns):
            player, observation = env.get_observation()
            seat = self.roles[player]
            reply_text = await limiter.request_reply(seat, observation, self.choices, None)
            table.log(f"{seat}: {reply_text}", to=seat)
            # TextArena's filter turns "[GA[GAME]ME]" into "[GAME]", the tag of its own messages.
            is_done, is_invalid = env.step(reply_text.replace("\n[", "\n ["))
            if is_invalid:
                invalid_counts[seat] += 1
                table.reward(seat, 0, "invalid move", illegal=True)
            if invalid_counts[seat] >= MAX_INVALID_MOVES and not is_done:
                table.log(f"{seat} forfeits, after {MAX_INVALID_MOVES} invalid moves.")
                return limiter.build_outcome(
                    {seat: FORFEIT_REWARD}, is_terminal=False, forfeit=True
                )
        rewards, game_info = env.close()
        for reason in dict.fromkeys(
            str(info["reason"]) for info in game_info.values() if info.get("reason")
        ):
            table.log(reason)
        is_forfeit = any(info.get("invalid_move") for info in game_info.values())
        return limiter.build_outcome(
            self._convert_rewards(rewards) if is_done else {}, is_done, forfeit=is_forfeit
        )

    def _convert_rewards(self, rewards: Any) -> dict[str, float]:
        """Return `rewards`, which TextArena keys by player index, by seat."""
        if not rewards or not all(isinstance(reward, Real) for reward in rewards.values()):
            raise ValueError(
                f"{self.id} ended with the rewards {rewards!r:.200}, which are not numbers. This "
                "is a bug in TextArena: choose another game, or another version."
            )
        return {self.roles[player]: reward for player, reward in rewards.items()}
