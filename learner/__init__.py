"""Credit assignment, prefix trees, losses and the optimizer step."""
