"""Re-export `Kind` under the import path that the documentation uses."""

from dlexp.fields.base import Kind

__all__ = ["Kind"]
