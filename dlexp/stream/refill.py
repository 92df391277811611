"""Deal with batches of which `on_error=skip` has left nothing."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dlexp.contracts import Batch, Stage
from dlexp.order.plan import Plan
from dlexp.stream.stages import StreamLog


@dataclass
class Refill(Stage[Batch | None, Batch | None]):
    """The stage that replaces each lost batch if ranks are in step, or else logs it as lost.

    Ranks that exchange gradients hang unless all of them take the same number of steps.
    """

    plan: Plan
    replacement: Callable[[int, int], Batch]
    """A function that loads a batch for a step, with at most the given number of rows."""
    log: StreamLog
    step: int = 0

    def process(self, item: Batch | None) -> list[Batch | None]:
        step, size = self.step, self.plan.batch_size
        self.step += 1
        if item is None and self.plan.in_step:
            rows = min(size, self.plan.kept - step * size) if self.plan.arranged else size
            item = self.replacement(step, rows)
            self.log.refilled[step] = np.array(item["id"].tolist(), np.int64)
        elif item is None:
            self.log.lost.add(step)
        return [item]
