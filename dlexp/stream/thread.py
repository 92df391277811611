"""Run the stream stages in a thread, so that the trainer does not wait for them."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing

from dlexp.contracts import Batch, Piece
from dlexp.runtime.lookahead import produced
from dlexp.tally import Tally
from dlexp.tally.profiling import sampled

_HANDFUL = 64  # batches; handing over each one alone would cost more than making it


def in_thread(
    pieces: Callable[[Tally], Iterable[Piece]],
    stages: Callable[[Iterable[Piece], Tally], Iterator[Batch]],
    depth: int,
    interrupt: Callable[[], float],
    total: Tally,
    profile: bool,
) -> Generator[Batch, None, None]:
    """Yield the batches of `stages`, which a thread runs at most `depth` handfuls ahead.

    The thread has its own tally. Its notices and skipped samples reach `total` with each handful,
    and its other counts at the end. `interrupt` must end the thread's wait for the next piece, and
    return how many seconds to wait for the thread.
    """
    tally, finished = Tally(), False

    def assemble(put: Callable[[tuple[list[Batch], Tally | None]], None]) -> None:
        nonlocal finished
        handful: list[Batch] = []

        def hand_over() -> None:
            if handful:
                backwards = handful[::-1]
                handful.clear()
                has_remarks = tally.skipped or tally.notices
                put((backwards, tally.take_remarks() if has_remarks else None))

        def paced() -> Iterator[Piece]:
            for piece in pieces(tally):
                yield piece
                del piece
                hand_over()  # the trainer should not wait while the next piece is loaded

        try:
            with sampled(profile, "assembling thread", tally):
                for batch in stages(paced(), tally):
                    handful.append(batch)
                    del batch
                    if len(handful) == _HANDFUL:
                        hand_over()
        finally:
            finished = True
            hand_over()  # an error is raised after the batches that came before it

    try:
        with closing(produced(assemble, depth, "dlexp-assemble", interrupt=interrupt)) as handfuls:
            for backwards, remarks in handfuls:
                if remarks is not None:
                    total.add(remarks)
                while backwards:  # popped, so that only the trainer refers to a batch
                    yield backwards.pop()
    finally:
        if finished:
            total.add(tally)
