"""Engines, and the playing of episodes on them."""
