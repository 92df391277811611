"""Tell from file names that masks would be read as photographs, each as a sample of its own.

A word such as `mask` is not enough, since it also names classes. Equal file names are not enough
either, since each class may have a 0.jpg. A mask needs a photograph of its own name, and one more
sign that the two belong together. Where no name has such a word, a few pictures are looked at.
"""

import posixpath
import random
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from os.path import commonprefix
from typing import IO, Literal, NamedTuple

from dlexp.doubts import doubt
from dlexp.errors import SampleError
from dlexp.fields.picture_names import PHOTO_NAME, kind_by_name
from dlexp.formats.splits import splits_named_by

Source = Literal["records", "images", "tar"]
"""Where the pictures are listed: in a folder by `dataset=records` or `dataset=images`, or a tar."""
_FRAGMENTS = (
    "mask",
    "seg",
    "trimap",
    "panoptic",
    "depth",
    "disparity",
    "ann",
    "label",
    "gt",
    "semantic",
    "matte",
    "alpha",
    "truth",
)
"""Each name of a mask has one of these, so that most datasets are ruled out by a quick search."""
_MORE_WORDS = re.compile(
    r"ground.?truth|annot|(?<![a-z])(annos?|anns?|labell?ed|labelids|gtfine)(?![a-z])", re.I
)
_JOINED_SPLIT = re.compile(r"(train(?:ing)?|val(?:id)?|test)(?=annot|label|mask|gt|seg)", re.I)
_PHOTO_WORD = r"(?:leftimg8bit|images?|imgs?|rgb|sat|inputs?|frames?|raw|originals?)"
_PHOTO_FOLDER = re.compile(rf"(?<![a-z]){_PHOTO_WORD}(?![a-z])|images|stills", re.I)
_PHOTO_STEM = re.compile(rf"({_PHOTO_WORD}[_-]?(?=\d))?(.*?)([_.-]{_PHOTO_WORD})?", re.I | re.S)
_MASK_PREFIX = re.compile(r"[A-Za-z]+[_-]?(?=\d)")
_JPEG = (".jpg", ".jpeg")
_EXAMINED = 100
_FOLDERS_OPENED, _PAIRS_OPENED = 4, 4
MOST_MASK_COLOURS = 64
Opener = Callable[[str], IO[bytes]]


class _Name(NamedTuple):
    """A picture's key, cut around the part that a photograph and its mask have in common."""

    folders: tuple[str, ...]
    before: str
    core: str
    after: str
    ending: str

    def pattern(self, shared: int) -> str:
        """Return a source for `dataset.fields`. Its `*` covers the last `shared` folders too."""
        folders = self.folders[: len(self.folders) - shared]
        return "/".join([*folders, f"{self.before}*{self.after}{self.ending}"])


class _Pair(NamedTuple):
    photo: str
    mask: str
    kind: str


def unpaired_masks(
    keys: Iterable[str], source: Source, open_file: Opener | None = None
) -> list[str]:
    """Return a doubt (see `dlexp.doubts`) if some of the pictures are masks of the others.

    Args:
        keys: The pictures that are read as photographs, each as one sample.
        source: Where they are listed, which decides the advice.
        open_file: Opens a picture by its key. Without it, only the names count.

    Example:
        notes += unpaired_masks(["images/0.jpg", "masks/0.png"], "records")
    """
    keys = list(keys)
    notes = _by_names(keys, source)
    if not notes and open_file and (pair := _by_content(keys, open_file)):
        return [doubt("masks", _advice(Counter([pair]), source))]
    return notes


def _by_content(keys: list[str], open_file: Opener) -> _Pair | None:
    """Return the patterns of a folder of JPEGs, and of a folder of their masks as PNG files."""
    stems: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    if any(key.endswith((".png", ".PNG")) for key in keys):
        for key in keys:
            slash, dot = key.rfind("/") + 1, key.rfind(".")
            stems[key[:slash], key[dot:]].append(key[slash:dot])
    photos = {frozenset(own): place for place, own in stems.items() if place[1].lower() in _JPEG}
    opened = 0
    for (folder, ending), own in stems.items():
        if ending.lower() != ".png" or not (place := photos.get(frozenset(own))):
            continue
        if place[0] == folder or (opened := opened + 1) > _FOLDERS_OPENED:
            continue
        some = own[:: max(len(own) // _PAIRS_OPENED, 1)][:_PAIRS_OPENED]
        pairs = [(place[0] + stem + place[1], folder + stem + ending) for stem in some]
        if _are_masks(pairs, open_file):
            photo, mask = (next(_as_photo(key)) for key in pairs[0])
            shared = _common(photo.folders[::-1], mask.folders[::-1])
            return _Pair(photo.pattern(shared), mask.pattern(shared), "mask")
    return None


def _are_masks(pairs: list[tuple[str, str]], open_file: Opener) -> bool:
    """Return whether each PNG has its JPEG's size and few colours, and not all are blank."""
    from PIL import Image

    most = 0
    for photo_key, mask_key in pairs:
        try:
            with open_file(photo_key) as photo, open_file(mask_key) as mask:
                picture: Image.Image = Image.open(mask, formats=("PNG",))
                if picture.size != Image.open(photo, formats=("JPEG",)).size:
                    return False
                if picture.mode.startswith("I"):  # `getcolors` cannot count 16-bit values.
                    picture = picture.convert("I")
                colours = picture.getcolors(MOST_MASK_COLOURS)
        except (OSError, SyntaxError, ValueError, SampleError, Image.DecompressionBombError):
            return False  # A bad file is reported later, when an epoch reads it.
        if not colours or 4 * len(colours) > picture.width * picture.height:  # A tiny photograph.
            return False
        most = max(most, len(colours))
    return most > 1


def _by_names(keys: list[str], source: Source) -> list[str]:
    text = "\n".join(keys).lower()
    if not (fragments := [fragment for fragment in _FRAGMENTS if fragment in text]):
        return []
    suspects = list(filter(re.compile("|".join(fragments), re.I).search, keys))
    suspects = random.Random(0).sample(suspects, min(len(suspects), _EXAMINED))
    if pairs := _pairs(keys, suspects):
        return [doubt("masks", _advice(pairs, source))]
    return _beside_a_folder_of_photographs(keys, source)


def _kind(name: str) -> str | None:
    return kind_by_name(_apart(name), loosely=True) or (
        "mask" if _MORE_WORDS.search(name) else None
    )


def _apart(name: str) -> str:
    """Return the name with a space after a split's word, as in `train annot`."""
    return _JOINED_SPLIT.sub(r"\1 ", name)


def _parts(key: str) -> tuple[tuple[str, ...], str, str]:
    *folders, file = key.split("/")
    stem, ending = posixpath.splitext(file)
    return tuple(folders), stem, ending


def _as_mask(key: str) -> Iterator[_Name]:
    """Yield each way to cut a mask's name, such as `a` and `_gtFine_labelIds`."""
    folders, stem, ending = _parts(key)
    yield _Name(folders, "", stem, "", ending)
    for cut in re.finditer(r"(?<=.)[_. -](?=[A-Za-z])", stem):
        yield _Name(folders, "", stem[: cut.start()], stem[cut.start() :], ending)
    if (prefix := _MASK_PREFIX.match(stem)) and _kind(prefix[0]):
        yield _Name(folders, prefix[0], stem[prefix.end() :], "", ending)


def _as_photo(key: str) -> Iterator[_Name]:
    """Yield a photograph's name whole, and also without a word such as `_leftImg8bit`."""
    folders, stem, ending = _parts(key)
    yield _Name(folders, "", stem, "", ending)
    if (found := _PHOTO_STEM.fullmatch(stem)) and found[2] != stem:
        yield _Name(folders, found[1] or "", found[2], found[3] or "", ending)


def _pairs(keys: list[str], suspects: list[str]) -> Counter[_Pair]:
    """Return how many of the suspects each pair of patterns joins with a photograph."""
    masks = [name for key in suspects if _kind(key) for name in _as_mask(key)]
    if not (cores := {mask.core for mask in masks}):
        return Counter()
    photos: defaultdict[str, list[_Name]] = defaultdict(list)
    for key in keys:
        stem = key[key.rfind("/") + 1 : key.rfind(".")]
        if stem in cores or _PHOTO_FOLDER.search(stem):
            for name in _as_photo(key):
                photos[name.core].append(name)
    pairs: Counter[_Pair] = Counter()
    for mask in masks:
        others = [photo for photo in photos[mask.core] if photo != mask]
        # Where folders reuse file names, as the frames of videos do, the nearest ones are tried.
        others.sort(key=lambda photo: -len(set(photo.folders) & set(mask.folders)))
        if pair := next(filter(None, (_pair(photo, mask) for photo in others[:8])), None):
            pairs[pair] += 1
    return pairs


def _common(ours: tuple[str, ...], theirs: tuple[str, ...]) -> int:
    return len(commonprefix([ours, theirs]))  # noqa: RUF071 (it compares whole names)


def _pair(photo: _Name, mask: _Name) -> _Pair | None:
    """Return the patterns of two pictures with one core, if the second is a mask of the first."""
    shared = _common(photo.folders[::-1], mask.folders[::-1])
    ours, theirs = (name.folders[: len(name.folders) - shared] for name in (photo, mask))
    above = _common(ours, theirs)
    photo_folder, mask_folder = "/".join(ours[above:]), "/".join(theirs[above:])
    named = _kind(f"{mask.before} {mask.after}")
    if not (kind := named or _kind(mask_folder)):
        return None
    if _kind(f"{photo_folder} {photo.before} {photo.after}"):
        return None  # These are classes, such as mask and no_mask.
    photo_splits, mask_splits = splits_named_by(photo_folder), splits_named_by(_apart(mask_folder))
    if not mask_splits <= photo_splits:
        return None
    is_lossless = mask.ending.lower() not in _JPEG
    signs = (
        named and photo.folders == mask.folders,
        named and is_lossless and _kind(mask_folder) is not None,
        _PHOTO_FOLDER.search(photo_folder) or PHOTO_NAME.fullmatch(photo_folder),
        mask_splits,
        is_lossless and photo.ending.lower() in _JPEG and mask_folder.lower() != "mask",
    )
    if not any(signs):
        return None
    if photo.before or mask.before:
        shared = 0
    return _Pair(photo.pattern(shared), mask.pattern(shared), kind)


def _advice(pairs: Counter[_Pair], source: Source) -> str:
    def rank(pair: _Pair) -> tuple[bool, bool, bool, int, _Pair]:
        """Prefer the training split, and masks of class numbers to other maps."""
        has_classes = re.search(r"labelids|class", pair.mask, re.I)
        is_training = "train" in splits_named_by(pair.photo)
        return not is_training, pair.kind != "mask", not has_classes, -pairs[pair], pair

    photo, mask, kind = min(pairs, key=rank)
    shown = (
        f"The files {mask} seem to belong to {photo}, but each would be a photograph of its own."
    )
    if source == "tar":  # `tar -x` drops a leading "./".
        photo, mask = photo.removeprefix("./"), mask.removeprefix("./")
    words = [f"dataset.fields.image={photo}", f"dataset.fields.{kind}={mask}:{kind}"]
    if source != "records":
        words.insert(0, "dataset=records")
    first = "unpack the tar, give its folder as dataset.path, and " if source == "tar" else ""
    more = ""
    if len({pair.photo for pair in pairs}) > 1:
        more = " Other pictures have masks too, and these two patterns leave them out."
    return f"{shown}{more} To pair them, {first}set {shlex.join(words)}."


def _beside_a_folder_of_photographs(keys: list[str], source: Source) -> list[str]:
    """Return a doubt on masks/ beside images/, for files whose names do not pair them."""
    children: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)
    for folder in {key.rpartition("/")[0] for key in keys}:
        parts = tuple(folder.split("/"))
        for at, part in enumerate(parts):
            children[parts[:at]].add(part)
    for _, names in sorted(children.items()):
        photos, masks = sorted(filter(PHOTO_NAME.fullmatch, names)), sorted(filter(_kind, names))
        if photos and masks and 2 * (len(photos) + len(masks)) > len(names):
            first = "unpack the tar, and " if source == "tar" else ""
            text = (
                f"{masks[0]}/ beside {photos[0]}/ seems to hold masks, but each would be a "
                f"photograph of its own. To leave them out, {first}end dataset.path in "
                f"/**/{photos[0]}."
            )
            return [doubt("masks", text)]
    return []
