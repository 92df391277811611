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
    Picked,
    Ranges,
    Read,
    Rows,
    Streamed,
    Task,
    WholeFile,
)
from dlexp.contracts.dataset import (
    Dataset,
    EncodedImages,
    EncodedTable,
    ImageRecipe,
    Keeper,
    Opaque,
    PlainScope,
    Scope,
    Source,
    Streams,
    Synthetic,
    Whole,
)
from dlexp.contracts.device import Device, Emulated, Finish, Place, Port, Step
from dlexp.contracts.experiment import Experiment, Explain, Payoff, Probe, Tracking, Tune
from dlexp.contracts.graph import Adj, Csr, Expander, GraphSampler, Subgraph
from dlexp.contracts.loader import Feed, Loader, Tasks, Work
from dlexp.contracts.sampler import Sampler, permuted
from dlexp.contracts.storage import CacheBytes, Served, Storage, Store

__all__ = [
    "COLUMN",
    "ENDLESS",
    "STALL_TIMEOUT_S",
    "WHOLE",
    "Adj",
    "Allocate",
    "Batch",
    "Bytes",
    "CacheBytes",
    "Context",
    "Csr",
    "Dataset",
    "Device",
    "Emulated",
    "EncodedImages",
    "EncodedTable",
    "Expander",
    "Experiment",
    "Explain",
    "Feed",
    "Finish",
    "GraphSampler",
    "ImageRecipe",
    "Keeper",
    "Loader",
    "Opaque",
    "Part",
    "Payoff",
    "Picked",
    "Place",
    "PlainScope",
    "Port",
    "Probe",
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
    "Streamed",
    "Streams",
    "Subgraph",
    "Synthetic",
    "Task",
    "Tasks",
    "Tracking",
    "Tune",
    "Whole",
    "WholeFile",
    "Work",
    "permuted",
]
