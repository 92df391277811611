import struct
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dlexp
from dlexp.contracts import Ranges
from dlexp.measure.audit import RunCounter
from dlexp.order.lazy import LazyOrder
from dlexp.seeding.permutation import Permutation
from tests.records.support import encoded, rows, write_files

TOKENS = np.arange(60_000, 60_023)


def megatron(code=4, lengths=(20, 3)):
    head = struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, 2, 3)
    return head + struct.pack("<2i2q3q", *lengths, 0, 4 * lengths[0], 0, 1, 2)


def llmc(magic, version, dtype, count=23):
    return np.array([magic, version, count, *[0] * 253], "<i4").tobytes() + stored(dtype)


def stored(dtype):
    return TOKENS.astype(dtype).tobytes()


def samples(path, *words):
    found = rows(f"dataset.path={path}", "dataset.seq_len=5", *words, dataset="tokens")
    return [row["tokens"].tolist() for row in found]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("named", "words"),
    [
        ({"a.bin": stored("<i4"), "a.idx": megatron()}, []),
        ({"a.bin": llmc(20240520, 1, "<u2")}, []),
        ({"a.bin": llmc(20240801, 7, "<u4")}, []),
        ({"a.npy": encoded(lambda file: np.save(file, TOKENS))}, []),
        ({"a.npy": stored("<u2")}, ["dataset.dtype=uint16"]),
    ],
)
def test_each_kind_of_file(named, words):
    write_files("d", named)
    expected = [TOKENS[at : at + 6].tolist() for at in (0, 5, 10, 15)]
    for path in ("d", f"d/{next(iter(named))}", f"d/*{next(iter(named))[1:]}"):
        assert samples(path, *words) == expected


@pytest.mark.parametrize(
    ("named", "said"),
    [
        ({"a.bin": stored("<i4"), "a.idx": b"X" + megatron()[1:]}, r"a\.idx: byte 0 has the magic"),
        ({"a.bin": stored("<i4")[:-4], "a.idx": megatron()}, "not 23 tokens of int32"),
        ({"a.bin": stored("<i4"), "a.idx": megatron(7)}, "no whole number"),
        ({"a.bin": llmc(20240520, 1, "<u4")}, "not 23 tokens of uint16"),
        ({"a.bin": llmc(20240521, 1, "<u2")}, r"a\.bin: byte 0 has the magic number 20240521"),
        ({"a.bin": llmc(20240522, 1, "<u2")}, "evaluation file"),
        ({"a.bin": stored("<u2")}, "set dataset.dtype"),
        ({"a.txt": b""}, "No token files"),
    ],
)
def test_a_bad_file_is_named(named, said):
    write_files("d", named)
    with pytest.raises(dlexp.UsageError, match=said):
        samples("d")


@given(st.integers(1, 3000), st.integers(0, 2**63))
def test_a_permutation_holds_each_once_and_has_an_inverse(count, key):
    order = (permutation := Permutation(count, key))(np.arange(count))
    assert sorted(order) == permutation.inverse(order).tolist() == list(range(count))


def test_neighbours_are_scattered():
    order = Permutation(10**9, 0)(np.arange(100_000))
    counts = np.histogram2d(order[:-1], order[1:], 10)[0]
    assert ((counts - 1000) ** 2 / 1000).sum() < 160  # chi-squared, with 99 degrees of freedom


def test_the_audit_names_what_is_lost_and_repeated():
    counter = RunCounter(order := LazyOrder([(Permutation(100, 1), 100)]))
    ids = order.ids(np.arange(50))
    counter.add(np.array([*ids[:7], *ids[8:], ids[3], 500]))
    counts, fault = counter.audit(Ranges(np.array([0]), np.array([50])))
    assert (counts.missing, counts.duplicated) == (1, 2)
    assert f"missing (first ids: {ids[7]})" in fault and f"(first ids: 500, {ids[3]})" in fault


NUMBERED = ["dataset=tokens", "dataset.path=a.npy", "dataset.seq_len=2", "loader=pipeline"]


@pytest.mark.parametrize("elastic", ["false", "true"])
def test_other_ranks_get_the_rest_of_a_random_subset(elastic):
    np.save("a.npy", np.arange(401))
    words = [*NUMBERED, "sampler=shuffle", f"sampler.elastic={elastic}", "loader.batch_size=4"]
    words += ["dataset.limit=50", "dataset.subset=random"]
    seen, state = [], {}
    for world, steps in ((2, 3), (3, None)):
        start = state
        for rank in range(world):
            with dlexp.batches(words, rank=rank, world_size=world) as batches:
                batches.load_state_dict(start)
                for batch in islice(batches, steps):
                    assert (batch["tokens"][:, 0] == 2 * batch["id"]).all()
                    seen += batch["id"][~batches.padding].tolist()
                state = batches.state_dict()
    assert len(seen) == len(set(seen)) == 50 < max(seen)


@pytest.mark.slow
def test_a_trillion_tokens_are_shuffled_and_audited():
    Path("d").mkdir()
    for number in range(10):
        with open(f"d/{number}.bin", "wb") as file:
            file.truncate(2 * 10**11)
    words = ["dataset=tokens", "dataset.path=d", "dataset.dtype=uint16", "sampler=shuffle"]
    words += ["loader=pipeline", "duration_s=0.2", "epochs=2", "ranks=2", "tracking.enabled=false"]
    result = dlexp.run(words)
    assert result.status == "ok", result.error
    assert (result.data.samples, result.epochs[1].audit.level) == (488_281_240, "ids")
