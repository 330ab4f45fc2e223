"""The two errors that make a command exit with a nonzero status."""


class InputError(Exception):
    """The user's input is wrong. The message names the cause and the fix; commands exit 2."""


class RunError(Exception):
    """The run failed after it started. It can resume from its last checkpoint; commands exit 1."""
