"""Run the stages that the key `stages` names, and resume them exactly.

Before each batch goes in, the stages' states are saved in a `Checkpoint`. A pass resumes at the
latest checkpoint that lies before the trainer's position. It runs the stages again from there, and
discards the rows that the trainer already has. The stages may thus run ahead in another thread.
"""

import json
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from dlexp.columns import as_rows, sliced, with_tensors
from dlexp.contracts import Batch, Checkpoint, Piece, Rows, Stage, Work
from dlexp.errors import DlexpError, UsageError, describe
from dlexp.index import Array
from dlexp.order.plan import Plan
from dlexp.runtime.user_code import build, call
from dlexp.seeding import derive, drawing, seeded_globals
from dlexp.seeding.objects import GeneratorSearch
from dlexp.tally import Tally

GIVEN_ROWS = "rows_from_the_stages"
"""The counter of the rows that the stages gave, used if that can differ from the rows they took."""
_ADVICE = "Name a subclass of dlexp.contracts.Stage: stages.NAME._target_=my_module.MyStage"
_SEED_TAG = -2  # sets the stages' seeds apart from those of samples and of collating


class CustomStages(Stage[Batch | None, Piece]):
    """A stage that runs all the user's stages for one pass, and checks their output."""

    def __init__(self, configs: Mapping[str, dict[str, Any] | None], work: Work) -> None:
        configs = {name: config for name, config in configs.items() if config is not None}
        self._work = work
        self._stages = {name: _built(name, config, work.seed) for name, config in configs.items()}
        self.digest = zlib.crc32(json.dumps(configs, default=str).encode())
        """A checksum of the stages' config, which a checkpoint must match."""
        self.all_keep_rows = all(stage.keeps_rows for stage in self._stages.values())
        self.need_checkpoints = not all(s.keeps_rows and s.stateless for s in self._stages.values())
        self.cuts_again = not (self.all_keep_rows or work.source.task_is_batch)
        """True if the stages' rows are cut into new batches. Otherwise each batch stays whole."""
        self._generators = GeneratorSearch()
        self._checkpoints: deque[Checkpoint] = deque()
        self._step = self._rows = self._delivered = 0
        self._audit: Callable[[Array], None] | None = None

    def __bool__(self) -> bool:
        return bool(self._stages)

    def resume(self, saved: Checkpoint | None, rank: int, delivered: int) -> int:
        """Set the stages up to resume after `delivered` rows, and return the step to read from."""
        if saved is None or saved.rank != rank:  # another rank's stages saw other rows
            saved = Checkpoint(self.digest, rank, step=0, rows=0, states=None)
        self._checkpoints.append(saved)
        self._step, self._rows, self._delivered = saved.step, saved.rows, delivered
        return saved.step

    def checkpoint(self, delivered: int) -> Checkpoint:
        """Return the latest checkpoint before the last of `delivered` rows. Forget older ones."""
        while len(self._checkpoints) > 1 and self._checkpoints[1].rows < delivered:
            self._checkpoints.popleft()
        return self._checkpoints[0]

    def audit_with(self, count: Callable[[Array], None]) -> None:
        """Have `count` called with the ids of each batch that goes into the stages."""
        self._audit = count

    def begin(self, plan: Plan, tally: Tally) -> None:
        """Start the stages, and restore their states if the pass resumes."""
        self._plan, self._tally = plan, tally
        self._latest = self._checkpoints[0] if self._checkpoints else None
        states = json.loads(self._latest.states) if self._latest and self._latest.states else {}
        for name, stage in self._stages.items():
            with self._running(name, "start"):
                call(stage.start, plan.epoch, tally)
                if name in states:
                    call(stage.restore, states[name])
        self._generators.forget()  # `start` may have made new generator objects

    def process(self, item: Batch | None) -> list[Piece]:
        if self._latest and self._step > self._latest.step:
            self._save(self._latest)
        self._step += 1
        if item is None:  # a lost batch keeps its step only if the stages keep the steps
            return self._pieces([None] if self.all_keep_rows else [])
        if self._audit:
            self._audit(item["id"].numpy())
        # The ids seed the draws, except for an iterable dataset, whose ids are all -1.
        batches, is_iterable = [item], self._work.source.iterable
        place = [self._plan.rank, self._step] if is_iterable else item["id"].tolist()
        for name in self._stages:
            batches = self._through(name, batches, place)
        return self._pieces(batches)

    def finish(self) -> list[Piece]:
        batches: list[Batch] = []
        for name, stage in self._stages.items():
            batches = self._through(name, batches, ["rest", self._plan.rank])
            with self._running(name, "finish", self._plan.rank):
                batches += _checked(name, call(list, stage.finish() or ()), [], stage.keeps_rows)
        return self._pieces(batches)

    def _through(self, name: str, batches: list[Batch], place: list[Any]) -> list[Batch]:
        """Run one stage on all the batches that came of one input, each with its own seed."""
        stage, given = self._stages[name], []
        for number, batch in enumerate(batches):
            ids = batch["id"].tolist()
            with self._running(name, number, *place):
                outputs = call(stage.process, batch)
                if outputs is None or isinstance(outputs, Mapping):
                    raise UsageError(f"`process` of stages.{name} must yield its batches.")
                given += _checked(name, call(list, outputs), [ids], stage.keeps_rows)
        return given

    @contextmanager
    def _running(self, name: str, *place: Any) -> Iterator[None]:
        """Time and seed a call of the user's code, and name the stage in its errors."""
        seed = derive(
            self._work.seed, self._plan.epoch, _SEED_TAG, zlib.crc32(name.encode()), *place
        )
        self._tally.start()
        try:
            with drawing(seed, self._generators.within(self._stages[name])):
                yield
        except DlexpError:
            raise
        except Exception as error:
            raise DlexpError(f"stages.{name} failed: {describe(error)}") from error
        self._tally.lap("stages")

    def _save(self, latest: Checkpoint) -> None:
        states = {name: stage.state() for name, stage in self._stages.items()}
        if any(state is None for state in states.values()):
            return
        try:
            text = json.dumps(states)
            if json.loads(text) != states:
                raise ValueError("it reads back as something else, as tuples and integer keys do")
        except (TypeError, ValueError) as error:
            raise UsageError(f"The `state` of {', '.join(states)} must be JSON: {error}.") from None
        self._latest = latest._replace(step=self._step, rows=self._rows, states=text)
        self._checkpoints.append(self._latest)

    def _pieces(self, batches: Iterable[Batch | None]) -> list[Piece]:
        """Return the batches as pieces, without the rows that the trainer had before it resumed."""
        pieces = []
        for batch in batches:
            rows = batch and (batch if self._work.source.task_is_batch else as_rows(batch))
            count = len(rows["id"]) if rows else 0
            if rows and self.cuts_again:
                _check_lengths(rows, count)
            planned = count if self.cuts_again else self._plan.batch_size
            had = max(self._delivered - self._rows, 0)
            self._rows += planned
            if had < planned:
                pieces.append(
                    Piece(sliced(rows, had, count) if rows and had else rows, planned - had)
                )
            if not self.all_keep_rows:
                self._tally.counts[GIVEN_ROWS] += count
        return pieces


def _built(name: str, config: dict[str, Any], seed: int) -> Stage[Batch, Batch]:
    if "_target_" not in config:
        raise UsageError(f"stages.{name} has no _target_. {_ADVICE}")
    with seeded_globals(seed):
        stage = build(config, f"stages.{name}", _ADVICE)
    if not isinstance(stage, Stage):
        raise UsageError(f"stages.{name} is a {type(stage).__name__}, and no stage. {_ADVICE}")
    return stage


def _checked(
    name: str, batches: list[Any], taken: list[list[int]], keeps_rows: bool
) -> list[Batch]:
    """Return the batches that have rows, with tensors for arrays. Refuse a malformed one."""
    checked = []
    for batch in batches:
        if not (isinstance(batch, Mapping) and "id" in batch):
            raise UsageError(f"stages.{name} must give dicts of columns, with `id` among them.")
        ids = np.asarray(batch["id"])
        if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
            raise UsageError(f"stages.{name} must give one whole number in `id` for each row.")
        if len(ids):
            checked.append(with_tensors({**batch, "id": ids.astype(np.int64)}))
    if keeps_rows and [batch["id"].tolist() for batch in checked] != taken:
        raise UsageError(
            f"stages.{name} sets keeps_rows, and so must give one batch for each that it takes, "
            "with the same ids."
        )
    return checked


def _check_lengths(rows: Rows, count: int) -> None:
    """Refuse rows whose columns differ in length. Cutting them would mix up the samples."""
    for name, column in rows.items():
        is_column = hasattr(column, "__len__") and not isinstance(column, str | Mapping)
        if not (is_column and getattr(column, "ndim", 1) > 0 and len(column) == count):
            raise UsageError(f"The stages gave {count} ids, and not as many rows in '{name}'.")
