"""Index token files by their headers alone."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from dlexp.contracts import Store
from dlexp.errors import BadFiles, SampleError, UsageError
from dlexp.formats.notes import LeftOut, mixed_splits
from dlexp.formats.per_file import list_files
from dlexp.formats.tokens.headers import Layout, of_file, of_megatron
from dlexp.index import Index, pack_keys, pack_versions

_ENDINGS = (".bin", ".npy", ".tokens", ".raw", ".dat", ".ds")
_AT_ONCE = 16


def _layout(store: Store, sizes: dict[str, int], dtype: str | None, key: str) -> Layout | str:
    """Return the file's layout, or the reason why it is bad."""
    where, size = store.where(key), sizes[key]
    try:
        if beside := _index_of(store, sizes, key):
            where = beside[0].where(beside[1])
            layout = of_megatron(*beside)
        else:
            layout = of_file(store, key, size, dtype)
    except ValueError as reason:
        return f"Cannot read {where}: {reason}."
    except SampleError as error:
        return str(error)
    if dtype not in (None, layout.dtype):
        return f"{where} says that its tokens are {layout.dtype}. Leave dataset.dtype={dtype} out."
    if layout.offset + layout.tokens * np.dtype(layout.dtype).itemsize != size:
        return (
            f"{store.where(key)} has {size:,} bytes, which are not {layout.tokens:,} tokens of "
            f"{layout.dtype} ({layout.format}). It is cut short, or of another type."
        )
    return layout


def _index_of(store: Store, sizes: dict[str, int], key: str) -> tuple[Store, str, int] | None:
    """Return the Megatron index of a .bin, also if the path chose the .bin alone."""
    if not store.where(key).endswith(".bin"):
        return None
    if (name := f"{key[:-4]}.idx") in sizes:
        return store, name, sizes[name]
    other = store.open_other(f"{store.where(key)[:-4]}.idx")
    size = other.file_size() if other else None
    return (other, "", size) if other and size is not None else None


def index_tokens(store: Store, seq_len: int, dtype: str | None) -> Index:
    sizes = list_files(store)
    if store.where().endswith(".idx"):
        raise UsageError(f"{store.where()} is an index. Give the .bin beside it.")
    keys = sorted(key for key in sizes if not key or key.lower().endswith(_ENDINGS))
    pairs = {f"{key[:-4]}.idx" for key in keys}
    others = LeftOut(sizes.keys() - keys - pairs)
    if not keys:
        held = f" It holds other files {others.summary()}." if others.kinds else ""
        raise UsageError(
            f"No token files in {store.where()}.{held} They end in {', '.join(_ENDINGS)}. Check "
            "dataset.path: to a Megatron prefix, add .bin."
        )
    versions = store.versions(keys)
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        found = dict(zip(keys, pool.map(partial(_layout, store, sizes, dtype), keys), strict=True))
    if bad := {key: reason for key, reason in found.items() if isinstance(reason, str)}:
        raise BadFiles(bad)
    layouts = {key: layout for key, layout in found.items() if isinstance(layout, Layout)}
    if len(types := {layout.dtype: key for key, layout in layouts.items()}) > 1:
        examples = " and ".join(f"{key} is {kind}" for kind, key in types.items())
        raise UsageError(f"The files' tokens differ in type: {examples}. Choose some by a pattern.")
    notes = others.notes("file(s) hold no tokens") + mixed_splits(keys)
    short = [key for key in keys if layouts[key].tokens <= seq_len]
    if not (used := {key: layouts[key] for key in keys if layouts[key].tokens > seq_len}):
        longest = max(layout.tokens for layout in layouts.values())
        raise UsageError(
            f"No samples in {store.where()}: its longest file has {longest:,} tokens, and a sample "
            f"takes dataset.seq_len + 1 = {seq_len + 1:,}."
        )
    if short:
        notes.append(
            f"{len(short):,} file(s) hold no whole sample and are left out, such as {short[0]}."
        )
    if tails := sum((layout.tokens - 1) % seq_len for layout in used.values()):
        notes.append(f"{tails:,} token(s) at the files' ends fill no sample and are left out.")
    facts = {"dtype": next(iter(types)), "formats": sorted({v.format for v in used.values()})}
    arrays = {
        "firsts": np.cumsum([0, *((layout.tokens - 1) // seq_len for layout in used.values())]),
        "offset": np.array([layout.offset for layout in used.values()], np.int64),
        "facts": np.frombuffer(json.dumps(facts | {"seq_len": seq_len}).encode(), np.uint8),
    }
    return Index(arrays | pack_versions(versions) | pack_keys(used), notes)
