"""Group a folder's files into samples by their names."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from dlexp.errors import UsageError
from dlexp.fields.naming import MEDIA_KINDS, kind_by_extension
from dlexp.fields.picture_names import kind_by_name

Sample = tuple[str, list[str]]
"""A sample's name, and the ending of each of its files, as in `("a", ["jpg", "txt"])`."""
LAST_ENDING = re.compile(r"\.([^./]+(\.(gz|zstd?|xz|bz2))?)$", re.IGNORECASE)
_NAMES_LOOKED_AT = 6


def key_of(name: str, ending: str) -> str:
    """Return the key of a sample's file. The ending may be a pattern such as `masks/*.png`."""
    return ending.replace("*", name) if "*" in ending else f"{name}.{ending}"


def by_endings(
    keys: list[str], are_chosen: bool, is_photograph: Callable[[str], bool]
) -> list[Sample]:
    """Group files that differ only in their endings into samples, sorted by name.

    Files without an ending belong to no sample.

    Args:
        keys: The files, as in `by_endings(["a.jpg", "a.txt"], False, is_photograph)`.
        are_chosen: Whether `dataset.fields` says which of a sample's images to use.
        is_photograph: Given a key, says by its content whether it is a photograph, and no mask.
    """
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for key, ending in zip(keys, _endings(keys), strict=True):
        if ending:
            groups[key[: -len(ending) - 1]].append(ending)
    rivals = set() if are_chosen else _rival_endings(list(groups.values()))
    if not are_chosen:
        rivals |= _endings_of_namesakes(groups, is_photograph)
    return [(name, own) for name in sorted(groups) for own in _split(groups[name], rivals)]


def _endings(keys: list[str]) -> Iterator[str]:
    """Yield each key's ending, which is the part of the name that says which field it holds.

    That is usually the last extension. A longer ending, such as `seg.png` in a.seg.png, is used if
    most samples have it, or if it names a mask and a file such as a.jpg lies beside it.
    """
    long = [key.rpartition("/")[2].partition(".")[2] for key in keys]
    names = len({key.removesuffix(ending) for key, ending in zip(keys, long, strict=True)})
    counts, shorter = Counter(long), _two_part_endings(keys, long)
    for key, ending in zip(keys, long, strict=True):
        is_usual = counts[ending] > max(names / 2, 1) and not ending.partition(".")[0].isdigit()
        found = None if is_usual else LAST_ENDING.search(key)
        yield shorter.get(key, found[1]) if found else ending


def _two_part_endings(keys: list[str], long: list[str]) -> dict[str, str]:
    """Return two-part endings by key, such as `seg.png` for v1.2.seg.png beside v1.2.jpg."""
    dotted = [key for key, ending in zip(keys, long, strict=True) if "." in ending]
    stems = {key.rpartition(".")[0] for key in keys} if dotted else set()
    endings = {}
    for key in dotted:
        stem, part, last = key.rsplit(".", 2)
        if stem in stems and not part.isdigit():
            endings[key] = f"{part}.{last}"
    counts, half = Counter(endings.values()), max((len(stems) - len(endings)) / 2, 1)
    return {key: end for key, end in endings.items() if counts[end] > half or kind_by_name(end)}


def _rival_endings(groups: list[list[str]]) -> set[str]:
    """Return the endings that are alternatives for one field, as jpg and png may be.

    Each of them is the only image, or the only clip, of some sample.
    """
    alone: defaultdict[str, set[str]] = defaultdict(set)
    for stored in set(map(tuple, groups)):
        endings = list({ending.lower() for ending in stored})
        kinds = [kind_by_extension(ending) for ending in endings]
        for ending, kind in zip(endings, kinds, strict=True):
            if kind in MEDIA_KINDS and kinds.count(kind) == 1 and "." not in ending:
                alone[kind].add(ending)
    return {ending for endings in alone.values() if len(endings) > 1 for ending in endings}


def are_pictures(endings: Sequence[str]) -> bool:
    """Return whether these are several endings of pictures, none of them as long as `seg.png`."""
    lower = set(map(str.lower, endings))
    return len(lower) > 1 and all("." not in e and kind_by_extension(e) == "image" for e in lower)


def _endings_of_namesakes(
    groups: dict[str, list[str]], is_photograph: Callable[[str], bool]
) -> set[str]:
    """Return the endings of photographs that share a name by chance, as 1.jpg and 1.png may.

    That is so if under half of the names are shared, and the first few such files hold no mask.
    """
    shapes = set(filter(are_pictures, set(map(tuple, groups.values()))))
    shared = [name for name, own in groups.items() if tuple(own) in shapes] if shapes else []
    if 2 * len(shared) >= len(groups):
        return set()
    looked_at = (key_of(name, e) for name in shared[:_NAMES_LOOKED_AT] for e in groups[name])
    if not all(map(is_photograph, looked_at)):
        return set()
    return {ending.lower() for shape in shapes for ending in shape}


def _split(endings: list[str], rivals: set[str]) -> list[list[str]]:
    """Split files of one name into several samples if they compete for the same field.

    That is so for a.jpg and a.JPG, and for two endings in `rivals`. Each resulting sample gets the
    files that do not compete, such as a.txt.
    """
    if len(endings) == 1 or (not rivals and len({*map(str.lower, endings)}) == len(endings)):
        return [endings]
    by_field: defaultdict[str, list[str]] = defaultdict(list)
    for ending in endings:
        lower = ending.lower()
        by_field[f"/{kind_by_extension(lower)}" if lower in rivals else lower].append(ending)
    count = max(map(len, by_field.values()))
    return [[own[min(n, len(own) - 1)] for own in by_field.values()] for n in range(count)]


def by_patterns(keys: list[str], sources: Sequence[str]) -> list[Sample]:
    """Return the samples for sources such as `images/*.jpg`, whose `*` is the sample's name.

    A file that fits several, as a_mask.png fits `*.png` and `*_mask.png`, belongs to the longest.
    """
    patterns = []
    for source in sorted(sources, key=len, reverse=True):
        if source.count("*") != 1:
            raise UsageError(
                f"If a source in dataset.fields has a *, each needs exactly one, and {source} has "
                "not. Write them like images/*.jpg or *_mask.png."
            )
        before, after = map(re.escape, source.split("*"))
        patterns.append(re.compile(f"({before})(.+)({after})", re.IGNORECASE | re.DOTALL))
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for key in keys:
        if found := next(filter(None, (pattern.fullmatch(key) for pattern in patterns)), None):
            groups[found[2]].append(f"{found[1]}*{found[3]}")
    return sorted(groups.items())
