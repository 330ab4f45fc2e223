"""Disaster response: one commander, three kinds of unit, and victims who cannot wait."""

from tiltyard.envs.games.disaster.game import Disaster

__all__ = ["Disaster"]
