"""The `tiltyard` command."""

from tiltyard.cli.commands import main

__all__ = ["main"]
