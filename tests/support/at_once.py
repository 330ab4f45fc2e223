"""Plays a game without an event loop. The host must reply without awaiting."""

from tiltyard.envs.table import Table


def play_synchronously(game, host, episode_state, task=None):
    """Return `episode_state` and the scored outcome."""
    try:
        game.play(Table(host, episode_state, task)).send(None)
    except StopIteration as stop:
        return episode_state, episode_state.apply_outcome(stop.value)
    raise AssertionError("The game waited for something other than a reply.")
