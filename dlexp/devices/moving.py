"""What devices with memory of their own share."""

import copy
import dataclasses
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from queue import SimpleQueue
from typing import Any

from dlexp.contracts import Batch


def map_movable(batch: Batch, move: Callable[[Any], Any]) -> Batch:
    """A copy with `move` applied to each tensor, and to whatever else has `to`, but for `id`."""
    return {name: value if name == "id" else _mapped(value, move) for name, value in batch.items()}


def _mapped(value: Any, move: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        items = [_mapped(item, move) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    if callable(getattr(value, "to", None)):
        return move(value)
    if isinstance(value, Mapping):
        return {name: _mapped(item, move) for name, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, _mapped(getattr(value, field.name), move))
    return value


def ahead(batches: Iterator[Batch], depth: int) -> Generator[Batch, None, None]:
    """Take the batches in a thread, at most `depth` early. An error comes in its turn."""
    if not depth:
        yield from batches
        return
    ready: SimpleQueue[Batch | BaseException | None] = SimpleQueue()
    room, stopped = threading.Semaphore(depth), threading.Event()

    def take() -> None:
        try:
            while room.acquire() and not stopped.is_set():
                ready.put(next(batches))
        except StopIteration:
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    thread = threading.Thread(target=take, name="dlexp-transfer", daemon=True)
    thread.start()
    try:
        while (item := ready.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            room.release()
            yield item
    finally:
        stopped.set()
        room.release()
        if thread is not threading.current_thread():  # garbage collection can run anywhere
            thread.join()
