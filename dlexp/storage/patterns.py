"""Expand globs and brace ranges in `dataset.path`, for every storage and dataset."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate

from braceexpand import braceexpand

from dlexp.errors import UsageError

_GLOB = re.compile(r"[*?]|\[.+\]")
_BRACES = re.compile(r"\{.*(,|\.\.)")
_BRACE_TOKEN = re.compile(r"\{[-\w]+\.\.[-\w.]+\}|[{,}]")
_MOST_NAMES, _MOST_GLOBS = 1_000_000, 10_000


def split(path: str, exists: Callable[[str], bool]) -> tuple[str, "Pattern | None"]:
    """Split a path into the folder to list and the pattern that selects keys in it, if any.

    Args:
        path: `dataset.path`.
        exists: Says whether a path exists. A component that exists as typed is taken literally,
            even if it contains `*`, `?`, brackets or braces.

    Example:
        folder, pattern = split("/data/train-{000..099}.tar", os.path.exists)
    """
    if "::" in path:  # a chained fsspec URL is never a pattern
        return path, None
    parts = path.rstrip("/").split("/")
    first = 3 if "://" in path else 0  # skip a URL's scheme, and its host or bucket
    for at in range(first, len(parts)):
        special = _GLOB.search(parts[at]) or _BRACES.search(parts[at])
        if special and not exists("/".join(parts[: at + 1])):
            folder = "/".join(parts[:at]) or ("/" if at else ".")
            return folder, Pattern("/".join(parts[at:]))
    return path, None


def _with_folders(key: str) -> Iterator[str]:
    """Yield the key's parent folders and then the key: `a`, `a/b` and `a/b/c` for `a/b/c`."""
    return accumulate(key.split("/"), lambda folder, name: f"{folder}/{name}")


def count_names(text: str) -> int:
    """Return how many names the braces in `text` expand to, without expanding them.

    Taking only the first names from braceexpand would not bound the work, because it builds the
    lists of nested braces before it yields anything.
    """
    # For each open brace, these count the names of its finished alternatives and of the current
    # one.
    finished, current = [0], [1]
    for token in _BRACE_TOKEN.findall(text):
        if token == "{":
            finished.append(0)
            current.append(1)
        elif token not in ",}":
            current[-1] *= _range_length(token)
        elif len(current) == 1:  # a comma or a closing brace outside all braces is literal
            continue
        elif token == ",":
            finished[-1] += current[-1]
            current[-1] = 1
        else:
            alternatives = finished.pop() + current.pop()
            current[-1] *= alternatives
    return max(map(sum, zip(finished, current, strict=True)))


def _range_length(token: str) -> int:
    if numbers := re.fullmatch(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\}", token):
        first, last, step = map(int, numbers.groups("1"))
        return abs(last - first) // max(step, 1) + 1
    return len(list(braceexpand(token, escape=False)))  # a range of letters, or no valid range


def _any_of(globs: Iterable[str]) -> re.Pattern[str]:
    """Return a regular expression that matches any of the globs."""
    from fsspec.utils import glob_translate

    return re.compile("|".join(map(glob_translate, globs)) or "(?!)")


class Pattern:
    """Selects keys as a shell selects paths. A matching folder selects everything inside it.

    Args:
        text: A glob relative to the listed folder. It may contain braces, as in `{a,b}/*.tar`.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        try:
            if count_names(text) > _MOST_NAMES:
                raise ValueError(f"it has over {_MOST_NAMES:,} names")
            expanded = list(braceexpand(text, escape=False))
            globs = [name for name in expanded if _GLOB.search(name)]
            if len(globs) > _MOST_GLOBS:
                raise ValueError(f"it has over {_MOST_GLOBS:,} globs")
            self._globs = _any_of(globs)
            self._glob_folders = _any_of({part for glob in globs for part in _with_folders(glob)})
        except (ValueError, re.error) as error:
            raise UsageError(f"Cannot use the pattern {text} of dataset.path: {error}.") from None
        self._names = dict.fromkeys(name for name in expanded if not _GLOB.search(name))
        self._name_folders = {part for name in self._names for part in _with_folders(name)}

    def matches(self, key: str) -> bool:
        return any(part in self._names or self._globs.match(part) for part in _with_folders(key))

    def may_enter(self, folder: str) -> bool:
        """Return whether anything in the folder can match, so that listing must enter it."""
        on_the_way = folder in self._name_folders or self._glob_folders.match(folder)
        return bool(on_the_way) or self.matches(folder)

    def absent(self, keys: Iterable[str]) -> list[str]:
        """Return the literal names in the pattern that match none of the keys or their folders."""
        if not self._names:
            return []
        there = {part for key in keys for part in _with_folders(key)}
        return [name for name in self._names if name not in there]
