"""A temporary folder that is removed when its process ends, even by SIGKILL."""

import shutil
import tempfile
from pathlib import Path
from typing import Self

from dlexp.errors import writing
from dlexp.runtime.lifeline import Lifeline

TMPDIR_REMEDY = "Free some space, or set TMPDIR to another folder."


class Scratch:
    """A new folder at `path`, whose name starts with `prefix`, in `parent` or else in TMPDIR."""

    def __init__(self, prefix: str = "dlexp-", parent: str | None = None) -> None:
        with writing("a temporary folder", TMPDIR_REMEDY):
            self.path = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        self._lifeline = Lifeline()
        # The pause gives our workers time to notice our death, and to stop writing there.
        self._lifeline.run_if_killed('sleep 3; rm -rf -- "$1"', str(self.path))

    def close(self) -> None:
        """Remove the folder now. In a forked process this does nothing."""
        if self._lifeline.is_held:
            shutil.rmtree(self.path, ignore_errors=True)
            self._lifeline.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
