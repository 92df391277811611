"""How long does a real training loop wait for data?"""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Generic, TypeVar

T = TypeVar("T")
NEGLIGIBLE = 0.05


@dataclass
class Waiting:
    """One pass. Steps are the stretches between a batch's arrival and the next request."""

    clock: str
    batches: int = 0
    steps: int = 0
    first_batch_s: float = 0
    wait_s: float = 0
    """For all batches, the first included."""
    step_s: float = 0
    first_step_s: float = 0

    @property
    def wait_share(self) -> float | None:
        """Without the first batch and the first step, which start workers and compile."""
        wait, step = self.wait_s - self.first_batch_s, self.step_s - self.first_step_s
        return wait / (wait + step) if self.steps > 1 and wait + step else None

    @property
    def step_ms(self) -> float | None:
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
    """Marks are events in the stream, so a wait counts only as far as the GPU ran dry in it."""

    name = "GPU"

    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda

    def mark(self) -> Any:
        event = self._cuda.Event(enable_timing=True)
        event.record()
        return event

    def between(self, first: Any, second: Any, wait: bool) -> float | None:
        if wait:
            second.synchronize()
        return float(first.elapsed_time(second)) / 1000 if second.query() else None


class Watched(Generic[T]):
    """The loader, with its length and attributes. `passes` has a `Waiting` for each pass."""

    def __init__(self, loader: Iterable[T], sync: Callable[[], object] | None, quiet: bool) -> None:
        vars(self).update(_loader=loader, _sync=sync, _quiet=quiet, passes=[])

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
        cuda = sys.modules.get("torch.cuda")
        on_gpu = self._sync is None and cuda is not None and cuda.is_initialized()
        clock = _CudaClock(cuda) if on_gpu else _HostClock(self._sync)
        waiting, marks = Waiting(clock.name), deque([clock.mark()])
        self.passes.append(waiting)

        def count(wait: bool) -> None:
            """Stretches take turns: a wait, and then a step."""
            while (
                len(marks) > 1 and (seconds := clock.between(marks[0], marks[1], wait)) is not None
            ):
                marks.popleft()
                if waiting.batches == waiting.steps:
                    waiting.batches += 1
                    waiting.wait_s += seconds
                    if waiting.batches == 1:
                        waiting.first_batch_s = seconds
                else:
                    waiting.steps += 1
                    waiting.step_s += seconds
                    if waiting.steps == 1:
                        waiting.first_step_s = seconds

        try:
            for batch in self._loader:
                marks.append(clock.mark())
                yield batch
                marks.append(clock.mark())
                count(wait=False)
        finally:
            count(wait=True)
            if not self._quiet:
                print(waiting, file=sys.stderr, flush=True)


def watch(
    loader: Iterable[T], *, sync: Callable[[], object] | None = None, quiet: bool = False
) -> Watched[T]:
    """Wrap any iterable of batches. After each pass it says how long the loop waited for them.

    CUDA is timed on the GPU. For another device that works in the background, `sync` waits for it.
    """
    return Watched(loader, sync, quiet)
