"""Formats that read folders of separate files, rather than archives or tables."""

from dlexp.formats.folder.members import Folder

__all__ = ["Folder"]
