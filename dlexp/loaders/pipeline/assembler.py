"""Shuffle, join and cut rows in a thread, so that the trainer does not wait for that."""

import threading
from collections.abc import Callable, Generator, Iterator
from queue import SimpleQueue

from dlexp.contracts import Batch
from dlexp.loaders.batcher import Piece
from dlexp.profiling import sampled
from dlexp.tally import Tally

_HANDFUL = 64  # batches; handing over each alone would cost more than making it
_JOIN_S = 2.0


class _Stopped(Exception):
    pass


def assembled(
    pieces: Iterator[Piece],
    cut: Callable[[Iterator[Piece], Tally], Iterator[Batch]],
    ahead: int,
    interrupt: Callable[[], None],
    profile: bool,
    total: Tally,
) -> Generator[Batch, None, None]:
    """`cut(pieces)`, at most `ahead` handfuls early. `interrupt` ends a wait for the next piece."""
    ready: SimpleQueue[list[Batch] | BaseException | None] = SimpleQueue()
    room: SimpleQueue[bool] = SimpleQueue()
    handful: list[Batch] = []
    tally = Tally()

    def hand_over() -> None:
        if handful:
            ready.put(handful[::-1])
            handful.clear()
            if not room.get():
                raise _Stopped

    def paced() -> Iterator[Piece]:
        for piece in pieces:
            yield piece
            del piece
            hand_over()  # before waiting for the next

    def assemble() -> None:
        end: BaseException | None = None
        try:
            with sampled(profile, "assembling thread", tally):
                for batch in cut(paced(), tally):
                    handful.append(batch)
                    del batch
                    if len(handful) == _HANDFUL:
                        hand_over()
        except BaseException as error:
            end = error
        ready.put(handful[::-1])
        ready.put(end)

    for _ in range(ahead - 1):
        room.put(True)
    thread = threading.Thread(target=assemble, name="dlexp-assemble", daemon=True)
    thread.start()
    try:
        while (item := ready.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            room.put(True)
            while item:
                yield item.pop()
    finally:
        interrupt()
        room.put(False)
        if thread is not threading.current_thread():  # garbage collection can run anywhere
            thread.join(_JOIN_S)
        if not thread.is_alive():
            total.add(tally)
