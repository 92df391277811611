"""A folder or a pattern gives the files and arrays that hold the samples, and no others."""

import json
import re
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pytest

import dlexp
from tests.formats.test_tfrecord import example, framed
from tests.records.support import rows


def put(files):
    Path("d").mkdir(exist_ok=True)
    for name, content in files.items():
        is_bytes = isinstance(content, bytes)
        Path("d", name).write_bytes(content if is_bytes else json.dumps(content).encode())


def read(path, *words):
    return rows(f"dataset.path={path}", "loader.workers=0", *words)


@pytest.mark.parametrize("path", ["d", "d/*.json"])
@pytest.mark.parametrize(("names", "count"), [(["a.json"], 3), (["a.json", "b.json"], 100)])
def test_a_table_in_one_object_is_refused_in_a_folder(path, names, count):
    put({name: {"version": 2, "data": [{"n": n} for n in range(count)]} for name in names})
    with pytest.raises(dlexp.UsageError, match=r"dataset\.json_field=data"):
        read(path)
    assert len(read(path, "dataset.json_field=data")) == len(names) * count
    assert len(read(path, "dataset.fields.x=json")) == len(names)


def test_annotations_stay_a_sample_per_file():
    put({f"{n}.json": {"shapes": [{"x": 1}, {"x": 2}]} for n in range(3)})
    assert [len(row["json"]["shapes"]) for row in read("d")] == [2, 2, 2]


def test_json_rows_under_another_ending_are_read_but_no_export_or_class_list():
    put({"a.jsonl": b'{"n": 0}\n' * 9, "a.json": [{"n": 0}], "b.json": [{"n": 1}]})
    put({"classes.json": ["cat", "dog"], "log.json": [{"loss": 1}], "info.json": {"n": 5}})
    assert [int(row["n"]) for row in read("d")] == [0] * 9 + [1]


def test_tfrecords_are_found_under_another_ending_and_beside_long_descriptions():
    put({"b.record": framed(example(n=[1])), "events.out.tfevents.1": framed(b"x")})
    put({"a.tfrecord-00000-of-00001": framed(example(n=[0])) * 9})
    put({"dataset_info.json": {"description": "x" * 3000}, "features.json": {"a": "x" * 3000}})
    assert [int(row["n"]) for row in read("d")] == [0] * 9 + [1]


@pytest.mark.parametrize("path", ["d", "d/*.arrow"])
def test_shards_of_an_earlier_save_are_left_out(path, caplog):
    put({"state.json": {"_data_files": [{"filename": "data-1.arrow"}]}, "dataset_info.json": {}})
    for n in range(2):
        table = pa.table({"n": [n]})
        with pa.ipc.new_stream(f"d/data-{n}.arrow", table.schema) as writer:
            writer.write_table(table)
    assert [int(row["n"]) for row in read(path)] == [1]
    assert "not named by state.json" in caplog.text and "not arrow" not in caplog.text


@pytest.mark.parametrize(
    ("lengths", "advised"),
    [
        ({"train/x": 6, "test/x": 6}, ["train_x"]),
        ({"train_x": 6, "test_x": 9}, ["train_x"]),
        ({"list_classes": 2, "train_set_x": 6, "train_set_y": 6}, ["train_set_x", "train_set_y"]),
    ],
)
def test_hdf5_arrays_that_form_no_samples_are_refused_with_advice_that_works(lengths, advised):
    with h5py.File("a.h5", "w") as file:
        file.update({name: np.arange(length) for name, length in lengths.items()})
    with pytest.raises(dlexp.UsageError) as caught:
        read("a.h5")
    found = read("a.h5", *re.findall(r"dataset\.fields\.\w+=[\w/]+", str(caught.value)))
    assert len(found) == 6 and sorted(found[0].keys() - {"id"}) == advised
