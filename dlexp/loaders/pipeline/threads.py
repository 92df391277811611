"""Run jobs from one queue on a pool of threads."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from dlexp.runtime.lookahead import take
from dlexp.runtime.patience import Pulse
from dlexp.tally import Tally
from dlexp.tally.profiling import sampled

JOIN_S = 2.0
"""The seconds to wait for threads to end. A thread that is stuck in a read is left behind."""
Job = Callable[[Tally], None]
"""A job gets the tally of the thread that runs it, and must not raise."""


class WorkerThreads:
    """A pool that grows on demand. Any thread may call `put` and `grow`.

    Each thread has a tally of its own, which `join` collects once the thread has ended.
    """

    def __init__(
        self, name: str, most: int, profile: bool, set_up: Callable[[], None] = lambda: None
    ) -> None:
        self.most = most
        self._name = name
        self._profile = profile
        self._set_up = set_up
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self.put = self._jobs.put
        self._lock = threading.Lock()
        """This lock is held while a thread is started, so that `stop` misses none."""
        self._threads: list[tuple[threading.Thread, Tally]] = []
        self._stopped = False

    def grow(self) -> None:
        """Start one more thread, unless there are `most` already."""
        with self._lock:
            if len(self._threads) < self.most and not self._stopped:
                tally, name = Tally(), f"dlexp-{self._name}"
                thread = threading.Thread(target=self._serve, args=(tally,), name=name, daemon=True)
                thread.start()
                self._threads.append((thread, tally))

    def _serve(self, tally: Tally) -> None:
        self._set_up()
        with sampled(self._profile, f"{self._name} threads", tally):
            while (job := self._jobs.get()) is not None and not self._stopped:
                job(tally)
                del job  # a job refers to its bytes and its batch, which must be freed now

    def run_one_here(self, tally: Tally, timeout_s: float, pulse: Pulse) -> None:
        """Run the next job in the calling thread. Raise `Empty` if the wait for it stalls."""
        if job := take(self._jobs, timeout_s, pulse):
            job(tally)

    def stop(self) -> None:
        """Tell each thread to end after its current job."""
        self._stopped = True
        if self._lock.acquire(timeout=JOIN_S):  # after this no thread starts
            self._lock.release()
        for _ in self._threads:
            self.put(None)

    def join(self, deadline: float, total: Tally) -> None:
        """Wait for the stopped threads, and add the counts of those that have ended to `total`."""
        for thread, tally in self._threads:
            if thread is not threading.current_thread():  # garbage collection can run anywhere
                thread.join(max(0, deadline - time.monotonic()))
            if not thread.is_alive():
                total.add(tally)

    def drop_jobs(self) -> None:
        """Free the queued jobs after `join`, but leave a stop marker for each stuck thread."""
        stuck = sum(thread.is_alive() for thread, _ in self._threads)
        with suppress(Empty):
            while self._jobs.qsize() > stuck:
                self._jobs.get_nowait()
