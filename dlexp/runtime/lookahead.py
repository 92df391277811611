"""Produce items in a thread, a bounded number ahead of their consumer.

The producing thread puts each item on `ready`, and then takes a token from `room`. The consumer
adds a token for each item that it takes. So at most `depth` items are made and not yet taken.
"""

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

from dlexp.runtime.patience import Pulse, wait_for

T = TypeVar("T")


class _Stopped(BaseException):
    """Raised inside a producer whose consumer is gone, to end it."""


def take(queue: SimpleQueue[T], timeout_s: float | None, pulse: Pulse | None = None) -> T:
    """Return the queue's next item. Raise `Empty` if the wait for it stalls."""
    if timeout_s is None:
        return queue.get()
    taken: list[T] = []

    def arrives(seconds: float) -> bool:
        with suppress(Empty):
            taken.append(queue.get(timeout=seconds))
        return bool(taken)

    if not wait_for(arrives, timeout_s, pulse):
        raise Empty
    return taken.pop()


def produced(
    produce: Callable[[Callable[[T], None]], None],
    depth: int,
    name: str,
    timeout_s: float | None = None,
    interrupt: Callable[[], float] | None = None,
    pulse: Pulse | None = None,
) -> Generator[T, None, None]:
    """Run `produce(put)` in a thread, and yield what it puts. Its error is raised in its turn.

    No item may be None. If for `timeout_s` no item comes and `pulse` does not beat, this raises
    `TimeoutError` and leaves the stuck thread behind. When it ends or is closed, it waits for the
    thread. `interrupt`, if given, is called first: it wakes a producer that is waiting, and
    returns how long to wait for it.
    """
    ready: SimpleQueue[T | BaseException | None] = SimpleQueue()
    room: SimpleQueue[None] = SimpleQueue()
    stopped = False

    def put(item: T) -> None:
        ready.put(item)
        del item  # its memory must be free for reuse as soon as the consumer drops it
        if not stopped:
            room.get()
        if stopped:
            raise _Stopped

    def run() -> None:
        try:
            produce(put)
        except BaseException as error:
            ready.put(error)
        else:
            ready.put(None)

    for _ in range(depth - 1):
        room.put(None)
    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    try:
        while (item := take(ready, timeout_s, pulse)) is not None:
            if isinstance(item, BaseException):
                raise item
            room.put(None)
            yield item
    except Empty:
        timeout_s = 0
        raise TimeoutError from None
    finally:
        stopped = True
        room.put(None)
        if interrupt:
            timeout_s = interrupt()
        if thread is not threading.current_thread():  # garbage collection can run anywhere
            thread.join(timeout_s)


def ahead(
    items: Iterator[T],
    depth: int,
    name: str,
    timeout_s: float | None = None,
    pulse: Pulse | None = None,
) -> Generator[T, None, None]:
    """Yield the items, which a thread takes at most `depth` early. With 0 there is no thread."""

    def put_all(put: Callable[[T], None]) -> None:
        with suppress(StopIteration):
            while True:
                put(next(items))

    yield from produced(put_all, depth, name, timeout_s, pulse=pulse) if depth else items
