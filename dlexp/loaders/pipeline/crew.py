"""The threads of one epoch. Tasks go from the readers to the decoders, and finish in any order."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

from dlexp.contracts import Allocate, Bytes, Rows, Streamed, Work
from dlexp.errors import DlexpError, Overdue, StallError
from dlexp.loaders import tasks
from dlexp.loaders.draws import own_draws
from dlexp.loaders.pipeline.cache import DecodedCache
from dlexp.loaders.pipeline.chunk import Chunk, ChunkScope
from dlexp.loaders.pipeline.pace import Pace
from dlexp.memory import carving
from dlexp.profiling import sampled
from dlexp.tally import Tally

_JOIN_S = 2.0  # a thread that is stuck in a read is a daemon, and is left behind
Data = list[Bytes] | None


@dataclass
class Crew:
    """With no readers or no decoders, the thread that calls `wait` does their work."""

    work: Work
    epoch: int
    readers: int
    decoders: int
    memory: Allocate
    set_up: Callable[[], None]
    cache: DecodedCache | None

    def __post_init__(self) -> None:
        self.more_coming = False
        """Whether a thread that runs out of tasks will find those of later chunks."""
        self.largest_read = 0
        """In bytes, so far. Threads race to set it, so it is only a guide."""
        self._to_read: SimpleQueue[Any] = SimpleQueue()
        self._to_decode: SimpleQueue[Any] = SimpleQueue()
        self._unclaimed: deque[tuple[Chunk, int]] = deque()
        self._lock = threading.Lock()
        self._pace = Pace(self.work)
        self._pace.direct &= self.decoders > 0
        self._stopped = False
        self._awaited = threading.Event()
        self._threads: list[tuple[threading.Thread, SimpleQueue[Any]]] = []
        self._tallies = [Tally()]
        self._started_readers = 0
        self._decode_all = getattr(self.work.source, "decode_all", None)
        for _ in range(self.decoders):
            self._start("decode", self._to_decode)

    def _start(self, name: str, queue: SimpleQueue[Any]) -> None:
        tally = Tally()

        def serve() -> None:
            if queue is self._to_decode:
                self.set_up()
            with sampled(self.work.profile, f"{name} threads", tally):
                while (item := queue.get()) is not None and not self._stopped:
                    item[0](tally, *item[1:])
                    del item

        thread = threading.Thread(target=serve, name=f"dlexp-{name}", daemon=True)
        thread.start()
        self._threads.append((thread, queue))
        self._tallies.append(tally)

    def submit(self, chunk: Chunk) -> None:
        if isinstance(chunk.tasks[0], Streamed):
            chunk.finish(range(1))
            return
        if self._pace.direct:
            self._pace.before_reading(self.work.source.reads(chunk.tasks[0]))
        if not self._pace.direct:
            self._to_readers(chunk, range(len(chunk.tasks)))
            return
        with self._lock:
            self._unclaimed.append((chunk, 0))
        for _ in range(min(len(chunk.tasks), self.decoders)):
            self._to_decode.put((self._work_directly,))

    def _is_kept(self, chunk: Chunk, position: int) -> bool:
        return self.cache is not None and self.cache.has(chunk.tasks[position])

    def _to_readers(self, chunk: Chunk, span: range) -> None:
        for position in span:
            if self.readers and self._is_kept(chunk, position):
                chunk.unread.discard(position)
                self._to_decode.put((self._decode, chunk, range(position, position + 1), [[]]))
                continue
            self._to_read.put((self._read, chunk, position))
            with self._lock:
                if self._started_readers < self.readers and not self._stopped:
                    self._started_readers += 1
                    self._start("read", self._to_read)

    def _claim(self) -> tuple[Chunk, range] | None:
        with self._lock:
            if not self._unclaimed or self._stopped:
                return None
            chunk, start = self._unclaimed.popleft()
            count = left = len(chunk.tasks) - start
            if self._pace.direct:  # ever fewer toward the end, so that all threads end together
                due = left + len(self._unclaimed) * len(chunk.tasks)
                due = max(due, len(chunk.tasks)) if self.more_coming else due
                count = min(self._pace.span, left, -(-due // self.decoders))
            if count < left:
                self._unclaimed.appendleft((chunk, start + count))
        return chunk, range(start, start + count)

    def _work_directly(self, tally: Tally) -> None:
        while claim := self._claim():
            chunk, span = claim
            if not self._pace.direct:
                self._to_readers(chunk, span)
                continue
            tally.start()
            began, size = tally.began, tally.bytes_read
            # malloc would hand a span's pages back to the system, with the GIL held.
            memory = carving(self.memory, len(span) * self._pace.task_bytes)
            data = [self._fetch(tally, chunk, position, memory) for position in span]
            waited = tally.lap("read")
            self._pace.after_reading(len(span), tally.bytes_read - size, waited)
            self._decode(tally, chunk, span, data)
            self._pace.after_working(len(span), time.perf_counter() - began)
            del claim, chunk, data, memory

    def _fetch(self, tally: Tally, chunk: Chunk, position: int, memory: Allocate) -> Data:
        try:
            if self.cache and self._is_kept(chunk, position):
                return []
            data = tasks.fetch(self.work, chunk.tasks[position], tally, memory)
            if data and (size := max(map(len, data))) > self.largest_read:
                self.largest_read = size
            return data
        except BaseException as error:  # raised when its batch is due, as it would be in order
            chunk.errors[position] = error
            return None
        finally:
            chunk.unread.discard(position)

    def _read(self, tally: Tally, chunk: Chunk, position: int) -> None:
        tally.start()
        data = self._fetch(tally, chunk, position, self.memory)
        tally.lap("read")
        self._to_decode.put((self._decode, chunk, range(position, position + 1), [data]))

    def _decode(self, tally: Tally, chunk: Chunk, span: range, data: list[Data]) -> None:
        try:
            if not self._decode_together(tally, chunk, span, data):
                for position, own in zip(span, data, strict=True):
                    if own is not None:
                        self._decode_one(tally, chunk, position, own)
        except BaseException as error:
            chunk.errors.setdefault(span.start, error)
        chunk.finish(span)

    def _decode_together(self, tally: Tally, chunk: Chunk, span: range, data: list[Data]) -> bool:
        if len(span) < 2 or self._decode_all is None or self.cache or None in data:
            return False
        scope, counts = ChunkScope(chunk, span, self.epoch, tally), tally.counts.copy()
        rows = self._decode_all(chunk.tasks[span.start : span.stop], data, scope)
        if rows is None:  # one at a time then finds what is wrong
            tally.counts = counts
        else:
            chunk.put(span, rows, scope.lent)
        tally.lap("decode")  # the stopwatch has run since this thread read them
        return rows is not None

    def _decode_one(self, tally: Tally, chunk: Chunk, position: int, data: list[Bytes]) -> None:
        span, task, cache = range(position, position + 1), chunk.tasks[position], self.cache
        scope = ChunkScope(chunk, span, self.epoch, tally)
        rows: Rows | None
        with own_draws(self.work, self.epoch, task.start):
            if cache and cache.has(task):
                tally.start()
                rows = cache.serve(task, scope)
                tally.lap("decode")
            else:
                keeping = cache.decode if cache and not cache.full else None
                rows = tasks.decode(self.work, task, data, scope, keeping)
        if rows is not None:
            chunk.put(span, rows, scope.lent)
            tally.lap("collate")

    def wait(self, chunk: Chunk) -> None:
        timeout = self.work.stall_timeout_s
        if self.decoders:
            self._awaited = chunk.done
            if not self._stopped and not chunk.done.is_set() and not chunk.done.wait(timeout):
                raise self._stall(chunk)
            if self._stopped:
                raise DlexpError("The epoch was ended.")
            return
        while chunk.unfinished:
            for queue in (self._to_decode,) if self.readers else (self._to_read, self._to_decode):
                try:
                    handle, *arguments = queue.get(timeout=timeout)
                except Empty:
                    raise self._stall(chunk) from None
                handle(self._tallies[0], *arguments)
            errors = chunk.errors.copy()
            for error in errors.values():
                if isinstance(error, KeyboardInterrupt | Overdue):
                    raise error
            # No earlier task can fail any more, and each later one might wait out the timeout too.
            if errors and min(errors) < min(chunk.unfinished, default=0):
                raise errors[min(errors)]

    def _stall(self, chunk: Chunk) -> BaseException:
        if chunk.errors:
            return chunk.errors[min(chunk.errors)]
        unread = chunk.unread.copy()
        task = chunk.tasks[min(unread or chunk.unfinished.copy(), default=0)]
        what = f"the {'read' if unread else 'decoding'} of {tasks.where(self.work, task)}"
        return StallError.after(self.work.stall_timeout_s, what)

    def interrupt(self) -> None:
        """Make `wait` fail, in whichever thread it is."""
        self._stopped = True
        self._awaited.set()

    def stop(self, total: Tally) -> None:
        """End the threads, dropping queued tasks, and add what they counted to `total`."""
        self._stopped = True
        if self._lock.acquire(timeout=_JOIN_S):  # after this no reader starts
            self._lock.release()
        for _, queue in self._threads:
            queue.put(None)
        deadline = time.monotonic() + _JOIN_S
        total.add(self._tallies[0])
        for (thread, _), tally in zip(self._threads, self._tallies[1:], strict=True):
            if thread is not threading.current_thread():  # garbage collection can run anywhere
                thread.join(max(0, deadline - time.monotonic()))
            if not thread.is_alive():
                total.add(tally)
        self._unclaimed.clear()
        for queue in (self._to_read, self._to_decode):  # their items refer back to us
            with suppress(Empty):
                while queue.qsize() > sum(t.is_alive() and q is queue for t, q in self._threads):
                    queue.get_nowait()
