"""Recognise the masks, labels and lengths that are saved beside files of token ids."""

import posixpath
import re
from collections.abc import Collection


def _words(pattern: str) -> re.Pattern[str]:
    """Compile a pattern that matches only whole words. Its underscores match any separator."""
    return re.compile(f"(?<![a-z])(?:{pattern.replace('_', '[-_. ]?')})(?![a-z])")


_NEVER_TOKENS = _words(
    "(attention|attn|loss|labels?|pad|padding|tokens?|input|completion|assistant)_masks?"
    "|(position|token_type|segment)_ids|cu_seqlens"
)
_MAYBE_TOKENS = _words(
    "masks?|labels?(_ids)?|targets?(_ids)?|positions|idx|index"
    "|((seq|sequence|doc|document)_)?(lengths?|lens?|offsets?|sizes|starts|ends|boundaries)"
)
_TOKENS = _words("(input|token)_ids|inputs?|tokens?|ids|text|data")


def _rest(key: str) -> str:
    """Return what is left of a key without its ending and the words that say what it holds."""
    rest = posixpath.splitext(key.lower())[0]
    for words in (_NEVER_TOKENS, _MAYBE_TOKENS, _TOKENS):
        rest = words.sub("", rest)
    return re.sub(r"[\W_]", "", rest)


def find_companions(keys: Collection[str]) -> set[str]:
    """Return the keys of files that describe tokens, or an empty set if all files are such.

    A word such as `labels` may also name a corpus, as in drug_labels.bin. It counts only if it is
    the whole name, or if a file of tokens has the rest of the name.

    Args:
        keys: The files that have an ending of token files.

    Example:
        find_companions(["a_input_ids.npy", "a_labels.npy"])  # {"a_labels.npy"}
    """
    found = {key for key in keys if _NEVER_TOKENS.search(key.lower())}
    if maybe := {key for key in keys if _MAYBE_TOKENS.search(key.lower())}:
        rests = {_rest(key) for key in keys if key not in found and key not in maybe}
        for key in maybe:
            name = posixpath.splitext(posixpath.basename(key.lower()))[0]
            if _rest(key) in rests or _MAYBE_TOKENS.fullmatch(name):
                found.add(key)
    return found if len(found) < len(keys) else set()
