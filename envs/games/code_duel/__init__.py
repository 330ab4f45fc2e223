"""Code duel: a setter poses a programming problem, and a solver answers it."""

from tiltyard.envs.games.code_duel.game import CodeDuel

__all__ = ["CodeDuel"]
