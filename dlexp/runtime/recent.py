"""Make a value once for all the threads that ask for it, and keep the latest few."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    """It pickles as an empty one."""

    def __init__(self, room: float) -> None:
        self._room = room
        self._lock = threading.Lock()
        self._values: OrderedDict[Hashable, tuple[Future[T], float]] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, (self._room,)

    def get(self, key: Hashable, make: Callable[[], T], size: float = 1) -> T:
        """Return the key's value. If `make` fails, all who wait for it get its error."""
        with self._lock:
            if is_new := key not in self._values:
                self._values[key] = Future(), size
            self._values.move_to_end(key)
            value = self._values[key][0]
            while is_new and len(self._values) > 2 and self._held() > self._room:
                self._values.popitem(last=False)
        if is_new:
            try:
                value.set_result(make())
            except BaseException as error:
                value.set_exception(error)
                with self._lock:
                    self._values.pop(key, None)
        return value.result()

    def _held(self) -> float:
        return sum(size for _, size in self._values.values())
