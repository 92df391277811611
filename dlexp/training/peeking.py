"""Tell from the calling code whether an iterator is taken only for `next(iter(batches))`.

An iterator cannot tell that peek from a loop that trains on one batch and breaks, since both ask
for one batch and drop it. Yet a state that is saved after the loop must count its batch, and one
that is saved after the peek must not. Only the calling expression differs.
"""

import dis
from functools import lru_cache
from types import CodeType, FrameType

from dlexp.training.progress import Use


def use_in(frame: FrameType) -> Use:
    """Return how the code that is running in `frame` uses the iterator that it is asking for."""
    return _use_at(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=256)
def _use_at(code: CodeType, offset: int) -> Use:
    done = [one for one in dis.get_instructions(code) if one.offset <= offset]
    if "CALL" not in done[-1].opname:
        return "loop"
    # A call's source text starts with the name of its function, which was loaded earlier.
    start = _start(done[-1])
    loads = [one for one in done if one.opname.startswith("LOAD_")]
    for at in range(len(loads) - 1, 0, -1):
        if _start(loads[at]) == start and loads[at].argval == "iter":
            return "peek" if loads[at - 1].argval == "next" else "iter"
    return "loop"


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    place = instruction.positions
    return (place.lineno, place.col_offset) if place else (None, None)
