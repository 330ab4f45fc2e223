"""The package that holds a user's modules. `tiltyard.envs.loading.importer` puts it on `sys.path`.

A child process that is not forked imports a pickled function's module by name, and inherits only
`sys.path`. So this module reads the root of the user's files from there, and does not import
`tiltyard`, which would delay every child.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from urllib.parse import unquote

# The first `sys.path` entry of the form `<root>/_tiltyard_game` gives the root.
__path__ = [next(str(path.parent) for path in map(Path, sys.path) if path.name == __name__)]


class EscapedNameFinder:
    """Resolves a submodule named `@<percent-encoded name>` to exactly that file or directory."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        segment = name.rpartition(".")[2]
        if not (path and name.startswith(f"{__name__}.") and segment.startswith("@")):
            return None
        location = Path(next(iter(path)), unquote(segment[1:]))
        for file in (location, location / "__init__.py"):
            if file.is_file():
                return spec_from_file_location(name, file)
        if not location.is_dir():
            return None
        spec = ModuleSpec(name, loader=None)
        spec.submodule_search_locations = [str(location)]
        return spec


sys.meta_path.insert(0, EscapedNameFinder)
