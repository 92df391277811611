"""`loader=webdataset` loads `dataset=shards` with WebDataset, inside a DataLoader."""

from typing import ClassVar

from dlexp.contracts import Access, Feed, Loader, Work
from dlexp.errors import UsageError, require


class WebDataset(Loader):
    encodings: ClassVar[tuple[str, ...]] = ("shards",)

    @property
    def forms(self) -> tuple[str, ...]:
        return ("encoded",)

    @property
    def access(self) -> Access:
        return "link"

    def check(self) -> None:
        require("webdataset", "webdataset")
        if not (self.workers and self.prefetch):
            raise UsageError(
                "loader=webdataset always works ahead. Raise loader.workers and prefetch."
            )

    def open(self, work: Work) -> Feed:
        from dlexp.loaders.webdataset.feed import WebDatasetFeed

        return WebDatasetFeed(self, work)
