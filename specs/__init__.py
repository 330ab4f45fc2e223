"""What to run: a config resolved into games, players and groups. Imports no torch."""
