"""Hugging Face's layouts and declared features give the rows that `datasets` gives."""

import csv
import io
import json
import pickle
import random
import re
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import dlexp
from dlexp.columns import as_batch
from dlexp.contracts import Context, PlainScope, Task
from dlexp.datasets.records import Records
from dlexp.storage.posix import Folder
from dlexp.tally import Tally
from tests.records.support import (
    PICTURES,
    as_torchvision,
    encoded,
    flac,
    flat,
    jpeg,
    mp4,
    rows,
    same,
    write_files,
    write_tar,
)

WORDS = ["007", "a, b", 'say "x"', "two\nlines", "ü 猫", "NA", "1.5", " spaced ", "=1+1", "x;y"]
NAMES = ["text", "Text", "a.b", "with space", "ü", "labels", "n", "score"]


def ours(path, *words):
    return rows(f"dataset.path={path}", *PICTURES, "loader.batch_size=4", *words)


def loaded(builder, folder):
    return datasets.load_dataset(builder, data_dir=folder, cache_dir="cache", split="train")


def plain(value):
    """Return a value of either library as lists and numbers, with pictures after the recipe."""
    if isinstance(value, Image.Image):
        value = as_torchvision(value)
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.tolist()
    return [plain(item) for item in value] if isinstance(value, list) else value


def check(found, expected):
    assert len(found) == len(expected) > 0
    for row, theirs in zip(found, expected, strict=True):
        assert row.keys() - {"id"} == theirs.keys()
        assert {name: plain(row[name]) for name in theirs} == {
            name: plain(value) for name, value in theirs.items()
        }


def turned(n):
    (exif := Image.Exif())[274] = n % 8 + 1
    return jpeg(n, exif=exif)


def random_table(seed):
    draw, value = random.Random(seed), datasets.Value

    def picture():
        return {"bytes": turned(draw.randrange(99)), "path": None}

    def grid(*shape):
        return np.array([draw.randrange(99) for _ in range(np.prod(shape))]).reshape(shape)

    def some(make):
        return [make() for _ in range(draw.randrange(3))]

    def word():
        return draw.choice(WORDS)

    always = [
        (datasets.Image(), picture),
        (datasets.Image(mode="L"), picture),
        (datasets.List(value("int16"), 3), lambda: grid(3).tolist()),
    ]
    nullable = [
        (value("string"), word),
        (value("int64"), lambda: draw.randrange(-(2**62), 2**62)),
        (value("float32"), draw.random),
        (value("bool"), lambda: draw.random() < 0.5),
        (value("binary"), lambda: draw.randbytes(3)),
        (datasets.ClassLabel(names=["b", "a"]), lambda: draw.randrange(2)),
        (datasets.List(value("string")), lambda: some(word)),
        ({"x": value("int8"), "y": value("string")}, lambda: {"x": 1, "y": word()}),
        (datasets.List(datasets.Image()), lambda: some(picture)),
    ]
    always += [
        (datasets.Array2D((2, 3), "float32"), lambda: grid(2, 3)),
        (datasets.Array3D((None, 2, 2), "uint8"), lambda: grid(draw.randrange(1, 3), 2, 2)),
    ]
    count, features, columns = draw.randrange(3, 12), {}, {}
    for name, choice in zip(NAMES, draw.sample(always + nullable, len(NAMES)), strict=True):
        features[name], make = choice
        nulls = draw.choice([0, 0.3]) if choice in nullable else 0
        columns[name] = [None if draw.random() < nulls else make() for _ in range(count)]
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


@pytest.mark.parametrize("seed", range(8))
def test_random_tables_as_parquet_and_saved_to_disk(seed):
    table = random_table(seed)
    table.to_parquet("a.parquet", batch_size=5)
    table.save_to_disk("saved", num_shards=1 + seed % 3)
    for path in ("a.parquet", "saved"):
        check(ours(path, "dataset.accept=masks"), list(table))


def write_metadata(path, records):
    if path.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(records), path)
    elif path.endswith(".jsonl"):
        Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    else:
        with open(path, "w", newline="") as file:
            writer = csv.DictWriter(file, records[0])
            writer.writeheader()
            writer.writerows(records)


@pytest.mark.parametrize("ending", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("seed", range(3))
def test_random_folders_with_metadata(ending, seed):
    draw = random.Random(seed)
    files = ["a.jpg", "A.jpg", "a.JPG", "v1.2.jpeg", "ü 1.jpg", "sub/007.jpg", "unused.jpg"]
    Path("d/sub").mkdir(parents=True)
    write_files("d", {name: turned(n) for n, name in enumerate(files)})
    makers = [
        lambda: draw.choice(WORDS),
        lambda: draw.choice(["007", "010"]),
        lambda: draw.randrange(9),
        lambda: draw.choice([1, None]),
        lambda: draw.choice([0.1, 1e-7, 3]),
        lambda: draw.random() < 0.5,
    ]
    columns = dict(zip(draw.sample(NAMES, 6), makers, strict=True))
    records = [{name: make() for name, make in columns.items()} for _ in range(7)]
    for record in records:
        record[("file_name", "left_file_name", "file_name")[seed]] = draw.choice(files[:-1])
        if seed == 1:
            record["right_file_name"] = f"./{draw.choice(files[:-1])}"
        if seed == 2 and ending != "csv":
            record["more_file_names"] = draw.sample(files[:-1], draw.randrange(1, 3))
    write_metadata(f"d/metadata.{ending}", records)
    check(ours("d"), list(loaded("imagefolder", "d")))


def test_class_folders(caplog):
    for n, key in enumerate(["cat/a.jpg", "cat/a.png", "cat/b.png", "Dog/c.JPG", "Dog/c.jpg"]):
        Path("d", key).parent.mkdir(parents=True, exist_ok=True)
        Path("d", key).write_bytes(turned(n))
    write_files("d", {"notes.txt": b"x"})
    expected = loaded("imagefolder", "d")
    with dlexp.batches(["dataset=records", "dataset.path=d", *PICTURES, "loader.workers=0"]) as b:
        check(flat(b), list(expected))
        assert b.classes == expected.features["label"].names
    assert "notes.txt" in caplog.text
    chosen = ["dataset.fields.x=jpg;png", "dataset.fields.y=label", "dataset.fields.z=label:text"]
    found = ours("d", *chosen, "dataset.classes=[bee,cat,Dog]")
    assert {(int(row["y"]), row["z"]) for row in found} == {(1, "cat"), (2, "Dog")}


def test_an_empty_class_folder_shifts_no_label():
    for name in ("d", "d/a", "d/b", "d/c"):
        write_files(name, {"0.jpg": jpeg(0)} if name in ("d/a", "d/c") else {})
    with pytest.raises(dlexp.UsageError, match=r"dataset\.classes"):
        ours("d")
    assert [row["label"] for row in ours("d", "dataset.classes=d")] == [0, 2]


@pytest.mark.parametrize(
    ("name", "ending", "make"), [("audio", "flac", flac), ("video", "mp4", mp4)]
)
def test_audio_and_video_folders(name, ending, make):
    """`datasets` decodes these only with torchcodec, so the files' own values are the reference."""
    Path("d").mkdir()
    for n, label in enumerate("ab"):
        write_files(f"d/{label}", {f"{n}.{ending}": make(n)})
    alone = ours("d", "dataset.frames=2")
    assert [row["label"] for row in alone] == [0, 1]
    write_metadata("d/metadata.csv", [{"file_name": f"{k}.{ending}"} for k in ("b/1", "a/0")])
    theirs = datasets.load_dataset(f"{name}folder", data_dir="d", cache_dir="cache", streaming=True)
    assert list(theirs["train"].features) == [name]
    found = ours("d", "dataset.frames=2")
    assert same([row[name] for row in found], [row[ending] for row in alone[::-1]])


@pytest.mark.parametrize(
    "text",
    [
        "\ufefffile_name,text\r\n0.jpg,a\r\n\r\n1.jpg,b\r\n,\r\n",
        'File Name, text\n0.jpg, "a"\n1.jpg, b\n',
        "Exported today\n\nfile_name;text;\n0.jpg ;a;\n1.jpg;b;",
        "sep=\t\n file_name\ttext\n.\\0.jpg\ta\n1.jpg\tb\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_a_csv_as_people_save_it(text, encoding):
    write_files("d", {"0.jpg": jpeg(0), "1.jpg": jpeg(1), "metadata.csv": text.encode(encoding)})
    expected = [{"image": Image.open(f"d/{n}.jpg"), "text": "ab"[n]} for n in range(2)]
    check(ours("d"), expected)


def test_codes_in_a_csv_are_told_of_and_can_be_kept(caplog):
    write_files("d", {"0.jpg": jpeg(0), "metadata.csv": b"file_name,code\n0.jpg,007\n"})
    assert ours("d")[0]["code"] == 7 and "'007' as 7" in caplog.text
    assert ours("d", "dataset.fields.code=code:text")[0]["code"] == "007"


def test_metadata_files_in_subfolders_and_values_of_mixed_types():
    Path("d").mkdir()
    for name, records in {"a": [{"v": 1}, {"v": "007"}], "b": [{"v": [2], "rare": 1}]}.items():
        write_files(f"d/{name}", {"0.jpg": jpeg(0)})
        write_metadata(f"d/{name}/metadata.jsonl", [r | {"file_name": "0.jpg"} for r in records])
    assert [(row["v"], row["rare"]) for row in ours("d")] == [(1, None), ("007", None), ([2], 1)]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("name,text\n0.jpg,a\n", "no column file_name.*dataset.format=folder"),
        ("file_name\n../0.jpg\n", "not in its folder"),
        ("file_name\n0\n", "None of the files"),
        ("file_name,text\n0.jpg,a,b\n", "line 2.*quotes"),
        ("file_name\n", "has no rows"),
        ("file_name\n0.jpg\n1.jpg\n", "sample 2 of metadata.csv names 1.jpg, which is missing"),
    ],
)
def test_bad_metadata_is_named(text, said):
    write_files("d", {"0.jpg": jpeg(0), "metadata.csv": text.encode()})
    with pytest.raises(dlexp.errors.DlexpError, match=said):
        ours("d")
    assert len(ours("d", "dataset.format=folder")) == len(ours("d", "dataset.fields.x=jpg")) == 1


def test_a_dataset_dict_is_refused_with_a_path_that_works():
    splits = {name: datasets.Dataset.from_dict({"split": [name]}) for name in ("test", "train")}
    datasets.DatasetDict(splits).save_to_disk("d")
    datasets.load_from_disk("d/train").map(lambda row: {"split": "cached"})
    with pytest.raises(dlexp.UsageError, match="DatasetDict") as refusal:
        ours("d")
    path = re.search(r"dataset\.path=(\S+)", str(refusal.value))[1]
    assert [row["split"] for row in ours(path)] == ["train"]


def test_damaged_arrow_files_give_clean_errors():
    datasets.Dataset.from_dict({"text": WORDS, "n": [[1, 2]] * len(WORDS)}).save_to_disk("d")
    (file,) = Path("d").glob("*.arrow")
    data, draw = file.read_bytes(), random.Random(0)
    file.write_bytes(data[:-40])
    with pytest.raises(dlexp.UsageError, match="cut short"):
        ours("d")
    refused = 0
    for _ in range(30):
        damaged = bytearray(data)
        damaged[draw.randrange(len(data))] ^= 0xFF
        file.write_bytes(damaged)
        try:
            assert len(ours("d")) <= len(WORDS)
        except dlexp.errors.DlexpError:
            refused += 1
    assert refused
    file.unlink()
    write_files("d", {"other.arrow": data})
    with pytest.raises(dlexp.UsageError, match="which is missing"):
        ours("d")


@pytest.mark.parametrize("path", ["a.parquet", "saved"])
def test_a_declared_rate_and_the_classes_of_the_label(path):
    import soundfile
    import soxr

    sound = datasets.Audio(sampling_rate=16_000, num_channels=1)
    features = {"audio": sound, "more": datasets.List(sound)}
    features |= {"gender": datasets.ClassLabel(names=["f", "m"])}
    features |= {"label": datasets.ClassLabel(names=["no", "yes", "maybe"])}
    clip = {"bytes": flac(0), "path": None}
    records = [{"audio": clip, "more": [clip, clip], "gender": 0, "label": 2}]
    table = pa.Table.from_pylist(records, datasets.Features(features).arrow_schema)
    pq.write_table(table, "a.parquet")
    datasets.Dataset(table).save_to_disk("saved")
    with dlexp.batches(["dataset=records", f"dataset.path={path}", "loader.workers=0"]) as batches:
        (row,) = flat(batches)
        assert batches.classes == ["no", "yes", "maybe"]
    mono = soundfile.read(io.BytesIO(flac(0)), dtype="float32")[0].mean(axis=1)
    assert same(row["audio"][0], soxr.resample(mono, 8000, 16_000)) and row["audio_rate"] == 16_000
    assert same(row["more"], [row["audio"].numpy()] * 2) and same(row["more_length"], [800, 800])
    assert ours(path, "dataset.sample_rate=8000")[0]["audio_length"] == 400


def test_lists_of_pictures_in_the_cache_and_normalised_on_the_device():
    pictures = [[{"bytes": jpeg(n), "path": None}] * n for n in range(3)]
    features = datasets.Features({"images": datasets.List(datasets.Image())})
    datasets.Dataset.from_dict({"images": pictures}, features).save_to_disk("d")
    expected = ours("d")
    assert same(ours("d", "loader.decoded_cache=memory"), expected)
    late = ours("d", "dataset.normalise=device")
    torch.testing.assert_close([row["images"] for row in late], [row["images"] for row in expected])


@pytest.mark.parametrize("write", [write_files, write_tar])
def test_strays_and_rare_fields_are_left_out_and_named(write, caplog):
    png = encoded(lambda file: Image.open(io.BytesIO(jpeg(2))).save(file, "PNG"))
    named = {"a.jpg": jpeg(0), "a.json": b"{}", "a.txt": b"a", "b.JPG": jpeg(1), "b.txt": b"b"}
    path = "d" if write is write_files else "d.tar"
    write(path, named | {"c.png": png, "c.txt": b"c", "classes.txt": b"x"})
    found = ours(path)
    assert [(row["txt"], row.keys()) for row in found] == [
        (t, {"id", "image", "txt"}) for t in "abc"
    ]
    assert "a.json" in caplog.text and "classes." in caplog.text


@pytest.mark.parametrize("path", ["classes", "metadata", "saved"])
def test_a_source_survives_the_way_to_a_spawned_worker(path):
    Path("classes").mkdir()
    for name in ("classes/a", "classes/b", "metadata"):
        write_files(name, {"0.jpg": jpeg(0)})
    write_metadata("metadata/metadata.jsonl", [{"file_name": "0.jpg", "m_file_names": ["0.jpg"]}])
    random_table(0).save_to_disk("saved")
    fields = {"image": "image", "m": "m:mask"} if path == "metadata" else None
    dataset, store, task = Records(fields=fields, resize=12, crop=8), Folder(path), Task(0, 1)
    source = dataset.open(dataset.index(store), Context(0, {}))
    found = []
    for copy in (source, pickle.loads(pickle.dumps(source))):
        data = [store.read(read) for read in copy.reads(task)]
        batch = as_batch(copy.decode(task, data, PlainScope(0, Tally())))
        found.append({name: plain(c) for name, c in copy.batching.finish(batch, Tally()).items()})
    assert found[0] == found[1] and len(found[0]) > 2
