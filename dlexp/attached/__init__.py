"""What `dlexp watch` puts into each Python process of a user's script.

The script may run in an environment without dlexp. So this package needs only the standard library
and torch, imports itself relatively, and is loaded under a private name by boot/sitecustomize.py.
It tells the watching process what it saw through files in a shared folder: see `log`.
"""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

VARIABLE = "DLEXP_WATCH"
"""Names the shared folder."""
_MODULES = {
    "torch.utils.data.dataloader": "DataLoader",
    "torchdata.stateful_dataloader.stateful_dataloader": "StatefulDataLoader",
}


class PatchOnImport:
    """A finder for `sys.meta_path`. It patches each loader class once the script imports it."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in _MODULES:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, PatchOnImport))
        spec = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                if module.__name__ == name:  # an archive's modules share one loader
                    import_module(".loaders", __name__).patch(module, _MODULES[name])

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec
