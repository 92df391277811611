"""Tar shards in WebDataset's layout."""

from dlexp.formats.tar.records import Tar

__all__ = ["Tar"]
