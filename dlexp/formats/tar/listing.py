"""Index tar shards: each sample's image and label, and what was left out or guessed."""

import tarfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from dlexp.contracts import Store
from dlexp.errors import BadFiles, SampleError, UsageError
from dlexp.formats.classes import Classes, given_labels, unused_classes
from dlexp.formats.folder.images import EXTENSIONS, how_to_take_in
from dlexp.formats.notes import LeftOut, mixed_splits
from dlexp.formats.per_file import list_files
from dlexp.formats.tar.entries import entries_of, refuse_compressed
from dlexp.formats.tar.headers import Member
from dlexp.formats.tar.samples import BadMember, Pictures, Shard, pair_up
from dlexp.formats.tar.sidecar import SIDECAR, read_sidecar, sidecar
from dlexp.index import Array, Index, pack_classes, pack_keys, pack_versions

__all__ = ["SIDECAR", "index_shards", "shard_keys", "sidecar"]

_AT_ONCE = 16


def _open_shard(
    store: Store, sizes: dict[str, int], extensions: tuple[str, ...], pictures: Pictures, key: str
) -> Shard | str:
    """The shard, or the reason why it is bad."""
    indexed = key + SIDECAR in sizes
    try:
        known = read_sidecar(store, key, sizes) if indexed else None
        if known and all(member.name.lower().endswith(extensions) for member in known):
            return Shard(known)
        shard = pair_up(entries_of(store, key, sizes[key]), extensions, pictures)
    except tarfile.TarError as error:
        return f"{store.where(key)} is no whole, uncompressed tar file: {error}."
    except BadMember as error:
        return f"In {store.where(key)}, {error}."
    except SampleError as error:
        return str(error)
    shard.misfit = indexed and not known
    return shard


def index_shards(
    store: Store,
    extensions: tuple[str, ...] = EXTENSIONS,
    classes: Classes = None,
    pictures: Pictures = "auto",
) -> Index:
    sizes = list_files(store)
    refuse_compressed(store, sizes)
    keys = sorted(key for key in sizes if not key or key.lower().endswith(".tar"))
    versions = store.versions(keys)
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        opened = pool.map(partial(_open_shard, store, sizes, extensions, pictures), keys)
        found = dict(zip(keys, opened, strict=True))
    if bad := {key: reason for key, reason in found.items() if isinstance(reason, str)}:
        raise BadFiles(bad)
    shards = {key: shard for key, shard in found.items() if isinstance(shard, Shard)}

    not_shards = LeftOut(key for key in sizes if key.removesuffix(SIDECAR) not in shards)
    others = LeftOut()
    for shard in shards.values():
        others.update(shard.others)
    if not (members := [member for shard in shards.values() for member in shard.members]):
        raise UsageError(
            _nothing_found(store, len(keys), others if keys else not_shards, extensions)
        )
    arrays = {n: np.array([getattr(m, n) for m in members], np.int64) for n in Member._fields[1:]}
    arrays["shard"] = np.arange(len(keys)).repeat([len(shard.members) for shard in shards.values()])
    arrays["shard_keys"] = np.array(keys)
    notes = _number_classes(store, shards, classes, arrays)
    if len(unlabelled := np.flatnonzero(arrays["label"] == -1)):
        notes.append(
            f"{len(unlabelled):,} sample(s) have no class, so their label is -1, such as "
            f"{members[unlabelled[0]].name}."
        )
    notes += _notes_on_members(shards)
    notes += others.notes("member(s) are neither image nor label", _advice(others, extensions))
    notes += not_shards.notes("file(s) are not .tar files") + mixed_splits(keys)
    return Index(arrays | pack_versions(versions) | pack_keys(m.name for m in members), notes)


def _advice(others: LeftOut, extensions: tuple[str, ...]) -> str:
    if ".tar" in others.kinds:
        return "Unpack the outer tar, and give the folder of the inner ones."
    return how_to_take_in(others, extensions) or "dataset=records delivers every member."


def _nothing_found(store: Store, tars: int, others: LeftOut, extensions: tuple[str, ...]) -> str:
    held = (
        f" It holds {others.kinds.total():,} other file(s) {others.summary()}."
        if others.kinds
        else ""
    )
    advice = _advice(others, extensions) if tars and others.kinds else ""
    return (
        f"No images in the {tars} .tar file(s) of {store.where()}.{held} "
        f"{advice or 'Check dataset.path, or write shards with `dlexp pack`.'}"
    )


def _number_classes(
    store: Store, shards: dict[str, Shard], classes: Classes, arrays: dict[str, Array]
) -> list[str]:
    """Fill in the labels whose `.cls` holds a name, and return the notes on that."""
    labels = arrays["label"]
    names: dict[int, str] = {}
    first = 0
    for shard in shards.values():
        names |= {first + position: name for position, name in shard.class_names.items()}
        first += len(shard.members)
    if not (found := sorted(set(names.values()))):
        if classes is not None:
            raise UsageError("No .cls of these shards holds a name. Leave dataset.classes out.")
        return []
    if (labels != -1).any():
        raise UsageError(
            f"Some .cls members of {store.where()} hold a name, such as {found[0]!r}, and others "
            "a number. Give all one kind."
        )
    if classes is None:
        numbers = {name: label for label, name in enumerate(found)}
        notes = [
            f"The .cls members hold {len(found):,} name(s), which are numbered in sorted order "
            f"from {found[0]}. To give other shards the same labels, set dataset.classes."
        ]
    else:
        numbers = given_labels(store, classes, found)
        notes = unused_classes(numbers, set(found))
        if unknown := [name for name in found if name not in numbers]:
            raise UsageError(f"dataset.classes lacks {unknown[0]}, which a .cls holds. Add it.")
    labels[list(names)] = [numbers[name] for name in names.values()]
    arrays |= pack_classes(numbers)
    return notes


def _notes_on_members(shards: dict[str, Shard]) -> list[str]:
    notes = []

    def note(names: Callable[[Shard], list[str]], text: str, advice: str = "") -> None:
        if some := [(key, shard) for key, shard in shards.items() if names(shard)]:
            count, (key, shard) = sum(len(names(shard)) for _, shard in some), some[0]
            example = f"{names(shard)[0]} in {key or 'the shard'}"
            notes.append(f"{count:,} {text}, such as {example}. {advice}".strip())

    note(
        lambda shard: shard.passed_over,
        "image(s) share a key with an earlier one and are left out",
        "Choose one by its ending with dataset.extensions, or set dataset.pictures=all.",
    )
    note(
        lambda shard: shard.split_up,
        "image(s) share a key, which ends at the first dot, and are each taken for a sample",
        "For one to a key, set dataset.pictures=first.",
    )
    note(lambda shard: shard.repeated, "name(s) come again in their shard, and start a new sample")
    note(lambda shard: shard.spare_labels, ".cls member(s) label no image and are left out")
    if stale := [key for key, shard in shards.items() if shard.misfit]:
        notes.append(
            f"{len(stale):,} shard(s) differ from their {SIDECAR}, such as {stale[0]}, "
            "so their own headers were read."
        )
    return notes


def shard_keys(index: Index) -> tuple[str, ...]:
    return tuple(index.arrays["shard_keys"].tolist())
