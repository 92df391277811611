"""Interrupt a call in the user's own thread that has waited too long.

In a measured run, the supervising process does that. In `dlexp.batches`, a read or the user's code
may block the trainer's own thread, and only a signal can interrupt it. The signal's handler is
installed only during the call. Python runs handlers only in the main thread, so other threads rely
on the loaders' own timeouts.
"""

import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from dlexp.errors import DlexpError, Overdue, StallError
from dlexp.runtime import heartbeat

SLOW_START_S = 10
"""After this long, and again after each minute, a start-up says what it waits for."""

_SIGNAL = signal.SIGURG  # it is ignored by default, so a late one does no harm
_TICK_S = 0.25
_AGAIN_S = 6  # the signal is sent again, because cleaning up may hang too


@dataclass
class Wait:
    """Describes what a thread waits for. That thread may change any field while it waits."""

    what: str
    limit_s: float | None
    error: Callable[[float, str], DlexpError] = StallError.after
    grace_s: float = 0
    """Extra time in which a loader's own timeout, which can name the file, may come first."""
    remind: Callable[[str], None] | None = None
    """During start-up, this callback gets periodic messages that name what dlexp waits for."""
    progress: list[int] = field(default_factory=lambda: [0])
    """A counter. The time starts anew whenever it moves, or `limit_s` changes."""
    expired: bool = False

    def state(self) -> tuple[int, int, float | None]:
        """Return a value that changes whenever the time is to start anew.

        Any heartbeat ends a stall. Heartbeats do not extend a start-up, whose limit is on its whole
        length.
        """
        return self.progress[0], 0 if self.remind else heartbeat.count(), self.limit_s


class Watchdog:
    """A thread that watches one `Wait` at a time."""

    def __init__(self) -> None:
        self._wait: Wait | None = None
        self._target: int | None = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="dlexp-watchdog", daemon=True)
        self._thread.start()

    @contextmanager
    def guard(self, wait: Wait) -> Iterator[None]:
        """Raise the wait's error inside the block once its limit has passed."""

        def interrupt(number: int, frame: object) -> None:
            if wait.expired:
                raise Overdue

        in_main = threading.current_thread() is threading.main_thread()
        # The handler is also None if C code has installed it.
        theirs = signal.getsignal(_SIGNAL) if in_main else None
        try:
            if theirs is not None:
                signal.signal(_SIGNAL, interrupt)
            self._target = None if theirs is None else threading.get_ident()
            self._wait = wait
            yield
        except (Overdue, Exception) as error:
            if not wait.expired or isinstance(error, DlexpError):
                raise
            raise _explained(error, wait) from None
        finally:
            self._wait, wait.expired = None, False
            if theirs is not None:
                signal.signal(_SIGNAL, theirs)

    def _watch(self) -> None:
        """Count ticks rather than seconds, so that time spent suspended does not count."""
        watched, state, waited, signalled = None, None, 0.0, 0.0
        while not self._stopped.wait(_TICK_S):
            wait, target = self._wait, self._target
            now = wait and wait.state()
            if wait is None or wait is not watched or now != state:
                watched, state, waited, signalled = wait, now, 0, 0
                continue
            waited += _TICK_S
            if wait.remind and waited % 60 == SLOW_START_S:
                wait.remind(f"Still waiting for {wait.what}, after {waited:.0f} s.")
            if wait.limit_s is None or target is None or waited < wait.limit_s + wait.grace_s:
                continue
            if not signalled or waited >= signalled + _AGAIN_S:
                wait.expired, signalled = True, waited
                signal.pthread_kill(target, _SIGNAL)

    def stop(self) -> None:
        self._stopped.set()
        if self._thread is not threading.current_thread():  # garbage collection can run anywhere
            self._thread.join()


def _explained(error: BaseException, wait: Wait) -> DlexpError:
    """Return the loader's own stall error if there was one, or else one that names the place."""
    first = error
    while first.__context__ is not None:
        first = first.__context__
        if isinstance(first, StallError):
            return first
    what = wait.what
    if isinstance(error, Overdue):
        frame = traceback.extract_tb(error.__traceback__)[-2]  # the last is the handler's
        place = f"{frame.name} ({os.path.basename(frame.filename)}:{frame.lineno})"
        what = f"{error.waiting_for or what}, in {place}"
    return wait.error(wait.limit_s or 0, what)
