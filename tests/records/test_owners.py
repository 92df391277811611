"""Every format and kind gives its owner's values, on each storage and loader, and resumes."""

import gzip
import io
import json
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image

import dlexp
from dlexp.storage.posix import Folder
from tests.records.support import (
    COUNT,
    PICTURES,
    as_torchvision,
    flac,
    flat,
    jpeg,
    members,
    same,
    write_files,
    write_tar,
)  # fmt: skip
from tests.support import keys_of, slow, upload

FORMATS = ["folder", "tar", "pages", "groups", "jsonl", "gzip", "zstd", "tokens"]


def sound(data):
    import soundfile

    return soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0].T


def by_webdataset(shards):
    import av
    import webdataset

    for sample in webdataset.WebDataset(shards, shardshuffle=False):
        decoded = webdataset.Decoder([], only=["cls", "json", "txt"])(sample)
        frames = islice(av.open(io.BytesIO(sample["mp4"])).decode(video=0), 0, 5, 2)
        yield {name: decoded[name] for name in ("cls", "json", "txt", "pickle")} | {
            "flac": sound(sample["flac"]),
            "jpg": as_torchvision(Image.open(io.BytesIO(sample["jpg"]))),
            "mp4": torch.stack([as_torchvision(frame.to_image(threads=1)) for frame in frames]),
            "seg.npy": np.load(io.BytesIO(sample["seg.npy"])),
        }


def write_with_datasets(root):
    import datasets
    import pyarrow.parquet as pq

    def turned(n):
        (exif := Image.Exif())[274] = n % 9 or 1
        return {"bytes": jpeg(n, exif=exif) if n % 9 else jpeg(n), "path": None}

    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["a", "b", "c"])}
    features |= {"id": datasets.Value("string"), "audio": datasets.Audio(decode=False)}
    columns = {"image": [*map(turned, range(COUNT))], "label": [n % 3 for n in range(COUNT)]}
    columns |= {"id": [f"s{n}" for n in range(COUNT)]}
    columns["audio"] = [{"bytes": flac(n), "path": None} for n in range(COUNT)]
    table = datasets.table.InMemoryTable.from_pydict(columns)
    data = datasets.Dataset(table).cast(datasets.Features(features))
    for name in ("pages", "groups"):
        (root / name).mkdir()
    data.to_parquet(root / "pages/0.parquet", batch_size=8)
    pq.write_table(pq.read_table(root / "pages/0.parquet"), root / "groups/0.parquet", 8)
    for row in data:
        yield {"image": as_torchvision(row["image"]), "label": row["label"]} | {
            "source_id": row["id"],
            "audio": sound(row["audio"]["bytes"]),
        }


def write_text(root):
    import pyarrow as pa
    import tokenizers

    records = [{"text": f"ü {n} " + "one two\u2028" * n, "score": n / 2 or 0} for n in range(COUNT)]
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([r["text"] for r in records], 280, show_progress=False)
    tokenizer.save(str(root / "tokenizer.json"))
    lines = [json.dumps(record, ensure_ascii=False).encode() for record in records]
    parts = [b"\r\n".join(lines[:9]), b"\n\n".join(lines[9:]) + b"\n"]
    ways = {"jsonl": ("", bytes), "gzip": (".gz", gzip.compress)}
    ways["zstd"] = (".zst", lambda data: pa.compress(data, "zstd", True))
    for name, (ending, pack) in ways.items():
        write_files(root / name, {f"{n}.jsonl{ending}": pack(part) for n, part in enumerate(parts)})
    return [record | {"tokens": tokenizer.encode(record["text"]).ids[:30]} for record in records]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """For each format: its folder, its overrides, and the owners' samples."""
    root = tmp_path_factory.mktemp("records")
    named = [{f"s{n:02d}.{end}": data for end, data in members(n).items()} for n in range(COUNT)]
    write_files(root / "folder", {name: data for own in named for name, data in own.items()})
    (root / "tar").mkdir()
    for number, some in enumerate((named[:12], named[12:])):
        write_tar(root / f"tar/{number}.tar", {k: data for own in some for k, data in own.items()})
    tokens = np.random.default_rng(0).integers(0, 65536, (3, 7 * 5 + 3), "<u2")
    write_files(root / "tokens", {f"{n}.bin": row.tobytes() for n, row in enumerate(tokens)})

    media = ["dataset=records", *PICTURES, "dataset.frames=3", "dataset.frame_stride=2"]
    text = ["dataset=records", f"dataset.tokenizer={root}/tokenizer.json", "dataset.seq_len=30"]
    text += [f"dataset.fields.{one}" for one in ("text=text", "score=score", "tokens=text:tokens")]
    found = dict.fromkeys(("folder", "tar"), (media, [*by_webdataset(f"{root}/tar/{{0..1}}.tar")]))
    found |= dict.fromkeys(("pages", "groups"), (media, [*write_with_datasets(root)]))
    found |= dict.fromkeys(("jsonl", "gzip", "zstd"), (text, write_text(root)))
    cut = [{"tokens": row[5 * n : 5 * n + 6]} for row in tokens for n in range(7)]
    found["tokens"] = ["dataset=tokens", "dataset.dtype=uint16", "dataset.seq_len=5"], cut
    return {name: (root / name, *value) for name, value in found.items()}


def check(words, expected, loader):
    words = [*words, f"loader={loader}", "loader.workers=2", "loader.batch_size=4"]
    with dlexp.batches([*words, "sampler=shuffle", "sampler.window=6"]) as batches:
        passing = iter(batches)
        first, state = flat(islice(passing, 2)), batches.state_dict()
        rest = flat(passing)
        batches.load_state_dict(state)
        assert same(flat(batches), rest)
    ids = [row.pop("id").item() for row in first + rest]
    assert sorted(ids) == list(range(COUNT)) != ids
    for sample, row in zip(ids, first + rest, strict=True):
        for name in [name for name in row if f"{name}_length" in row]:
            length = row.pop(f"{name}_length")
            assert not row[name][..., length:].any()
            row[name] = row[name][..., :length]
            assert row.pop(f"{name}_rate", 8000) == 8000
        assert row.keys() == expected[sample].keys()
        assert not [name for name in row if not same(row[name], expected[sample][name])]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("loader", ["pipeline", pytest.param("torch", marks=pytest.mark.slow)])
def test_on_posix(data, format, loader):
    folder, words, expected = data[format]
    check([*words, f"dataset.path={folder}"], expected, loader)


@pytest.mark.parametrize("loader", ["pipeline", slow("torch")])
def test_on_minio(data, loader, minio):
    for format, (folder, words, expected) in data.items():
        upload(folder, minio.backing.open(f"records/{format}"))
        place = [
            "storage=s3",
            f"dataset.path=s3://bench/records/{format}",
            *keys_of(minio.settings),
        ]
        check([*words, *place], expected, loader)


@pytest.mark.slow
def test_on_ray(data, minio):
    with dlexp.batches([*data["tokens"][1], f"dataset.path={data['tokens'][0]}", "loader=ray"]):
        for format, (folder, words, expected) in data.items():
            upload(folder, minio.backing.open(f"ray/{format}"))
            check([*words, f"dataset.path={folder}"], expected, "ray")
            place = [
                "storage=s3",
                f"dataset.path=s3://bench/ray/{format}",
                *keys_of(minio.settings),
            ]
            check([*words, *place], expected, "ray")


@pytest.mark.slow
@pytest.mark.parametrize("format", ["tar", "groups", "tokens"])
def test_in_worker_processes(data, format):
    folder, words, expected = data[format]
    check([*words, f"dataset.path={folder}", "loader.processes=2"], expected, "pipeline")


def column_bytes(path):
    """The bytes of a Parquet file's column chunks, by pyarrow."""
    import pyarrow.parquet as pq

    metadata = pq.read_metadata(path)
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    return [
        sum(group.column(leaf).total_compressed_size for leaf in range(group.num_columns))
        for group in groups
    ]


def bytes_needed(format, folder):
    """The least and the most that two ranks together may read in an epoch.

    Both may read the row group or the compressed file in which their shares meet.
    """
    files = [file.stat().st_size for file in folder.iterdir()]
    if format == "tokens":
        return (COUNT * 6 * 2,) * 2
    if format == "tar":  # headers lie between the members, and zeros fill up each file
        return sum(len(data) for n in range(COUNT) for data in members(n).values()), sum(files)
    parts = files if format == "gzip" else column_bytes(folder / "0.parquet")
    return sum(parts), sum(parts) + max(parts)


@pytest.mark.parametrize("loader", ["loader=pipeline", "loader=torch"])
@pytest.mark.parametrize("columns", [["a"], ["a", "b"]])
def test_a_page_is_read_once_however_many_tasks_share_it(loader, columns, monkeypatch):
    import pyarrow as pa
    import pyarrow.parquet as pq

    def picture(column, n):  # those of `b` are larger, so that its pages end at other rows
        return jpeg(n) + bytes(2000 if column == "b" else 0)

    table = pa.table({column: [picture(column, n) for n in range(100)] for column in columns})
    layout = {"compression": None, "use_dictionary": False, "write_page_index": True}
    page_bytes = 40 * len(jpeg(0))
    pq.write_table(table, "0.parquet", data_page_size=page_bytes, write_batch_size=5, **layout)
    fields = [f"dataset.fields.{column}={column}:image" for column in columns]
    words = ["dataset=records", "dataset.path=0.parquet", *PICTURES, *fields, loader]
    workers = "loader.workers=2" if loader == "loader=pipeline" else "loader.workers=0"
    lengths, read = [], Folder.read

    def counting(self, what, *more):
        lengths.append(what.length)
        return read(self, what, *more)

    with dlexp.batches([*words, workers, "loader.batch_size=16", "sampler=shuffle"]) as batches:
        monkeypatch.setattr(Folder, "read", counting)
        rows = flat(batches)
    assert sum(lengths) == sum(column_bytes("0.parquet")) and len(lengths) > 1
    assert sorted(row["id"].item() for row in rows) == list(range(100))
    for row in rows:
        expected = as_torchvision(Image.open(io.BytesIO(jpeg(row["id"].item()))))
        assert all(same(row[column], expected) for column in columns)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "figures"),
    [
        ("tar", {"frames_per_s": 3, "audio_s_per_s": 500 / 8000}),
        ("pages", {"audio_s_per_s": 500 / 8000}),
        ("groups", {}),
        ("tokens", {"tokens_per_s": 5}),
        ("gzip", {}),
    ],
)
def test_a_run_is_audited_and_counts_what_it_read(data, format, figures):
    folder, words, expected = data[format]
    more = ["loader=pipeline", "epochs=2", "ranks=2", "sampler=shuffle", "tracking.enabled=false"]
    result = dlexp.run([*words, f"dataset.path={folder}", *more])
    assert result.status == "ok", result.error
    assert result.ran.get("read by") == {"pages": "page", "groups": "row group"}.get(format)
    assert all(epoch.audit.level == "ids" for epoch in result.epochs)
    least, most = bytes_needed(format, folder)
    assert all(least <= epoch.bytes_read <= most for epoch in result.epochs)
    if format == "gzip":
        figures = {"tokens_per_s": np.mean([len(row["tokens"]) for row in expected])}
        assert 0 < result.summary.padding_share < 1
    for name, each in figures.items():
        rate = getattr(result.summary, name) / result.summary.samples_per_s
        assert rate == pytest.approx(each, rel=1e-3)
