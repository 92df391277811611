"""Listings whose labels or split would be wrong: a run notes them, and training refuses them."""

import io
import json
import re
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import dlexp
from dlexp.doubts import topic_of
from dlexp.formats.splits import mixed_splits
from dlexp.input.manifest import _write
from dlexp.runtime import array_file
from dlexp.storage.patterns import Pattern
from tests.support import QUICK


def put(*names):
    """Write a file of one sample under each name, in the format of its ending."""
    for name in names:
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(picture := io.BytesIO(), "PNG")
        if path.suffix == ".parquet":
            pq.write_table(pa.table({"n": [1]}), path)
        elif path.suffix == ".npy":
            np.save(path, np.ones((1, 2, 2, 2) if name.endswith("_x.npy") else 11, np.uint16))
        elif path.suffix == ".tar":
            with tarfile.open(path, "w") as tar:
                info = tarfile.TarInfo("0.png")
                info.size = picture.tell()
                tar.addfile(info, io.BytesIO(picture.getvalue()))
        else:
            path.write_bytes(picture.getvalue() if path.suffix == ".png" else b'{"n": 1}\n')


def opened(path, *words):
    keys = [f"dataset.path={path}", "loader.workers=0", "loader.batch_size=1", *words]
    return dlexp.batches(keys)


def count(path, *words):
    with opened(path, *words) as batches:
        return len(batches)


def refusal(path, *words):
    with pytest.raises(dlexp.UsageError) as caught:
        count(path, *words)
    return str(caught.value)


def advised(text):
    return re.search(r"[Ss]et (dataset\.\w+=\S*[^\s.,])", text)[1]


TOKENS = "dataset=tokens dataset.seq_len=10"
MIXED = {
    "parquet": ("dataset=parquet", "train-0.parquet train-1.parquet test-0.parquet"),
    "hub": ("dataset=records", "data/train-0.parquet data/train-1.parquet data/test-0.parquet"),
    "languages": ("dataset=records", "de/train.jsonl en/train.jsonl en/dev.jsonl"),
    "hive": ("dataset=parquet", "split=train/0.parquet split=train/1.parquet split=val/0.parquet"),
    "shards": ("dataset=shards", "train/0.tar train/1.tar val/0.tar"),
    "tars": ("dataset=records", "x-train-0.tar x-train-1.tar x-val-0.tar"),
    "tokens": (TOKENS, "code_train_0.npy web_train_0.npy web_val_0.npy"),
    "volumes": ("dataset=volumes", "train/0_x.npy train/1_x.npy test/0_x.npy"),
    "flat images": ("dataset=images", "train_0.png train_1.png test_0.png"),
    "splits in classes": ("dataset=images", "cat/train/0.png dog/train/0.png dog/test/0.png"),
    "years": ("dataset=images", "train2017/0.png train2017/1.png val2017/0.png"),
    "files": ("dataset=files", "train/0.png train/1.png val/0.png"),
}  # fmt: skip


@pytest.mark.parametrize("case", MIXED)
def test_mixed_splits_are_refused_and_each_advice_works(case):
    words, names = (text.split() for text in MIXED[case])
    put(*(f"d/{name}" for name in names))
    message = refusal("d", *words)
    assert count("d" + re.search(r"such as (/\S+)\. ", message)[1], *words) == 2
    assert count("d", *words, advised(message)) == 3


def test_braces_that_name_the_splits_ask_for_them():
    put("d/train.jsonl", "d/val.jsonl", "d/test.jsonl")
    assert count("d/{train,val}.jsonl", "dataset=records") == 2


@pytest.mark.parametrize(
    "keys",
    [
        ["bullet_train/0.jpg", "test_tube/0.jpg", "cat/0.jpg"],
        ["cat/train_0.jpg", "cat/test_0.jpg", "dog/train_1.jpg"],
        ["a_train.jpg", "a_test.jpg", "b.jpg", "c.jpg", "d.jpg"],
        ["constraint.jpg", "latest.jpg", "interval.jpg"],
    ],
)
def test_names_that_only_sound_like_splits(keys):
    assert mixed_splits(keys, are_samples=True) == []


NAME = st.tuples(
    st.sampled_from(["", "a/", "b/", "a/c/", "[x]/"]),
    st.sampled_from(["", "web_", "x-", "pretrain."]),
    st.sampled_from(["train", "Train", "training", "val", "test"]),
    st.sampled_from([".bin", "-0.bin", "_1.bin", "2.bin", "/0.bin"]),
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.sets(NAME, min_size=2, max_size=6))
def test_the_advised_pattern_loses_no_training_file(names):
    keys = ["".join(name) for name in names]
    training = {"".join(name) for name in names if "rain" in name[2]}
    if training and len(training) < len(keys):
        (note,) = mixed_splits(keys)
        pattern = Pattern(re.search(r"such as /(\S+)\. ", note)[1])
        assert set(filter(pattern.matches, keys)) >= training


CLASSES = {
    "the root": ("", "train/ant train/cat val/cat", {"ant": 0, "cat": 1}),
    "missing": ("/val", "train/ant train/cat val/cat", {"ant": 0, "cat": 1}),
    "other names": ("/seg_test", "seg_train/ant seg_train/cat seg_test/cat", {"ant": 0, "cat": 1}),
    "capitals": ("/Testing", "Training/ant Training/cat Testing/cat", {"ant": 0, "cat": 1}),
    "extra": ("/val", "train/cat val/ant val/cat", {"cat": 0}),
    "one wrapper": ("", "images/ant images/cat", {"ant": 0, "cat": 1}),
}


@pytest.mark.parametrize("case", CLASSES)
def test_wrong_labels_are_refused_and_the_advice_works(case):
    path, folders, labels = CLASSES[case]
    put(*(f"d/{folder}/0.png" for folder in folders.split()))
    with opened(f"d{path}", advised(refusal(f"d{path}"))) as batches:
        assert batches.class_to_idx == labels
    assert count(f"d{path}", "dataset.accept=labels")


def test_an_empty_class_folder_is_refused_unless_a_pattern_leaves_it_out():
    put("d/cat/0.png", "d/dog/0.png")
    Path("d/ant").mkdir()
    with opened("d", advised(refusal("d"))) as batches:
        assert batches.class_to_idx == {"ant": 0, "cat": 1, "dog": 2}
    assert count("d/{cat,dog}") == 2


def test_numbers_as_class_names_get_a_note(caplog):
    put("d/0/0.png", "d/1/0.png", "d/2/0.png")
    assert count("d") == 3 and not caplog.text
    put("d/10/0.png")
    assert count("d") == 4 and "so 10 has the label 2" in caplog.text


@pytest.mark.parametrize("layout", ["{}/0.tar", "{}-0.tar"])
def test_shards_that_lack_a_named_class_of_training(layout):
    put("0.png")
    for split, names in {"train": ["ant", "cat"], "val": ["cat"], "test": ["ant"]}.items():
        Path("d", layout.format(split)).parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(Path("d", layout.format(split)), "w") as tar:
            for name in names:
                Path("0.cls").write_text(name)
                tar.add("0.png", f"{name}.png")
                tar.add("0.cls", f"{name}.cls")
    assert "such as ant, so the labels" in refusal("d/val*", "dataset=shards")
    with opened("d/val*", "dataset=shards", "dataset.classes=[ant,cat]") as batches:
        assert next(iter(batches))["label"].tolist() == [1]
    assert count("d/test*", "dataset=shards") == 1


def test_two_doubts_are_settled_by_one_advice():
    put("d/cat/train/0.png", "d/cat/test/0.png")
    Path("d/ant").mkdir()
    assert refusal("d", "dataset.accept=splits").endswith("dataset.accept=[labels,splits].")
    assert count("d", "dataset.accept=[labels,splits]") == 2


def test_a_manifest_keeps_the_doubt_and_so_does_one_of_the_release():
    put("d/train.jsonl", "d/test.jsonl")
    words = ["dataset=records", "dataset.manifest=m"]
    assert refusal("d", *words) == refusal("d", *words)
    assert count("d", *words, "dataset.accept=splits") == 2
    about, arrays = array_file.mapped(Path("m"), verify=True)
    about["notes"] = [note.partition(" To train on")[0] for note in about["notes"]]
    _write(Path("m"), about, arrays)
    Path("m.seen").unlink()
    for policy in ("keep", "fail"):
        assert "accept=splits" in refusal("d", *words, f"dataset.stale_manifest={policy}")


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_a_manifest_of_unchanged_files_that_are_now_read_differently_is_made_anew(name, caplog):
    put(f"d/{name}")
    words = [
        "dataset=records",
        "dataset.manifest=m",
        *(["dataset.format=folder"] * ("txt" in name)),
    ]
    assert count("d", *words) == 1
    about, arrays = array_file.mapped(Path("m"), verify=True)
    del about["revision"]
    earlier = json.dumps(json.loads(arrays["records"].tobytes()) | {"fields": []})
    _write(Path("m"), about, arrays | {"records": np.frombuffer(earlier.encode(), np.uint8)})
    Path("m.seen").unlink()
    assert count("d", *words) == 1 and "lists the same files differently" in caplog.text
    put(f"d/b{name}")
    assert "added" in refusal("d", *words)


def test_a_manifest_that_lists_a_backup_is_made_anew(monkeypatch, caplog):
    put("d/a.jsonl", "d/a.jsonl.bak")
    words = ["dataset=records", "dataset.manifest=m"]
    with monkeypatch.context() as patch:
        patch.setattr("dlexp.formats.scan.find_leftovers", lambda sizes, start: set())
        patch.setattr("dlexp.input.manifest._REVISION", 0)
        assert count("d", *words) == 2
    Path("m.seen").unlink()
    assert count("d", *words) == 1 and "made anew" in caplog.text


def test_a_long_json_line_is_refused_by_a_limit_of_its_own():
    put("d/a.jsonl")
    message = refusal("d", "dataset=records", "dataset.max_record_mb=0.000005")
    assert "over dataset.max_record_mb" in message and "on_error" not in message


def test_a_run_only_notes_a_doubt():
    put("d/train-0.parquet", "d/test-0.parquet")
    result = dlexp.run(["dataset=parquet", "dataset.path=d", *QUICK[3:]])
    assert result.data.samples == 2 and "splits" in map(topic_of, result.notes)


LEFTOVERS = [
    *(f"a.jsonl{end}" for end in (".bak", ".tmp", ".gz", ".1", "~", ".idx", ".idx.npy", ".md5")),
    *("b.jsonl.part", "a (1).jsonl", "a copy.jsonl", "_temporary/0/b.jsonl"),
    *("a.tar.1", "a.tar.old", "a.tar.gz", "a.tgz", "a.parquet.bak", "a.parquet.1", "a.png.bak"),
]


@pytest.mark.parametrize("name", LEFTOVERS)
def test_a_leftover_is_left_out_with_a_note(name, caplog):
    ending = re.search("jsonl|tar|parquet|png", name.replace("tgz", "tar"))[0]
    put(f"d/a.{ending}")
    Path("d", name).parent.mkdir(parents=True, exist_ok=True)
    Path("d", name).write_bytes(Path(f"d/a.{ending}").read_bytes())
    assert count("d", "dataset=records") == 1
    assert f"such as {name}. If one is data" in caplog.text


def test_files_that_only_look_like_leftovers_are_read():
    put("d/a.jsonl", "d/b.jsonl.1", "d/b.jsonl.2", "e/a.jsonl", "e/a.jsonl.bak")
    Path("d/a (1).jsonl").write_text('{"n": 2}\n')
    assert count("d", "dataset=records") == 4
    assert count("e/*.bak", "dataset=records") == 1


LOGS = {
    "Delta": f"_delta_log/{0:020}.json",
    "Hudi": ".hoodie/hoodie.properties",
    "Iceberg": "metadata/00001-5f2c.metadata.json",
}


@pytest.mark.parametrize("kind", LOGS)
@pytest.mark.parametrize("dataset", ["parquet", "records"])
def test_a_table_with_a_log_is_refused_from_every_side(kind, dataset):
    """The logs are stand-ins, of which only the names matter."""
    put("lake/t/data/day=1/0.parquet", f"lake/t/{LOGS[kind]}", "lake/plain/0.parquet")
    Path("lake/plain/0.metadata.json").write_text("{}")
    inside = ["", "/data/day=1", "/data/day=1/0.parquet", "/data/*/*.parquet", "/**/*.parquet"]
    for path in ["lake", "lake/*/data", *(f"lake/t{end}" for end in inside)]:
        assert f"{kind} table" in refusal(path, f"dataset={dataset}")
    assert count("lake/plain", f"dataset={dataset}") == 1


def test_a_partition_of_a_remote_table_is_refused():
    import fsspec

    put("0.parquet")
    memory = fsspec.filesystem("memory")
    memory.pipe({"/lake/day=1/0.parquet": Path("0.parquet").read_bytes()})
    words = ["memory://lake/day=1", "dataset=parquet", "storage=fsspec"]
    try:
        assert count(*words) == 1
        memory.pipe({f"/lake/{LOGS['Delta']}": b"{}"})
        assert "Delta table" in refusal(*words)
    finally:
        memory.rm("/lake", recursive=True)


FOREIGN = {
    "shard.00000.mds.zstd": "MDS",
    "chunk-0-0.bin": "LitData",
    "data.mdb": "LMDB",
    "t.lance/data/0.lance": "Lance",
    "a.zarr/0.0": "Zarr",
    "rows.csv": "CSV",
    "all.zip": "Unpack",
}


@pytest.mark.parametrize("name", FOREIGN)
def test_another_tools_format_is_refused_by_name(name):
    Path("d", name).parent.mkdir(parents=True)
    Path("d", name).write_bytes(b"\1" * 100)
    Path("d/index.json").write_text(json.dumps({"version": 2}))
    for dataset in ("records", "images", "shards", "parquet"):
        message = refusal("d", f"dataset={dataset}")
        assert FOREIGN[name] in message and "on_error" not in message


def test_csv_files_may_be_samples():
    put("d/a.csv", "d/b.csv", "e/a.csv")
    assert count("d", "dataset=records") == 2
    assert count("e", "dataset=records", advised(refusal("e", "dataset=records"))) == 1


@pytest.mark.parametrize(
    ("dataset", "name", "content"),
    [("images", "a/0.jpg", b""), ("records", "a.jsonl", b"{oops\n{oops\n")],
)
def test_data_without_a_usable_sample_is_refused_at_listing(dataset, name, content):
    Path("d", name).parent.mkdir(parents=True)
    Path("d", name).write_bytes(content)
    assert refusal("d", f"dataset={dataset}", "on_error=skip")


def test_an_epoch_that_skips_every_sample_is_an_error():
    put("d/a/0.jpg", "d/a/1.jpg")
    with opened("d", "on_error=skip") as batches, pytest.raises(dlexp.DlexpError, match="Every"):
        list(batches)
