"""Evaluations, tournaments and ratings."""
