"""Take an iterator's items in a thread, a bounded number ahead of their consumer."""

import threading
from collections.abc import Generator, Iterator
from queue import Empty, SimpleQueue
from typing import TypeVar

T = TypeVar("T")


def ahead(
    items: Iterator[T], depth: int, name: str, timeout_s: float | None = None
) -> Generator[T, None, None]:
    """The items, of which none may be None, at most `depth` early. An error comes in its turn.

    If none comes for `timeout_s`, this raises `TimeoutError` and leaves the stuck thread behind.
    Otherwise no thread is inside `items` once this has ended or is closed.
    """
    if not depth:
        yield from items
        return
    ready: SimpleQueue[T | BaseException | None] = SimpleQueue()
    room, stopped = threading.Semaphore(depth), threading.Event()

    def take() -> None:
        try:
            while room.acquire() and not stopped.is_set():
                ready.put(next(items))
        except StopIteration:
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    thread = threading.Thread(target=take, name=name, daemon=True)
    thread.start()
    try:
        while (item := ready.get(timeout=timeout_s)) is not None:
            if isinstance(item, BaseException):
                raise item
            room.release()
            yield item
    except Empty:
        timeout_s = 0
        raise TimeoutError from None
    finally:
        stopped.set()
        room.release()
        if thread is not threading.current_thread():  # garbage collection can run anywhere
            thread.join(timeout_s)
