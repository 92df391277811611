"""A temporary folder that goes when its process does, even if that is killed outright."""

import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Self

from dlexp.errors import writing

TMPDIR_REMEDY = "Free some space, or set TMPDIR to another folder."

# A shell that is nobody's child waits on a pipe. A line sends it home. If the pipe closes without
# one, we were killed: it gives our workers time to notice that, and removes the folder.
_JANITOR = 'exec 3<&0; (read -r line <&3 || { sleep 3; rm -rf -- "$1"; }) &'

_lifelines: set[int] = set()


def _let_go_after_fork() -> None:
    """Or the pipes would stay open for as long as any forked worker lives."""
    while _lifelines:
        os.close(_lifelines.pop())


os.register_at_fork(after_in_child=_let_go_after_fork)


class Scratch:
    def __init__(self, prefix: str = "dlexp-", parent: str | None = None) -> None:
        with writing("a temporary folder", TMPDIR_REMEDY):
            self.path = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        self._owner = os.getpid()
        theirs, self._lifeline = os.pipe()
        _lifelines.add(self._lifeline)
        try:
            subprocess.run(
                ["/bin/sh", "-c", _JANITOR, "dlexp-janitor", self.path],
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={"PATH": os.defpath},
                start_new_session=True,  # a signal to our group must not reach it
            )
        finally:
            os.close(theirs)

    def close(self) -> None:
        """Remove it now. In a forked process this does nothing."""
        if os.getpid() == self._owner:
            self._owner = 0
            shutil.rmtree(self.path, ignore_errors=True)
            _lifelines.discard(self._lifeline)
            with suppress(BrokenPipeError):
                os.write(self._lifeline, b"\n")
            os.close(self._lifeline)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
