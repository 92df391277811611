"""Tell from a field's name or a folder's whether its pictures are likely masks or depth maps."""

import re

PHOTO_NAME = re.compile(r"(jpeg|input_?)?im(age|g)s?|rgbs?|photos?|jpe?g", re.IGNORECASE)
"""Matches the whole of a name that stands for photographs."""
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_PLAIN = {
    **dict.fromkeys(("mask", "seg", "segm", "segmap", "segmentation", "trimap"), "mask"),
    **dict.fromkeys(("semseg", "panoptic"), "mask"),
    **dict.fromkeys(("depth", "depthmap", "disparity"), "depth"),
}
_LOOSE = dict.fromkeys(("annotation", "label", "gt", "semantic", "matte", "alpha"), "mask")


def kind_by_name(name: str, loosely: bool = False) -> str | None:
    """Return `mask` or `depth` if a word in the name says so, as in `kind_by_name("seg.png")`.

    Args:
        name: The name of a field, a file's ending or a folder.
        loosely: Whether to count words such as `label` and `gt`, which also name photographs.
    """
    kinds = _PLAIN | _LOOSE if loosely else _PLAIN
    words = (word.lower().removesuffix("s") for word in _WORD.findall(name))
    return next((kinds[word] for word in words if word in kinds), None)
