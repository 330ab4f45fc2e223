"""Android: choose the next action on a phone, as in the AndroidControl data set."""

from tiltyard.envs.games.android.game import Android

__all__ = ["Android"]
