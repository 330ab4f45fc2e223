"""The training loop, on any backend. Imports neither Ray nor torch."""
