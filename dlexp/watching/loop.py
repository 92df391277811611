"""`dlexp.watch`: wrap a loader to measure how long a real training loop waits for it."""

import os
import sys
import weakref
from abc import ABCMeta
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Generic, TypeVar

from dlexp.watching.share import NEGLIGIBLE, wait_share

T = TypeVar("T")


@dataclass
class Waiting:
    """The times of one pass. A step lasts from a batch's arrival until the next request."""

    clock: str
    batches: int = 0
    steps: int = 0
    first_batch_s: float = 0
    wait_s: float = 0
    """The total wait for all batches, the first included."""
    step_s: float = 0
    first_step_s: float = 0

    @property
    def wait_share(self) -> float | None:
        """The share of the time spent waiting, without the first batch and the first step."""
        wait, step = self.wait_s - self.first_batch_s, self.step_s - self.first_step_s
        return wait_share(wait, self.batches - 1, step, self.steps - 1)

    @property
    def step_ms(self) -> float | None:
        """The mean time of a step, without the first."""
        later = self.steps - 1
        return 1000 * (self.step_s - self.first_step_s) / later if later > 0 else None

    def __str__(self) -> str:
        share, step_ms = self.wait_share, self.step_ms
        if share is None or step_ms is None:
            return f"dlexp: {self.batches} batch(es) are too few to judge."
        text = (
            f"dlexp: waited for data {share:.1%} of the time, over {self.batches:,} batches "
            f"({self.clock} clock), after {self.first_batch_s:.3g} s for the first. "
        )
        whole = self.wait_s / (self.wait_s + self.step_s)
        if share >= NEGLIGIBLE:
            text += "Input is holding this loop back. "
        elif whole >= NEGLIGIBLE:
            text += f"Input keeps up once it runs, but starting it makes that {whole:.0%} in all. "
        else:
            text += "Input is not the problem. "
        digits = 3 if step_ms >= 0.001 else 9
        return text + f"To measure with this step: step=sleep step.ms={round(step_ms, digits):.12g}"


class _HostClock:
    """Marks times on the host, after calling `sync` if there is one."""

    def __init__(self, sync: Callable[[], object] | None) -> None:
        self.name = "synchronised" if sync else "host"
        self._sync = sync

    def mark(self) -> Any:
        if self._sync:
            self._sync()
        return perf_counter()

    def between(self, first: Any, second: Any, wait: bool) -> float | None:
        return float(second - first)


class _CudaClock:
    """Marks times with events in the CUDA stream, so a wait counts only while the GPU is idle."""

    name = "GPU"

    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        # `model.to("cuda:1")` leaves GPU 0 the current one. Asking this opens no context.
        gpus = [cuda.current_device(), *range(cuda.device_count())]
        self._gpu = (
            gpus[0] if cuda.memory_allocated(gpus[0]) else max(gpus, key=cuda.memory_allocated)
        )

    def mark(self) -> Any:
        event = self._cuda.Event(enable_timing=True)
        event.record(self._cuda.current_stream(self._gpu))
        return event

    def between(self, first: Any, second: Any, wait: bool) -> float | None:
        if wait:
            second.synchronize()
        return float(first.elapsed_time(second)) / 1000 if second.query() else None


class _Timer:
    """Times the passes of one loader, and of any copies that a framework makes of it."""

    def __init__(self, sync: Callable[[], object] | None, quiet: bool) -> None:
        self.sync, self.quiet = sync, quiet
        self.passes: list[Waiting] = []

    def start(self, begin: Callable[[], Iterator[T]]) -> Iterator[T]:
        """Start a timed pass.

        `begin` is called now, because a DataLoader draws its seed in `iter`.
        """
        began = perf_counter()
        batches = begin()
        return _Pass(batches, self._timed(batches, perf_counter() - began))

    def _timed(self, batches: Iterator[T], start_s: float) -> Generator[T, None, None]:
        cuda = sys.modules.get("torch.cuda")
        on_gpu = self.sync is None and cuda is not None and cuda.is_initialized()
        clock = _CudaClock(cuda) if on_gpu else _HostClock(self.sync)
        waiting, marks = Waiting(clock.name), deque([clock.mark()])
        self.passes.append(waiting)

        def count(wait: bool) -> None:
            """Add up the stretches whose marks have passed. Waits and steps alternate."""
            while (
                len(marks) > 1 and (seconds := clock.between(marks[0], marks[1], wait)) is not None
            ):
                marks.popleft()
                if waiting.batches == waiting.steps:
                    waiting.batches += 1
                    if waiting.batches == 1:
                        waiting.first_batch_s = seconds = seconds + start_s
                    waiting.wait_s += seconds
                else:
                    waiting.steps += 1
                    waiting.step_s += seconds
                    if waiting.steps == 1:
                        waiting.first_step_s = seconds

        try:
            for batch in _Remaining(batches):
                marks.append(clock.mark())
                yield batch
                del batch
                marks.append(clock.mark())
                count(wait=False)
        finally:
            count(wait=True)
            if not self.quiet:
                print(waiting, file=sys.stderr, flush=True)


class _Remaining(Generic[T]):
    """Iterates over an iterator without calling its `__iter__` again, which may restart it."""

    def __init__(self, batches: Iterator[T]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        return next(self._batches)


class _Pass(Generic[T]):
    """A timed proxy of the loader's own iterator, with its length and attributes."""

    def __init__(self, theirs: Iterator[T], timed: Generator[T, None, None]) -> None:
        self._theirs, self._timed = theirs, timed
        self._ended = False

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        if self._ended:  # a program may go on after a batch that failed
            return next(self._theirs)
        try:
            return next(self._timed)
        except BaseException:
            self._ended = True
            raise

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_theirs":
            raise AttributeError(name)
        return getattr(self._theirs, name)

    def __len__(self) -> int:
        return len(self._theirs)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        self._timed.close()
        if isinstance(self._theirs, Generator):
            self._theirs.close()


class Watched(Generic[T], metaclass=ABCMeta):
    """A proxy of a loader, with its length and attributes. `passes` has a `Waiting` per pass."""

    def __init__(self, loader: Iterable[T], sync: Callable[[], object] | None, quiet: bool) -> None:
        timer = _Timer(sync, quiet)
        vars(self).update(_loader=loader, _timer=timer, passes=timer.passes)

    def __getattr__(self, name: str) -> Any:
        if "_loader" not in vars(self):  # while it is copied or unpickled
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._loader, name, value)

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return bool(self._loader)

    def __iter__(self) -> Iterator[T]:
        timer: _Timer = self._timer
        return timer.start(lambda: iter(self._loader))


class _WatchedWithState(Watched[T]):
    """A proxy with the methods for resuming, which trainers look for on the class itself."""

    def state_dict(self) -> Any:
        return self._loader.state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        self._loader.load_state_dict(state_dict)


def _watched_dataloader(kind: type, state: dict[str, Any], timer: _Timer) -> Any:
    """Return a timed DataLoader of a new subclass of `kind`, which shares the attributes `state`.

    Frameworks shard only a real DataLoader. Lightning makes a new loader of the same class, so the
    timer belongs to the class.
    """

    def iterate(self: Any) -> Iterator[Any]:
        return timer.start(lambda: kind.__iter__(self))  # type: ignore[attr-defined]

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _watched_dataloader, (kind, dict(self.__getstate__()), timer)

    members = {"__iter__": iterate, "__reduce_ex__": reduce, "passes": timer.passes}
    subclass = type(kind.__name__, (kind,), members | {"__module__": kind.__module__})
    Watched.register(subclass)
    watched: Any = object.__new__(subclass)
    object.__setattr__(watched, "__dict__", state)
    return watched


def _say_if_untimed(passes: list[Waiting], process: int) -> None:
    if not passes and os.getpid() == process:
        print(
            "dlexp: a watched DataLoader was never iterated in this process, so it was not timed. "
            "If a framework rebuilt it, as accelerator.prepare does, watch what that returns.",
            file=sys.stderr,
            flush=True,
        )


def watch(
    loader: Iterable[T], *, sync: Callable[[], object] | None = None, quiet: bool = False
) -> Watched[T]:
    """Wrap a loader, to print after each pass how long the loop waited for its batches.

    Use the returned object in place of the loader. Its `passes` has the figures of each pass.

    Args:
        loader: A DataLoader, or any other iterable of batches.
        sync: A function that waits for a device that works in the background. CUDA needs none,
            because it is timed on the GPU.
        quiet: Set it to print nothing.

    Example:
        loader = dlexp.watch(DataLoader(dataset, batch_size=64))
        for batch in loader:
            step(batch)
        print(loader.passes[-1].wait_share)
    """
    data = sys.modules.get("torch.utils.data")
    if data is None or not issubclass(type(loader), data.DataLoader):
        has_state = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        return (_WatchedWithState if has_state else Watched)(loader, sync, quiet)
    timer = _Timer(sync, quiet)
    watched: Watched[T] = _watched_dataloader(type(loader), vars(loader), timer)
    if not quiet:
        # The finaliser is on the class, because the class lives on in a rebuilt loader that is
        # still timed.
        weakref.finalize(type(watched), _say_if_untimed, timer.passes, os.getpid())
    return watched
