"""Our loader: threads that read ahead, threads that decode, and batches filled in place."""

from collections.abc import Mapping
from typing import Annotated, ClassVar

from pydantic import Field

from dlexp.contracts import Feed, Loader, Opaque, Work


class Pipeline(Loader):
    prefers: ClassVar[Mapping[str, str]] = {"decoder": "turbo"}

    readers: Annotated[int, Field(ge=1, le=1024)] = 32
    read_ahead_mb: Annotated[float, Field(ge=0)] = 256

    @property
    def forms(self) -> tuple[str, ...]:
        return ("tasks", "opaque")

    def open(self, work: Work) -> Feed:
        if isinstance(work.source, Opaque):
            from dlexp.loaders.pipeline.opaque import OpaqueFeed

            return OpaqueFeed(work, self.workers, self.batch_size, self.prefetch)
        from dlexp.loaders.pipeline.feed import PipelineFeed

        return PipelineFeed(
            work,
            self.workers,
            self.readers,
            self.batch_size,
            self.prefetch,
            self.read_ahead_mb * 1e6,
        )
