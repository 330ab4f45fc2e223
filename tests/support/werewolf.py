"""Plays Werewolf with callbacks as players: on random roles, or move by move on fixed roles."""

import random
from unittest.mock import patch

from tiltyard.envs.episode_state import EpisodeState
from tiltyard.envs.games.werewolf import Werewolf
from tiltyard.envs.host import SeededHost
from tiltyard.envs.request_types import Reply
from tiltyard.envs.table import Table

ROLES = {
    "Ann": "wolf",
    "Ben": "wolf",
    "Dan": "seer",
    "Kim": "witch",
    "Sam": "villager",
    "Tom": "villager",
    "Max": "villager",
}


class WerewolfEpisode(SeededHost):
    """One episode. `player(request, episode)` returns text or a `Reply`."""

    def __init__(self, player, seed=0, **options):
        super().__init__(seed)
        self.player, self.player_rng, self.game = player, random.Random(seed), Werewolf(**options)
        self.episode_state = EpisodeState(self.game.roles)

    async def play_episode(self):
        self.result = self.episode_state.apply_outcome(
            await self.game.play(Table(self, self.episode_state))
        )
        return self

    async def get_reply(self, request):
        reply = self.player(request, self)
        return Reply(reply) if isinstance(reply, str) else reply

    def get_log(self, seat=None):
        """Return the log lines that `seat` may see, or the public lines if it is None."""
        return [
            text
            for _, text, witnesses in self.episode_state.events
            if witnesses is None or seat in witnesses
        ]

    def get_requests(self, decision, seat=None):
        requests = (
            request for request in self.episode_state.requests if request.view.decision == decision
        )
        return [request for request in requests if seat in (None, request.seat)]


def get_prompt_text(request):
    return "\n".join(message["content"] for message in request.messages)


def play_passively(request, _):
    """The wolves attack the last seat, the witch does nothing, and every vote is a tie."""
    if request.choices is None:
        return "Hello."
    if request.view.decision == "vote":
        seats = list(ROLES)
        later_seats = [
            choice for choice in request.choices if seats.index(choice) > seats.index(request.seat)
        ]
        return (later_seats or request.choices)[0]
    return request.choices[-1]


async def play_scenario(moves, roles=ROLES, seed=0, default_player=play_passively, **options):
    """Play and return an episode in which `moves` overrides `default_player`.

    `moves` maps (day, decision) to a reply for every seat that may give it, or to replies by seat.
    """

    def select_move(request, episode):
        day = sum(line.endswith(" falls.") for line in episode.get_log())
        move = moves.get((day, request.view.decision))
        if isinstance(move, dict):
            move = move.get(request.seat)
        elif request.choices and move not in request.choices:
            move = None
        return default_player(request, episode) if move is None else move

    with patch("tiltyard.envs.games.werewolf.game.assign_roles", return_value=roles):
        return await WerewolfEpisode(select_move, seed, **options).play_episode()
