"""Group a tar's members into samples, by pairing each image with the label of its name."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from dlexp.formats.notes import LeftOut
from dlexp.formats.tar import headers
from dlexp.formats.tar.entries import Entry
from dlexp.formats.tar.headers import Member

Pictures = Literal["auto", "first", "all"]
_NEAR = 1 << 20  # A label more bytes than this from its image is read only during listing.


class BadMember(Exception):
    """A member makes an intact tar unusable. The caller adds the tar's name to the message."""


@dataclass
class Shard:
    """The samples of one tar, and the names of odd members, to tell the user about."""

    members: list[Member] = field(default_factory=list)
    class_names: dict[int, str] = field(default_factory=dict)
    """The class of each sample whose `.cls` holds a name, by its position in `members`."""
    others: LeftOut = field(default_factory=LeftOut)
    passed_over: list[str] = field(default_factory=list)
    """Images that are left out, because an earlier image has the same WebDataset key."""
    split_up: list[str] = field(default_factory=list)
    """Images that share a key, but that `dataset.pictures=auto` made separate samples."""
    repeated: list[str] = field(default_factory=list)
    spare_labels: list[str] = field(default_factory=list)
    """The `.cls` members that label no image."""
    misfit: bool = False
    """Whether the shard has an `.index.json` that does not describe it."""


def _key(name: str) -> str:
    """Return WebDataset's key: the path up to the first dot of the file's name."""
    folder, base = posixpath.split(posixpath.normpath(name))
    return posixpath.join(folder, base.partition(".")[0])


def _stem(entry: Entry) -> str:
    return posixpath.splitext(posixpath.basename(entry.name))[0]


def by_key(entries: list[Entry], shard: Shard) -> Iterator[list[Entry]]:
    """Yield the members of each key, wherever they lie. A repeated name starts a new group."""
    groups: dict[str, dict[str, Entry]] = {}
    for entry in entries:
        key, name = _key(entry.name), posixpath.basename(entry.name)
        if name in groups.setdefault(key, {}):
            shard.repeated.append(entry.name)
            yield list(groups[key].values())
            groups[key] = {}
        groups[key][name] = entry
    for group in groups.values():
        yield list(group.values())


def _each_is_a_sample(pictures: list[Entry], labels: dict[str, Entry]) -> bool:
    """Return True for `cat.0.jpg` and `cat.1.jpg`, and False for `s.rgb.jpg` and `s.depth.png`."""
    stems = [_stem(picture) for picture in pictures]
    if len(set(stems)) < len(stems):
        return False
    if labels:
        return len(labels.keys() & stems) > 1
    return all(re.search(r"\..*\d", stem) for stem in stems)


def pair_up(entries: list[Entry], extensions: tuple[str, ...], pictures: Pictures) -> Shard:
    """Return the samples of a tar's entries, in the order of their pictures."""
    shard, pairs = Shard(), []
    for group in by_key(entries, shard):
        found, labels = [], {}
        for entry in group:
            name = entry.name.lower()
            if not name.endswith((".cls", *extensions)):
                shard.others.add(entry.name)
            elif not entry.has_bytes:
                raise BadMember(
                    f"{entry.name} is a link, or sparse. Make the tar with --dereference and "
                    "--hard-dereference, and without --sparse"
                )
            elif name.endswith(".cls"):
                labels[_stem(entry)] = entry
            else:
                found.append(entry)
        if len(found) > 1 and pictures == "auto" and _each_is_a_sample(found, labels):
            shard.split_up += [entry.name for entry in found]
        elif pictures != "all":
            shard.passed_over += [entry.name for entry in found[1:]]
            del found[1:]
        # A label that is named after one picture does not label the others.
        stems = {_stem(entry) for entry in found}
        shared = next(
            (e for stem, e in labels.items() if stem not in stems or "." not in stem), None
        )
        own = [(picture, labels.get(_stem(picture), shared)) for picture in found]
        used = {label for _, label in own}
        shard.spare_labels += [label.name for label in labels.values() if label not in used]
        pairs += own
    for picture, label in sorted(pairs, key=lambda pair: pair[0].offset):
        _add(shard, picture, label)
    return shard


def _add(shard: Shard, picture: Entry, label: Entry | None) -> None:
    number, label_offset, label_name = -1, -1, b""
    if label is not None and label.text is not None:
        if (parsed := headers.class_number(label.text[: headers.LONGEST_LABEL])) is None:
            shard.class_names[len(shard.members)] = _class_name(label.name, label.text)
        else:
            number = parsed
            if picture.offset - _NEAR < label.offset < picture.offset + picture.size + _NEAR:
                label_offset, label_name = label.offset, label.header_name
    stamp = headers.stamp(picture.header_name, label_name)
    shard.members.append(
        Member(picture.name, picture.offset, picture.size, number, label_offset, stamp)
    )


def _class_name(member: str, text: bytes) -> str:
    name = text.decode("utf-8-sig", "surrogateescape").strip()
    # Refuse text such as "3.0", "1 5" and "[2]". It would be numbered as a class name, and so get
    # another label than the number that it shows.
    if (
        not name.isprintable()
        or not any(map(str.isalpha, name))
        or name.startswith(("{", "[", "tensor("))
    ):
        raise BadMember(f"{member} holds {text[:40]!r}, and no class number or name")
    return name
