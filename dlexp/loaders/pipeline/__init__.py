"""Our loader: threads that read ahead, threads that decode, and batches filled in place."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from dlexp.contracts import Feed, Loader, Opaque, Whole, Work
from dlexp.errors import Impossible, UsageError


class Pipeline(Loader):
    prefers: ClassVar[Mapping[str, str]] = {"decoder": "turbo"}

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

    def open(self, work: Work) -> Feed:
        if self.decoded_cache != "none" and isinstance(work.source, Whole):
            raise Impossible("loader.decoded_cache cannot tell what is random in this dataset.")
        if isinstance(work.source, Opaque):
            if self.processes:
                raise Impossible(
                    "Your dataset gets a process for each worker. Leave out loader.processes."
                )
            from dlexp.loaders.pipeline.opaque import OpaqueFeed

            return OpaqueFeed(work, self.workers, self.batch_size, self.prefetch)
        if self.processes:
            from dlexp.loaders.pipeline.processes import ProcessFeed

            return ProcessFeed(self, work)
        from dlexp.loaders.pipeline.feed import PipelineFeed

        return PipelineFeed(self, work)
