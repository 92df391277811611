"""The code that `dlexp watch` puts into each Python process of a user's script.

The script may run in an environment without dlexp. So this package needs only the standard library
and torch, imports itself relatively, and is loaded under a private name by boot/sitecustomize.py.
It tells the watching process what it saw through files in a shared folder: see `log`.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module

TYPE_CHECKING = False  # importing `typing` would slow the start of every Python process
if TYPE_CHECKING:
    from typing import Any

VARIABLE = "DLEXP_WATCH"
"""The environment variable that names the shared folder."""
EXPLAINING = "explaining"
"""The shared folder holds a file of this name under `dlexp explain`."""
_PATCHES = {
    "torch.utils.data.dataloader": (".loaders", "DataLoader"),
    "torchdata.stateful_dataloader.stateful_dataloader": (".loaders", "StatefulDataLoader"),
    "cv2": (".native", "imread", "imdecode"),
}
"""For each library module: our module whose `patch` handles it, and the names to patch."""


def attach() -> None:
    """Start observing this process, unless the watching command has already ended."""
    folder = os.environ.get(VARIABLE, "")
    if not os.path.isdir(folder):
        return
    from . import signals

    if os.path.exists(os.path.join(folder, EXPLAINING)):
        signals.disarm_handlers()
    else:
        signals.keep_receipts(folder)
    sys.meta_path.insert(0, PatchOnImport())


class PatchOnImport:
    """A finder for `sys.meta_path` that patches a library once the script imports it."""

    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        # Another import hook may ask every finder in turn, as this one does.
        if name not in _PATCHES or name in self._finding:
            return None
        self._finding.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._finding.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            _patch_after_loading(spec.loader, name)
        return spec


def _patch_after_loading(loader: Any, name: str) -> None:
    execute = loader.exec_module

    def execute_and_patch(module: Any) -> None:
        execute(module)
        if module.__name__ == name:  # an archive's modules share one loader
            ours, *members = _PATCHES[name]
            for member in members:
                import_module(ours, __name__).patch(module, member)

    loader.exec_module = execute_and_patch
