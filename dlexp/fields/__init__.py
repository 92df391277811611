"""A field says what a sample's stored values mean. Its `Kind` decodes them, in any format."""

from dlexp.fields.base import Kind, Values
from dlexp.fields.naming import Field, choose

__all__ = ["Field", "Kind", "Values", "choose"]
