"""Loads a user's game, functions and task files."""
