"""For `explain`: stop every rank at the same batch, and never let the script go on.

The first rank that has seen enough writes the number of a batch a little ahead into pause.json. All
ranks stop there, so none is left inside a collective, and dlexp starts no collective itself. They
stop within the first epoch, because a script would write its checkpoint at the end of it.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from time import perf_counter, sleep
from typing import Any

from . import log, signals
from .stopwatch import Name, Stopwatch

_ENOUGH_S, _LONG_S = 2, 20
_FEWEST, _USUAL, _AHEAD = 3, 12, 2


class Pause:
    """The pause of this process for `explain`. While it is active, new loaders are not logged."""

    def __init__(self) -> None:
        self.active = False

    def watcher(self, loader: Any, event: dict[str, Any]) -> Watcher | None:
        """Return a `Watcher` for a pass, if its loader may be the one to explain."""
        if wanted := log.options().get("loader"):
            if not event["where"].endswith(os.sep + os.path.normpath(wanted).lstrip(os.sep)):
                return None
        elif not event["gradients"]:
            return None
        (log.FOLDER / f"{event['rank']}.rank").touch()  # then dlexp waits for this rank to pause
        return Watcher(self, loader, event)


class Watcher:
    """Follows one pass until the pause. It times the script's steps, which the trials imitate."""

    def __init__(self, pause: Pause, loader: Any, event: dict[str, Any]) -> None:
        self._pause, self._loader, self._event = pause, loader, event
        self._steps: list[list[float]] = []
        self._step: Stopwatch | None = None
        self._first_at = 0.0
        self._length: int | None = None
        with suppress(TypeError, NotImplementedError):
            self._length = len(loader)

    def arrive(self) -> None:
        """Note that a batch has arrived, and so a step begins."""
        self._first_at = self._first_at or perf_counter()
        self._step = Stopwatch(Name("step", "step"))

    def ask(self, iterator: Any) -> None:
        """Note that the script wants the next batch, and pause if this is the agreed one."""
        if self._step:
            self._step.stop()
            self._steps += self._step.seconds.values()
            self._step = None
        done, file = len(self._steps), log.FOLDER / "pause.json"
        if not file.exists() and self._has_seen_enough():
            log.write(proposal := log.new_file(".proposal"), [self._event["loader"], done + _AHEAD])
            with suppress(FileExistsError):
                os.link(proposal, file)
        key, at = log.read(file) or (None, 0)
        agreed = key == self._event["loader"] and done >= at
        if agreed or (done >= _FEWEST and done + 1 == self._length):
            self._stop(iterator)

    def end(self, iterator: Any) -> None:
        if len(self._steps) >= _FEWEST:
            self._stop(iterator)

    def _has_seen_enough(self) -> bool:
        """Return whether enough steps are timed, beyond those whose batches were prefetched."""
        settings, seconds = self._event["settings"], perf_counter() - self._first_at
        ahead = settings["num_workers"] * (settings["prefetch_factor"] or 0)
        if len(self._steps) >= _USUAL + 2 * ahead:
            return seconds > _ENOUGH_S
        return len(self._steps) >= _FEWEST and seconds > _LONG_S

    def _stop(self, iterator: Any) -> None:
        """Serve trials until dlexp kills this process. Control never returns to the script."""
        self._pause.active = signals.paused = True
        try:
            from .trials import serve

            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):  # a script's own logger may lack `flush`
                    stream.flush()
            if hasattr(iterator, "_shutdown_workers"):
                iterator._shutdown_workers()
            cpu_s, blocked_s = map(_median, zip(*self._steps[1:]))  # noqa: B905
            about = {"loader": self._event["loader"], "rank": self._event["rank"]}
            about |= {"ranks": _local_ranks(), "batches": self._length}
            serve(self._loader, about | {"step": [cpu_s, blocked_s]})
        except BaseException as error:
            log.write(log.FOLDER / log.FAILURE, f"{type(error).__name__}: {error}")
            # Exiting now would let the parent process notice, and run its own handlers.
            while log.FOLDER.exists():
                sleep(0.1)
        finally:
            os._exit(1)


def _median(values: tuple[float, ...]) -> float:
    """Return the median. Importing `statistics` might load a script's own module of that name."""
    ordered = sorted(values)
    return (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2


def _local_ranks() -> int:
    """Return how many ranks on this machine are expected to pause.

    Lightning's launcher and `mp.spawn` do not set LOCAL_WORLD_SIZE. `explain` runs on one node, so
    there the size of the process group is the answer.
    """
    if (count := os.environ.get("LOCAL_WORLD_SIZE", "")).isdigit():
        return int(count)
    distributed = sys.modules["torch"].distributed
    if distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_world_size())
    return 1
