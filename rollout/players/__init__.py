"""Generates the replies of each kind of player."""
