"""A pause in place of an accelerator's work."""

import time
from typing import Annotated

from pydantic import Field

from dlexp.contracts import Batch, Port, Step


class Sleep(Step):
    ms: Annotated[float, Field(gt=0, le=3_600_000)] = 100

    def open(self, port: Port) -> "Pause":
        return Pause(self.ms / 1000)


class Pause:
    """Sleeps for `seconds` on average: for each batch, or for each `samples` if that is given.

    A sleep always ends late, by 18% at 0.375 ms. Spinning would be exact, but holds the GIL and
    takes a core from the loader. So each pause is shortened by what earlier ones overslept.
    """

    def __init__(self, seconds: float, samples: int | None = None) -> None:
        self._samples = samples
        self._seconds = seconds
        self._owed = 0.0

    def __call__(self, batch: Batch) -> None:
        start = time.perf_counter()
        self._owed += self._seconds * (len(batch["id"]) / self._samples if self._samples else 1)
        if self._owed > 0:
            time.sleep(self._owed)
        self._owed -= time.perf_counter() - start
