"""Hold Ctrl-C and SIGTERM until a safe moment, so that results and databases stay whole."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class Interrupted(KeyboardInterrupt):
    """A signal has ended the command. `number` is that signal."""

    def __init__(self, number: int) -> None:
        super().__init__(f"Interrupted by {signal_name(number)}.")
        self.number = number


@contextmanager
def deferred_signals(at_once: bool = False) -> Iterator[Callable[[], None]]:
    """Hold back Ctrl-C, SIGTERM and SIGHUP, and yield a function that checks for them.

    The function raises `Interrupted` once a signal has come. A third signal raises straight from
    its handler, and with `at_once` so does the first.
    """
    received: list[int] = []

    def check() -> None:
        if received:
            raise Interrupted(received[0])

    def handle(number: int, frame: object) -> None:
        received.append(number)
        if at_once or len(received) > 2:
            check()

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup has it ignored
        numbers.append(signal.SIGHUP)
    in_main_thread = threading.current_thread() is threading.main_thread()
    with handling(numbers if in_main_thread else (), handle):
        yield check
        check()


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Install `handler` for these signals, and put the earlier handlers back afterwards."""
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


def signal_name(number: int) -> str:
    """Return a name such as SIGTERM. Real-time signals have only a number."""
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
