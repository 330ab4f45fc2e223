"""Plays duels in the real sandbox, with no worker or model."""

import asyncio
import json
import random

from support.requirements import require
from tiltyard.envs.episode_state import EpisodeState
from tiltyard.envs.games.code_duel import CodeDuel
from tiltyard.envs.games.code_duel.problems import format_function
from tiltyard.envs.games.code_duel.replies import format_block
from tiltyard.envs.host import SeededHost
from tiltyard.envs.request_types import Reply
from tiltyard.envs.scripted_players import parse_script_reply
from tiltyard.envs.table import Table


class ScriptedHost(SeededHost):
    """`players` maps a seat or role to a script's name, a function of the request, or a reply."""

    def __init__(self, seed, players):
        super().__init__(seed)
        self._players, self._rng = players, random.Random(seed)

    async def get_reply(self, request):
        player = self._players.get(request.seat, self._players[request.role])
        if player in CodeDuel.scripts:
            return parse_script_reply(request, CodeDuel.scripts[player](request, self._rng))
        return Reply(player(request) if callable(player) else player)


def make_task(archetype="totals", difficulty="easy", variant=4):
    return {"id": "", "archetype": archetype, "difficulty": difficulty, "variant": variant}


def play_duels(game, duels):
    """Return the state and the scored outcome of each of `duels`, a (task, players) pair."""
    require("sandbox")

    async def run_duel(sandbox, seed, task, players):
        state = EpisodeState(game.roles)
        outcome = await game.play(Table(ScriptedHost(seed, players), state, task, sandbox))
        return state, state.apply_outcome(outcome)

    async def main():
        async with game.resources() as sandbox:
            return await asyncio.gather(
                *(run_duel(sandbox, seed, *duel) for seed, duel in enumerate(duels))
            )

    return asyncio.run(main())


def play_duel(players, task=None, **options):
    [result] = play_duels(CodeDuel(**options), [(task or make_task(), players)])
    return result


def make_reply(body, inputs=None, statement=None):
    blocks = [format_block("text", statement)] if statement else []
    blocks.append(format_block("python", format_function("xs", body)))
    return "\n".join(
        blocks if inputs is None else [*blocks, format_block("json", json.dumps(inputs))]
    )


def get_rewards(state, seat):
    """Return the rewards of `seat`, by reason."""
    return {entry.reason: entry.value for entry in state.reward_entries if entry.seat == seat}
