"""Open shards as WebDataset does, but keep their presigned links out of the process list."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from webdataset.cache import FileCache, StreamingOpen
from webdataset.gopen import Pipe, gopen

_CURL = ["curl", "--connect-timeout", "30", "--retry", "30", "--retry-delay", "2", "-f", "-s", "-L"]
"""The command with which WebDataset reads a URL."""
_CLOSED_EARLY = [141, 23]
"""curl's exit statuses when its reader stops before the end."""


@dataclass
class Opener:
    """A stage in place of WebDataset's own opener, which puts each URL on curl's command line.

    Any user of the machine can read a command line, and a presigned link needs no other key.
    """

    links: dict[str, str]
    """The path or URL of each shard, by the name that WebDataset knows and quotes in errors."""

    def __call__(self, shards: Iterator[dict[str, str]]) -> Iterator[dict[str, Any]]:
        for shard in shards:
            name = shard["url"]
            link = self.links[name]
            with _curl(link) if re.match("https?://", link) else _open(link) as stream:
                yield {"url": name, "stream": stream}

    def replace_in(self, dataset: Any) -> None:
        """Put this object in place of the built-in opener, among the stages of a `WebDataset`."""
        theirs = (StreamingOpen, FileCache)  # WDS_CACHE chooses the second, which hides the store
        (at,) = (n for n, stage in enumerate(dataset.pipeline) if isinstance(stage, theirs))
        dataset.pipeline[at] = self


def _open(link: str) -> Any:
    return gopen(link) if re.match(r"\w+://", link) else open(link, "rb")


def _curl(link: str) -> Any:
    """Start curl, and give it the link as a config file on its stdin."""
    quoted = link.replace("\\", "\\\\").replace('"', '\\"')
    theirs, ours = os.pipe()
    with open(theirs, "rb") as stdin, open(ours, "w", encoding="utf-8") as config:
        words = [*_CURL, "--globoff", "--config", "-"]
        stream = Pipe(words, mode="rb", bufsize=8192, ignore_status=_CLOSED_EARLY, stdin=stdin)
        config.write(f'url = "{quoted}"\n')
    return stream
