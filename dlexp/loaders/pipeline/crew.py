"""The threads of one epoch. Tasks go from the readers to the decoders, and finish in any order."""

import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

from dlexp.contracts import Allocate, Bytes, Work
from dlexp.errors import DlexpError, StallError
from dlexp.loaders import tasks
from dlexp.loaders.pipeline.chunk import Chunk, ChunkScope
from dlexp.profiling import sampled
from dlexp.tally import Tally

_JOIN_S = 2.0  # a thread that is stuck in a read is a daemon, and is left behind


class Crew:
    """With no readers or no decoders, the thread that calls `wait` does their work."""

    def __init__(
        self,
        work: Work,
        epoch: int,
        readers: int,
        decoders: int,
        memory: Allocate,
        set_up: Callable[[], None],
    ) -> None:
        self._work = work
        self._epoch = epoch
        self._memory = memory
        self._readers = readers
        self._decoders = decoders
        self._to_read: SimpleQueue[Any] = SimpleQueue()
        self._to_decode: SimpleQueue[Any] = SimpleQueue()
        self._stopped = False
        self._awaited = threading.Event()
        self._threads: list[tuple[threading.Thread, SimpleQueue[Any]]] = []
        self._tallies = [Tally()]
        self._set_up = set_up
        self._started_readers = 0
        for _ in range(decoders):
            self._start("decode", self._to_decode, self._decode)

    def _start(self, name: str, queue: SimpleQueue[Any], handle: Callable[..., None]) -> None:
        tally = Tally()

        def serve() -> None:
            if queue is self._to_decode:
                self._set_up()
            with sampled(self._work.profile, f"{name} threads", tally):
                while (item := queue.get()) is not None and not self._stopped:
                    try:
                        handle(tally, *item)
                    except BaseException as error:
                        item[0].errors[item[1]] = error
                        item[0].finish(item[1])
                    del item

        thread = threading.Thread(target=serve, name=f"dlexp-{name}", daemon=True)
        thread.start()
        self._threads.append((thread, queue))
        self._tallies.append(tally)

    def submit(self, chunk: Chunk) -> None:
        for position in range(len(chunk.tasks)):
            self._to_read.put((chunk, position))
        for _ in range(min(len(chunk.tasks), self._readers - self._started_readers)):
            self._started_readers += 1
            self._start("read", self._to_read, self._read)

    def _read(self, tally: Tally, chunk: Chunk, position: int) -> None:
        try:
            data = tasks.fetch(self._work, chunk.tasks[position], tally, self._memory)
        except Exception as error:
            chunk.errors[position], data = error, None
        chunk.unread.discard(position)
        self._to_decode.put((chunk, position, data))

    def _decode(self, tally: Tally, chunk: Chunk, position: int, data: list[Bytes] | None) -> None:
        if data is not None:
            scope = ChunkScope(chunk, position, self._epoch, tally)
            try:
                rows = tasks.decode(self._work, chunk.tasks[position], data, scope)
                if rows is not None:
                    chunk.put(position, rows, scope.lent)
                    tally.lap("collate")
            except Exception as error:  # raised when its batch is due, as it would be in order
                chunk.errors[position] = error
        chunk.finish(position)

    def wait(self, chunk: Chunk) -> None:
        timeout = self._work.stall_timeout_s
        if self._decoders:
            self._awaited = chunk.done
            if not self._stopped and not chunk.done.wait(timeout):
                raise self._stall(chunk)
            if self._stopped:
                raise DlexpError("The epoch was ended.")
            return
        while chunk.unfinished:
            if not self._readers:
                self._read(self._tallies[0], *self._to_read.get())
            try:
                item = self._to_decode.get(timeout=timeout)
            except Empty:
                raise self._stall(chunk) from None
            self._decode(self._tallies[0], *item)

    def _stall(self, chunk: Chunk) -> BaseException:
        if chunk.errors:
            return chunk.errors[min(chunk.errors)]
        unread = chunk.unread.copy()
        task = chunk.tasks[min(unread or chunk.unfinished.copy(), default=0)]
        what = f"the {'read' if unread else 'decoding'} of {tasks.where(self._work, task)}"
        return StallError.after(self._work.stall_timeout_s, what)

    def interrupt(self) -> None:
        """Make `wait` fail, in whichever thread it is."""
        self._stopped = True
        self._awaited.set()

    def stop(self, total: Tally) -> None:
        """End the threads, dropping queued tasks, and add what they counted to `total`."""
        self._stopped = True
        for _, queue in self._threads:
            queue.put(None)
        deadline = time.monotonic() + _JOIN_S
        total.add(self._tallies[0])
        for (thread, _), tally in zip(self._threads, self._tallies[1:], strict=True):
            if thread is not threading.current_thread():  # garbage collection can run anywhere
                thread.join(max(0, deadline - time.monotonic()))
            if not thread.is_alive():
                total.add(tally)
