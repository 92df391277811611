"""`dlexp.batches`: the object that a training loop iterates, saves and restores."""

import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from dlexp import given, process_state
from dlexp.config.arguments import Overrides, objects_of, words_of
from dlexp.config.jobs import single
from dlexp.contracts import ENDLESS, Batch, Experiment
from dlexp.errors import DlexpError, UsageError
from dlexp.input.agreement import distributed_place
from dlexp.input.dealing import Split, share_size
from dlexp.secrets import masked_errors
from dlexp.training.opening import OpenInput, inherited
from dlexp.training.passes import SUPERSEDED, Pass
from dlexp.training.state import Position, States, why_no_state

if TYPE_CHECKING:
    import torch


@masked_errors()
@process_state.keeping_random()
def batches(
    overrides: Overrides = (),
    *,
    config_dir: str | os.PathLike[str] | None = None,
    config_name: str = "config",
    rank: int | None = None,
    world_size: int | None = None,
    dataset: Any = None,
    transform: Any = None,
    collate_fn: Any = None,
) -> "Batches":
    """The batches of a config, in this process. Nothing is timed, stored or tracked.

    `rank` and `world_size` default to those of `torch.distributed`, if it is initialised.
    """
    if rank is None and world_size is None:
        place = None
    elif _is_whole(rank) and _is_whole(world_size) and 0 <= rank < world_size:  # type: ignore[operator]
        place = (int(rank), int(world_size))  # type: ignore[arg-type]
    else:
        raise UsageError(
            f"Give both or neither of rank={rank!r} and world_size={world_size!r}, as whole "
            "numbers with rank below it."
        )
    objects = objects_of(dataset, transform, collate_fn)
    job = single(words_of(overrides, objects), config_dir, config_name, to_train=True).jobs[0]
    with given.offered(objects):
        return Batches(job.sharing(int(os.environ.get("LOCAL_WORLD_SIZE", 1))).experiment, place)


def _is_whole(number: object) -> bool:
    return hasattr(number, "__index__")


class Batches:
    """Each pass is the next epoch. A batch that the caller keeps is never overwritten."""

    def __init__(self, experiment: Experiment, place: tuple[int, int] | None) -> None:
        self._opened = OpenInput(experiment)
        self._input = self._opened.input
        self._states = States(self._opened)
        self._place = place
        self._closed = False
        self._upcoming = Position(0)
        """Where the next pass begins."""
        self._restored: Position | None = None
        """What was loaded, until a pass begins."""
        self._pass: Pass | None = None
        self._pass_is_latest = False
        """Whether the pass has moved since an epoch was set or a state loaded."""
        self._iterators = self._started = 0
        self.skipped: list[tuple[int, str]] = []
        """The ids that `on_error=skip` passed over in the last pass, each with the reason."""
        self.repeated: list[int] = []
        """The ids that the last pass gave again, in place of batches that it skipped whole."""
        if reason := why_no_state(self._opened):
            self.__class__ = _without_state(type(self), reason)

    @property
    def fingerprint(self) -> str:
        """Equal on ranks that listed the same data. Under torch.distributed dlexp compares them."""
        return self._opened.fingerprint

    @property
    def ordered(self) -> bool:
        """Whether samples arrive in the sampler's order, and not in one of the loader's own."""
        return self._input.feed.ordered

    @property
    def classes(self) -> list[str] | None:
        """The name of each class by its label, or None if the data names none."""
        return self._input.labelled.class_names() if self._input.labelled else None

    @property
    def class_to_idx(self) -> dict[str, int] | None:
        names = self.classes
        return None if names is None else {name: label for label, name in enumerate(names)}

    @property
    def batch_size(self) -> int:
        return self._input.experiment.loader.batch_size

    @property
    def num_samples(self) -> int | None:
        """How many samples an epoch has on all ranks together, before padding or dropping."""
        rows = self._input.epoch_rows(self.epoch)
        return None if rows == ENDLESS else rows

    @property
    def sampler(self) -> "RankSampler":
        return RankSampler(self)

    @property
    def padding(self) -> "torch.Tensor":
        """A CPU mask of the latest batch: true where a row only repeats one, to even out ranks."""
        import torch

        return torch.tensor(self._pass.padding() if self._pass else [], dtype=torch.bool)

    @property
    def epoch(self) -> int:
        """The epoch of the next pass."""
        return self._upcoming.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. The one that a loaded state is in keeps its position."""
        if not _is_whole(epoch) or epoch < 0:
            raise UsageError(f"An epoch is a whole number, and cannot be negative: {epoch!r}.")
        restored, self._pass_is_latest = self._restored, False
        self._upcoming = restored if restored and restored.epoch == epoch else Position(int(epoch))

    def state_dict(self) -> dict[str, str]:
        """Return the position after the last batch that was handed out, as plain data."""
        if self._pass and self._pass_is_latest:
            position = self._pass.position()
        elif self._pass_is_latest:  # it had nothing left of a restored epoch
            position = Position(self.epoch - 1, ended=True)
        elif self._restored and self._restored.following() == self._upcoming:
            position = self._restored
        else:
            position = self._upcoming
        if any(leg.lost and leg.split.world > 1 for leg in position.legs):
            self._opened.say(
                "This rank lost whole batches to on_error=skip, so its state differs from the "
                "others'. Save each rank's own, or use sampler.tail=pad."
            )
        return self._states.encode(position)

    @masked_errors()
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from that position. `{}` stands for the very start."""
        self._restored = self._states.decode(state_dict)
        self._upcoming, self._pass_is_latest = self._restored.following(), False
        if self._pass and os.getpid() == self._opened.owner:
            self._pass.end()

    def _share(self) -> tuple[int, Split]:
        rank, world = self._place or distributed_place()
        return rank, self._input.split(world, "pad" if world > 1 else "keep")

    def __len__(self) -> int:
        """This rank's batches in a whole epoch, also when a pass resumes."""
        if self._input.iterable:
            raise TypeError("How many batches an iterable dataset gives is not known beforehand.")
        return self._input.count_batches(self.epoch, *self._share())

    @masked_errors()
    def __iter__(self) -> Iterator[Batch]:
        """Return the next pass. It begins, and ends the one before, with its first `next`."""
        if self._closed:
            raise UsageError("These batches are closed. Iterate inside the `with` block.")
        if os.getpid() != self._opened.owner:
            inherited.append(self._pass)
            self._pass, self._closed = None, True
            self._opened.take_over_after_fork()
            self._closed = False
        rank, split = self._share()
        self._opened.check_sharding(rank, split.world)
        if not self._input.iterable:
            self._input.count_batches(self.epoch, rank, split)  # it refuses an empty epoch
        self._iterators += 1
        return self._deliver(self._iterators, os.getpid())

    def _deliver(self, number: int, process: int) -> Iterator[Batch]:
        if os.getpid() != process:
            raise UsageError("This pass began before a fork. Start a new one here.")
        if self._closed or number < self._started:
            raise DlexpError(SUPERSEDED)
        self._started = number
        if (current := self._begin()) is None:
            return
        source: Any = iter(current)
        try:
            for batch in source:
                self._pass_is_latest = True
                self._take_findings(current)
                whole = [batch]
                del batch  # its memory must be free for reuse once the trainer drops it
                yield whole.pop()
            self._take_findings(current)
        finally:
            source.close()

    @masked_errors()
    def _begin(self) -> Pass | None:
        """Start the upcoming pass. Return None if a loaded state has nothing left of its epoch."""
        start, restored = self._upcoming, self._restored
        if restored and start != restored and (restored.legs or start.epoch < restored.epoch):
            self._opened.say(
                f"The loaded state is in epoch {restored.epoch}, and set_epoch({start.epoch}) "
                "came after it, so its position is not used."
            )
        if self._pass:
            self._pass.end()
        self._pass = None if start.ended else Pass(self._opened, start, *self._share())
        self._restored, self._pass_is_latest = None, True
        self._upcoming = Position(start.epoch + 1)
        return self._pass

    def _take_findings(self, current: Pass) -> None:
        if current.skipped is not None:
            self.skipped, self.repeated = current.skipped, current.repeated

    @process_state.keeping_random()
    def close(self) -> None:
        self._closed = True
        if os.getpid() != self._opened.owner:
            inherited.append(self)
            return
        try:
            if self._pass:
                self._pass.end()
        finally:
            self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class RankSampler:
    """What scripts and trainers use of a `DistributedSampler`."""

    def __init__(self, owner: Batches) -> None:
        self._owner = owner
        self.set_epoch = owner.set_epoch

    def __len__(self) -> int:
        """This rank's samples in an epoch."""
        if (samples := self._owner.num_samples) is None:
            raise TypeError("This iterable dataset does not tell its length.")
        rank, split = self._owner._share()
        return share_size(samples, rank, split.world, split.tail)


class NoState(UsageError, AttributeError):
    """These batches cannot resume."""


def _without_state(kind: type[Batches], reason: str) -> type[Batches]:
    """Return a subclass whose state methods are absent, with a sentence that says why.

    A trainer saves every loader that has them. It must go on working with one that cannot resume.
    """
    absent = dict.fromkeys(("state_dict", "load_state_dict"))

    def look_up(self: Batches, name: str) -> Any:
        if name in absent:
            raise NoState(f"These batches cannot resume within an epoch: {reason}.")
        return kind.__getattribute__(self, name)

    members = absent | {"__getattribute__": look_up, "__module__": kind.__module__}
    return type(kind.__name__, (kind,), members)
