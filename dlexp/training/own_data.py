"""Tell one torch Dataset's samples from another's, without calling its `__getitem__`.

A sample may be random, depend on the epoch, or open a file that must not be open before workers
are forked. So only what the Dataset holds is looked at: a `Subset`'s indices, lists of files and
labels, arrays, tables, and the Datasets that it wraps. Long ones are sampled.
"""

import heapq
import io
import os
import re
import sys
from collections import UserDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import PurePath
from types import ModuleType
from typing import Any

import numpy as np
import torch

from dlexp.training.content import pieces_of, short_digest, spread

_ATTRIBUTES, _ENTRIES, _FILES, _VALUES, _DEPTH = 24, 256, 32, 4096, 6
_FEW_KEYS, _LONGER_THAN_A_PATH = 16, 512
_CHOOSING_ATTRIBUTES = ("split", "subset", "fold", "partition", "train", "image_set")
_PATH = re.compile(r"(/|\.\.?/|~/).*|\S*/\S*|.*\.\w{2,5}")
"""This pattern matches text that may be a path. Only its file name is hashed, since data may move.
"""
_SCRATCH = re.compile(r"cache|buffer|(^|_)(log(ger|file)?|out|save|ckpt|checkpoint)(_|$)", re.I)
"""Attributes with such names change as the program runs, or may start out uninitialised."""
_DATA_FILES = (".h5", ".hdf5", ".npy", ".npz", ".bin", ".parquet", ".arrow", ".tar", ".zip")
_DATA_FILES_AS_TEXT = (".txt", ".csv", ".tsv", ".jsonl")


def describe_dataset(dataset: Any) -> dict[str, str]:
    """Return a digest for each attribute that decides which sample an index stands for.

    The keys are the attributes' paths, such as `dataset.indices`.
    """
    return dict(islice(_describe(dataset, "dataset", len(dataset), _DEPTH, set()), _ATTRIBUTES))


def _describe(
    value: Any, path: str, samples: int, depth: int, seen: set[int]
) -> Iterator[tuple[str, str]]:
    if id(value) in seen or not depth:
        return
    if _is_column(value) and not _holds_datasets(value):
        if len(value) >= samples:  # a shorter one describes something other than the samples
            with suppress(Exception):  # a column that cannot be sampled must not stop training
                yield path, _digest(value, whole=path.endswith("indices"))
        return
    seen.add(id(value))
    if isinstance(value, list | tuple):
        for at in spread(len(value), 8):
            yield from _describe(value[at], f"{path}[{at}]", samples, depth - 1, seen)
        return
    if isinstance(value, dict) and len(value) >= max(samples, _FEW_KEYS):
        with suppress(Exception):  # its keys may not be comparable
            keys = heapq.nsmallest(_FILES, value) + heapq.nlargest(_FILES, value)
            yield path, _digest([(key, value[key]) for key in keys], whole=False)
        return
    samples = _length(value) or samples
    members = value if isinstance(value, dict) else _members(value)
    for name, member in islice(members.items(), _ENTRIES):
        if not isinstance(name, str) or _SCRATCH.search(name):
            continue
        inner = f"{path}.{name}"
        if isinstance(member, UserDict):  # such as a tokenizer's BatchEncoding
            member = member.data
        if name.lstrip("_") in _CHOOSING_ATTRIBUTES and isinstance(member, str | int):
            yield inner, short_digest(str(member).encode())
        elif isinstance(member, str | bytes) and len(member) >= max(samples, _LONGER_THAN_A_PATH):
            yield inner, _digest(member, whole=False)  # such as a corpus of characters
        elif isinstance(member, str | PurePath | io.IOBase):
            file = str(getattr(member, "name", "") if isinstance(member, io.IOBase) else member)
            is_data = file.endswith(_DATA_FILES + _DATA_FILES_AS_TEXT)
            if is_data and (content := _file_content(file)):
                yield inner, short_digest(content)
        elif isinstance(member, dict) or _is_column(member) or _may_hold(member, samples):
            yield from _describe(member, inner, samples, depth - 1, seen)
        elif not callable(member) and not isinstance(member, ModuleType):
            # Of a helper, such as an index of annotations, only the long columns count.
            for part, column in islice(_members(member).items(), _ENTRIES):
                if _is_column(column) and not _SCRATCH.search(part):
                    yield from _describe(column, f"{inner}.{part}", samples, 1, seen)


def _members(value: Any) -> dict[str, Any]:
    """Return an object's attributes, from its `__dict__` and its `__slots__`."""
    with suppress(Exception):  # `__dict__` may be a property of the user's
        state: Any = object.__getstate__(value)
        own, slots = state if isinstance(state, tuple) else (state, None)
        return (own or {}) | (slots or {})
    return {}


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Test for a class of a library that the program may not have imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_table(value: Any) -> bool:
    return (
        _is_instance(value, "pandas", "DataFrame")
        or _is_instance(value, "pandas", "Series")
        or _is_instance(value, "pyarrow", "Table")
        or _is_instance(value, "datasets", "Dataset")
    )


def _is_column(value: Any) -> bool:
    """Return whether the value is plain data that may have an entry for each sample."""
    if isinstance(value, torch.Tensor):
        return value.ndim > 0 and value.layout == torch.strided and not value.is_nested
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return type(value) in (list, tuple, range) or _is_table(value)


def _length(value: Any) -> int | None:
    """Return the length of an object that is indexed like a Dataset, and None for any other."""
    if isinstance(value, type | Mapping | str | bytes | torch.nn.Module):
        return None
    if not (hasattr(type(value), "__getitem__") and hasattr(type(value), "__len__")):
        return None
    if type(value).__module__.partition(".")[0] in ("multiprocessing", "h5py"):
        return None  # a shared list and an open file do I/O for their length
    try:
        return len(value)
    except Exception:  # a failure of the user's `__len__` must not stop training
        return None


def _may_hold(value: Any, samples: int) -> bool:
    """Return whether the value may be a wrapped Dataset, and not a list of transforms."""
    return isinstance(value, torch.utils.data.Dataset) or (_length(value) or 0) >= samples


def _holds_datasets(value: Any) -> bool:
    """Return whether the value is a short list of columns or Datasets, as a TensorDataset has."""
    if type(value) not in (list, tuple) or not 0 < len(value) <= _ENTRIES:
        return False
    if isinstance(value[0], torch.utils.data.Dataset):
        return True
    return len(value) <= 8 and all(isinstance(one, torch.Tensor | np.ndarray) for one in value)


def _digest(column: Any, whole: bool) -> str:
    """Hash a column's sampled rows. With `whole`, a column of integers is hashed entirely."""
    if whole and not _is_table(column):
        with suppress(TypeError, ValueError):
            return short_digest(np.asarray(column, np.int64).tobytes())
    return short_digest(b"\0".join(_sampled(column)))


def _sampled(column: Any) -> Iterator[bytes]:
    """Yield the length of a column, and its entries at evenly spaced rows."""
    yield str(len(column)).encode()
    rows = spread(len(column), _ENTRIES)
    if _is_instance(column, "datasets", "Dataset"):
        # Indexing the Dataset would decode and transform rows, so its Arrow table is read.
        if column._indices is not None:
            rows = [column._indices.column(0)[row].as_py() for row in rows]
        column = column.data.table
    if _is_instance(column, "pyarrow", "Table"):
        some = [rows[at] for at in spread(len(rows), _FILES)]
        entries = [column.slice(row, 1).to_pylist() for row in some]
    elif _is_table(column):
        entries = column.iloc[rows].to_numpy().tolist()
    else:
        entries = [column[row] for row in rows]
    with_files = set(spread(len(entries), _FILES))
    for at, entry in enumerate(entries):
        yield from _plain(entry, at in with_files, _DEPTH)


def _plain(entry: Any, read_files: bool, depth: int) -> Iterator[bytes]:
    """Yield an entry in a form that is the same in every process, and wherever its files lie."""
    if isinstance(entry, str | PurePath):
        text = str(entry)
        is_path = isinstance(entry, PurePath) or _PATH.fullmatch(text[:_VALUES]) is not None
        name = os.path.basename(text) if is_path else text[:_VALUES]
        yield name.encode(errors="backslashreplace")
        if is_path and read_files:
            yield _file_content(text)
    elif isinstance(entry, bytes):
        yield entry[:_VALUES] + entry[-_VALUES:]
    elif isinstance(entry, torch.Tensor | np.ndarray | np.generic):
        if isinstance(entry, torch.Tensor) and (entry.layout != torch.strided or entry.is_meta):
            return
        flat = entry.reshape(-1)
        values = flat[:: len(flat) // 64 + 1].tolist()
        yield from _plain(values[0] if len(values) == 1 else values, read_files, depth)
    elif entry is None or isinstance(entry, int | float):
        yield repr(entry).encode()
    elif depth and isinstance(entry, list | tuple):
        for at in spread(len(entry), 64):
            yield from _plain(entry[at], read_files and len(entry) <= 8, depth - 1)
    elif depth and isinstance(entry, dict):
        names = sorted(name for name in entry if isinstance(name, str))
        yield from _plain([entry[name] for name in names], read_files, depth - 1)
    elif _is_instance(entry, "PIL.Image", "Image"):
        # A picture that is still in its file is not loaded, since workers would inherit that.
        if file := getattr(entry, "filename", None):
            yield from _plain(file, read_files, depth)
        elif read_files and getattr(entry, "fp", None) is None:
            yield from _plain(entry.tobytes(), read_files, depth)
    elif depth and not callable(entry):  # a record of the user's own class
        members = {k: v for k, v in _members(entry).items() if not _SCRATCH.search(k)}
        yield from _plain(members, read_files, min(depth - 1, 2))


def _file_content(path: str | PurePath) -> bytes:
    """Return a few pieces of a regular file, or nothing if there is no such file."""
    if not os.path.isfile(path):
        return b""
    try:
        with open(path, "rb") as file:
            pieces = pieces_of(os.path.getsize(path), 2)
            return b"".join(os.pread(file.fileno(), size, offset) for offset, size in pieces)
    except OSError:
        return b""
