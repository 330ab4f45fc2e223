import subprocess
import sys

PROGRAM = """
import sys
import tiltyard.models.hub, tiltyard.models.tokenization.choice_trie
print(sorted({"torch", "transformers"} & sys.modules.keys()))
"""


def test_hub_and_choice_trie_import_neither_torch_nor_transformers():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True) == "[]\n"
