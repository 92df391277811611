"""Retry failed requests with exponential backoff, and turn a final fault into a user's error.

The client libraries' own retries are turned off. They differ between libraries, some miss a
truncated body, and none can be counted.
"""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from dlexp.errors import DlexpError, StallError, UsageError
from dlexp.runtime import heartbeat
from dlexp.storage.faults import Fault, NoBucket, Silent, Transient, Unreachable
from dlexp.tally import Tally

T = TypeVar("T")
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.025, 2.0
_CONNECT_S = 5.0
_LATE_S = 1.0  # how long after its timeout a client may take to report it
# Forked workers would share the state of a seeded generator, and so retry at the same moments.
_JITTER = random.SystemRandom()


@dataclass(frozen=True)
class RetryPolicy:
    """The limits on one request: how often it is retried, and how long it may wait."""

    retries: int
    timeout_s: float
    """The longest time that the server may send nothing during one attempt."""
    stall_timeout_s: float

    @property
    def connect_s(self) -> float:
        """The timeout for opening a connection."""
        return min(self.timeout_s, _CONNECT_S)


def retry(
    patience: RetryPolicy, request: Callable[[], T], tally: Tally, reconnects: int | None = None
) -> T:
    """Call `request` until it succeeds, with exponential backoff, or raise its last fault.

    Only a `Transient` fault is retried. Retrying also ends once the failed attempts and the pauses
    add up to `stall_timeout_s`.

    Args:
        patience: The retry policy.
        request: Makes one attempt.
        tally: Counts the requests and the retries.
        reconnects: If given, a failure to connect is retried only within this many attempts.
    """
    attempts, stalled_s = 0, 0.0
    while True:
        attempts += 1
        tally.requests += 1
        start = time.monotonic()
        try:
            return request()
        except Transient as fault:
            fault.attempts = attempts
            took_s = time.monotonic() - start
            # An attempt outlasts `timeout_s` only if bytes kept arriving, or if this process was
            # suspended. Neither is a stall.
            is_stall = took_s <= patience.timeout_s + _LATE_S
            stalled_s = stalled_s + took_s if is_stall else 0
            if (
                attempts > patience.retries
                or (isinstance(fault, Unreachable) and attempts > (reconnects or attempts))
                or stalled_s >= patience.stall_timeout_s
            ):
                raise
        tally.retries += 1
        pause = min(_FIRST_PAUSE_S * 2 ** (attempts - 1), _LONGEST_PAUSE_S)
        pause *= _JITTER.uniform(0.5, 1)
        time.sleep(pause)
        stalled_s += pause


def call_with_retries(patience: RetryPolicy, what: str, server: str, request: Callable[[], T]) -> T:
    """Make a request that is not a read, such as a listing, and raise `DlexpError` if it fails.

    A failure to connect is retried only twice, because outside the measured loop it usually means a
    wrong address.

    Args:
        patience: The retry policy.
        what: The action, which completes the message "Cannot ...", as in "list s3://bucket".
        server: The server's URL for the message, or "".
        request: Makes one attempt, and raises a `Fault` if that fails.
    """
    try:
        answer = retry(patience, request, Tally(), reconnects=2)
    except Fault as fault:
        kind = UsageError if isinstance(fault, NoBucket) else DlexpError
        raise user_error(kind, what, server, fault) from None
    heartbeat.beat()
    return answer


def user_error(kind: type[DlexpError], what: str, server: str, fault: Fault) -> DlexpError:
    """Return the user's error for a final fault. A silent server always gives a `StallError`."""
    place = f" at {server}" if server else ""
    tries = f", in {fault.attempts} attempts" if fault.attempts > 1 else ""
    text = f"Cannot {what}{place}{tries}: {fault}."
    if isinstance(fault, Silent):
        return StallError(
            f"{text} If it is only slow, raise stall_timeout_s and storage.timeout_s."
        )
    if isinstance(fault, Unreachable):
        return kind(f"{text} Check the address, and that the server is up.")
    return kind(text)
