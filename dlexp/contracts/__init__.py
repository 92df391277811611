"""What each axis of an experiment promises the others.

Each axis has a `Part`: validated options, built from a config group. Making one does no I/O and
imports nothing heavy, so a bad config is refused at once. Its `open` returns the object that
does the work, in the process that measures.
"""

from dlexp.contracts.base import (
    COLUMN,
    ENDLESS,
    STALL_TIMEOUT_S,
    WHOLE,
    Allocate,
    Batch,
    Bytes,
    Context,
    Part,
    Ranges,
    Read,
    Rows,
    Task,
)
from dlexp.contracts.dataset import (
    Dataset,
    EncodedImages,
    EncodedTable,
    Opaque,
    Scope,
    Source,
    Synthetic,
)
from dlexp.contracts.device import Device, Finish, Place, Port, Step
from dlexp.contracts.experiment import Experiment, Payoff, Tracking
from dlexp.contracts.loader import Feed, Loader, Tasks, Work
from dlexp.contracts.sampler import Sampler
from dlexp.contracts.storage import CacheBytes, Served, Storage, Store

__all__ = [
    "COLUMN",
    "ENDLESS",
    "STALL_TIMEOUT_S",
    "WHOLE",
    "Allocate",
    "Batch",
    "Bytes",
    "CacheBytes",
    "Context",
    "Dataset",
    "Device",
    "EncodedImages",
    "EncodedTable",
    "Experiment",
    "Feed",
    "Finish",
    "Loader",
    "Opaque",
    "Part",
    "Payoff",
    "Place",
    "Port",
    "Ranges",
    "Read",
    "Rows",
    "Sampler",
    "Scope",
    "Served",
    "Source",
    "Step",
    "Storage",
    "Store",
    "Synthetic",
    "Task",
    "Tasks",
    "Tracking",
    "Work",
]
