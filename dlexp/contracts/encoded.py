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
        """Return each channel's factor, and then its offset, that map a pixel to the output."""

    @property
    def normalise(self) -> bool: ...

    def view(self, width: int, height: int, epoch: int, sample: int) -> Any:
        """Return `across` and `down`, each as (start, length, resized, origin), and `flip`."""


@dataclass(frozen=True)
class EncodedImages:
    """What `encoded()` of a source gives to a loader that reads for itself."""

    index: Index
    """The index, which has a key and a `label` for each id."""
    render: Callable[[Any, int, int], Array]
    """Makes the sample from an RGB Pillow image, its id and the epoch."""
    recipe: ImageRecipe | None
    """The built-in recipe, or None if the user gave a transform."""
    shards: tuple[str, ...] = ()
    """The keys of tar files. The index then has each id's `shard`, and its key is the member's."""
    open: Callable[[Bytes, int], Any] | None = None
    """Decodes a file's bytes, given its id, to an RGB Pillow image within the dataset's limits."""


@dataclass(frozen=True)
class EncodedTable:
    keys: list[str]
    columns: list[str]
    convert: Callable[[Any], Rows]
    """Converts an Arrow table to rows, without the column `id`."""
