"""Plays a bridge's episodes with no model."""

import asyncio
import random

from tiltyard import PromptTooLong, Reply, Table
from tiltyard.envs.episode_state import EpisodeState
from tiltyard.envs.host import SeededHost
from tiltyard.envs.scripted_players import (
    compute_script_probabilities,
    create_random_script,
    sample_reply,
)


class CallbackHost(SeededHost):
    """Replies with `reply_fn(request)`, or randomly if that is None. A character is one token."""

    def __init__(self, game, seed, reply_fn, context_length):
        super().__init__(seed)
        self.script, self.reply_fn, self.context_length = (
            create_random_script(game),
            reply_fn,
            context_length,
        )
        self.reply_rng = random.Random(seed)

    async def get_reply(self, request):
        await asyncio.sleep(0)
        if len(get_prompt(request)) > self.context_length:
            raise PromptTooLong(len(get_prompt(request)), self.context_length)
        if (reply := self.reply_fn(request)) is not None:
            return reply if isinstance(reply, Reply) else Reply(reply)
        return sample_reply(
            request,
            compute_script_probabilities(self.script, request, self.reply_rng),
            self.reply_rng,
        )


async def run_episode(game, seed=0, reply_fn=lambda request: None, context_length=10**9):
    """Return the episode's state and scored outcome."""
    state = EpisodeState(game.roles)
    outcome = await game.play(Table(CallbackHost(game, seed, reply_fn, context_length), state))
    return state, state.apply_outcome(outcome)


def play_episode(*arguments, **options):
    return asyncio.run(run_episode(*arguments, **options))


def get_prompt(request):
    [message] = request.messages
    return message["content"]


def list_turns(state):
    """Return each request that received a reply, with the reply's text."""
    replies = (state.replies.get((request.seat, request.seat_turn)) for request in state.requests)
    return [
        (request, reply.text)
        for request, reply in zip(state.requests, replies, strict=True)
        if reply
    ]
