"""Models, games and references that the tests and `scripts/gpu-check` share."""
