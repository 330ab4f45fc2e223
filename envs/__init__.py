"""The game API and the built-in games. Games work on text, and do not depend on models."""
