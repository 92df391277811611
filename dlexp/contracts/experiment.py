"""One job's config, and which parts go together."""

from typing import Annotated, Literal

from pydantic import Field

from dlexp.contracts.base import STALL_TIMEOUT_S, Part
from dlexp.contracts.dataset import Dataset
from dlexp.contracts.device import Device, Step
from dlexp.contracts.loader import Loader
from dlexp.contracts.sampler import Sampler
from dlexp.contracts.storage import Storage
from dlexp.errors import UsageError, require


class Tracking(Part):
    enabled: bool = True
    uri: Annotated[str, Field(min_length=1)] = "sqlite:///mlflow.db"
    experiment: Annotated[str, Field(min_length=1)] = "dlexp"


class Payoff(Part):
    """Makes a sweep over two storages a study of the second as a cache of the first."""

    max_readers: Annotated[int, Field(ge=1, le=1024)] = 256
    min_gain: Annotated[float, Field(ge=0)] = 0.05


class Explain(Part):
    trial_s: Annotated[float, Field(gt=0)] = 1.5
    budget_s: Annotated[float, Field(gt=0)] = 32


class Tune(Part):
    trial_s: Annotated[float, Field(gt=0)] = 1.5
    budget_s: Annotated[float, Field(gt=0)] = 120
    memory_gb: Annotated[float, Field(gt=0)] | None = None
    accelerators: bool = False
    max_accelerators: Annotated[int, Field(ge=1, le=256)] = 16


class Probe(Part):
    """Makes a job a short trial of one stage. `explain` and `tune` set it."""

    stage: Literal["whole", "load", "read", "decode", "transfer", "step"]
    first: Annotated[int, Field(ge=0)]
    """How far into its share of the data a rank starts."""
    rows: Annotated[int, Field(ge=1)]
    warm_up_rows: Annotated[int, Field(ge=1)]


class Experiment(Part):
    """One job's config: a part for each axis, and the top-level keys."""

    dataset: Dataset
    storage: Storage
    loader: Loader
    device: Device
    sampler: Sampler
    step: Step
    epochs: Annotated[int, Field(ge=1)] = 3
    repeats: Annotated[int, Field(ge=1)] | Literal["auto"] = 1
    repeats_budget_s: Annotated[float, Field(gt=0)] = 600
    ranks: Annotated[int, Field(ge=1, le=256)] | Literal["auto"] = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    duration_s: Annotated[float, Field(gt=0)] | None = None
    cache: Literal["keep", "cold"] = "keep"
    on_error: Literal["fail", "skip"] = "fail"
    stall_timeout_s: Annotated[float, Field(gt=0, le=1e6)] = STALL_TIMEOUT_S
    startup_timeout_s: Annotated[float, Field(gt=0, le=1e6)] | None = None
    tracking: Tracking = Field(default_factory=Tracking)
    profile: bool = False
    payoff: Payoff | None = None
    explain: Explain | None = None
    tune: Tune | None = None
    probe: Probe | None = None

    @property
    def form(self) -> str | None:
        """The form in which the loader takes the dataset."""
        forms = [form for form in self.dataset.forms if form in self.loader.forms]
        readable = self.dataset.encoding in self.loader.encodings
        return next((form for form in forms if form != "encoded" or readable), None)

    def check(self) -> None:
        for _, part in self:
            if isinstance(part, Part):
                part.check()
        if self.profile:
            require("profile", "pyinstrument")
        if self.form is None and "encoded" in self.loader.forms:
            raise UsageError(
                f"This loader reads for itself, and only {' or '.join(self.loader.encodings)}. "
                "Use loader=torch or pipeline."
            )
        if self.form == "encoded" and getattr(self.dataset, "decoder", "auto") not in (
            "auto",
            "pillow",
        ):
            raise UsageError("This loader decodes for itself. Leave dataset.decoder out.")
        if self.form is None:
            raise UsageError(
                f"This loader takes the form {' or '.join(self.loader.forms)}, and this "
                f"dataset offers {' or '.join(self.dataset.forms)}. Use loader=torch."
            )
        if self.dataset.is_graph != self.sampler.expands:
            remedy = (
                "sampler=neighbor, pyg or quiver" if self.dataset.is_graph else "sampler=shuffle"
            )
            raise UsageError(f"Graphs and graph samplers only go with each other. Use {remedy}.")
        if self.dataset.is_graph and (self.storage.delay_ms or self.cache == "cold"):
            raise UsageError(
                "A graph is in memory during the epochs, so storage.delay_ms and cache=cold would "
                "change nothing. To time the storage, use dataset.rebuild=true."
            )
        if self.form != "tasks" and self.storage.delay_ms:
            raise UsageError("storage.delay_ms cannot delay reads that dlexp does not make itself.")
        if self.form == "opaque" and self.cache == "cold":
            raise UsageError("cache=cold cannot tell which files your dataset reads. Use keep.")
        if self.dataset.path is None and self.dataset.synthetic is None and self.form != "opaque":
            raise UsageError("This dataset has no synthetic data. Set dataset.path.")
        if self.dataset.path is None and self.storage.root is not None:
            raise UsageError(
                "storage.root needs a path under it. Set dataset.path, if only to '.'."
            )
        if self.dataset.path is None and (given := self.storage.addresses()):
            raise UsageError(
                f"storage.{given[0]} needs the place of the data there. Set dataset.path; "
                "`dlexp generate` with the same keys fills an empty one with synthetic data."
            )
