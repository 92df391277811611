"""Tell accelerate where an epoch ends, as one of its own prepared loaders does.

`Accelerator.accumulate` then applies an epoch's last gradients, and `gather_for_metrics` leaves
out the rows that only pad the ranks' shares. dlexp never imports accelerate for this.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class ActiveLoader:
    """An object with the two attributes that accelerate's `GradientState` reads from a loader."""

    def __init__(self, processes: int = 1) -> None:
        self._processes, self._is_last = processes, False
        self._count_real_rows: Callable[[int], int | None] = lambda processes: None

    def follow(self, is_last: bool, count_real_rows: Callable[[int], int | None]) -> None:
        """Describe the batch that is about to be handed out.

        Args:
            is_last: Whether the batch ends its epoch.
            count_real_rows: `Pass.count_real_rows` of the batch's pass.
        """
        self._is_last, self._count_real_rows = is_last, count_real_rows

    @property
    def end_of_dataloader(self) -> bool:
        # Padding can begin before the last batch, and accelerate drops it only "at the end".
        if sys._getframe(2).f_code.co_name == "gather_for_metrics":
            return self.remainder > 0
        return self._is_last

    @property
    def remainder(self) -> int:
        """The number of gathered rows that accelerate is to keep, or 0 for all of them."""
        return self._count_real_rows(self._processes) or 0


@contextmanager
def as_active_loader() -> Iterator[ActiveLoader]:
    """Yield an object that is accelerate's running loader in the block, if accelerate is in use."""
    module = sys.modules.get("accelerate.state")
    if module is None or not module.GradientState._shared_state:
        yield ActiveLoader()
        return
    state = module.GradientState()
    active = ActiveLoader(module.AcceleratorState._shared_state.get("num_processes", 1))
    state._add_dataloader(active)
    try:
        yield active
    finally:
        if module.GradientState._shared_state:  # the program may have reset it
            state._remove_dataloader(active)
