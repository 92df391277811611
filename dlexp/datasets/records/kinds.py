"""The import path of `Kind` that the manual shows."""

from dlexp.fields.base import Kind

__all__ = ["Kind"]
