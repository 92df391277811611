"""The form `encoded`: what a source gives to a loader that reads and decodes for itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from dlexp.contracts.base import (
    Bytes,
    Rows,
)
from dlexp.index import Array, Index


class ImageRecipe(Protocol):
    @property
    def train(self) -> bool: ...
    @property
    def resize(self) -> int: ...
    @property
    def crop(self) -> int: ...
    @property
    def affine(self) -> Array:
        """From a grey level to the output: each channel's factor, and then its offset."""

    @property
    def normalise(self) -> bool: ...

    def view(self, width: int, height: int, epoch: int, sample: int) -> Any:
        """`across` and `down`, each (start, length, resized, origin), and `flip`."""


@dataclass(frozen=True)
class EncodedImages:
    """What `encoded()` of a source gives to a loader that reads for itself."""

    index: Index
    """A key and a `label` for each id."""
    render: Callable[[Any, int, int], Array]
    """From an RGB Pillow image, its id and the epoch to the sample."""
    recipe: ImageRecipe | None
    """None with a user's transform."""
    shards: tuple[str, ...] = ()
    """The keys of tar files. The index then has each id's `shard`, and its key is the member's."""
    open: Callable[[Bytes, int], Any] | None = None
    """From a file's bytes and its id to the RGB Pillow image, within the dataset's limits."""


@dataclass(frozen=True)
class EncodedTable:
    keys: list[str]
    columns: list[str]
    convert: Callable[[Any], Rows]
    """From an Arrow table to rows, which lack `id`."""
