"""Plays the disaster game with no event loop."""

import random

from support.at_once import play_synchronously
from tiltyard.envs.episode_state import EpisodeState
from tiltyard.envs.games.disaster import Disaster
from tiltyard.envs.host import SeededHost
from tiltyard.envs.request_types import Reply
from tiltyard.envs.scripted_players import compute_script_probabilities, sample_reply


class PlayerHost(SeededHost):
    def __init__(self, seed, player):
        super().__init__(seed)
        self._seed, self._player = seed, player

    async def get_reply(self, request):
        if callable(self._player):
            reply = self._player(request)
            return Reply(reply) if isinstance(reply, str) else reply
        rng = random.Random(1000 * self._seed + request.seat_turn)
        return sample_reply(
            request, compute_script_probabilities(Disaster.scripts[self._player], request, rng), rng
        )


def play_episode(player, seed=0, episode_state=None, **options):
    """Return the episode state and result. `player` is a script name or a request callback."""
    return play_synchronously(
        Disaster(**options), PlayerHost(seed, player), episode_state or EpisodeState(Disaster.roles)
    )


def make_state_from_snapshot(snapshot):
    """Return an episode state whose game starts from the JSON text `snapshot`."""
    episode_state = EpisodeState(Disaster.roles)
    episode_state.add_snapshot(snapshot, {})
    return episode_state
