"""Terminal output and interactive play."""
