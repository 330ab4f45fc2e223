"""The web dashboard. It needs no Ray, torch or network access."""
