"""A format says where a sample's bytes are. It knows nothing of what they mean."""

from dlexp.formats.base import Format, Listed, pack_counts
from dlexp.formats.scan import Files

__all__ = ["Files", "Format", "Listed", "pack_counts"]
