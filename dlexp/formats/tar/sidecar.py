"""The `.index.json` that `pack` writes beside a shard, with each image's location and label."""

import io
import json
from contextlib import suppress

from dlexp.contracts import Read, Store
from dlexp.errors import SampleError
from dlexp.formats.scan import Files
from dlexp.formats.tar import headers
from dlexp.formats.tar.entries import Entry, read_entries
from dlexp.formats.tar.headers import BLOCK, Member
from dlexp.formats.tar.samples import pair_up

SIDECAR = ".index.json"
_ANY_NAME = ("",)


def sidecar(shard: bytes) -> bytes:
    """Return the index of a shard that `pack` wrote."""
    members = pair_up(read_entries(io.BytesIO(shard), len(shard)), _ANY_NAME, "first").members
    return json.dumps({"size": len(shard), "members": [m[:4] for m in members]}).encode()


def read_sidecar(files: Files, key: str) -> list[Member] | None:
    """Return the shard's samples from its index, or None if it has no index that fits it.

    The size and the headers at both ends must agree. File times are no guide, since copying changes
    them. The other headers are checked when they are read.
    """
    store, sizes = files.store, files.listed
    # The file is absent, or `pack` did not write it.
    with suppress(ValueError, TypeError, LookupError, AttributeError, OverflowError):
        known = json.loads(bytes(store.read(Read(key + SIDECAR, 0, sizes[key + SIDECAR]))))
        members = [_packed_member(*member) for member in known["members"]]
        if known["size"] != sizes[key] or not _lie_in_order(members, sizes[key]):
            return None
        if all(_is_there(store, key, member) for member in (members[0], members[-1])):
            return members
    return None


def moved(place: str) -> SampleError:
    """Return the error for a member whose header is not the one that the index expects."""
    return SampleError(
        f"{place} is not where the index has it: the shard has changed. Delete its {SIDECAR} if it "
        "has one, and open the dataset again."
    )


def as_entries(members: list[Member]) -> list[Entry]:
    """Convert an index's samples to the entries that reading the shard's headers would give."""
    entries = []
    for name, offset, size, label, label_offset, _ in members:
        label_name, text = f"{name.partition('.')[0]}.cls", b"%d" % label
        entries.append(Entry(label_name, label_offset, len(text), label_name.encode(), text, True))
        entries.append(Entry(name, offset, size, name.encode(), None, True))
    return entries


def _packed_member(name: str, offset: int, size: int, label: int) -> Member:
    """Build a `Member` from an index's row. `pack` puts the `.cls` two blocks before the image."""
    stamp = headers.stamp(name.encode(), f"{name.partition('.')[0]}.cls".encode())
    return Member(name, int(offset), int(size), int(label), int(offset) - 2 * BLOCK, stamp)


def _lie_in_order(members: list[Member], size: int) -> bool:
    end = 0
    for member in members:
        if member.label_offset - BLOCK < end or member.size < 0 or abs(member.label) >= 2**63:
            return False
        end = member.offset + member.size
    return end <= size


def _is_there(store: Store, key: str, member: Member) -> bool:
    start = member.label_offset - BLOCK
    data = memoryview(store.read(Read(key, start, member.offset - start)))
    return headers.label_as_read(data, start, *member[1:3], *member[4:]) == member.label
