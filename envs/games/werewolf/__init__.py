"""Werewolf: a village looks for the wolves in its midst, who kill by night and lie by day."""

from tiltyard.envs.games.werewolf.game import Werewolf

__all__ = ["Werewolf"]
