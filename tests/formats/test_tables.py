"""Tables and token arrays that could be misread in silence arrive right, or are refused."""

import json
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dlexp
from dlexp.errors import Unsupported
from dlexp.formats.tokens.companions import find_companions

RECORDS, TOKENS = "dataset=records", "dataset=tokens"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "d").mkdir()
    monkeypatch.chdir(tmp_path)


def column(name, *words):
    """Return the values of one field, in the order of the ids."""
    rows = {}
    with dlexp.batches(["dataset.path=d", "loader.workers=0", "loader.batch_size=2", *words]) as b:
        for batch in b:
            values = batch.get("columns", batch)[name]
            rows |= dict(zip(batch["id"].tolist(), values, strict=True))
    return [rows[n].tolist() if hasattr(rows[n], "tolist") else rows[n] for n in sorted(rows)]


def save(name, table):
    if name.endswith(".parquet"):
        pq.write_table(table, f"d/{name}")
    elif name.endswith(".arrow"):
        with pa.ipc.new_stream(f"d/{name}", table.schema) as writer:
            writer.write_table(table)
    elif name.endswith(".h5"):
        with h5py.File(f"d/{name}", "w") as file:
            file.update(table.to_pydict())
    elif name.endswith(".json"):
        Path("d", name).write_text(json.dumps(table.to_pylist(), indent=200))
    elif name.endswith(".jsonl"):
        Path("d", name).write_text("".join(f"{json.dumps(row)}\n" for row in table.to_pylist()))
    else:
        table.to_pandas().to_csv(f"d/{name}")


@pytest.mark.parametrize("ending", ["jsonl", "parquet", "csv"])
def test_a_table_that_is_saved_twice_is_read_once(ending, caplog):
    for name in ("data.json", f"data.{ending}"):
        save(name, pa.table({"t": range(6)}))
    assert column("t", RECORDS) == [*range(6)]
    assert "left out" in caplog.text


@pytest.mark.parametrize("axes", [None, [0, 2, 1], [2, 0, 1]])
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("a.parquet", "dataset=parquet sampler=shuffle"),
        ("a.parquet", RECORDS),
        ("a.parquet", f"{RECORDS} dataset.fields.p=p:json"),
        ("a.arrow", RECORDS),
    ],
)
def test_a_tensor_keeps_its_shape_and_permutation(name, words, axes):
    kind = pa.fixed_shape_tensor(pa.int16(), [2, 3, 4], permutation=axes)
    flat = pa.array(np.arange(120).reshape(5, 24).tolist(), kind.storage_type)
    tensors = pa.ExtensionArray.from_storage(kind, flat)
    save(name, pa.table({"p": tensors}))
    expected = tensors.to_numpy_ndarray()
    if axes == [2, 0, 1]:
        # pyarrow repeats some values for a cycle of axes, so Arrow's specification decides.
        expected = np.arange(120).reshape(5, 2, 3, 4).transpose(0, 3, 1, 2)
    assert column("p", *words.split()) == expected.tolist()


def test_a_null_tensor_needs_the_kind_json():
    kind = pa.fixed_shape_tensor(pa.int16(), [2, 1])
    flat = pa.array([None, [1, 2]], kind.storage_type)
    save("a.arrow", pa.table({"p": pa.ExtensionArray.from_storage(kind, flat)}))
    with pytest.raises(Unsupported, match="Use the kind json"):
        column("p", RECORDS)
    assert column("p", RECORDS, "dataset.fields.p=p:json") == [None, [[1], [2]]]


@pytest.mark.parametrize("ending", ["parquet", "h5", "arrow"])
def test_a_column_of_later_files_does_not_vanish(ending):
    save(f"a.{ending}", pa.table({"x": [1]}))
    save(f"b.{ending}", pa.table({"x": [2], "y": [3]}))
    with pytest.raises(dlexp.UsageError, match=rf"b\.{ending} has .*dataset\.(fields|path)"):
        column("x", RECORDS)
    if ending != "arrow":
        assert column("x", RECORDS, "dataset.fields.x=x") == [1, 2]


def test_the_index_that_pandas_stored_in_a_later_file_is_no_column():
    frame = pa.table({"x": [1, 2, 3, 4]}).to_pandas()
    frame.iloc[:1].to_parquet("d/a.parquet")
    frame.iloc[[1, 3, 2]].to_parquet("d/b.parquet")
    assert column("x", RECORDS) == [1, 2, 4, 3]


@pytest.mark.parametrize(
    ("ending", "dataset"),
    [("parquet", RECORDS), ("parquet", "dataset=parquet"), ("arrow", RECORDS)],
)
def test_files_must_number_their_classes_alike(ending, dataset):
    def declare(stem, *names):
        info = {"info": {"features": {"label": {"_type": "ClassLabel", "names": names}}}}
        table = pa.table({"label": [0]}, metadata={"huggingface": json.dumps(info)})
        save(f"{stem}.{ending}", table)

    declare("a", "neg", "pos")
    declare("b", "neg", "pos", "mixed")
    assert column("label", dataset) == [0, 0]
    declare("c", "pos", "neg")
    with pytest.raises(dlexp.UsageError, match=r"0 means neg in .* pos in .*accept=labels"):
        column("label", dataset)
    assert column("label", dataset, "dataset.accept=labels") == [0, 0, 0]


@pytest.mark.parametrize("sampler", ["sequential", "shuffle"])
def test_each_row_of_token_ids_is_a_sample_and_their_mask_is_none(sampler, caplog):
    ids = np.arange(100, 130).reshape(5, 6)
    np.save("d/input_ids.npy", ids)
    np.save("d/attention_mask.npy", np.ones((5, 6), bool))
    assert column("tokens", TOKENS, "dataset.seq_len=5", f"sampler={sampler}") == ids.tolist()
    assert "attention_mask.npy" in caplog.text


def test_samples_straddle_rows_only_if_that_is_accepted():
    np.save("d/a.npy", np.arange(8).reshape(2, 4))
    with pytest.raises(dlexp.UsageError, match=r"set dataset\.seq_len=3\."):
        column("tokens", TOKENS, "dataset.seq_len=4")
    assert column("tokens", TOKENS, "dataset.seq_len=4", "dataset.accept=rows") == [[*range(5)]]


@pytest.mark.parametrize(
    ("tokens", "companions"),
    [
        ("input_ids.npy", "labels.npy loss_mask.npy lengths.npy position_ids.npy"),
        ("train.bin", "train_labels.bin train_seq_lens.npy mask.npy"),
        ("token_ids_part_0.npy", "labels_mask_part_0.npy"),
        ("input_ids/0.npy", "labels/0.npy attention_mask/0.npy"),
        ("wiki.bin drug_labels.bin masked.bin", ""),
        ("labels.npy", ""),
    ],
)
def test_companions_of_token_files(tokens, companions):
    assert find_companions(f"{tokens} {companions}".split()) == set(companions.split())
