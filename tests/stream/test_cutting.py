import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dlexp.contracts import Piece, Task
from dlexp.loaders.batcher import rebatch
from dlexp.loaders.tasks import group

SIZES = st.lists(st.integers(1, 30), max_size=20)


def tasks_of(sizes):
    edges = np.cumsum([0, *sizes]).tolist()
    return [Task(*pair) for pair in zip(edges, edges[1:])]  # noqa: B905, RUF007


@given(SIZES, st.integers(1, 25))
def test_any_tasks_give_full_batches_in_order(sizes, batch_size):
    runs = group(iter(tasks_of(sizes)), batch_size)
    ids = (np.arange(run[0].start, run[-1].stop) for run in runs)
    batches = [
        b["id"].tolist() for b in rebatch((Piece({"id": i}, len(i)) for i in ids), batch_size)
    ]
    every = list(range(sum(sizes)))
    assert batches == [every[i : i + batch_size] for i in range(0, len(every), batch_size)]


@given(SIZES, st.integers(1, 25), st.sets(st.integers(0, 19)))
def test_skipped_tasks_shorten_batches_and_lose_nothing_else(sizes, batch_size, skipped):
    tasks = tasks_of(sizes)
    kept = [i for n, task in enumerate(tasks) if n not in skipped for i in range(*task)]
    pieces = []
    for run in group(iter(tasks), batch_size):
        ids = np.array([i for i in kept if run[0].start <= i < run[-1].stop], np.int64)
        pieces.append(Piece({"id": ids} if len(ids) else None, run[-1].stop - run[0].start))
    batches = [batch["id"].tolist() for batch in rebatch(pieces, batch_size)]
    assert [i for batch in batches for i in batch] == kept
    assert all(0 < len(batch) <= batch_size for batch in batches)


@given(st.integers(1, 60), st.integers(1, 9), st.sets(st.integers(0, 59)))
def test_a_skipped_sample_shortens_only_its_own_batch(count, batch_size, skipped):
    """tests/training has what makes up for a batch that is lost whole."""
    planned = [range(at, min(at + batch_size, count)) for at in range(0, count, batch_size)]
    kept = [[n for n in batch if n not in skipped] for batch in planned]
    pieces = (Piece(None if n in skipped else {"id": np.array([n])}, 1) for n in range(count))
    assert [batch["id"].tolist() for batch in rebatch(pieces, batch_size)] == [*filter(None, kept)]
