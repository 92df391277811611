"""Hold Ctrl-C and SIGTERM until a safe moment, so that results and databases stay whole."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(f"Interrupted by {signal.Signals(number).name}.")
        self.number = number


@contextmanager
def deferred_signals(at_once: bool = False) -> Iterator[Callable[[], None]]:
    """Yield a function that raises `Interrupted` once a signal has come. A third raises at once."""
    received: list[int] = []

    def check() -> None:
        if received:
            raise Interrupted(received[0])

    def handle(number: int, frame: object) -> None:
        received.append(number)
        if at_once or len(received) > 2:
            check()

    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                previous[number] = signal.signal(number, handle)
    try:
        yield check
        check()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
