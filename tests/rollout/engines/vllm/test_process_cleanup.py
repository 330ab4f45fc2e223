"""The cleanup runs on plain child processes here. `test_engines.py` runs it on vLLM."""

import os
import subprocess
import sys

from tiltyard.rollout.engines.vllm.process_cleanup import preserve_environment

# Like a user's script, it has no `if __name__ == "__main__"` guard.
SCRIPT = """
import multiprocessing, os, sys, threading, time
import psutil
from tiltyard.rollout.engines.vllm.process_cleanup import ProcessReaper

print("started", flush=True)

def start_child(reaper, target, *args):
    with reaper.track_children():
        child = multiprocessing.get_context("spawn").Process(target=target, args=args)
        child.start()
    return child

reapers, children = [], []
for name in "ab":
    os.mkdir(directory := os.path.join(sys.argv[1], name))
    reapers.append(ProcessReaper(directory))
    start_child(reapers[-1], time.sleep, 0).join()
    children.append(start_child(reapers[-1], time.sleep, 600))
for reaper in reapers:
    reaper.close()
    print([child.is_alive() for child in children])
print(psutil.Process().children(), threading.active_count(), os.listdir(sys.argv[1]), __spec__)
"""


def test_each_reaper_stops_only_its_children_and_no_child_reruns_the_script(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    (directory := tmp_path / "adapters").mkdir()
    result = subprocess.run([sys.executable, script, directory], capture_output=True, text=True)
    assert result.stderr == ""
    expected_lines = ["started", "[False, True]", "[False, False]", "[] 1 [] None"]
    assert result.stdout.splitlines() == expected_lines


def test_added_changed_and_deleted_variables_are_restored(monkeypatch):
    monkeypatch.setenv("CHANGED", "1")
    monkeypatch.setenv("DELETED", "1")
    expected = dict(os.environ)
    with preserve_environment():
        os.environ.update(ADDED="2", CHANGED="2")
        del os.environ["DELETED"]
    assert dict(os.environ) == expected
