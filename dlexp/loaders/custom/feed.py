"""Call the user's factory for each epoch, and give its batches dlexp's keys."""

import inspect
from collections.abc import Generator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import default_convert

from dlexp.contracts import OWN_DATA, Batch, Feed, Tasks, Work
from dlexp.errors import DlexpError, UsageError, describe
from dlexp.runtime.user_code import build
from dlexp.tally import Tally
from dlexp.watching.attached.rows import count_rows

if TYPE_CHECKING:
    from dlexp.loaders.custom import Custom

_OFFERED = ("path", "epoch", "rank", "world_size", "workers", "batch_size")
_ALSO_OFFERED = ("prefetch", "drop_last", "seed")


class CustomFeed(Feed):
    ordered = False
    shards_itself = True

    def __init__(self, options: "Custom", work: Work) -> None:
        advice = "Name a function that returns batches: loader.factory._target_=my.make_loader"
        if not options.factory or "_target_" not in options.factory:
            raise UsageError(f"loader=custom has no factory. {advice}")
        self._options, self._work = options, work
        self._factory = build(options.factory | {"_partial_": True}, "loader.factory", advice)
        named = inspect.signature(self._factory).parameters
        offered = (*_OFFERED, *_ALSO_OFFERED)
        self._takes = [name for name in offered if name in named and name not in options.factory]
        self.reads_the_dataset = "path" in self._takes
        self.details = {"factory takes": ", ".join(self._takes) or "nothing"}

    def batches(self, epoch: int, tasks: Tasks, tally: Tally) -> Generator[Batch, None, None]:
        work, world, rows = self._work, getattr(tasks, "world", 1), 0
        if world > 1 and not {"rank", "world_size"} <= set(self._takes):
            raise UsageError("On several ranks, loader.factory must take rank and world_size.")
        values = dict(self._options) | {"epoch": epoch, "rank": tasks.rank, "world_size": world}
        values |= {"path": str(work.store.local_path("") or work.store.where()), "seed": work.seed}
        try:
            for theirs in self._factory(**{name: values[name] for name in self._takes}):
                batch = self._with_ids(theirs)
                rows += len(batch["id"])
                yield batch
                if tasks.overdue() or (work.limited and rows * world >= tasks.rows):
                    tasks.cut_short(rows)
                    return
        except DlexpError:
            raise
        except Exception as error:
            raise DlexpError(
                f"Your loader failed after {rows} samples: {describe(error)}"
            ) from error
        if self.reads_the_dataset and world == 1 and rows != tasks.rows:
            tally.counts["more_or_fewer_than_the_dataset"] += abs(rows - tasks.rows)

    def _with_ids(self, theirs: Any) -> Batch:
        key = self._options.id_key
        batch = default_convert(dict(theirs) if isinstance(theirs, Mapping) else {OWN_DATA: theirs})
        if key in batch:
            try:
                ids = torch.as_tensor(batch[key])
            except (TypeError, ValueError, RuntimeError):
                ids = None
            if ids is None or ids.ndim != 1 or ids.is_floating_point():
                raise UsageError(
                    f"A batch's {key!r} is no list of whole numbers, and so cannot be audited. "
                    "Name another key in loader.id_key, or null."
                )
            return {**batch, "id": ids.cpu().long()}
        if not (rows := count_rows(batch)):
            raise UsageError(
                f"Cannot count the samples in a {type(theirs).__name__}. loader.factory must "
                "return an iterable of batches, each with an array or a list of its samples."
            )
        return {**batch, "id": torch.full((rows,), -1)}

    def close(self) -> None:
        """Do nothing, since each epoch's iterable ends its own workers when it is dropped."""
