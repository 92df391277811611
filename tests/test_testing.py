"""`dlexp.testing` passes every dataset of ours, and catches parts that break their promises."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import dlexp
from dlexp.cli import main
from dlexp.contracts import Task
from dlexp.loaders.pipeline import Pipeline
from dlexp.storage.posix import Folder
from dlexp.testing import check_dataset, check_loader, check_store
from tests import fakes
from tests.graphs import CORA
from tests.support import SMALL, experiment, write_table


@pytest.fixture
def table():
    Path("t").mkdir()
    Path("t/a").write_bytes(bytes(range(30)))
    Path("t/b").write_bytes(bytes(range(30, 41)))
    return "t"


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "dataset=images dataset.recipe=train",
        "dataset=images dataset.decoder=turbo",
        "dataset=shards dataset.decoder=turbo dataset.recipe=train",
        "dataset=files",
        "dataset=volumes dataset.crop=2 dataset.random_crop=true",
        "dataset=parquet",
        "dataset=graph",
        "dataset=custom dataset.factory._target_=builtins.range dataset.factory._args_=[12]",
    ],
)
def test_our_datasets(words, numbered):
    kind = words.split()[0].removeprefix("dataset=")
    path = {"shards": "d", "volumes": "d", "parquet": "d", "graph": CORA}.get(kind, numbered)
    if kind == "shards":
        assert main(["pack", str(numbered), "d"]) == 0
    elif kind == "parquet":
        write_table("d", 40, 7)
    elif kind == "volumes":
        Path("d").mkdir()
        for name in ("a_x", "a_y", "b_x", "b_y"):
            np.save(f"d/{name}", np.arange(27).reshape(1, 3, 3, 3))
    small = SMALL if kind in ("images", "shards") else []
    built = experiment(*words.split(), *small, f"dataset.path={path}")
    check_dataset(built.dataset, sampler=built.sampler)


@pytest.mark.parametrize("loader", ["loader=torch", "loader=pipeline"])
def test_ragged_samples_are_shuffled_and_collated_as_their_source_says(table, loader):
    check_dataset(fakes.Ragged(path=table))
    Path("mine/dataset").mkdir(parents=True)
    Path("mine/dataset/ragged.yaml").write_text(f"_target_: tests.fakes.Ragged\npath: {table}")
    words = ["dataset=ragged", loader, "loader.batch_size=8", "sampler=shuffle"]
    with dlexp.batches(words, config_dir="mine") as batches:
        parts = [(batch["id"].tolist(), np.stack(batch["ones"])) for batch in batches]
    assert [len(ids) for ids, _ in parts] == [8] * 5 + [1]
    assert all(ones.sum(1).tolist() == ids and ones.shape[1] == max(ids) for ids, ones in parts)


@pytest.mark.parametrize(
    ("method", "broken", "message"),
    [
        ("split", lambda self, a, b: [Task(a, b - 1)], "each id of its range"),
        ("decode", lambda self, task, *_: {"id": np.arange(*task) + 1}, "not the tasks' ids"),
        ("decode", lambda self, task, *_: {"id": np.arange(*task), "x": np.ones(1)}, "one row"),
        (
            "decode",
            lambda self, task, *_: {"id": np.arange(*task), "x": np.random.rand(len(range(*task)))},
            "other values",
        ),
        (
            "decode",
            lambda self, task, data, _: {"id": np.arange(41)[np.frombuffer(data[0], np.uint8)]},
            "must raise SampleError",
        ),
    ],
)
def test_a_broken_dataset(table, monkeypatch, method, broken, message):
    monkeypatch.setattr(fakes._TableSource, method, broken)
    with pytest.raises(AssertionError, match=message):
        check_dataset(fakes.Table(path=table))


@pytest.mark.parametrize("fault", ["drop", "repeat", "swap", "quit"])
def test_a_loader_that_loses_or_repeats_a_sample(fault):
    with pytest.raises(AssertionError, match=r"came as|each sample once"):
        check_loader(fakes.FaultyLoader(fault=fault, workers=1))


def test_a_loader_that_reuses_a_kept_batch(monkeypatch):
    memory = np.empty(1 << 20, np.uint8)
    monkeypatch.setattr("dlexp.loaders.pipeline.chunk.Chunk.buffer", lambda _, n: memory[:n])
    with pytest.raises(AssertionError, match=r"overwritten|another sample's|each sample once"):
        check_loader(Pipeline(workers=0, prefetch=0))


@dataclass(frozen=True)
class IgnoresTheOffset(Folder):
    def read(self, read, into=None, tally=None):
        return super().read(read._replace(offset=0), into, tally)


@dataclass(frozen=True)
class ListsEverything(Folder):
    def list(self, ignore):
        return super().list(lambda name: False)


@pytest.mark.parametrize(
    ("store", "message"), [(IgnoresTheOffset, "gave other bytes"), (ListsEverything, "leave out")]
)
def test_a_broken_store(table, store, message):
    with pytest.raises(AssertionError, match=message):
        check_store(store(table), {file.name: file.read_bytes() for file in Path(table).iterdir()})
