import subprocess
import sys

PROGRAM = """
import os
from tiltyard.cli.commands import main

class Cycle:
    def __del__(self, write=os.write):
        write(2, b"collected")

cycle = Cycle()
cycle.reference = cycle
main()
"""


def test_reference_cycles_are_collected_at_exit():
    """Otherwise Triton's bindings print a leak report after the command's last line."""
    result = subprocess.run([sys.executable, "-c", PROGRAM, "--help"], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"collected")
