"""Folders of loose files."""

from dlexp.formats.folder.members import Folder

__all__ = ["Folder"]
