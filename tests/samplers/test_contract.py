"""Every sampler, with the sharding and sample_set that the runner applies to its order."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlexp.contracts import Ranges
from dlexp.order.dealing import shard
from dlexp.order.samples import limited
from dlexp.samplers.sequential import Sequential
from dlexp.samplers.shuffle import Shuffle


def to_blocks(sizes):
    edges = np.cumsum([0, *sizes])
    return Ranges(edges[:-1], edges[1:])


BLOCKS = st.lists(st.integers(1, 12), min_size=1, max_size=15).map(to_blocks)


@pytest.mark.parametrize("sampler", [Sequential(), Shuffle()])
@pytest.mark.parametrize("tail", ["keep", "drop", "pad"])
@given(
    blocks=BLOCKS, world=st.integers(1, 20), seed=st.integers(0, 2**63 - 1), epoch=st.integers(0, 9)
)
def test_ranks_share_an_epoch_exactly(sampler, tail, blocks, world, seed, epoch):
    rows = blocks.rows
    shares = [
        Ranges.ids(shard(sampler.order(blocks, seed, epoch), r, world, tail)) for r in range(world)
    ]
    counts, lengths = Counter(np.concatenate(shares).tolist()), {len(share) for share in shares}
    assert counts.keys() <= set(range(rows))
    if tail == "keep":
        assert counts == Counter(range(rows))
        assert max(lengths) - min(lengths) <= 1
    elif tail == "drop":
        assert lengths == {rows // world}
        assert set(counts.values()) <= {1}
    else:
        assert lengths == {-(-rows // world)}
        assert len(counts) == rows
        assert max(counts.values()) - min(counts.values()) <= 1


@given(BLOCKS, st.integers(1, 200), st.integers(0, 5))
def test_a_limit_takes_that_many(blocks, limit, seed):
    expected = min(limit, blocks.rows)
    assert Ranges.ids(limited(blocks, limit, "first", seed)).tolist() == list(range(expected))
    chosen = Ranges.ids(limited(blocks, limit, "random", seed)).tolist()
    assert chosen == sorted(set(chosen) & set(range(blocks.rows)))
    assert len(chosen) == expected


def test_a_random_subset_follows_the_seed():
    a, again, b = (
        Ranges.ids(limited(to_blocks([1] * 99), 9, "random", seed)).tolist() for seed in (0, 0, 1)
    )
    assert a == again != b
