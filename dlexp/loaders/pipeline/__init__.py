"""Our loader: threads that read ahead, threads that decode, and batches filled in place."""

from collections.abc import Iterable, Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from dlexp.contracts import Bottleneck, Feed, Loader, Measured, TrialChange, Tunable, Work
from dlexp.errors import IncompatibleOptions, UsageError
from dlexp.loaders.pipeline.cache import SERVED


class Pipeline(Loader):
    prefers: ClassVar[Mapping[str, str]] = {"decoder": "turbo"}
    tunable_keys: ClassVar[Mapping[str, Tunable]] = {
        "readers": Tunable(512, "io"),
        **Loader.tunable_keys,
    }

    readers: Annotated[int, Field(ge=1, le=1024)] = 32
    read_ahead_mb: Annotated[float, Field(ge=0)] = 256
    processes: Annotated[int, Field(ge=0, le=256)] = 0
    decoded_cache: Literal["none", "memory"] = "none"
    decoded_cache_mb: Annotated[float, Field(ge=0)] = 4000

    @property
    def forms(self) -> tuple[str, ...]:
        return ("tasks", "opaque")

    def check(self) -> None:
        if self.processes > self.workers:
            raise UsageError("Each of loader.processes needs a thread. Raise loader.workers.")
        if self.processes and self.decoded_cache != "none":
            raise UsageError("Processes cannot share loader.decoded_cache. Set loader.processes=0.")

    def one_worker(self) -> list[str]:
        if self.processes:
            return [*super().one_worker(), "loader.processes=0"]
        return super().one_worker()

    def suggest_remedies(self, bottleneck: Bottleneck, measured: Measured) -> Iterable[str]:
        experiment = measured.experiment
        if bottleneck == "storage" and experiment.form == "tasks":
            for readers in (max(4 * self.readers, 32), max(8 * self.readers, 128)):
                yield self.with_prefetch(f"loader.readers={min(readers, 1024)}")
            yield self.with_prefetch(f"loader.read_ahead_mb={4 * max(self.read_ahead_mb, 64):g}")
            yield from self.working_ahead(measured)  # more workers would not read more
        else:
            yield from super().suggest_remedies(bottleneck, measured)
        on_threads = experiment.form == "tasks" and experiment.dataset.own_code
        if bottleneck == "decode" and on_threads and measured.workers_idle:
            yield f"loader.processes={self.workers}"  # the user's code may hold the GIL

    def result_warnings(self, measured: Measured) -> Iterable[str]:
        if served := measured.counts.get(SERVED):
            share = served / measured.samples
            yield f"The decoded cache served {share:.0%} of the samples, which were not read again."

    def trial_changes(self) -> Iterable[TrialChange]:
        if self.decoded_cache != "none":
            warning = "Trials are first passes, so they ran without the decoded cache."
            yield TrialChange("loader.decoded_cache", "none", warning)

    def open(self, work: Work) -> Feed:
        if self.decoded_cache != "none" and work.hooks.task_is_batch:
            raise IncompatibleOptions(
                "loader.decoded_cache cannot tell what is random in this dataset."
            )
        if work.hooks.opaque is not None:
            if self.processes:
                raise IncompatibleOptions(
                    "Your dataset gets a process for each worker. Leave out loader.processes."
                )
            from dlexp.loaders.pipeline.opaque import OpaqueFeed

            return OpaqueFeed(work, self.workers, self.batch_size, self.prefetch)
        if self.processes:
            from dlexp.loaders.pipeline.processes import ProcessFeed

            return ProcessFeed(self, work)
        from dlexp.loaders.pipeline.feed import PipelineFeed

        return PipelineFeed(self, work)
