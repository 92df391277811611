"""Check a storage, dataset or loader against its contract, from any test framework.

Each check returns None, or raises `AssertionError` with the promise that was broken.
"""

from dlexp.testing.datasets import check_dataset
from dlexp.testing.loaders import check_loader
from dlexp.testing.stores import check_store

__all__ = ["check_dataset", "check_loader", "check_store"]
