"""Plays trials synchronously, with no worker, event loop or model."""

import random

from support.at_once import play_synchronously
from tiltyard.envs.episode_state import EpisodeState
from tiltyard.envs.games.courtroom import Courtroom
from tiltyard.envs.host import SeededHost
from tiltyard.envs.request_types import Reply

SCRIPTS = Courtroom.scripts
EVAL_CASES = Courtroom().tasks("eval")
CASES = Courtroom().tasks("train") + EVAL_CASES


class PlayerHost(SeededHost):
    """A player is a script name, or a function like a script that may also return a `Reply`."""

    def __init__(self, seed, players):
        super().__init__(seed)
        self._players = players
        self._rng = random.Random(seed)

    async def get_reply(self, request):
        player = self._players.get(request.seat, "random")
        reply = SCRIPTS.get(player, player)(request, self._rng)
        return Reply(reply) if isinstance(reply, str) else reply


def play_episode(game, seed, case=None, **players):
    """Return the episode state and result. Seats that are not in `players` play at random."""
    case = case or CASES[seed % len(CASES)]
    return play_synchronously(game, PlayerHost(seed, players), EpisodeState(game.roles), case)


def assign_all_roles(player):
    return dict.fromkeys(Courtroom.roles, player)


def get_prompt_text(request):
    return "\n".join(message["content"] for message in request.messages)
