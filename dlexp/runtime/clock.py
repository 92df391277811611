"""Measure a wait without the time in which the job was suspended."""

import time


class AwakeClock:
    """Counts the seconds in which this process ran.

    `time.monotonic` goes on during SIGSTOP and `scontrol suspend`. So a loop waits in short steps,
    and reads this clock after each. A step that took longer than it can have was spent suspended.

    Example:
        clock = AwakeClock()
        while not done.wait(0.2):
            if clock.read(longest_step_s=0.3) > limit_s:
                raise TimeoutError
    """

    def __init__(self) -> None:
        self._read_at, self._seconds = time.monotonic(), 0.0

    def read(self, longest_step_s: float) -> float:
        """Return the seconds so far. The time since the last reading adds at most the argument."""
        before, self._read_at = self._read_at, time.monotonic()
        self._seconds += min(self._read_at - before, longest_step_s)
        return self._seconds
