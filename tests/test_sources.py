"""A wrapper and the adapter of duck-typed sources keep every optional part of a source."""

import pickle

import numpy as np
import pytest

from dlexp import UsageError
from dlexp.contracts import (
    Keeper,
    PlainScope,
    Ranges,
    Source,
    SourceWrapper,
    Streamed,
    Task,
    as_source,
    keeper_of,
)
from dlexp.order.subset import RandomRows
from dlexp.tally import Tally

MEMBERS = sorted(n for n in {*vars(Source), *Source.__annotations__} if not n.startswith("_"))


class Duck:
    """One block of ten rows, in a class that does not subclass `Source`."""

    sample_bytes = None
    divisible = False
    stream_parts, usual_window = 1, 4
    class_names = "Half of a hook is not a hook."
    per_sample = True

    def __init__(self):
        self.details = {"kind": "duck"}

    def blocks(self):
        return Ranges(np.array([0]), np.array([10]))

    def split(self, start, stop):
        return [Streamed(start, stop)]

    def reads(self, task):
        return []

    def decode(self, task, data, scope):
        return {"id": np.arange(*task), "epoch": np.full(task.stop - task.start, scope.epoch)}

    def decode_all(self, tasks, data, scope):
        return self.decode(Task(tasks[0].start, tasks[-1].stop), [], scope)

    def stream(self, task, part, parts, fetch):
        raise AssertionError("This way has no epoch.")

    def stream_in(self, task, scope, fetch):
        yield self.decode(task, [], scope)

    def keeper(self):
        return self

    def keep(self, task, data, scope):
        return list(range(*task)), 1

    def finish(self, task, kept, scope):
        return {"id": np.array(kept)}


@pytest.mark.parametrize("name", MEMBERS)
def test_a_wrapper_forwards_each_member(name):
    marker = object()
    inner = type("Inner", (Source,), {name: marker})()
    assert getattr(SourceWrapper(inner), name) is marker


def test_a_wrapper_with_its_own_decode_is_not_bypassed():
    class Changed(SourceWrapper):
        def decode(self, task, data, scope):
            return {"id": np.arange(*task)}

    inner = as_source(Duck())
    assert inner.decodes_together and keeper_of(inner)
    assert not Changed(inner).decodes_together and keeper_of(Changed(inner)) is None


def test_a_duck_typed_source_has_its_hooks_also_in_a_worker():
    source = pickle.loads(pickle.dumps(as_source(Duck())))
    assert (source.streams, source.usual_window, source.class_names()) == (True, 4, None)
    keeper = keeper_of(source)
    assert isinstance(keeper, Keeper) and keeper.per_sample
    assert keeper.keep(Task(2, 4), [], None) == ([2, 3], 1)
    with pytest.raises(UsageError, match="must have `details`"):
        as_source(object())


def test_a_random_subset_streams_in_the_right_epoch():
    subset = pickle.loads(pickle.dumps(RandomRows(as_source(Duck()), 3, seed=0)))
    (task,) = subset.split(0, 3)
    (rows,) = subset.stream_rows(task, 0, 1, PlainScope(7, Tally()), None)
    assert (rows["id"].tolist(), rows["epoch"].tolist()) == (subset.ids.tolist(), [7, 7, 7])
