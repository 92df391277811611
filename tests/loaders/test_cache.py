import pytest
import torch

import dlexp
from dlexp.cli import main
from tests import fakes
from tests.support import QUICK, checked_ids

CACHED = "loader.decoded_cache=memory"
OWN = "dataset.transform._target_=tests.fakes.corner dataset.transform._partial_=true"


def epochs(*words):
    """Each batch is then spoiled, as a trainer may."""
    found = []
    with dlexp.batches(["loader=pipeline", "loader.batch_size=4", *words]) as batches:
        for _ in range(3):
            tensors = [t for batch in batches for t in batch.get("columns", batch).values()]
            found.append([tensor.clone() for tensor in tensors])
            for tensor in tensors:
                tensor.zero_()
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        *(f"dataset.synthetic.count=9 {more}" for more in ("", "dataset.recipe=train", OWN)),
        "dataset.synthetic.count=9 dataset.dtype=uint8",
        "dataset.synthetic.count=9 dataset.decoder=pillow",
        "dataset.synthetic.count=9 dataset.decoder=pillow dataset.recipe=train",
        "dataset=volumes dataset.synthetic.side=6 dataset.synthetic.count=3 loader.batch_size=1",
        "dataset=parquet dataset.synthetic.rows=10 dataset.synthetic.count=2",
    ],
)
def test_later_epochs_read_nothing_and_have_the_same_values(words):
    plain = epochs(*words.split())
    watched = [*words.split(), "storage._target_=tests.fakes.Watched", "loader.processes=0"]
    fakes.READS.clear()
    epochs(*watched)
    every_epoch = len(fakes.READS)
    fakes.READS.clear()
    torch.testing.assert_close(epochs(*watched, CACHED), plain, rtol=0, atol=0)
    assert len(fakes.READS) < every_epoch * 0.6  # the first epoch, and a table's footers
    in_processes = epochs(*words.split(), CACHED, "loader.workers=2", "loader.processes=2")
    torch.testing.assert_close(in_processes, plain, rtol=0, atol=0)
    assert plain[1][1].equal(plain[2][1]) != ("train" in words)


def test_it_helps_in_proportion_and_the_result_says_so(numbered):
    words = [f"dataset.path={numbered}", *QUICK, "loader=pipeline", "sampler=shuffle", "epochs=3"]
    result = dlexp.run([*words, CACHED, f"loader.decoded_cache_mb={20.5 * (192 + 400) / 1e6}"])
    assert [epoch.counts.get("from_the_decoded_cache") for epoch in result.epochs] == [None, 20, 20]
    assert [epoch.servers[0].reads for epoch in result.epochs] == [50, 30, 30]
    assert any("served 40% of the samples" in warning for warning in result.warnings)


def test_shuffled_shards_are_served_whole(numbered):
    assert main(["pack", str(numbered), "shards"]) == 0
    words = ["dataset=shards", "dataset.path=shards", *QUICK, "loader=pipeline", "sampler=shuffle"]
    result = dlexp.run([*words, CACHED, "loader.batch_size=7", "epochs=3"])
    assert [epoch.counts.get("from_the_decoded_cache") for epoch in result.epochs] == [None, 50, 50]
    with dlexp.batches([*words, CACHED, "loader.batch_size=7"]) as batches:
        for _ in range(3):
            assert sorted(n for batch in batches for n in checked_ids(batch)) == list(range(50))
