"""Change Pillow's size limit and warnings only while dlexp decodes, because both are global."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

from dlexp.runtime.process_state import ignoring

# Damaged EXIF and palette transparency do not change the pixels, and the decoders check the size.
_HARMLESS = (
    "(possibly )?corrupt exif|metadata warning|truncated file read|palette images with"
    "|image size .* exceeds limit"
)

_lock = threading.Lock()
_raised = 0
"""The number of threads that need the higher limit at the moment."""
_theirs: int | None = None
"""The limit that the program had set, which is restored when the last thread has finished."""


@contextmanager
def pillow_settings(max_pixels: int) -> Iterator[None]:
    """Let Pillow open pictures of up to `max_pixels`, and hide its harmless warnings."""
    needed = -(-max_pixels // 2)  # Pillow refuses at twice its limit
    with ignoring(_HARMLESS, "PIL"):
        if _raised or (Image.MAX_IMAGE_PIXELS or needed) < needed:
            with _limit_raised(needed):
                yield
        else:
            yield


@contextmanager
def _limit_raised(needed: int) -> Iterator[None]:
    global _raised, _theirs
    with _lock:
        if not _raised:
            _theirs = Image.MAX_IMAGE_PIXELS
        _raised += 1
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or 0, needed)
    try:
        yield
    finally:
        with _lock:
            if _raised == 1:
                Image.MAX_IMAGE_PIXELS = _theirs
            _raised -= 1
