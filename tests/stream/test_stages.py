"""dlexp's own stream stages, each on a plain list of pieces."""

import weakref

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dlexp.contracts import Piece
from dlexp.order.plan import Plan
from dlexp.order.ranges import span
from dlexp.order.windows import Windows
from dlexp.runtime.memory import page_aligned
from dlexp.stream.cutting import Cut
from dlexp.stream.holes import MarkHoles
from dlexp.stream.refill import Refill
from dlexp.stream.shuffle import WindowShuffle
from dlexp.stream.stages import StreamLog, through
from dlexp.tally import Tally


def piece(ids, planned=None):
    return Piece({"id": np.array(ids)} if len(ids) else None, planned or len(ids))


def pieces_of(count, size, skipped=()):
    runs = (range(at, min(at + size, count)) for at in range(0, count, size))
    return [piece([n for n in run if n not in skipped], len(run)) for run in runs]


def places(pieces):
    """Return the id in each planned row, with None for a hole."""
    return [n for rows, count in pieces for n in (rows["id"].tolist() if rows else [None] * count)]


def shuffle(plan, log, size=8):
    return WindowShuffle(plan, size, 0, page_aligned, log, Tally())


def test_a_piece_that_spans_batches_is_split_at_its_holes():
    log = StreamLog()
    marked = through(MarkHoles(Plan(span(10, 18), 4), log), [piece([10, 13, 14, 15, 17], 8)])
    assert places(marked) == [10, None, None, 13, 14, 15, None, 17]
    assert log.holes == [range(1, 3), range(6, 7)]


def test_a_piece_within_one_batch_stays_whole():
    log, short = StreamLog(), piece([0, 3], 4)
    ((rows, planned),) = through(MarkHoles(Plan(span(0, 4), 4), log), [short])
    assert (rows is short.rows, planned, log.holes) == (True, 4, [range(1, 3)])


@given(st.integers(1, 12), st.integers(0, 19), st.sets(st.integers(0, 19)))
def test_a_rows_place_depends_on_neither_the_pieces_nor_the_start(size, start, skipped):
    def shuffled(size, start):
        windows = Windows.holding(span(start, 20), np.array([0, 8, 16, 20]))
        first, log = start // 8 * 8, StreamLog()
        plan = Plan(span(first, 20), 4, windows=windows)
        runs = (range(at, min(at + size, 20)) for at in range(first, 20, size))
        pieces = [piece([n for n in run if n not in skipped], len(run)) for run in runs]
        found = places(through(shuffle(plan, log), through(MarkHoles(plan, log), pieces)))
        due = plan.delivered_ids(np.array(sorted(skipped)), 8, 0).tolist()
        assert found == [None if n in skipped else n for n in due]
        assert [at for hole in log.holes for at in hole] == [
            at for at, n in enumerate(found) if n is None
        ]
        return found

    whole = shuffled(20, 0)
    assert shuffled(size, start) == whole[start:]
    assert {*whole[:8], None} == {*range(8), None} - skipped


def test_without_planned_windows_a_window_ends_with_a_piece():
    shuffled = list(through(shuffle(Plan(span(0, 20), 4), StreamLog()), pieces_of(20, 3)))
    windows = [rows["id"].tolist() for rows, _ in shuffled]
    assert list(map(sorted, windows)) == [[*range(9)], [*range(9, 18)], [18, 19]]
    assert windows[0] != sorted(windows[0])


def test_a_shuffle_whose_reading_ends_early_gives_what_it_has():
    plan = Plan(span(0, 24), 4, windows=Windows.holding(span(0, 24), np.array([0, 8, 16, 24])))
    assert sorted(places(through(shuffle(plan, StreamLog()), pieces_of(12, 4)))) == [*range(12)]


def test_a_lost_batch_is_refilled_only_if_ranks_are_in_step():
    def run(in_step):
        plan, log = Plan(span(0, 10), 4, arranged=True, in_step=in_step), StreamLog()
        refill = Refill(plan, lambda step, size: {"id": np.full(size, 100 + step)}, log)
        batches = through(refill, through(Cut(4), pieces_of(10, 1, {0, 1, 2, 3, 5, 8, 9})))
        return [batch and batch["id"].tolist() for batch in batches], log.lost, log.repeated

    assert run(False) == ([None, [4, 6, 7], None], {0, 2}, [])
    assert run(True) == ([[100] * 4, [4, 6, 7], [102] * 2], set(), [100] * 4 + [102] * 2)


def test_no_stage_holds_a_batch_that_it_has_passed_on():
    plan, log = Plan(span(0, 8), 4, arranged=True), StreamLog()
    pieces = (piece(range(at, at + 4)) for at in (0, 4))
    batches = through(Cut(4), through(MarkHoles(plan, log), pieces))
    batches = through(Refill(plan, None, log), batches)
    ids = weakref.ref(next(batches)["id"])
    assert ids() is None
