"""Storage formats, such as tar and Parquet. A format finds a sample's bytes, undecoded."""

from dlexp.formats.base import Format, Listed, pack_counts
from dlexp.formats.scan import Files

__all__ = ["Files", "Format", "Listed", "pack_counts"]
