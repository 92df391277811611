"""Seeded property tests of JSON, against Hugging Face's `datasets` and Python's `json`."""

import json
import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlexp.formats.compression import Damaged
from dlexp.formats.jsonl.parsing import parse
from dlexp.formats.jsonl.splitting import split_lines, split_values
from tests.formats.test_json import opened, rows_of

LETTERS = 'ab 07é数\U0001f600"\\/\n\r\t\u2028\x85\ufeff,[]{}'


def random_table(rng):
    def text():
        return rng.choice(["007", "NaN", "null", "", "".join(rng.choices(LETTERS, k=9))])

    makers = {
        "text": text,
        "Text": text,
        "big.int": lambda: rng.randrange(-(2**63), 2**63),
        "n": lambda: rng.randrange(10),
        "score": lambda: rng.choice([rng.randrange(9), rng.randrange(999) / 8]),
        "flag": lambda: rng.random() < 0.5,
        "ids": lambda: [rng.randrange(50_000) for _ in range(rng.randrange(4))],
        "turns": lambda: [{"role": text(), "n": rng.randrange(9)} for _ in range(rng.randrange(3))],
    }
    count, table = rng.choice([2, 40, 300]), {}
    for name in rng.sample(list(makers), rng.randint(2, len(makers))):
        nulls = rng.choice([0, 0, 0.01, 0.5]) if name != "big.int" else 0
        table[name] = [None if rng.random() < nulls else makers[name]() for _ in range(count)]
    return table


@pytest.mark.parametrize("seed", range(8))
def test_a_table_that_datasets_saved_gives_its_rows(seed):
    import datasets

    rng = random.Random(seed)
    table = datasets.Dataset.from_dict(random_table(rng))
    for is_lines in (True, False):
        compression = rng.choice([None, None, "gzip", "bz2", "xz"])
        path = Path(f"lines-{is_lines}", "data.jsonl")
        path.parent.mkdir()
        options = {"force_ascii": rng.random() < 0.5, "compression": compression}
        table.to_json(path, lines=is_lines, **options)
        with opened(f"dataset.path={path}", f"loader.batch_size={rng.randint(1, 64)}") as batches:
            assert rows_of(batches) == table.to_list()


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(LETTERS),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(LETTERS), inner, max_size=3)
    ),
    max_leaves=5,
)


def in_pieces(data, size):
    return (data[at : at + size] for at in range(0, len(data), size))


@given(st.lists(VALUES, max_size=4), st.integers(1, 40), st.booleans(), st.sampled_from([None, 1]))
def test_an_array_splits_alike_wherever_its_pieces_end(values, size, is_ascii, indent):
    data = json.dumps(values, ensure_ascii=is_ascii, indent=indent).encode()
    found = []
    for starts, records in split_values(in_pieces(data, size), 10**6, None):
        assert all(data.startswith(record, at) for at, record in zip(starts, records, strict=True))
        found += [row["text"] for row in parse(records, "texts")[0]]
    assert repr(found) == repr(values)
    with pytest.raises(Damaged):
        list(split_values(in_pieces(data[: max(len(data) - size, 1)], size), 10**6, None))


@given(st.text("a \r\n"), st.integers(1, 9))
def test_lines_split_alike_wherever_the_pieces_end(text, size):
    data = text.encode()
    found = [line for block in split_lines(in_pieces(data, size), 10**6) for line in block]
    assert b"".join(found) == data
    filled = [line.removesuffix(b"\n") for line in found if line.strip()]
    assert filled == [line for line in data.split(b"\n") if line.strip()]
