"""Hash counters into dlexp's own random draws. Python, numba and Triton run this one source."""

GOLDEN = 0x61C88647
"""The step between the counters of successive draws: 2**32 over the golden ratio squared."""


def scramble(x: int) -> int:
    """Mix the low 32 bits of an integer into 32 others, one to one.

    A draw is the hash of a counter, so that any thread or device makes the same one.
    """
    x &= 0xFFFFFFFF
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & 0xFFFFFFFF
    x = ((x ^ (x >> 15)) * 0x735A2D97) & 0xFFFFFFFF
    return x ^ (x >> 15)
