"""Shuffle, join and cut rows in a thread, so that the trainer does not wait for that."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing

from dlexp.contracts import Batch, Piece, Work
from dlexp.loaders.batcher import with_streams
from dlexp.loaders.pipeline.threads import JOIN_S
from dlexp.runtime.lookahead import produced
from dlexp.tally import Tally
from dlexp.tally.profiling import sampled

_HANDFUL = 64  # batches; handing over each alone would cost more than making it


def assembled(
    pieces: Iterator[Piece],
    cut: Callable[[Iterator[Piece], Tally], Iterator[Batch]],
    work: Work,
    depth: int,
    interrupt: Callable[[], None],
    total: Tally,
    epoch: int,
    tally: Tally,
) -> Generator[Batch, None, None]:
    """Yield `cut(pieces)`, which a thread runs at most `depth` handfuls of batches ahead.

    `interrupt` must end that thread's wait for the next piece. `tally` is that thread's own, to
    which `pieces` may add. Its remarks reach `total` with each handful, and the rest at the end.
    """
    finished: list[Tally] = []

    def assemble(put: Callable[[tuple[list[Batch], Tally]], None]) -> None:
        handful: list[Batch] = []

        def hand_over() -> None:
            if handful:
                backwards = handful[::-1]
                handful.clear()
                put((backwards, tally.take_remarks()))

        def paced() -> Iterator[Piece]:
            for piece in with_streams(pieces, work, tally, epoch):
                yield piece
                del piece
                hand_over()  # before waiting for the next

        try:
            with sampled(work.profile, "assembling thread", tally):
                for batch in cut(paced(), tally):
                    handful.append(batch)
                    del batch
                    if len(handful) == _HANDFUL:
                        hand_over()
        finally:
            finished.append(tally)
            hand_over()  # an error comes after the batches before it

    def wake() -> float:
        interrupt()
        return JOIN_S

    try:
        with closing(produced(assemble, depth, "dlexp-assemble", interrupt=wake)) as handfuls:
            for backwards, remarks in handfuls:
                total.add(remarks)
                while backwards:  # popped, so that only the trainer refers to a batch
                    yield backwards.pop()
    finally:
        if finished:
            total.add(tally)
