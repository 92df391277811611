"""The boundary between the code that plans image programs and the code that runs them."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Protocol, TypeAlias

import numpy as np

from dlexp.imaging.inputs import InputImage, Opener
from dlexp.imaging.libraries import Encoded
from dlexp.imaging.ops import Program
from dlexp.index import Array

if TYPE_CHECKING:
    import torch

Output: TypeAlias = "Array | torch.Tensor"


class Backend(Protocol):
    """Decodes files and runs programs. Several threads may call its methods at the same time."""

    def open(self, files: Sequence[Encoded], opener: Opener) -> Iterator[InputImage]:
        """Yield an input for each file, whose size is known so that operations can be planned.

        Args:
            files: The bytes of each image file.
            opener: Checks and decodes the files that the back end cannot take by itself. Such a
                file is decoded only when the iterator reaches it, and the opener's errors pass on.

        Example:
            (image,) = backend.open([data], Opener())
        """

    def run(self, programs: Sequence[Program], outputs: Sequence[Output]) -> None:
        """Run programs, and write their results into memory that the caller provides.

        The caller guarantees that each result has the size and dtype of its row. A back end need
        not check that. Consecutive programs that have the same input may share its decoding.

        Args:
            programs: The programs of the first sample, then those of the second, and so on. Each
                sample has one program for each output.
            outputs: For each view, a contiguous array of samples x planes x height x width. For a
                single sample, the first dimension may be left out. There are 3 planes, or 1 to
                receive only the first.

        Example:
            backend.run([Program(image, [Mirror()]) for image in images], [batch])
        """


@cache
def current() -> Backend:
    """Return the back end of this process. The first call compiles its kernels, or loads them."""
    from dlexp.imaging.cpu.backend import CpuBackend

    return CpuBackend()


def decode_planes(image: InputImage) -> Array:
    """Return the whole picture of an input, as a new uint8 array of 3 x H x W."""
    planes = np.empty((3, image.height, image.width), np.uint8)
    current().run([Program(image, [])], [planes])
    return planes
