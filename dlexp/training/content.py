"""Sample the content of a dataset's files, so that a state is refused for other data.

The listing has only names and sizes, and file times differ between faithful copies. So a few
pieces of the files are read and hashed. That costs the same for any size of dataset.
"""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from dlexp.contracts import UNKNOWN_LENGTH, Ranges, Read, Source, Store
from dlexp.errors import SampleError
from dlexp.runtime.memory import page_aligned
from dlexp.tally import Tally

_SAMPLES = 128
_READS_OF_A_SAMPLE = 4
_PIECES, _PIECE_BYTES = 128, 16_384
_UNLISTED_FILES = 16
"""A file whose size was never listed can only be read whole, so fewer of those are read."""
_THREADS = 16


class Content(NamedTuple):
    """Digests of a dataset's sampled pieces."""

    places: str
    """A digest of the pieces' keys and offsets. Two `digest`s are comparable only if this is equal.
    """
    digest: str


def spread(count: int, most: int) -> list[int]:
    """Return at most `most` positions below `count`, evenly spaced from the first to the last."""
    if count <= most:
        return list(range(count))
    return [at * (count - 1) // (most - 1) for at in range(most)]


def pieces_of(length: int, count: int) -> list[tuple[int, int]]:
    """Return the offset and length of `count` pieces of a range, or of all of a short range."""
    if length <= count * _PIECE_BYTES:
        return [(0, length)]
    room = length - _PIECE_BYTES
    return [(room * (2 * at + 1) // (2 * count), _PIECE_BYTES) for at in range(count)]


def sample_content(source: Source, blocks: Ranges, store: Store) -> Content:
    """Read pieces of samples from all over `blocks`, and return their digests."""
    pieces = _choose_pieces(source, blocks)
    pool = ThreadPoolExecutor(_THREADS, "dlexp-content")
    try:
        digests = b"".join(pool.map(partial(_digest_of, store), pieces))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    places = ascii([piece[:3] for piece in pieces]).encode()
    return Content(short_digest(places), short_digest(digests))


def short_digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=6).hexdigest()


def _choose_pieces(source: Source, blocks: Ranges) -> list[Read]:
    ends = (blocks.stops - blocks.starts).cumsum()
    rows = np.array(spread(int(ends[-1]), _SAMPLES))
    block = np.searchsorted(ends, rows, side="right")
    ranges: dict[tuple[str, int, int], None] = {}
    for sample in (blocks.stops[block] - (ends[block] - rows)).tolist():
        reads = source.reads(next(iter(source.split(sample, sample + 1))))
        for at in spread(len(reads), _READS_OF_A_SAMPLE):
            ranges[reads[at][:3]] = None
    unlisted = [Read(*one) for one in ranges if one[2] == UNKNOWN_LENGTH]
    pieces = [unlisted[at] for at in spread(len(unlisted), _UNLISTED_FILES)]
    for key, offset, length in ranges:
        if length > 0:
            own = pieces_of(length, max(_PIECES // len(ranges), 1))
            pieces += [Read(key, offset + start, size) for start, size in own]
    return pieces


def _digest_of(store: Store, piece: Read) -> bytes:
    try:
        if piece.length == UNKNOWN_LENGTH:
            data = store.read_whole(piece.key, page_aligned, Tally())
        else:
            data = store.read(piece)
    except SampleError:  # the loader reports it, or skips it
        return b"bad"
    return hashlib.blake2b(data, digest_size=16).digest()
