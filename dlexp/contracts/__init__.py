"""What each axis of an experiment promises the others.

Each axis has an `Option`: validated settings, built from a config group. Making one does no I/O
and imports nothing heavy, so a bad config is refused at once. Its `open` returns the object that
does the work, in the process that measures. `dlexp.testing` checks a part against these promises.
"""

from dlexp.contracts.base import (
    COLUMN,
    ENDLESS,
    OWN_DATA,
    STALL_TIMEOUT_S,
    UNKNOWN_LENGTH,
    Allocate,
    Batch,
    Bytes,
    Context,
    IdBatchTask,
    Part,
    Ranges,
    Read,
    Rows,
    Streamed,
    Task,
    WholeFile,
)
from dlexp.contracts.batching import Batching, Piece, Shuffling
from dlexp.contracts.dataset import Dataset, Synthetic
from dlexp.contracts.device import Device, Emulated, Finish, Place, Port, Step
from dlexp.contracts.encoded import EncodedImages, EncodedTable, ImageRecipe
from dlexp.contracts.experiment import Experiment, Tracking
from dlexp.contracts.graph import Adj, Csr, Expander, GraphSampler, Subgraph
from dlexp.contracts.hooks import (
    Cacheable,
    CacheableDecode,
    DecodesTogether,
    Divisible,
    FinishesTogether,
    Hooks,
    KeptPerSample,
    NamesBatching,
    OffersEncoded,
    Streams,
    WrapsDataset,
    offered,
)
from dlexp.contracts.loader import Feed, Loader, Tasks, Work
from dlexp.contracts.option import Bottleneck, Measured, Option, TrialChange, Tunable
from dlexp.contracts.sampler import Sampler, permuted
from dlexp.contracts.source import Opaque, PlainScope, Scope, Source, Whole
from dlexp.contracts.storage import Access, CacheBytes, ReadMany, Served, Storage, Store
from dlexp.contracts.studies import Explain, Payoff, Probe, Tune

WHOLE, Keeper, Picked = UNKNOWN_LENGTH, CacheableDecode, IdBatchTask  # as released

__all__ = [
    "COLUMN",
    "ENDLESS",
    "OWN_DATA",
    "STALL_TIMEOUT_S",
    "UNKNOWN_LENGTH",
    "WHOLE",
    "Access",
    "Adj",
    "Allocate",
    "Batch",
    "Batching",
    "Bottleneck",
    "Bytes",
    "CacheBytes",
    "Cacheable",
    "CacheableDecode",
    "Context",
    "Csr",
    "Dataset",
    "DecodesTogether",
    "Device",
    "Divisible",
    "Emulated",
    "EncodedImages",
    "EncodedTable",
    "Expander",
    "Experiment",
    "Explain",
    "Feed",
    "Finish",
    "FinishesTogether",
    "GraphSampler",
    "Hooks",
    "IdBatchTask",
    "ImageRecipe",
    "Keeper",
    "KeptPerSample",
    "Loader",
    "Measured",
    "NamesBatching",
    "OffersEncoded",
    "Opaque",
    "Option",
    "Part",
    "Payoff",
    "Picked",
    "Piece",
    "Place",
    "PlainScope",
    "Port",
    "Probe",
    "Ranges",
    "Read",
    "ReadMany",
    "Rows",
    "Sampler",
    "Scope",
    "Served",
    "Shuffling",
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
    "TrialChange",
    "Tunable",
    "Tune",
    "Whole",
    "WholeFile",
    "Work",
    "WrapsDataset",
    "offered",
    "permuted",
]
