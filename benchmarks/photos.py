"""Folders of other kinds of image, made once from dlexp's synthetic ImageNet files."""

import io
import shutil
from pathlib import Path

from PIL import Image

from dlexp.demo.images import SyntheticImages
from dlexp.runtime.host import cache_dir


def _camera(image: Image.Image, n: int) -> tuple[Image.Image, dict]:
    """12 megapixels, with 4:2:0 or 4:2:2 and a restart marker for each row, as phones write."""
    photo, tile = Image.new("RGB", (4032, 3024)), image.resize((576, 432))
    for x in range(0, 4032, 576):
        for y in range(0, 3024, 432):
            photo.paste(tile, (x, y))
    return photo, {"quality": 92, "subsampling": 2 - n % 2, "restart_marker_rows": 1}


KINDS = {
    "imagenet": (24_000, "JPEG", None),
    "png": (1500, "png", lambda image, n: (image, {})),
    "webp": (1500, "webp", lambda image, n: (image, {"quality": 90, "method": 0})),
    "camera": (256, "jpg", _camera),
    "tiny": (50_000, "png", lambda image, n: (image.resize((32, 32), box=_box(image, n)), {})),
}


def _box(image: Image.Image, n: int) -> tuple[int, ...]:
    corner = n // 2000
    return corner, corner, min(image.size), min(image.size)


def folder(kind: str) -> Path:
    done = cache_dir() / "benchmarks" / kind
    if done.exists():
        return done
    count, ending, change = KINDS[kind]
    shutil.rmtree(partial := done.with_suffix(".partial"), ignore_errors=True)
    originals = min(count, 2000 if change else 6000)
    for first in range(originals):
        data = SyntheticImages().content(first)
        image = Image.open(io.BytesIO(data)).convert("RGB") if change else None
        for n in range(first, count, originals):
            file = partial / f"class_{n // 100:03d}" / f"{n:06d}.{ending}"
            file.parent.mkdir(parents=True, exist_ok=True)
            if change:
                changed, options = change(image, n)
                changed.save(file, **options)
            elif n == first:
                (original := file).write_bytes(data)
            else:  # a long epoch that fits in the page cache
                file.hardlink_to(original)
    return partial.rename(done)
