"""Python runs this at start-up, since `dlexp watch` puts its folder on PYTHONPATH."""

import os
import sys
from importlib import import_module, util


def _attach() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    file = os.path.join(os.path.dirname(here), "__init__.py")
    spec = util.spec_from_file_location("_dlexp_attached", file)
    assert spec is not None and spec.loader is not None
    package = sys.modules[spec.name] = util.module_from_spec(spec)
    spec.loader.exec_module(package)
    if os.path.isdir(os.environ.get(package.VARIABLE, "")):
        sys.meta_path.insert(0, package.PatchOnImport())

    ours = sys.modules.pop(__name__)
    if util.find_spec(__name__):  # the one that this file hides
        import_module(__name__)
    else:
        sys.modules[__name__] = ours


if __name__ == "sitecustomize":
    _attach()
