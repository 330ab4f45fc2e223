"""A rule that creates the file `RULE_MARKER`, and hangs until that is deleted."""

import os
import time
from pathlib import Path


def hang(*_):
    marker = Path(os.environ["RULE_MARKER"])
    marker.touch()
    while marker.exists():
        time.sleep(0.05)
    raise RuntimeError("The test has ended.")
