"""Work with a running Lightning `Trainer`, which tells its loaders nothing about itself.

dlexp finds the trainer among the callers, and never imports Lightning.
"""

import math
import sys
from collections.abc import Sized
from types import FrameType
from typing import Any, Literal

_MODULES = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")


def running_trainer() -> Any:
    """Return the Lightning `Trainer` that this thread is running under, or None."""
    if not any(name in sys.modules for name in _MODULES):
        return None
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__") in _MODULES and "self" in frame.f_locals:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def trains_on(trainer: Any, batches: object) -> bool:
    """Return whether the trainer is in its training loop, with `batches` among its loaders."""
    combined = trainer.fit_loop._combined_loader
    if not trainer.training or combined is None:
        return False
    return any(loader is batches for loader in combined.flattened)


def passes_in_an_epoch(trainer: Any, batches: Sized) -> int:
    """Return how many passes an epoch of the trainer begins. It repeats the shorter loaders."""
    if len(trainer.fit_loop._combined_loader.flattened) == 1:
        return 1
    try:
        return max(math.ceil(trainer.num_training_batches / len(batches)), 1)
    except (TypeError, OverflowError):  # one of the loaders has no length
        return 1


def load_forgotten_states(trainer: Any) -> None:
    """Make a resuming trainer give its training loaders their states, if it has not done so.

    Lightning does that while it sets its loaders up. `estimated_stepping_batches` makes it set them
    up before it has read the checkpoint, and it then never comes back to their states.
    """
    trainer.fit_loop._load_combined_loader_states()


def resumed_part(trainer: Any) -> Literal["start", "middle", "end"] | None:
    """Return where in its epoch a trainer takes up its checkpoint, or None if it starts anew."""
    loop = trainer.fit_loop
    if not loop.restarting:
        return None
    done = loop.epoch_loop.batch_progress.current.processed
    if done < trainer.num_training_batches:
        return "middle" if done else "start"
    # Only a checkpoint from the hook after an epoch's last batch makes it count from 0 again.
    return "start" if getattr(loop.epoch_loop, "restarted_on_train_batch_end", False) else "end"
