"""Folders of images, one folder per class."""

from dlexp.datasets.images.dataset import Images

__all__ = ["Images"]
