from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import dlexp
from tests.support import QUICK, SMALL, whole_epoch, write_table
from tests.user_code import Noisy

WEIGHTED = ["sampler=weighted", "loader.workers=0"]


def test_balanced_draws_each_class_equally_often():
    dataset = Noisy(3000)
    dataset.targets = [0] * 2700 + [1] * 270 + [2] * 30
    with dlexp.batches(WEIGHTED, dataset=dataset) as batches:
        drawn = Counter(dataset.targets[n] for batch in batches for n in batch["id"].tolist())
    assert drawn.total() == 3000
    assert all(abs(count - 1000) < 100 for count in drawn.values())


@pytest.mark.parametrize("file", ["w.npy", "w.txt"])
def test_a_file_gives_each_id_its_weight(numbered, file):
    (np.save if file.endswith("npy") else np.savetxt)(file, np.isin(np.arange(50), [7, 30]))
    words = [*SMALL, *WEIGHTED, f"dataset.path={numbered}", f"sampler.weights={file}"]
    epoch = whole_epoch(*words, "loader=pipeline")
    assert len(epoch["id"]) == 50
    assert set(zip(epoch["id"].tolist(), epoch["label"].tolist(), strict=True)) == {(7, 0), (30, 3)}


def test_a_sample_that_recurs_is_augmented_anew():
    Path("w").write_text("1\n0\n0\n0\n")
    words = [*WEIGHTED, "sampler.weights=w", "loader.batch_size=1"]
    with dlexp.batches(words, dataset=Noisy(4)) as batches:
        assert len({batch["data"][0, 1].item() for batch in batches}) == 4


def test_the_audit_expects_the_draws(numbered):
    result = dlexp.run([*QUICK, "sampler=weighted", f"dataset.path={numbered}"])
    assert (result.status, result.epochs[0].samples) == ("ok", 50)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("1\n1\n", "has 2 numbers. It needs one for each of the 3"),
        ("1\n-1\n1\n", "gives id 1 the weight -1"),
        ("1\n1\nnan\n", "gives id 2 the weight nan"),
        ("0\n0\n0\n", "every sample a weight of 0"),
        ("weight\n1\n1\n", "Cannot read"),
    ],
)
def test_bad_weights_are_named(text, said):
    Path("w").write_text(text)
    with pytest.raises(dlexp.UsageError, match=said):
        dlexp.batches([*WEIGHTED, "sampler.weights=w"], dataset=Noisy(3))


def test_what_cannot_be_weighted_is_refused():
    with pytest.raises(dlexp.UsageError, match="needs each sample's class"):
        dlexp.batches(WEIGHTED, dataset=Noisy(3))
    write_table("t.parquet", 20, 10)
    with pytest.raises(dlexp.UsageError, match="decodes a whole block"):
        dlexp.batches([*WEIGHTED, "dataset=parquet", "dataset.path=t.parquet"])
