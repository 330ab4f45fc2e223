"""Turns, episodes and groups as data, and the run directory that stores them."""
