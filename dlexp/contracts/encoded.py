"""Descriptions of a source's undecoded data, for loaders that read and decode for themselves.

DALI, SPDL, WebDataset and Ray's own readers take a dataset in this form, which is called `encoded`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from dlexp.contracts.base import (
    Bytes,
    Rows,
)
from dlexp.index import Array, Index


class ImageRecipe(Protocol):
    """The built-in resize, crop and normalisation, for a loader with its own operators."""

    @property
    def train(self) -> bool: ...
    @property
    def resize(self) -> int: ...
    @property
    def crop(self) -> int: ...
    @property
    def affine(self) -> Array:
        """Return two rows, a gain and a bias for each channel, that map a pixel to the output."""

    @property
    def normalise(self) -> bool: ...

    def view(self, width: int, height: int, epoch: int, sample: int) -> Any:
        """Return the crop and resize of one sample, as `(across, down, flip)`.

        `across` and `down` each have the crop's `start` and `length` in the file's pixels, the
        `resized` length, and the `origin` of the output in the resized picture.
        """


@dataclass(frozen=True)
class EncodedImages:
    """The description of an image dataset that `Source.encoded` returns."""

    index: Index
    """The index, which has a key and a `label` for each id."""
    render: Callable[[Any, int, int], Array]
    """A function of an RGB Pillow image, its id and the epoch, which returns the transformed
    sample."""
    recipe: ImageRecipe | None
    """The built-in recipe, or None if the user gave a transform."""
    shards: tuple[str, ...] = ()
    """The keys of the tar shards, if any. The index then has each id's `shard` and member name."""
    open: Callable[[Bytes, int], Any] | None = None
    """A function of a file's bytes and its id, which returns an RGB Pillow image. It applies the
    dataset's size limits."""


@dataclass(frozen=True)
class EncodedTable:
    """The description of a Parquet table that `Source.encoded` returns."""

    keys: list[str]
    columns: list[str]
    convert: Callable[[Any], Rows]
    """A function that converts an Arrow table to rows, without the column `id`."""
