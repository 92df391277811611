"""Pictures, through the recipe or the transform of `dataset=images`."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import ExifTags, ImageOps

from dlexp.columns import join
from dlexp.contracts import Batch, Bytes, PlainScope, Rows, Scope, Task
from dlexp.errors import Unsupported
from dlexp.fields.base import Kind, Setting, as_bytes
from dlexp.fields.images.decoder import BadImage
from dlexp.fields.images.source import ImageSource
from dlexp.fields.images.views import gather_views
from dlexp.index import Array, Index
from dlexp.tally import Tally

_APP1, _START_OF_SCAN = 0xE1, 0xDA


@dataclass(frozen=True)
class _Given(ImageSource):
    """Its files come from a container."""

    place: Callable[[int], str] = str

    def labels(self, ids: Array, *others: Any) -> Array:
        return ids

    def name(self, sample: int) -> str:
        return self.place(sample)

    def check_size(self, sample: int) -> None:
        """The container has."""


@dataclass
class _Renamed:
    """A scope in which the columns of `image` are those of another field."""

    scope: Scope
    name: str

    def __post_init__(self) -> None:
        self.epoch, self.tally, self.buffer = self.scope.epoch, self.scope.tally, self.scope.buffer

    def empty(self, name: str, shape: tuple[int, ...], dtype: Any) -> Array:
        return self.scope.empty(self.name + name.removeprefix("image"), shape, dtype)


class Image(Kind):
    task_rows = 8

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        decoder, transform, self.details, size = setting.options.open_decoder(setting.context)
        self._images = _Given(Index({}), decoder, transform, {}, size, place=self._place)
        self.own_code, self.sample_bytes = self._images.own_code, size or 600_000
        self._turns = self.name in setting.facts.get("exif", ())

    def follow_changes(self) -> None:
        self._images.follow_changes()

    def _place(self, sample: int) -> str:
        return f"{self.name} of {self.setting.place(sample)}"

    def decode(self, value: Any) -> Bytes:
        file = as_bytes(value)
        return self._upright(file) if self._turns and _may_have_orientation(file) else file

    def _upright(self, file: Bytes) -> Bytes:
        """Apply the EXIF orientation, as `datasets` does."""
        decoder = self._images.decoder
        try:
            if decoder.header(file).getexif().get(ExifTags.Base.Orientation) not in range(2, 9):
                return file
            ImageOps.exif_transpose(decoder.with_pillow(file)).save(plain := io.BytesIO(), "PPM")
        except Unsupported:
            raise
        except (BadImage, OSError, SyntaxError) as error:
            raise ValueError(error) from None
        return plain.getvalue()

    def column(self, values: Sequence[Any], ids: Array, scope: Scope) -> Rows:
        files = [[file] for file in self.each(self.decode, values, ids)]
        tasks, own = (
            [Task(sample, sample + 1) for sample in ids.tolist()],
            _Renamed(scope, self.name),
        )
        counts = scope.tally.counts.copy()
        if (rows := self._images.decode_all(tasks, files, own)) is None:
            scope.tally.counts, alone = counts, PlainScope(scope.epoch, scope.tally)
            rows = join(
                [self._images.decode(*one, alone) for one in zip(tasks, files, strict=True)]
            )
        return {
            self.name + n.removeprefix("image"): c for n, c in rows.items() if n.startswith("image")
        }

    def collate(self, batch: Batch, tally: Tally) -> None:
        gather_views(batch, self.name)


def _may_have_orientation(file: Bytes) -> bool:
    """Asking Pillow would take a tenth of a JPEG's time, and all of a PNG's."""
    if file[:2] != b"\xff\xd8":
        return any(
            map(bytes(file).__contains__, (b"eXIf", b"EXIF", b"exif", b"Exif", b"Orientation"))
        )
    at = 2
    while at + 4 < len(file) and file[at] == 0xFF and file[at + 1] not in (_APP1, 0xFF):
        if file[at + 1] == _START_OF_SCAN:
            return False
        at += 2 + int.from_bytes(file[at + 2 : at + 4])
    return True
