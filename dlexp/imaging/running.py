"""Run programs from Python. Any thread may call these functions."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import numpy as np

from dlexp.imaging import codes, png, program
from dlexp.imaging.sources import Source, address_of
from dlexp.index import Array

_SCRATCH_BYTES = 320_000_000  # for 50 megapixels; only the part that files have needed is resident
_idle: deque[Array] = deque()


def run(numbers: Sequence[float] | Array, sources: Iterable[Source]) -> None:
    """Run a program of these sources. A file that the kernels decline goes to its opener."""
    instructions = np.asarray(numbers, np.float64)
    try:
        scratch = _idle.pop()
    except IndexError:
        scratch = np.empty(_SCRATCH_BYTES, np.uint8)
    try:
        while (at := program.execute(instructions, scratch, png.libdeflate())) >= 0:
            instructions = instructions[at:]
            file = next(s for s in sources if s.instruction[4] == instructions[codes.HEAD])
            assert file.opener and file.data is not None
            decoded = Source.of_pixels(file.opener.pixels(file.data))
            assert (decoded.width, decoded.height) == (file.width, file.height)
            instructions[: len(decoded.instruction)] = decoded.instruction
    finally:
        _idle.append(scratch)


def in_groups(sources: Iterable[Source]) -> Iterator[list[Source]]:
    """Yield the sources for one program each, so that only one decoded file is ever held."""
    group = []
    for source in sources:
        group.append(source)
        if source.data is not None and not source.is_encoded:
            yield group
            group = []
    if group:
        yield group


def planes_of(source: Source) -> Array:
    """Return the whole picture, in memory of its own."""
    out = np.empty((3, source.height, source.width), np.uint8)
    store = (codes.HEAD + 5, codes.STORE, 0, 0, address_of(out), 3, 0, 1, 0)
    run([*source.instruction, *store], [source])
    return out


@cache
def compile_kernels() -> None:
    """Compile the kernels, or load them from numba's cache on disk."""
    program.measure(np.zeros((0, 2), np.int64), png.libdeflate())
    planes_of(Source.of_pixels(np.zeros((1, 1), np.uint8)))
