"""A field is a named value of a sample. Its `Kind`, such as image or text, decodes it."""

from dlexp.fields.base import Kind, Values
from dlexp.fields.naming import Field, choose

__all__ = ["Field", "Kind", "Values", "choose"]
