"""Courtroom: two advocates and a judge before a jury of three."""

from tiltyard.envs.games.courtroom.game import Courtroom

__all__ = ["Courtroom"]
