"""Plays Android tasks synchronously, with no worker, event loop or model."""

import random

from support.at_once import play_synchronously
from tiltyard.envs.episode_state import EpisodeState
from tiltyard.envs.games.android import Android
from tiltyard.envs.host import SeededHost
from tiltyard.envs.request_types import Reply
from tiltyard.envs.scripted_players import compute_script_probabilities, sample_reply


class CallbackHost(SeededHost):
    def __init__(self, reply_function):
        super().__init__(0)
        self._reply_function = reply_function

    async def get_reply(self, request):
        return self._reply_function(request)


def play_episode(task, *replies):
    """Return the episode state and result. A reply is text, a `Reply` or an exception to raise."""

    def get_next_reply(request):
        reply = replies[request.seat_turn]
        if isinstance(reply, Exception):
            raise reply
        return Reply(reply) if isinstance(reply, str) else reply

    return play_synchronously(
        Android(), CallbackHost(get_next_reply), EpisodeState(Android.roles), task
    )


def evaluate_script(script, tasks):
    """Return the result of `script` on each of `tasks`."""
    game, rng = Android(), random.Random(0)
    host = CallbackHost(
        lambda request: sample_reply(
            request, compute_script_probabilities(script, request, rng), rng
        )
    )
    return [play_synchronously(game, host, EpisodeState(game.roles), task)[1] for task in tasks]
