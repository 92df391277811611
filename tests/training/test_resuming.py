"""What resuming reads, gives and refuses. test_resume_properties.py has the general rule."""

import json
import pickle
from itertools import islice
from pathlib import Path

import pytest
import torch

import dlexp
from tests.graphs import CORA
from tests.support import SMALL, write_numbered, write_table
from tests.user_code import Noisy, Stream

SHUFFLED = ["sampler=shuffle", "loader.batch_size=4", "loader.workers=0"]


def state_after(steps, words, **objects):
    with dlexp.batches(words, **objects) as batches:
        list(islice(batches, steps))
        return batches.state_dict()


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def test_nothing_that_was_consumed_is_read_again():
    with dlexp.batches(SHUFFLED, dataset=Noisy(40)) as batches:
        whole = ids(batches)
    state, log = state_after(7, SHUFFLED, dataset=Noisy(40)), []
    with dlexp.batches(SHUFFLED, dataset=Noisy(40, log=log)) as batches:
        batches.load_state_dict(state)
        assert (len(batches), ids(batches)) == (10, whole[7:])
    assert set(log) == {n for batch in whole[7:] for n in batch}
    assert len(json.dumps(state)) < 700


def test_row_groups_before_the_window_are_not_decoded():
    write_table("t.parquet", 80, 8, bad_group=1)
    words = ["dataset=parquet", "dataset.path=t.parquet", "loader=pipeline", "loader.batch_size=8"]
    state = json.loads(state_after(1, words)["dlexp"])
    state["legs"][0]["steps"] = 2  # past the group that cannot be decoded
    with dlexp.batches(words) as batches:
        batches.load_state_dict({"dlexp": json.dumps(state)})
        assert ids(batches) == [list(range(n, n + 8)) for n in range(16, 80, 8)]


def test_graph_draws_are_those_of_the_whole_epoch():
    words = ["dataset=graph", f"dataset.path={CORA}", "loader=pipeline", "loader.batch_size=16"]
    with dlexp.batches(words) as batches:
        whole = list(batches)
    with dlexp.batches([*words, "loader.workers=1"]) as batches:
        batches.load_state_dict(state_after(3, words))
        rest = list(batches)
    assert len(rest) == len(whole) - 3 > 0
    torch.testing.assert_close(rest, whole[3:], rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("loader", ["torch", "pipeline"])
def test_worker_processes_draw_as_they_would_have(loader):
    words = [f"loader={loader}", "sampler=shuffle", "loader.batch_size=4"]
    with dlexp.batches([*words, "loader.workers=2"], dataset=Noisy(30)) as batches:
        first = iter(batches)
        list(islice(first, 3))
        state, expected = batches.state_dict(), [*first, *batches]
    with dlexp.batches([*words, "loader.workers=1"], dataset=Noisy(30)) as batches:
        batches.load_state_dict(pickle.loads(pickle.dumps(state)))
        torch.testing.assert_close([*batches, *batches], expected, rtol=0, atol=0)


def test_after_the_last_batch_comes_the_next_epoch():
    with dlexp.batches(SHUFFLED, dataset=Noisy(8)) as batches:
        _, second = ids(batches), ids(batches)
        batches.load_state_dict(state_after(2, SHUFFLED, dataset=Noisy(8)))
        iter(batches)  # as Lightning probes
        assert (batches.epoch, ids(batches)) == (1, second)
        batches.load_state_dict({})
        assert batches.epoch == 0


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("seed=1", "seed was 0, and is now 1"),
        ("dataset.limit=9", "the number of samples was 12"),
        ("dataset.path=other", "the listing's fingerprint was"),
        ("sampler=sequential", "sampler was shuffle"),
        ("sampler.elastic=true", "sampler.elastic was False"),
    ],
)
def test_another_order_is_refused_by_name(change, named):
    write_numbered(Path("images"), 12)
    next(write_numbered(Path("other"), 12).rglob("000.jpg")).rename("other/class00/000b.jpg")
    words = [*SMALL, *SHUFFLED, "dataset.path=images"]
    with dlexp.batches([*words, change]) as batches, pytest.raises(dlexp.UsageError, match=named):
        batches.load_state_dict(state_after(1, words))


@pytest.mark.parametrize(
    ("state", "said"),
    [
        (None, "NoneType is something else"),
        ({"epoch": 3}, "a dict with the key 'dlexp'"),
        ({"dlexp": '{"version": 1, "epoch": -1}'}, "is damaged"),
        ({"dlexp": '{"version": 2}'}, "has version 2"),
    ],
)
def test_what_is_no_state_is_refused(state, said):
    with dlexp.batches(dataset=Noisy(8)) as batches, pytest.raises(dlexp.UsageError, match=said):
        batches.load_state_dict(state)


def test_what_cannot_resume_says_so():
    with dlexp.batches(SHUFFLED[1:], dataset=Stream()) as batches:
        assert not hasattr(batches, "state_dict")
        with pytest.raises(dlexp.UsageError, match="an iterable dataset has no position"):
            batches.state_dict()


def test_what_a_script_asks_of_its_loader(numbered):
    counted = []
    for rank in range(3):
        words = [*SMALL, *SHUFFLED, f"dataset.path={numbered}"]
        with dlexp.batches(words, rank=rank, world_size=3) as batches:
            assert batches.classes == [f"class{n:02d}" for n in range(5)]
            assert batches.class_to_idx["class03"] == 3
            assert (batches.batch_size, batches.num_samples, len(batches.sampler)) == (4, 50, 17)
            batches.sampler.set_epoch(7)
            assert batches.epoch == 7
            for batch in batches:
                assert batch.keys() == {"id", "image", "label"}
                counted += batch["id"][~batches.padding].tolist()
    assert sorted(counted) == list(range(50))
