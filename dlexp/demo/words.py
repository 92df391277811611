"""Generate text from a large made-up vocabulary.

Tokenizers cache words, so text that repeats a few would make them look faster than they are.
"""

from functools import cache

import numpy as np

_LETTERS = "etaoinshrdlcumwfgypbvkjxqz"
_WORDS = 200_000


@cache
def _vocabulary() -> tuple[list[str], np.ndarray]:
    """Return the words, and their cumulative probabilities by Zipf's law.

    Frequent words come first, and are the shortest.
    """
    rng = np.random.default_rng(0)
    lengths = (1.5 + 0.55 * np.log(np.arange(1, _WORDS + 1)) + rng.random(_WORDS) * 2).astype(int)
    chances = 0.86 ** np.arange(len(_LETTERS))
    text = "".join(rng.choice(list(_LETTERS), lengths.sum(), p=chances / chances.sum()))
    words = [
        text[end - length : end] for end, length in zip(lengths.cumsum(), lengths, strict=True)
    ]
    weights = (1 / np.arange(3, _WORDS + 3)).cumsum()
    return words, weights / weights[-1]


def sentence(rng: np.random.Generator, count: int) -> str:
    """Return `count` random words, with a comma or a full stop now and then."""
    words, chances = _vocabulary()
    marks = rng.choice(["", ",", "."], count, p=[0.88, 0.06, 0.06]).tolist()
    picks = chances.searchsorted(rng.random(count)).tolist()
    return " ".join(words[pick] + mark for pick, mark in zip(picks, marks, strict=True))
