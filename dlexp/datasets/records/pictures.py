"""Find image fields that may be masks or depth maps, which resizing as photos would corrupt."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from dlexp.contracts import PlainScope, Store, Task
from dlexp.doubts import doubt
from dlexp.errors import SampleError
from dlexp.fields import Field, Values
from dlexp.fields.images.decoder import BadImage, Decoder
from dlexp.fields.images.depth import DEEP_MODES
from dlexp.fields.images.pillow_settings import pillow_settings
from dlexp.fields.naming import has_named_kind
from dlexp.fields.picture_names import PHOTO_NAME, kind_by_name
from dlexp.formats import Format
from dlexp.tally import Tally

if TYPE_CHECKING:
    from dlexp.datasets.records import Records

Look = Literal["colour", "grey", "blank", "coded", "deep"]
"""A class of images by their pixel values, which helps to tell a mask from a photograph.

`colour` and `grey` are photographs. `blank` has one colour all over, `coded` has a palette or few
distinct values, and `deep` has more than 8 bits a value.
"""
_SAMPLES = 6
_FEW_VALUES, _MOST_CLASSES, _FLAT_SHARE = 32, 256, 0.8
_SIDE = 256


def mask_doubts(format: Format, store: Store, options: "Records") -> list[str]:
    """Return a warning if a field that is decoded as photographs may hold masks or depth maps.

    The warning is a doubt: see `dlexp.doubts`. A few samples are read to decide, but only if there
    are several image fields, or one has a name that suggests a mask.

    Args:
        format: The result of `Format.completed`, as in `mask_doubts(format, store, dataset)`.
        store: The store that holds the data.
        options: The dataset. A field whose kind `dataset.fields` names is never doubted.
    """
    pictures = [field for field in format.fields if field.kind == "image"]
    suspects = [
        field
        for field in pictures
        if not (has_named_kind(options.fields, field.name) or PHOTO_NAME.fullmatch(field.name))
        and (len(pictures) > 1 or kind_by_name(_names(field), loosely=True))
    ]
    if not suspects or options.decode:
        return []
    looks = _looks(format, store, options, pictures)
    has_colour = any("colour" in own or "blank" in own for own in looks.values())
    kinds = {f.name: kind for f in suspects if (kind := _likely_kind(f, looks[f.name], has_colour))}
    if not kinds:
        return []
    words = " ".join(_override(field, kinds.get(field.name), options) for field in format.fields)
    text = (
        f"{' and '.join(kinds)} may hold masks or depth maps, and not photographs. The recipe "
        "for photographs would blur and normalise them. Name each kind, which is mask, depth or "
        f"image, along with the other fields: {words}."
    )
    return [doubt("masks", text)]


def _names(field: Field) -> str:
    return " ".join((field.name, *field.sources))


def _likely_kind(field: Field, looks: set[Look], has_colour: bool) -> str | None:
    """Return `mask` or `depth`, or None if the field plainly holds photographs."""
    if kind := kind_by_name(_names(field), loosely="colour" not in looks):
        return kind
    if "colour" in looks:
        return None
    if "deep" in looks or (looks == {"grey"} and has_colour):
        return "depth"
    return "mask" if "coded" in looks and "grey" not in looks else None


def _override(field: Field, kind: str | None, options: "Records") -> str:
    """Return the command-line override that selects the field. Hydra keys cannot hold dots."""
    name, source = re.sub(r"\W", "_", field.name), ";".join(field.sources)
    kind = kind or (field.kind if has_named_kind(options.fields, field.name) else None)
    return shlex.quote(f"dataset.fields.{name}={source}{f':{kind}' if kind else ''}")


def _looks(
    format: Format, store: Store, options: "Records", pictures: list[Field]
) -> dict[str, set[Look]]:
    from dlexp.fields.images.pillow import PillowDecoder  # It imports torch.
    from dlexp.fields.images.recipes import Recipe

    decoder = PillowDecoder(Recipe(False, 1, 1, False, 0), options.max_pixels)
    looks: defaultdict[str, set[Look]] = defaultdict(set)
    for values in _some_values(format, store):
        for field in pictures:
            mode = format.facts.get("declared", {}).get(field.name, {}).get("mode")
            for value in values[field.name]:
                for file in value[:2] if isinstance(value, list) else [value]:
                    if isinstance(file, bytes | memoryview):
                        with suppress(BadImage, OSError, SyntaxError, ValueError):
                            looks[field.name].add(_look(decoder, file, mode))
    return looks


def _some_values(format: Format, store: Store) -> Iterator[Values]:
    """Yield the values of a few samples, which are spread evenly over the data.

    If the format reads samples only in groups, the first few samples are taken, to read one group.
    """
    starts, stops = format.blocks()
    if format.reads_groups:
        tasks = [Task(starts.item(0), min(starts.item(0) + _SAMPLES, stops.item(0)))]
    else:
        chosen = np.unique(np.linspace(0, stops.item(-1) - 1, _SAMPLES).astype(np.int64))
        tasks = [Task(sample, sample + 1) for sample in chosen.tolist()]
    for task in tasks:
        with suppress(SampleError):  # A bad sample is reported later, when an epoch reads it.
            data = [store.read(read) for read in format.reads(task)]
            yield format.values(task, data, PlainScope(0, Tally()))


def _look(decoder: Decoder, file: Any, declared_mode: str | None) -> Look:
    picture = decoder.header(file)
    if (declared_mode or picture.mode) in DEEP_MODES:
        return "deep"
    if (declared_mode or picture.mode) in ("P", "1") and picture.format != "GIF":
        return "coded"
    is_lossy = picture.format in ("JPEG", "MPO")
    with pillow_settings(decoder.max_pixels):
        picture = picture.convert(declared_mode) if declared_mode else picture
        step = max(max(picture.size) // _SIDE, 1)
        pixels = np.asarray(picture.convert("RGB"))[::step, ::step].astype(np.int32)
    values = pixels @ np.array([1 << 16, 1 << 8, 1])
    count = len(np.unique(values))
    is_grey = bool((pixels == pixels[..., :1]).all())
    if count == 1 and len(picture.getbands()) > 2:
        return "blank"
    is_flat = (values[1:, 1:] == values[:-1, :-1]).sum() > _FLAT_SHARE * values.size
    if not is_lossy and count <= (_MOST_CLASSES if is_flat else _FEW_VALUES):
        return "coded"
    return "grey" if is_grey else "colour"
