"""Decode just the window that the recipe needs, and run the recipe in kernels, into the batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from dlexp.contracts import Bytes, Scope
from dlexp.fields.images import recipes
from dlexp.fields.images.decoder import Decoder
from dlexp.fields.images.recipes import Recipe
from dlexp.imaging import codes, libraries, running
from dlexp.imaging.codes import HEAD
from dlexp.imaging.pass_order import pass_order, pillows_rule
from dlexp.imaging.sources import Source, address_of, open_all
from dlexp.index import Array
from dlexp.native import compiled, compiled_with

PASSED_TO_LIBJPEG = "passed_to_libjpeg"
_geometry, _pass_order = compiled(recipes.geometry), compiled_with(codes)(pass_order)


@compiled_with(recipes, pass_order, codes)
def _program(
    sources: Array, ids: Array, recipe: tuple[int, int, int, int, int], rule: int, stores: Array
) -> Array:
    """Return the recipe's instructions between each sample's source and its store."""
    numbers, size = [0.0][:0], recipe[2]
    for n in range(len(ids)):
        across, down, flip = _geometry(recipe, ids[n], int(sources[n, 2]), int(sources[n, 3]))
        numbers.extend(sources[n])
        if across[1] == across[2] and down[1] == down[2]:
            left, top = across[0] + across[3], down[0] + down[3]
            step = [HEAD + 6, codes.FRAME, size, size, left, top, codes.CONSTANT, 0, 0, 0]
        else:
            order = _pass_order(rule, across[1], down[1], across[2], down[2])
            step = [HEAD + 10, codes.RESIZE, size, size]
            step.extend(across + down + (codes.BILINEAR, order))
        if flip:
            step.extend((HEAD, codes.MIRROR, size, size))
        numbers.extend([float(number) for number in step])
        numbers.extend(stores[n])
    return np.array(numbers)


@dataclass(frozen=True)
class _Opener:
    """Passes what the kernels do not decode to a library, and counts that."""

    decoder: Decoder
    scope: Scope

    @property
    def max_pixels(self) -> int:
        return self.decoder.max_pixels

    def header(self, data: Bytes) -> Image.Image:
        return self.decoder.header(data)

    def pixels(self, data: Bytes) -> Array:
        header = self.header(data)  # Pillow refuses some metadata that libjpeg never looks at
        if (pixels := libraries.decode(data, header)) is None:
            return np.asarray(self.decoder.pass_to_pillow(data, self.scope))
        self.scope.tally.counts[f"passed_to_{libraries.library_for(header)}"] += 1
        return pixels

    def image(self, data: Bytes) -> Image.Image:
        return self.decoder.pass_to_pillow(data, self.scope)


class TurboDecoder(Decoder):
    gil_share = 0.05

    def __init__(self, recipe: Recipe, max_pixels: int) -> None:
        super().__init__(recipe, max_pixels)
        self._table = recipe.table
        self._dtype = np.dtype(np.float32 if recipe.normalise else np.uint8)
        self._shape = (3, recipe.crop, recipe.crop)
        running.compile_kernels()  # during start-up
        _program(np.zeros((0, 6)), np.zeros(0, np.int64), recipe.numbers(0), 0, np.zeros((0, 9)))

    def sources(self, files: Sequence[Bytes], scope: Scope) -> Iterator[Source]:
        return open_all(files, _Opener(self, scope))

    def image(self, data: Bytes, scope: Scope) -> Image.Image:
        (source,) = self.sources([data], scope)
        if not source.is_encoded:
            return Image.fromarray(source.memory)
        return Image.merge("RGB", [*map(Image.fromarray, running.planes_of(source))])

    def sample(self, data: Bytes, sample: int, scope: Scope) -> Array:
        return self.samples([data], np.array([sample]), scope)

    def samples(self, files: Sequence[Bytes], ids: Array, scope: Scope) -> Array:
        out, done = scope.empty("image", self._shape, self._dtype), 0
        for group in running.in_groups(self.sources(files, scope)):
            self._render(group, ids[done : done + len(group)], scope.epoch, out[done:])
            done += len(group)
        return out

    def from_pixels(self, pixels: Array, sample: int, scope: Scope) -> Array:
        return self.from_all_pixels([pixels], np.array([sample]), scope)

    def from_all_pixels(self, pictures: Sequence[Array], ids: Array, scope: Scope) -> Array:
        out = scope.empty("image", self._shape, self._dtype)
        self._render([*map(Source.of_pixels, pictures)], ids, scope.epoch, out)
        return out

    def from_crop(self, crop: Array, scope: Scope) -> Array:
        return self.from_crops([crop], scope)

    def from_crops(self, crops: Sequence[Array], scope: Scope) -> Array:
        out = scope.empty("image", self._shape, self._dtype)
        sources, first = [Source.of_planes(crop[0]) for crop in crops], address_of(out)
        numbers: list[float] = []
        for n, source in enumerate(sources):
            numbers += source.instruction + self._store(first + n * out.strides[0])
        running.run(numbers, sources)
        return out

    def _store(self, address: int) -> tuple[int, ...]:
        table = address_of(self._table) if self.recipe.normalise else 0
        return HEAD + 5, codes.STORE, 0, 0, address, 3, table, self._dtype.itemsize, True

    def _render(self, sources: list[Source], ids: Array, epoch: int, out: Array) -> None:
        starts = np.array([source.instruction for source in sources], np.float64)
        stores = np.array([self._store(address_of(out))], np.float64).repeat(len(ids), 0)
        stores[:, HEAD] += np.arange(len(ids)) * out.strides[0]
        running.run(
            _program(starts, ids, self.recipe.numbers(epoch), pillows_rule(), stores), sources
        )


def compile_kernels() -> None:
    """Fill numba's cache on disk, which saves the first run the wait."""
    TurboDecoder(Recipe(train=False, resize=8, crop=8, normalise=True, seed=0), 1)
