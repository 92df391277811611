import json
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dlexp
from dlexp.order.dealing import Consecutive, Split, count_batches, share_size
from dlexp.samplers.shuffle import Shuffle
from tests.datasets.test_custom import custom
from tests.support import SMALL, two_ranks


@pytest.mark.slow
def test_a_ddp_loop_gets_equal_shares_and_does_not_hang(tmp_path):
    words = ["dataset=custom", "dataset.factory._target_=tests.user_code.Squares"]
    words += ["dataset.factory.count=10001", "sampler=shuffle", "loader.batch_size=100"]
    code = f"""
import json, sys, dlexp, torch, torch.distributed as dist
with dlexp.batches({words}) as batches:  # before the group exists
    dist.init_process_group("gloo", "file://{tmp_path}/group", rank=int(sys.argv[1]), world_size=2)
    model, ids = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)), []
    for batch in batches:
        model(batch["data"]["noise"][:, None]).sum().backward()
        ids += batch["id"].tolist()
    print(json.dumps([len(batches), ids]))
dist.barrier()"""
    (count, ids), (other_count, other_ids) = (
        json.loads(output.splitlines()[-1]) for output in two_ranks(code)
    )
    assert (count, other_count, len(ids), len(other_ids)) == (51, 51, 5001, 5001)
    assert set(ids + other_ids) == set(range(10001))


def test_misuse_is_named(numbered):
    with pytest.raises(dlexp.UsageError, match="as a list"):
        dlexp.batches("loader=pipeline")
    with pytest.raises(dlexp.UsageError, match="world_size"):
        dlexp.batches([], rank=2, world_size=2)
    with pytest.raises(dlexp.UsageError, match="is a sweep"):
        dlexp.run(["experiment=decoders"])
    with pytest.raises(dlexp.UsageError, match="leaves no batch"):
        dlexp.batches([f"dataset.path={numbered}", "loader.drop_last=true"])
    with dlexp.batches([f"dataset.path={numbered}"]) as batches:
        pass
    with pytest.raises(dlexp.UsageError, match="closed"):
        iter(batches)


@given(
    st.integers(1, 50), st.integers(1, 7), st.integers(1, 9), st.booleans(),
    st.sampled_from(["keep", "drop", "pad"]),
)  # fmt: skip
def test_a_length_is_that_of_the_plan(rows, world, batch_size, drop_last, tail):
    for rank in range(world):
        split = Split(world, batch_size, tail, drop_last)
        share = Consecutive(rows, []).share(split, rank)
        assert share_size(rows, rank, world, tail) == share.positions.rows + share.dropped
        assert count_batches(rows, split, rank, False) == -(-share.positions.rows // batch_size)


def test_len_orders_nothing(numbered, monkeypatch):
    words = [f"dataset.path={numbered}", "sampler=shuffle", "loader.batch_size=8"]
    monkeypatch.setattr(Shuffle, "order", None)
    for more, rank, length in (
        ("sampler.tail=auto", 2, 3), ("sampler.tail=keep", 2, 2), ("sampler.tail=keep", 1, 3),
        ("sampler.tail=drop", 0, 2), ("loader.drop_last=true", 0, 2),
    ):  # fmt: skip
        with dlexp.batches([*words, more], rank=rank, world_size=3) as batches:
            assert len(batches) == length


def test_len_follows_a_sampler_that_leaves_rows_out(numbered):
    words = [f"dataset.path={numbered}", "sampler._target_=tests.fakes.Dwindling", *SMALL]
    with dlexp.batches([*words, "loader.batch_size=8", "loader.workers=0"]) as batches:
        assert [(len(batches), sum(1 for _ in batches)) for _ in range(2)] == [(7, 7), (4, 4)]


@pytest.mark.parametrize(
    ("name", "more", "world", "said"),
    [
        ("Stream", "loader.workers=0", 2, "Nothing checks that the ranks split"),
        ("Stream", "loader.workers=2", 1, "Nothing checks that the workers split"),
        ("SizedStream", "dataset.factory.sharded=false", 1, "40 samples arrived"),
        ("SizedStream", "dataset.factory.sharded=true", 1, None),
    ],
)
def test_an_iterable_dataset_that_may_be_read_twice_gets_one_warning(
    name, more, world, said, caplog
):
    with dlexp.batches(custom(name, more), rank=0, world_size=world) as batches:
        for _ in range(2):
            list(batches)
    assert [said in text for text in caplog.messages] == ([True] if said else [])


LISTS_LATE = """
import os, sys, numpy, dlexp, torch.distributed as dist
from tests.support import eventually
rank, changes = int(sys.argv[1]), sys.argv[2] == "True"
dist.init_process_group("gloo", f"file://{os.getcwd()}/group", rank=rank, world_size=2)
config = ["dataset=volumes", "dataset.path=v", "loader=pipeline"]
if rank == 0:  # as validation is, on one rank alone
    with dlexp.batches([*config, "dataset.limit=1"]) as alone:
        list(alone)
else:
    eventually(lambda: os.path.exists("listed"), 120)
    if changes:
        os.rename("v/1_x.npy", "v/9_x.npy")
with dlexp.batches(config) as batches:
    open("listed", "w")
    for epoch in range(2):
        try:
            iter(batches)
            print("agreed")
        except dlexp.DlexpError as error:
            print(error)
        dist.barrier()
"""


@pytest.mark.slow
@pytest.mark.parametrize("changes", [False, True])
def test_ranks_that_listed_other_files_both_find_out(changes):
    os.mkdir("v")
    for n in range(4):
        np.save(f"v/{n}_x.npy", np.zeros((1, 2)))
    for output in two_ranks(LISTS_LATE, changes):
        last = output.splitlines()[-1]
        assert "listed different data" in last if changes else last == "agreed"
