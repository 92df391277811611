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
    instructions = list(dis.get_instructions(code))
    done = [one for one in instructions if one.offset <= offset]
    if "CALL" in done[-1].opname:
        function, outer = _called(done)
        if function == "iter":
            return "peek" if outer == "next" else "iter"
        if outer == "next":  # as in next(enumerate(batches))
            return "once"
    return "once" if _always_leaves(instructions[len(done) :]) else "loop"


def _called(done: list[dis.Instruction]) -> tuple[object, object]:
    """Return the name of the function that the last instruction calls, and the name loaded before.

    For the inner call of `next(iter(batches))`, those are "iter" and "next".
    """
    start = _start(done[-1])
    loads = [one for one in done if one.opname.startswith("LOAD_")]
    for at in reversed(range(len(loads))):
        if _start(loads[at]) == start:
            return loads[at].argval, loads[at - 1].argval if at else None
    return None, None


def _always_leaves(rest: list[dis.Instruction]) -> bool:
    """Return whether a `for` loop begins here whose body always ends in `break` or `return`."""
    for at, one in enumerate(rest):
        if one.opname == "FOR_ITER":
            jumps = (later for later in rest[at:] if "JUMP_BACKWARD" in later.opname)
            return not any(rest[0].offset <= jump.argval <= one.offset for jump in jumps)
        if not any(part in one.opname for part in ("LOAD_", "CALL", "KW_", "GET_ITER", "EXTENDED")):
            return False
    return False


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    place = instruction.positions
    return (place.lineno, place.col_offset) if place else (None, None)
